"""Calls a reward function the way that veRL, TRL or ms-swift would, and reads what it returns."""

import copy
import inspect
import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np

from rollout.chat.conversations import Messages, as_chat, unflattened
from rollout.chat.replies import DEFAULT_FORMAT, ReplyFormat
from rollout.data.examples import Example
from rollout.episodes.episode import Episode, Verdict
from rollout.errors import RolloutError
from rollout.user_code import Parameters, place_of

ANSWER_NAMES = ("answer", "solution", "ground_truth")
VERL_NAMES = ("data_source", "solution_str", "ground_truth", "extra_info")
BATCH_NAMES = ("data_sources", "solution_strs", "ground_truths", "extra_infos")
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
    samples: list[Episode]
    step: int
    as_messages: bool = False
    """Whether a completion is a list of one message, as TRL has it for chat prompts."""
    openings: Sequence[str] = ()
    """For each sample, the part of its reply that the prompt held."""
    reply_format: ReplyFormat = DEFAULT_FORMAT

    def whole_replies(self) -> list[str]:
        """As the built-in rewards read them. A user's gets only what the model wrote, as from any trainer."""
        openings = self.openings or [""] * len(self.samples)
        return [opening + sample.text for opening, sample in zip(openings, self.samples, strict=True)]


def prompt_of(example: Example, sample: Episode | None) -> str | Messages:
    """An environment's `reset` may have given the episode a prompt of its own."""
    return sample.prompt if sample and sample.prompt is not None else example.prompt


@dataclass(frozen=True)
class WrongShape(Verdict):
    """A failure that lies in the function, whatever the reply."""


@dataclass(frozen=True)
class Signature:
    style: Literal["sample", "batch", "group"] = "sample"
    """veRL's for one sample, veRL's for several, or TRL's and ms-swift's."""
    place: str = ""
    is_async: bool = False
    is_class: bool = False
    parameters: Parameters = field(default_factory=Parameters)
    options: Mapping[str, Any] = field(default_factory=dict)
    """Those of `reward_options` that each call gets."""
    taken_options: tuple[str, ...] = ()
    """With those that a constructor got."""

    @property
    def standard_names(self) -> tuple[str, ...]:
        return {"sample": VERL_NAMES, "batch": BATCH_NAMES, "group": GROUP_NAMES}[self.style]


def signature_of(function: Callable[..., Any], setting: str) -> Signature:
    place = place_of(function)
    try:
        kinds = [each.kind for each in inspect.signature(function).parameters.values()]
    except ValueError:
        raise RolloutError(f"The reward {setting} has no signature. Wrap it in a Python function.") from None
    if inspect.Parameter.POSITIONAL_ONLY in kinds:
        raise RolloutError(f"The reward {setting} ({place}) is called by keyword. Take the / out of it.")
    parameters = Parameters.of(function)
    names = parameters.names
    if not {"solution_str", "solution_strs", "completions", "completion_ids", "environments"} & set(names):
        raise RolloutError(
            f"The reward {setting} ({place}) takes ({', '.join(names)}). Give it veRL's parameters, "
            f"({', '.join(VERL_NAMES)}) or ({', '.join(BATCH_NAMES)}), or TRL's and ms-swift's, "
            "(completions, **columns)."
        )
    return Signature(
        style="sample" if "solution_str" in names else "batch" if "solution_strs" in names else "group",
        place=place,
        is_async=any(map(inspect.iscoroutinefunction, (function, type(function).__call__))),
        is_class=not inspect.isroutine(function) and not isinstance(function, partial),
        parameters=parameters,
    )


