"""What goes into the engine and what comes out."""

import itertools
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rollout.errors import RolloutError, require_integer, require_number

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
FinishReason = Literal["stop", "length", "abort", "error"]
Ending = Literal["finished", "length", "max_turns", "environment_error", "error"]
Alternatives = dict[int, float]
"""The likeliest tokens at one position, with their log-probs."""

OBSERVED = -1  # the weight version of a token that a tool or an environment supplied
MAX_TOP_LOGPROBS = 20
MAX_SAMPLES = 65_536
MAX_TOKENS = 4_194_304
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
MIN_TEMPERATURE = 1e-6


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to draw the samples of one prompt. Filters apply in the order top_k, top_p, min_p."""

    n: int = 1
    temperature: float = 1.0
    """0 is greedy."""
    top_k: int = 0
    """0 or -1 keeps every token."""
    top_p: float = 1.0
    min_p: float = 0.0
    max_tokens: int = 256
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    seed: int | None = None
    """None draws a fresh seed for each request."""
    filtered_logprobs: bool = False
    """Renormalise log-probs over the tokens that the filters keep."""
    top_logprobs: int = 0
    """How many of the likeliest tokens to report at each position."""
    prompt_logprobs: bool = False

    def __post_init__(self) -> None:
        require_integer("n", self.n, 1, MAX_SAMPLES)
        require_integer("max_tokens", self.max_tokens, 1, MAX_TOKENS)
        require_integer("top_k", self.top_k, -1, 2**31 - 1)
        require_integer("top_logprobs", self.top_logprobs, 0, MAX_TOP_LOGPROBS)
        if self.temperature != 0:
            require_number("temperature (unless 0, for greedy)", self.temperature, MIN_TEMPERATURE, 1e6)
        require_number("top_p", self.top_p, 1e-9, 1)
        require_number("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            require_integer("seed", self.seed, -(2**63), 2**64 - 1)

        stop = _as_tuple("stop", [self.stop] if isinstance(self.stop, str) else self.stop)
        if not all(isinstance(text, str) and 0 < len(text) <= MAX_STOP_LENGTH for text in stop):
            raise RolloutError(
                f"stop must hold strings of 1 to {MAX_STOP_LENGTH} characters, not {reprlib.repr(stop)}."
            )
        stop_token_ids = _as_tuple("stop_token_ids", self.stop_token_ids)
        for token in stop_token_ids:
            require_integer("Each of stop_token_ids", token, 0)
        # Copied, so that a caller's later edit of its list cannot reach a running request.
        object.__setattr__(self, "stop", stop)
        object.__setattr__(self, "stop_token_ids", stop_token_ids)


@dataclass(frozen=True)
class Sample:
    """One continuation. The three lists have one entry per token."""

    token_ids: list[int]
    logprobs: list[float]
    weight_versions: list[int]
    text: str
    finish_reason: FinishReason
    top_logprobs: list[Alternatives] = field(default_factory=list)
    """Empty unless asked for."""


@dataclass(frozen=True, kw_only=True)
class Episode(Sample):
    """Its tokens are those of every turn and observation, and its text is the last turn's."""

    messages: list[dict[str, str]]
    ending: Ending
    environment_reward: float
    tool_errors: int
    failure: str | None


@dataclass(frozen=True)
class Group:
    """The samples of one prompt."""

    prompt_ids: list[int]
    samples: list[Sample]
    prompt_logprobs: list[float] = field(default_factory=list)
    """If asked for, those of every prompt token but the first, at temperature 1."""
    prompt_top_logprobs: list[Alternatives] = field(default_factory=list)


def _as_tuple(name: str, values: object) -> tuple[Any, ...]:
    if values is None:
        return ()
    if not isinstance(values, Iterable):
        raise RolloutError(f"{name} must be a list, not {values!r}.")
    listed = tuple(itertools.islice(values, MAX_STOPS + 1))
    if len(listed) > MAX_STOPS:
        raise RolloutError(f"{name} may have at most {MAX_STOPS} entries.")
    return listed
