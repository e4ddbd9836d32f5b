"""What goes into the engine and what comes out."""

import itertools
import json
import math
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from rollout.errors import RolloutError, require_integer, require_number
from rollout.grammar.check import MAX_GRAMMAR_LENGTH, require_compilable
from rollout.grammar.lark import json_grammar
from rollout.images.marks import require_few
from rollout.images.stored import StoredImage

if TYPE_CHECKING:
    import numpy as np

PlainPrompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
FinishReason = Literal["stop", "length", "abort", "error"]
Alternatives = dict[int, float]
"""The likeliest tokens at one position, with their log-probs."""

_PACKAGE = Path(__file__).parent
SHIPPED = _PACKAGE if (_PACKAGE / "pyproject.toml").is_file() else _PACKAGE.parent
"""The folder of the configs and the other files that we read: a wheel's package, or a checkout."""

# Sources of rows that are generated, and have no file.
BUILT_IN_TASK = "arithmetic"
REASONING_GYM = "reasoning_gym:"
SEEDS = "seeds:"
VERIFIERS = "verifiers:"

MAX_TOP_LOGPROBS = 20
MAX_SAMPLES = 65_536
MAX_TOKENS = 4_194_304
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
MIN_TEMPERATURE = 1e-6


@dataclass(frozen=True)
class Prompt:
    """A prompt with images."""

    text: PlainPrompt
    """Templated text, with the template's marker for each image; token ids; or chat messages."""
    images: Sequence[Any] = ()
    """PIL images, files' bytes, paths or data URLs, in the prompt's order."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "images", stored_images(self.images))


AnyPrompt = PlainPrompt | Prompt


def stored_images(images: Sequence[Any]) -> tuple[StoredImage, ...]:
    if not isinstance(images, list | tuple):
        raise RolloutError(f"images must be a list, not a {type(images).__name__}.")
    require_few(len(images))
    return tuple(map(StoredImage.of, images))


class Filters(NamedTuple):
    """Those of `SamplingParams`. It is false if it keeps every token."""

    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def __bool__(self) -> bool:
        return self.top_k > 0 or self.top_p < 1 or self.min_p > 0


NO_FILTERS = Filters()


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
    json_schema: Mapping[str, Any] | str | None = None
    """The sample is JSON that fits it. It is kept as JSON text."""
    grammar: str | None = None
    """The sample follows it. It is written in llguidance's dialect of Lark."""

    def __post_init__(self) -> None:
        self._convert("n", _as_integer, 1, MAX_SAMPLES)
        self._convert("max_tokens", _as_integer, 1, MAX_TOKENS)
        self._convert("top_k", _as_integer, -1, 2**31 - 1)
        self._convert("top_logprobs", _as_integer, 0, MAX_TOP_LOGPROBS)
        self._convert("temperature", _as_temperature)
        self._convert("top_p", _as_float, 1e-9, 1)
        self._convert("min_p", _as_float, 0, 1)
        if self.seed is not None:
            self._convert("seed", _as_integer, -(2**63), 2**64 - 1)
        self._convert("stop", _as_stop_strings)
        self._convert("stop_token_ids", _as_token_ids)
        for flag in ("ignore_eos", "prompt_logprobs", "filtered_logprobs"):
            self._convert(flag, _as_flag)
        if self.json_schema is not None or self.grammar is not None:
            self._check_structure()

    @property
    def filters(self) -> Filters:
        """Greedy sampling uses none."""
        filters = Filters(max(0, self.top_k), self.top_p, self.min_p)
        return filters if filters and self.temperature else NO_FILTERS

    def _check_structure(self) -> None:
        if self.json_schema is not None and self.grammar is not None:
            raise RolloutError("Give json_schema or grammar, not both.")
        if self.ignore_eos or self.filtered_logprobs:
            raise RolloutError("A json_schema or grammar goes with neither ignore_eos nor filtered_logprobs.")
        self._convert(*(("json_schema", _as_schema) if self.grammar is None else ("grammar", _as_grammar)))

    def _convert(self, name: str, convert: Callable[..., object], *bounds: float) -> None:
        """Keep a plain copy. The step loop serves every caller, so it must never meet one caller's object."""
        value = getattr(self, name)
        try:
            object.__setattr__(self, name, convert(name, value, *bounds))
        except (ArithmeticError, RuntimeError, TypeError, ValueError) as error:
            default = getattr(SamplingParams, name)
            raise RolloutError(
                f"{name} cannot be this {type(value).__name__} ({error}). Its default is {default!r}."
            ) from None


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
    experts: "np.ndarray | None" = field(default=None, compare=False, repr=False, kw_only=True)
    """With `record_experts`: [the prompt's tokens and these but the last, layers with experts, chosen]."""
    temperature: float | None = field(default=None, compare=False, repr=False, kw_only=True)
    """That of its log-probs, which is 1 if it was drawn greedily."""
    filters: Filters | None = field(default=None, compare=False, repr=False, kw_only=True)
    """Those that it was drawn with."""
    images: tuple[StoredImage, ...] = field(default=(), compare=False, repr=False, kw_only=True)
    """Its prompt's."""
    constrained_at: list[int] = field(default_factory=list, kw_only=True)
    """The places in `token_ids` at which a grammar ruled out more than 1% of the probability.

    Log-probs are always the model's own, which these tokens were not drawn from. So they are no targets.
    """


