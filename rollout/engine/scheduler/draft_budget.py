"""Chooses how many draft tokens a step verifies. It reads no clock, so every rank and every run agree."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rollout.ops.batches import DraftReport, verifying_sizes

# An H100's, as a decode step reaches them. Only their ratios count, which other cards roughly share.
WEIGHT_BYTES_PER_SECOND = 2.8e12
KV_BYTES_PER_SECOND = 2.5e12
FLOPS = 560e12
LAYER_SECONDS = 18e-6
LEAST_GAIN = 1.05  # for what the estimate leaves out
MEMORY = 0.95  # the share of its weight that an observation keeps after each step
PRIOR_DRAFTS = 1.0  # as if this many had been expected, and right


@dataclass(frozen=True)
class StepCost:
    """Of one rank's part of a model."""

    layers: int
    dense_bytes: int
    expert_bytes: int
    expert_share: float
    """The share of the experts that one token uses."""
    flops_per_token: float
    kv_bytes_per_token: int
    """Of the full layers, and next, of the sliding ones."""
    window_bytes_per_token: int = 0
    window: int = 0
    state_bytes: int = 0
    """Of a row's recurrent state."""

    def weight_bytes(self, tokens: np.ndarray) -> np.ndarray:
        """Those that a step reads, if experts are chosen evenly."""
        return self.dense_bytes + self.expert_bytes * (1 - (1 - self.expert_share) ** tokens)

    def seconds(self, tokens: np.ndarray, rows: int, kv_tokens: int) -> np.ndarray:
        reading = self.weight_bytes(tokens) / WEIGHT_BYTES_PER_SECOND
        products = np.hypot(reading, tokens * self.flops_per_token / FLOPS)  # they overlap, but not perfectly
        in_windows = min(kv_tokens, rows * self.window) * self.window_bytes_per_token
        attention = (kv_tokens * self.kv_bytes_per_token + in_windows) / KV_BYTES_PER_SECOND
        # A state is read and written once, and again if its row accepts a draft.
        states = 2 * self.state_bytes * np.minimum(tokens, 2 * rows) / KV_BYTES_PER_SECOND
        return products + attention + states + self.layers * LAYER_SECONDS


class DraftBudget:
    def __init__(self, draft_tokens: int, verified_tokens: int, cost: StepCost | None) -> None:
        """Without a `cost`, every row may verify `draft_tokens`."""
        self._draft_tokens = draft_tokens
        self._sizes = np.array(verifying_sizes(verified_tokens))
        self._cost = cost
        self._right = self._expected = 0.0
        self._offers: np.ndarray | None = None  # draft tokens per row at each chance, the likeliest first

    def observe(self, report: DraftReport, rows: int) -> None:
        self._right = MEMORY * self._right + report.right
        self._expected = MEMORY * self._expected + report.expected
        offers = report.chances[::-1] / rows
        self._offers = offers if self._offers is None else MEMORY * self._offers + (1 - MEMORY) * offers

    def choose(self, rows: int, count_kv_tokens: Callable[[], int]) -> int:
        """The budget that gives the most tokens a second, or 0 if none clearly beats plain decoding."""
        if self._cost is None:
            return rows * self._draft_tokens
        sizes = self._sizes[self._sizes > rows]
        if self._offers is None or not rows or not len(sizes):
            return 0
        trust = (self._right + PRIOR_DRAFTS) / (self._expected + PRIOR_DRAFTS)
        chances = np.minimum(trust * np.linspace(1, 0, len(self._offers)), 1)
        offered = np.cumsum([0, *(rows * self._offers)])
        accepted = np.cumsum([0, *(rows * self._offers * chances)])
        if rows + accepted[-1] < LEAST_GAIN * rows:
            return 0
        tokens = np.append(rows, sizes)
        rates = (rows + np.interp(tokens - rows, offered, accepted)) / self._cost.seconds(
            tokens, rows, count_kv_tokens()
        )
        rates[0] *= LEAST_GAIN
        return int(tokens[rates.argmax()]) - rows