class Invocation:
    """The keywords of one call, and then its verdicts."""

    def __init__(self, signature: Signature, case: Case, columns: list[str], last_step: int) -> None:
        self._signature = signature
        self._details: list[dict[str, Any]] = [{} for _ in case.samples]
        row = dict.fromkeys(columns) | dict(case.example.row)
        if signature.style == "sample":
            offered = self._for_sample(case, row)
        elif signature.style == "batch":
            offered = self._for_batch(case, row)
        else:
            offered = self._for_group(case, row, last_step)
        self.keywords = signature.parameters.select(offered) | dict(signature.options)

    def verdicts(self, result: Any) -> list[Verdict]:
        if self._signature.style == "sample":
            return [self._verdict(result, {})]
        values = result.tolist() if hasattr(result, "tolist") else result
        count = len(self._details)
        if not isinstance(values, list | tuple) or len(values) != count:
            return [WrongShape(failure=self._returned(result, f"a list of {count} numbers"))] * count
        return [
            Verdict() if value is None else self._verdict(value, details)
            for value, details in zip(values, self._details, strict=True)
        ]

    def _verdict(self, value: Any, details: dict[str, Any]) -> Verdict:
        if isinstance(value, Mapping) and "score" in value:
            details = details | dict(value)
            value = details.pop("score")
        if isinstance(value, Mapping | list | tuple):
            return WrongShape(failure=self._returned(value, "a number or a dict with a 'score'"))
        number = _as_number(value)
        if number is None or abs(number) >= SMALLEST_ABSURD_REWARD:
            return Verdict(failure=self._returned(value, "a finite number"))
        # Plain values only: the driver cannot import a user's classes.
        numbers = {name: _as_number(each) for name, each in details.items()}
        return Verdict(
            number,
            None,
            {str(name): str(details[name]) if each is None else each for name, each in numbers.items()},
        )

    def _returned(self, value: Any, expected: str) -> str:
        return f"returned {reprlib.repr(value)}, not {expected} ({self._signature.place})"

    def _for_sample(self, case: Case, row: dict[str, Any]) -> dict[str, Any]:
        example = case.example
        # Other columns are offered only by name, since veRL's functions pass their keywords on.
        return {name: value for name, value in row.items() if name in self._signature.parameters.names} | {
            "data_source": row.get("data_source"),
            "solution_str": case.samples[0].text,
            "ground_truth": example.answer if example.ground_truth is None else example.ground_truth,
            "extra_info": unflattened(row.get("extra_info", row)) or {},
        }

    def _for_batch(self, case: Case, row: dict[str, Any]) -> dict[str, Any]:
        """In the containers that veRL's batch manager uses."""
        of_one = self._for_sample(case, row)
        if isinstance(of_one["extra_info"], dict):
            of_one["extra_info"] = of_one["extra_info"] | {"rollout_reward_scores": {}}
        lists = {name: [copy.deepcopy(value) for _ in case.samples] for name, value in of_one.items()}
        return {name: values for name, values in lists.items() if name not in VERL_NAMES} | {
            "data_sources": np.fromiter(lists["data_source"], object),
            "solution_strs": [sample.text for sample in case.samples],
            "ground_truths": lists["ground_truth"],
            "extra_infos": np.fromiter(lists["extra_info"], object),
        }

    def _for_group(self, case: Case, row: dict[str, Any], last_step: int) -> dict[str, Any]:
        samples = case.samples
        prompts = [prompt_of(case.example, sample) for sample in samples]
        chats = [as_chat(prompt, None) for prompt in prompts]
        replies = [
            copy.deepcopy(each.messages)
            if each.is_multi_turn
            else [{"role": "assistant", "content": each.text}]
            for each in samples
        ]
        columns = dict.fromkeys(ANSWER_NAMES, case.example.answer) | row
        offered = {name: [copy.deepcopy(value) for _ in samples] for name, value in columns.items()}
        if episodes := [sample for sample in samples if sample.is_multi_turn]:
            offered["environments"] = [SimpleNamespace(**episode.environment_state) for episode in episodes]
        return offered | {
            "prompts": [copy.deepcopy(prompt) for prompt in (chats if case.as_messages else prompts)],
            "completions": replies if case.as_messages else [sample.text for sample in samples],
            "completion_ids": [sample.token_ids for sample in samples],
            "response_token_ids": [[sample.token_ids] for sample in samples],  # a list for each turn
            "messages": [copy.deepcopy(chat + reply) for chat, reply in zip(chats, replies, strict=True)],
            "finish_reason": [sample.finish_reason for sample in samples],
            "is_truncated": [sample.finish_reason == "length" for sample in samples],
            "trainer_state": SimpleNamespace(global_step=case.step, max_steps=last_step),
            "log_metric": lambda name, value: self._log_column(name, [value] * len(samples)),
            "log_extra": self._log_column,
        }

    def _log_column(self, column: str, values: list[Any]) -> None:
        for details, value in zip(self._details, values, strict=True):
            details[column] = value


def _as_number(value: Any) -> float | None:
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return number if math.isfinite(number) else None