@dataclass(frozen=True)
class Group:
    """The samples of one prompt."""

    prompt_ids: list[int]
    samples: list[Sample]
    prompt_logprobs: list[float] = field(default_factory=list)
    """If asked for, those of every prompt token but the first, at temperature 1."""
    prompt_top_logprobs: list[Alternatives] = field(default_factory=list)


def _as_flag(name: str, value: Any) -> bool:
    if value is not None and value not in (False, True):  # any text would count as true
        raise ValueError(f"{reprlib.repr(value)} is neither True nor False")
    return bool(value)


def _as_integer(name: str, value: Any, low: int, high: float = math.inf) -> int:
    require_integer(name, value, low, high)
    return int(value)


def _as_float(name: str, value: Any, low: float, high: float) -> float:
    require_number(name, value, low, high)
    return max(float(value), float(low))  # numpy has compared in the value's own precision


def _as_temperature(name: str, value: Any) -> float:
    return 0.0 if value == 0 else _as_float(f"{name} (unless 0, for greedy)", value, MIN_TEMPERATURE, 1e6)


def _as_schema(name: str, value: Any) -> str:
    text = (
        value if isinstance(value, str) else json.dumps(dict(value) if isinstance(value, Mapping) else value)
    )
    require_compilable(json_grammar(json.loads(text)) if len(text) <= MAX_GRAMMAR_LENGTH else text)
    return str(text)


def _as_grammar(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("it must be text")
    require_compilable(value)
    return str(value)


def _as_stop_strings(name: str, value: object) -> tuple[str, ...]:
    stop = _as_tuple(name, [value] if isinstance(value, str) else value)
    if not all(isinstance(text, str) and 0 < len(text) <= MAX_STOP_LENGTH for text in stop):
        raise RolloutError(
            f"{name} must hold strings of 1 to {MAX_STOP_LENGTH} characters, not {reprlib.repr(stop)}."
        )
    return stop


def _as_token_ids(name: str, value: object) -> tuple[int, ...]:
    return tuple(_as_integer(f"Each of {name}", token, 0) for token in _as_tuple(name, value))


def _as_tuple(name: str, values: object) -> tuple[Any, ...]:
    if values is None:
        return ()
    if not isinstance(values, Iterable):
        raise RolloutError(f"{name} must be a list, not {values!r}.")
    listed = tuple(itertools.islice(values, MAX_STOPS + 1))
    if len(listed) > MAX_STOPS:
        raise RolloutError(f"{name} may have at most {MAX_STOPS} entries.")
    return listed
