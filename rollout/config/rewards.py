"""How samples are scored."""

import re
from dataclasses import field
from typing import Annotated, Any

from pydantic import Field
from pydantic.dataclasses import dataclass

from rollout.config.generation import require_dtype
from rollout.config.section import Fraction, PositiveInt, Section, one_of
from rollout.errors import RolloutError, prefixed_errors, require_number
from rollout.sandbox.bubblewrap import Limits
from rollout.types import SamplingParams


@dataclass
class ScoringConfig(Section):
    prefix = "scoring."
    workers: Annotated[int, Field(ge=1, le=1024)] | None = None  # null: one for each of Ray's CPUs, up to 8
    async_calls: PositiveInt = 32  # of an async function, at once in each worker
    timeout_s: Annotated[float, Field(ge=0.1, le=1e7)] = 60  # for one call
    on_failure: Any = "lowest"  # 0, or its group's lowest if less; skip the sample; stop the run; or a number
    # Of a batch, not counting failures that a reply is shown to cause. More ends the run.
    max_failed_fraction: Fraction = 0.5
    # How a TRL or ms-swift function gets them.
    completions: Annotated[str, one_of("auto", "text", "messages")] = "auto"
    format_pattern: str = r"<think>.*</think>\s*<answer>.*</answer>"  # of the format reward

    def __post_init__(self) -> None:
        if self.on_failure not in ("lowest", "skip", "stop"):
            require_number("scoring.on_failure (unless lowest, skip or stop)", self.on_failure, -1e9, 1e9)
        _compiled("scoring.format_pattern", self.format_pattern)


@dataclass
class CodeConfig(Section):
    """The sandbox's limits, for reward=code and the python tool."""

    prefix = "code."
    # For one run of a program: its CPU time and its sleep, but not its wait for a core.
    timeout_s: Annotated[float, Field(ge=0.1, le=3600)] = 10
    memory_mib: Annotated[int, Field(ge=128, le=2**20)] = 1024  # of address space
    disk_mib: Annotated[int, Field(ge=1, le=2**20)] = 64  # of its folder, which is held in memory
    output_mib: Annotated[int, Field(ge=1, le=1024)] = 16
    # What a program may import beside the standard library.
    packages: list[str] = field(default_factory=lambda: ["numpy", "sympy", "mpmath"])

    def __post_init__(self) -> None:
        if not all(name.isidentifier() for name in self.packages):
            raise RolloutError(f"code.packages must be names to import, as in [numpy], not {self.packages}.")

    def limits(self) -> Limits:
        return Limits(self.timeout_s, self.memory_mib, self.disk_mib, self.output_mib, tuple(self.packages))


@dataclass
class ClassifierConfig(Section):
    """A transformers sequence classifier, for reward=classifier."""

    prefix = "classifier."
    path: str | None = None  # a folder, or the hub's NAME or NAME@REVISION
    dtype: str = "auto"  # as model.dtype
    # pair is the prompt and the reply. auto: chat if it has a chat template, else pair.
    input: Annotated[str, one_of("auto", "chat", "pair", "reply")] = "auto"
    label: str | None = None  # a name or an index; needed if it has several
    # auto: the probability of one class among several, else the logit.
    output: Annotated[str, one_of("auto", "logit", "probability")] = "auto"
    max_model_len: int | None = None  # null: the model's own limit
    overlong: Annotated[str, one_of("fail", "cut_start", "cut_end")] = "fail"  # the sample is not scored
    batch_tokens: PositiveInt = 8192  # in one forward pass, with padding

    def __post_init__(self) -> None:
        require_dtype(self.prefix, self.dtype)


@dataclass
class JudgeConfig(Section):
    """A chat model on our engine, for reward=judge."""

    prefix = "judge."
    path: str | None = None  # a folder, or the hub's NAME or NAME@REVISION
    dtype: str = "auto"  # as model.dtype
    # Jinja, over prompt, reply, thinking, messages, answer and row. null asks for a score from 0 to 10.
    template: str | None = None
    score_pattern: str = r"(?i)\bscore\**:[\s*]*(-?\d+(?:\.\d+)?)"  # its last match counts
    # The worst score and the best, which become rewards of 0 and 1.
    scale: list[Annotated[float, Field(ge=-1e9, le=1e9)]] = field(default_factory=lambda: [0, 10])
    choices: list[str] = field(default_factory=list)  # words in place of a scale, from worst to best
    max_tokens: int = 512
    temperature: float = 0
    thinking: bool | None = None  # its chat template's enable_thinking
    max_model_len: int | None = None  # null: the model's context
    tensor_parallel: PositiveInt = 1

    def __post_init__(self) -> None:
        require_dtype(self.prefix, self.dtype)
        with prefixed_errors("judge: "):
            self.params(seed=0)
        if _compiled("judge.score_pattern", self.score_pattern).groups != 1:
            raise RolloutError("judge.score_pattern needs exactly one group, in ( ), around the score.")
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


def _compiled(key: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise RolloutError(f"{key} is not a regular expression: {error}.") from None
