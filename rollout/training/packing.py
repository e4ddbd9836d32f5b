"""Where each sample lies in a packed row, in which a prompt's samples share its tokens."""

from functools import cached_property

import numpy as np
import torch

from rollout.ops.backend import upload
from rollout.ops.page_lists import running_total


class Packing:
    """The row is a series of runs. Each attends to itself and to the prompt, if an earlier run holds that."""

    def __init__(self, runs: list[tuple[range, range]], device: torch.device) -> None:
        """Each run is its borrowed prompt's places in the row, then its own."""
        self.runs = runs
        self.device = device
        self.query_lengths = [len(own) for _, own in runs]
        self.key_lengths = [len(prompt) + len(own) for prompt, own in runs]
        self.query_starts = torch.from_numpy(running_total(self.query_lengths)).to(device)
        self.key_starts = torch.from_numpy(running_total(self.key_lengths)).to(device)

    @cached_property
    def contexts(self) -> list[np.ndarray]:
        """For each run, the places of its whole sequence: the borrowed prompt's, then its own."""
        return [np.r_[prompt.start : prompt.stop, own.start : own.stop] for prompt, own in self.runs]

    @cached_property
    def key_places(self) -> torch.Tensor | None:
        if self.key_lengths == self.query_lengths:
            return None
        return upload(np.concatenate(self.contexts), self.device)
