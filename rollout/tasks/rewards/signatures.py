"""Calls a reward function the way that veRL, TRL or ms-swift would, and reads what it returns."""

import copy
import inspect
import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

from rollout.errors import RolloutError
from rollout.tasks.data.examples import Example, unflattened
from rollout.trajectory import Verdict
from rollout.types import Episode, Sample

ANSWER_NAMES = ("answer", "solution", "ground_truth")
VERL_NAMES = ("data_source", "solution_str", "ground_truth", "extra_info")
GROUP_NAMES = (
    *("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"),
    *("messages", "response_token_ids", "finish_reason", "is_truncated"),
)
SMALLEST_ABSURD_REWARD = 1e30  # squares of it overflow in float32


@dataclass(frozen=True)
class Case:
    """Samples of one prompt, for one call of one reward."""

    reward: int
    example: Example
    samples: list[Sample]
    step: int
    as_messages: bool = False
    """Whether a completion is a list of one message, as TRL has it for chat prompts."""
    openings: Sequence[str] = ()
    """For each sample, the part of its reply that the prompt held."""

    def whole_replies(self) -> list[str]:
        """As the built-in rewards read them. A user's gets only what the model wrote, as from any trainer."""
        openings = self.openings or [""] * len(self.samples)
        return [opening + sample.text for opening, sample in zip(openings, self.samples, strict=True)]


@dataclass(frozen=True)
class Signature:
    per_sample: bool
    is_async: bool = False
    is_class: bool = False
    names: tuple[str, ...] = ()
    required: tuple[str, ...] = ()
    takes_any_name: bool = False


def signature_of(function: Callable[..., Any], setting: str) -> Signature:
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    names = tuple(each.name for each in named)
    if not {"solution_str", "completions", "completion_ids"} & set(names):
        raise RolloutError(
            f"The reward {setting} takes ({', '.join(names)}). Give it veRL's parameters, "
            f"({', '.join(VERL_NAMES)}), or TRL's and ms-swift's, (completions, **columns)."
        )
    return Signature(
        per_sample="solution_str" in names,
        is_async=any(map(inspect.iscoroutinefunction, (function, type(function).__call__))),
        is_class=not inspect.isroutine(function) and not isinstance(function, partial),
        names=names,
        required=tuple(each.name for each in named if each.default is each.empty),
        takes_any_name=any(each.kind == each.VAR_KEYWORD for each in parameters),
    )


class Invocation:
    """The keywords of one call, and then its verdicts."""

    def __init__(self, signature: Signature, case: Case, columns: list[str], last_step: int) -> None:
        self._signature = signature
        self._details: list[dict[str, Any]] = [{} for _ in case.samples]
        row = dict.fromkeys(columns) | dict(case.example.row)
        offered = (
            self._for_sample(case, row) if signature.per_sample else self._for_group(case, row, last_step)
        )
        self.keywords = {
            name: value
            for name, value in offered.items()
            if signature.takes_any_name or name in signature.names
        }

    def verdicts(self, result: Any) -> list[Verdict]:
        if self._signature.per_sample:
            details = dict(result) if isinstance(result, Mapping) and "score" in result else {"score": result}
            return [_verdict(details.pop("score"), details)]
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple) or len(values) != len(self._details):
            failure = f"returned {reprlib.repr(result)}, not a list of {len(self._details)} numbers"
            return [Verdict(failure=failure)] * len(self._details)
        return [
            Verdict() if value is None else _verdict(value, details)
            for value, details in zip(values, self._details, strict=True)
        ]

    def _for_sample(self, case: Case, row: dict[str, Any]) -> dict[str, Any]:
        example = case.example
        # Other columns are offered only by name, since veRL's functions pass their keywords on.
        return {name: value for name, value in row.items() if name in self._signature.names} | {
            "data_source": row.get("data_source"),
            "solution_str": case.samples[0].text,
            "ground_truth": example.answer if example.ground_truth is None else example.ground_truth,
            "extra_info": unflattened(row.get("extra_info", row)) or {},
        }

    def _for_group(self, case: Case, row: dict[str, Any], last_step: int) -> dict[str, Any]:
        prompt, samples = case.example.prompt, case.samples
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        replies = [
            copy.deepcopy(each.messages)
            if isinstance(each, Episode)
            else [{"role": "assistant", "content": each.text}]
            for each in samples
        ]
        columns = dict.fromkeys(ANSWER_NAMES, case.example.answer) | row
        columns["prompts"] = messages if case.as_messages else prompt
        return {name: [copy.deepcopy(value) for _ in samples] for name, value in columns.items()} | {
            "completions": replies if case.as_messages else [sample.text for sample in samples],
            "completion_ids": [sample.token_ids for sample in samples],
            "response_token_ids": [[sample.token_ids] for sample in samples],  # a list for each turn
            "messages": [copy.deepcopy(messages + reply) for reply in replies],
            "finish_reason": [sample.finish_reason for sample in samples],
            "is_truncated": [sample.finish_reason == "length" for sample in samples],
            "trainer_state": SimpleNamespace(global_step=case.step, max_steps=last_step),
            "log_metric": lambda name, value: self._log_column(name, [value] * len(samples)),
            "log_extra": self._log_column,
        }

    def _log_column(self, column: str, values: list[Any]) -> None:
        for details, value in zip(self._details, values, strict=True):
            details[column] = value


def _verdict(value: Any, details: Mapping[str, Any]) -> Verdict:
    number = _as_number(value)
    if number is None or abs(number) >= SMALLEST_ABSURD_REWARD:
        return Verdict(failure=f"returned {reprlib.repr(value)}, not a finite number")
    # Plain values only: the driver cannot import a user's classes.
    numbers = {name: _as_number(each) for name, each in details.items()}
    return Verdict(
        number,
        None,
        {str(name): str(details[name]) if each is None else each for name, each in numbers.items()},
    )


def _as_number(value: Any) -> float | None:
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return number if math.isfinite(number) else None
