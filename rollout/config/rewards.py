"""How samples are scored."""

import re
from dataclasses import dataclass, field
from typing import Any

from rollout.engine.sizing import choose_dtype
from rollout.errors import RolloutError, require_choice, require_integer, require_number
from rollout.types import SamplingParams


@dataclass
class ScoringConfig:
    workers: int | None
    async_calls: int
    timeout_s: float
    on_failure: Any
    max_failed_fraction: float
    completions: str
    format_pattern: str

    def __post_init__(self) -> None:
        if self.workers is not None:
            require_integer("scoring.workers", self.workers, 1, 1024)
        require_integer("scoring.async_calls", self.async_calls, 1)
        require_number("scoring.timeout_s", self.timeout_s, 0.1, 1e7)
        if self.on_failure not in ("lowest", "skip", "stop"):
            require_number("scoring.on_failure (unless lowest, skip or stop)", self.on_failure, -1e9, 1e9)
        require_number("scoring.max_failed_fraction", self.max_failed_fraction, 0, 1)
        require_choice("scoring.completions", self.completions, ["auto", "text", "messages"])
        _compiled("scoring.format_pattern", self.format_pattern)


@dataclass
class ClassifierConfig:
    path: str | None = None
    dtype: str = "auto"
    input: str = "auto"
    label: str | None = None
    output: str = "auto"
    max_model_len: int | None = None
    overlong: str = "fail"
    batch_tokens: int = 8192

    def __post_init__(self) -> None:
        _require_dtype("classifier", self.dtype)
        require_choice("classifier.input", self.input, ["auto", "chat", "pair", "reply"])
        require_choice("classifier.output", self.output, ["auto", "logit", "probability"])
        require_choice("classifier.overlong", self.overlong, ["fail", "cut_start", "cut_end"])
        require_integer("classifier.batch_tokens", self.batch_tokens, 1)


@dataclass
class JudgeConfig:
    path: str | None = None
    dtype: str = "auto"
    template: str | None = None
    score_pattern: str = r"(?i)\bscore\**:[\s*]*(-?\d+(?:\.\d+)?)"
    scale: list[float] = field(default_factory=lambda: [0.0, 10.0])
    choices: list[str] = field(default_factory=list)
    max_tokens: int = 512
    temperature: float = 0.0
    thinking: bool | None = None
    max_model_len: int | None = None
    tensor_parallel: int = 1

    def __post_init__(self) -> None:
        _require_dtype("judge", self.dtype)
        require_integer("judge.tensor_parallel", self.tensor_parallel, 1)
        try:
            self.params(seed=0)
        except RolloutError as error:
            raise RolloutError(f"judge: {error}") from None
        if _compiled("judge.score_pattern", self.score_pattern).groups != 1:
            raise RolloutError("judge.score_pattern needs exactly one group, in ( ), around the score.")
        for end in self.scale:
            require_number("Each end of judge.scale", end, -1e9, 1e9)
        if len(self.scale) != 2 or self.scale[0] == self.scale[1]:
            raise RolloutError(
                f"judge.scale must be the worst score and the best, as [1,5], not {self.scale}."
            )
        if self.choices and not 2 <= len(self.choices) == len({text.casefold() for text in self.choices}):
            raise RolloutError("judge.choices must be two or more different verdicts, from worst to best.")
        if self.choices and self.score_pattern == JudgeConfig.score_pattern:
            raise RolloutError("judge.choices needs a judge.score_pattern that finds them.")
        if self.template is None and (self.choices or self.scale != [0, 10]):
            raise RolloutError(
                "The built-in template asks for a score from 0 to 10. "
                "For another judge.scale or judge.choices, give a judge.template."
            )

    def params(self, seed: int) -> SamplingParams:
        return SamplingParams(max_tokens=self.max_tokens, temperature=self.temperature, seed=seed)


def _require_dtype(section: str, dtype: str) -> None:
    try:
        choose_dtype(dtype, "cpu")
    except RolloutError as error:
        raise RolloutError(f"{section}.{error}") from None


def _compiled(key: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise RolloutError(f"{key} is not a regular expression: {error}.") from None
