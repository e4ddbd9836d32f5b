"""Where each sequence lies in a packed row, in which sequences share the tokens of a common prefix."""

from functools import cached_property

import numpy as np
import torch

from rollout.ops.backend import upload
from rollout.ops.page_lists import running_total


class Packing:
    """The row is a series of runs. Each attends to itself, and to a prefix that earlier runs hold."""

    def __init__(self, runs: list[tuple[np.ndarray, range]], device: torch.device) -> None:
        """Each run is its borrowed prefix's places in the row, then its own."""
        self.runs = runs
        self.device = device
        self.query_lengths = [len(own) for _, own in runs]
        self.key_lengths = [len(prefix) + len(own) for prefix, own in runs]
        self.query_starts = torch.from_numpy(running_total(self.query_lengths)).to(device)
        self.key_starts = torch.from_numpy(running_total(self.key_lengths)).to(device)

    @cached_property
    def contexts(self) -> list[np.ndarray]:
        """For each run, the places of its whole sequence: the borrowed prefix's, then its own."""
        return [np.r_[np.asarray(prefix, np.int64), own.start : own.stop] for prefix, own in self.runs]

    @cached_property
    def key_places(self) -> torch.Tensor | None:
        if self.key_lengths == self.query_lengths:
            return None
        return upload(np.concatenate(self.contexts), self.device)
