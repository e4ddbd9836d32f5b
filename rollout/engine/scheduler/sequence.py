"""The state of one sample while it is generated."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from rollout.images.layout import ImageLayout
from rollout.ops.batches import PromptScores
from rollout.types import Alternatives, FinishReason, SamplingParams

if TYPE_CHECKING:
    from rollout.engine.grammars import Matcher


@dataclass(frozen=True)
class Drawn:
    """A run of a sample's tokens, while it may still be going on."""

    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[Alternatives]
    finish_reason: FinishReason | None

    def after(self, count: int) -> "Drawn":
        return Drawn(
            self.token_ids[count:], self.logprobs[count:], self.top_logprobs[count:], self.finish_reason
        )

    def then(self, later: "Drawn") -> "Drawn":
        return Drawn(
            self.token_ids + later.token_ids,
            self.logprobs + later.logprobs,
            self.top_logprobs + later.top_logprobs,
            later.finish_reason,
        )


@dataclass(eq=False)
class Sequence:
    """While it runs, its newest tokens lie in the slot table; they come here when it leaves."""

    request_id: int
    prompt: np.ndarray
    prompt_key: int
    params: SamplingParams
    key: int
    max_tokens: int
    stop_tokens: frozenset[int]
    hits_stop_text: Callable[[int], bool] | None = None
    matcher: "Matcher | None" = None
    images: ImageLayout | None = None
    constrained_at: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    weight_versions: list[int] = field(default_factory=list)
    top_logprobs: list[Alternatives] = field(default_factory=list)
    experts: np.ndarray | None = None
    prompt_scores: PromptScores | None = None
    finish_reason: FinishReason | None = None
    slot: int | None = None

    def stops_at(self, token: int) -> bool:
        """Call it once with each new token."""
        return token in self.stop_tokens or bool(self.hits_stop_text and self.hits_stop_text(token))

    def all_tokens(self) -> np.ndarray:
        return np.concatenate([self.prompt, np.array(self.token_ids, np.int32)])

    def content_keys(self) -> np.ndarray:
        """What its KV is known by."""
        return self.images.content_keys(self.all_tokens()) if self.images else self.all_tokens()
