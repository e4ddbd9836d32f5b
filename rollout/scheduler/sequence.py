"""One sample in the making."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from rollout.types import FinishReason, SamplingParams


@dataclass(eq=False)
class Sequence:
    """While it runs, its newest tokens lie in the slot table; they come here when it leaves."""

    request_id: int
    prompt: np.ndarray
    params: SamplingParams
    key: int
    max_tokens: int
    stop_tokens: frozenset[int]
    hits_stop_text: Callable[[int], bool] | None = None
    """Called once with each new token."""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    weight_versions: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    def all_tokens(self) -> np.ndarray:
        return np.concatenate([self.prompt, np.array(self.token_ids, np.int32)])
