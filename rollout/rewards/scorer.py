"""Runs the reward functions, in a process that can be stopped. It must not import torch."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from rollout.chat.replies import for_default_reader
from rollout.rewards.built_in import AGAINST_ANSWER, well_formed
from rollout.rewards.code import grade_program
from rollout.rewards.code_tests import tests_of
from rollout.rewards.options import Options, options_for
from rollout.rewards.references import Reference, reference_of
from rollout.rewards.signatures import Case, Invocation, Signature, Verdict, signature_of
from rollout.rewards.sources import ALIASES, RewardSource
from rollout.rewards.trial import why_unearnable
from rollout.sandbox.bubblewrap import Limits
from rollout.sandbox.runner import Runner
from rollout.user_code import Parameters, UserCode, describe
from rollout.workers.calls import Failure
from rollout.workers.programs import end_programs_with_this_process


@dataclass(frozen=True)
class AnswerTrial:
    """Its verdict's failure says why no reply could earn the built-in reward."""

    reward: str
    answer: Reference


class Scorer:
    """No method may be async: Ray would then run it off the main thread, where signals do not work."""

    def start(
        self,
        sources: list[RewardSource],
        columns: list[str],
        format_pattern: str,
        timeout_s: float,
        steps: int,
        options: Options,
        code_limits: Limits | None = None,
    ) -> list[Signature]:
        self._sources = sources
        self._columns = columns
        self._format_pattern = format_pattern
        self._timeout_s = timeout_s
        self._steps = steps
        self._loop = asyncio.new_event_loop()  # one for good, since clients bind to the loop they first see
        self._functions: dict[int, Callable[..., Any]] = {}
        self._signatures = [Signature()] * len(sources)
        for index, source in enumerate(sources):
            if source.setting == "math":
                AGAINST_ANSWER["math"]("x + x", "2x")  # its import must not count against a sample's time
            elif source.setting == "code":
                assert code_limits
                self._runner = Runner(code_limits)
                self._runner.require_working()
            elif source.code:
                own_options = options_for(source, sources, options)
                self._functions[index], self._signatures[index] = _load(source.code, own_options)
        return self._signatures

    def run(self, cases: list[Case | AnswerTrial]) -> list[list[Verdict] | Failure]:
        """The cases of an async function wait together."""
        # Called outside the loop, so that a plain function is free to run a loop of its own.
        results = [self._begin(case) for case in cases]
        return [self._loop.run_until_complete(each) if asyncio.isfuture(each) else each for each in results]

    def _begin(self, case: Case | AnswerTrial) -> list[Verdict] | asyncio.Task[list[Verdict] | Failure]:
        if isinstance(case, AnswerTrial):
            return [Verdict(failure=why_unearnable(case.reward, case.answer))]
        source = self._sources[case.reward]
        try:
            if source.setting == "format":
                return [Verdict(well_formed(reply, self._format_pattern)) for reply in case.whole_replies()]
            if source.setting == "code":
                tests = tests_of(case.example)
                return [
                    grade_program(self._runner, reply, tests, case.reply_format)
                    for reply in case.whole_replies()
                ]
            if source.code is None:
                return against_answer(source.setting, case)
            if source.setting in ALIASES:  # ours, though it is called as a user's is
                case = _in_default_format(case)
            signature = self._signatures[case.reward]
            invocation = Invocation(signature, case, self._columns, self._steps)
            result = self._functions[case.reward](**invocation.keywords)
            if inspect.isawaitable(result):
                return self._loop.create_task(_finish(case, invocation, result, self._timeout_s))
            return invocation.verdicts(result)
        except (Exception, SystemExit) as error:
            return _failed(case, f"raised {describe(error)}")


class ScorerProcess(Scorer):
    """One that has a process to itself."""

    def __init__(self) -> None:
        end_programs_with_this_process()


def _load(code: UserCode, options: Options) -> tuple[Callable[..., Any], Signature]:
    found = code.load()
    for_constructor = Parameters.of(found).select(options) if inspect.isclass(found) else {}
    function = code.load(build_classes=True, keywords=for_constructor)
    signature = signature_of(function, code.setting)
    for_calls = signature.parameters.select(options)
    return function, replace(signature, options=for_calls, taken_options=(*(for_constructor | for_calls),))


def _in_default_format(case: Case) -> Case:
    openings = case.openings or [""] * len(case.samples)
    samples = [
        replace(sample, text=for_default_reader(sample.text, case.reply_format, opening))
        for sample, opening in zip(case.samples, openings, strict=True)
    ]
    return replace(case, samples=samples)


def against_answer(reward: str, case: Case) -> list[Verdict]:
    reference = reference_of(case.example)
    grade = AGAINST_ANSWER[reward]
    question = " ".join(str(turn["content"]) for turn in case.example.messages if turn["role"] == "user")
    return [Verdict(grade(reply, reference, case.reply_format, question)) for reply in case.whole_replies()]


async def _finish(
    case: Case, invocation: Invocation, result: Awaitable[Any], timeout_s: float
) -> list[Verdict] | Failure:
    try:
        async with asyncio.timeout(timeout_s) as limit:
            return invocation.verdicts(await result)
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if limit.expired():
            return Failure(f"gave no answer in {timeout_s:g} s (see scoring.timeout_s)")
        return _failed(case, f"raised {describe(error)}")


def _failed(case: Case, failure: str) -> list[Verdict]:
    return [Verdict(failure=failure)] * len(case.samples)
