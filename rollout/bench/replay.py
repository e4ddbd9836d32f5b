"""Puts recorded tokens in place of the draws, so that random weights accept drafts as real ones did."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from rollout.bench.workloads import Workload
from rollout.engine.engine import Engine
from rollout.engine.requests import hash_of, sample_key
from rollout.engine.text import EncodedPrompt
from rollout.ops import noise
from rollout.ops.backend import SamplingRows


class Replay:
    """It knows a draw by its noise key, which stands for a sample and a position."""

    def __init__(self, workload: Workload, seed: int, sent_apart: bool = False) -> None:
        """With `sent_apart`, each sample is a call of its own, whose seed is `seed` plus its number."""
        keys, tokens = [], []
        for prompt, samples in zip(workload.prompts, workload.samples, strict=True):
            prompt_hash = hash_of(EncodedPrompt(np.array(prompt, np.int32)))
            for number, sample in enumerate(samples):
                own_seed, own_number = (seed + number, 0) if sent_apart else (seed, number)
                own_key = np.full(len(sample), sample_key(own_seed, prompt_hash, own_number), np.uint64)
                halves = noise.step_keys(own_key, len(prompt) - 1 + np.arange(len(sample)))
                keys.append(np.column_stack(halves).view(np.int64)[:, 0])
                tokens += sample
        self._keys, order = torch.from_numpy(np.concatenate(keys)).sort()
        self._tokens = torch.tensor(tokens, dtype=torch.int32)[order]

    def __call__(self, rows: SamplingRows, drawn: torch.Tensor) -> None:
        """Padding, and draws past a sample's end, get some other recorded token."""
        self._keys, self._tokens = self._keys.to(drawn.device), self._tokens.to(drawn.device)
        keys = torch.stack([rows.key_low, rows.key_high], dim=1).view(torch.int64)[:, 0]
        torch.index_select(self._tokens, 0, torch.searchsorted(self._keys[:-1], keys), out=drawn)


@contextmanager
def replaying(engine: Engine, workload: Workload, seed: int) -> Iterator[None]:
    """Does nothing for a workload without recorded samples."""
    if not workload.samples:
        yield
        return
    engine.overrule_draws(Replay(workload, seed))
    try:
        yield
    finally:
        engine.overrule_draws(None)
