"""Calls the rewards in the scorers, and finds out whether a call that failed did so because of a reply."""

import math
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from rollout.data.examples import Example
from rollout.episodes.episode import Episode, Verdict
from rollout.rewards.failures import BadReply, Outage
from rollout.rewards.pool import ScorerPool
from rollout.rewards.signatures import Case, Signature
from rollout.workers.calls import Failure

INQUIRIES_AT_ONCE = 64


class RewardCalls:
    def __init__(self, pool: ScorerPool, signatures: Sequence[Signature]) -> None:
        self._pool = pool
        self._signatures = signatures
        self._inquiries = ThreadPoolExecutor(INQUIRIES_AT_ONCE)
        self._best: dict[int, tuple[float, Case]] = {}
        """Each reward's best-paid call. A poor reply may be turned away before the part that can break."""
        self._pays_answers: set[int] = set()

    def try_answer(self, reward: int, example: Example, as_messages: bool = False) -> Verdict:
        """At the start, with the row's answer as the reply."""
        case = self._with_answer(Case(reward, example, [], 0, as_messages))
        [[verdict, *_]] = self._call([case])
        if example.answer is not None and (verdict.value or 0) > 0:
            self._pays_answers.add(reward)
        return verdict

    def submit(self, case: Case) -> Future[list[Verdict]]:
        outcome: Future[list[Verdict]] = Future()

        def finish(call: Future[Any]) -> None:
            try:
                outcome.set_result(self._inquire(case, self._verdicts(case, call)))
            except Exception as error:  # whoever waits must hear of it
                outcome.set_exception(error)

        self._submit(case).add_done_callback(lambda call: self._inquiries.submit(finish, call))
        return outcome

    def _inquire(self, case: Case, verdicts: list[Verdict]) -> list[Verdict]:
        if not all(verdict.failure for verdict in verdicts):
            return _blamed_on_replies(verdicts)
        good = self._known_good(case)
        if any(all(verdict.failure for verdict in each) for each in self._call(good)):
            return [Outage(failure=verdict.failure) for verdict in verdicts]
        # Once more, as the trouble may have passed. One by one, so that a reply costs its neighbours nothing.
        places = range(len(case.samples))
        verdicts = [verdict for [verdict] in self._call([_part(case, [place]) for place in places])]
        sound = [place for place in places if not verdicts[place].failure]
        if len(sound) > 1:  # a reward may compare them
            [together] = self._call([_part(case, sound)])
            for place, verdict in zip(sound, together, strict=True):
                if not verdict.failure:
                    verdicts[place] = verdict
        return _blamed_on_replies(verdicts) if good or sound else verdicts

    def _known_good(self, case: Case) -> list[Case]:
        good = [self._with_answer(case)] if case.reward in self._pays_answers and case.example.answer else []
        if case.reward in self._best:
            good.append(replace(self._best[case.reward][1], step=case.step))
        return good

    def _with_answer(self, case: Case) -> Case:
        sample = Episode(token_ids=[0], text=case.example.answer or "0", ending="finished")
        count = 1 if self._signatures[case.reward].style == "sample" else 2
        return Case(case.reward, case.example, [sample] * count, case.step, case.as_messages)

    def _call(self, cases: list[Case]) -> list[list[Verdict]]:
        """Ahead of the queue, so that they meet the reward in the state in which it has just failed."""
        calls = [self._submit(case, is_urgent=True) for case in cases]
        return [self._verdicts(case, call) for case, call in zip(cases, calls, strict=True)]

    def _submit(self, case: Case, is_urgent: bool = False) -> Future[Any]:
        batch_key = case.reward if self._signatures[case.reward].is_async else None
        return self._pool.submit(case, batch_key, is_urgent)

    def _verdicts(self, case: Case, call: Future[Any]) -> list[Verdict]:
        result = call.result()
        if isinstance(result, Failure):
            place = self._signatures[case.reward].place
            failure = f"{result.reason} ({place})" if place else result.reason
            return [Verdict(failure=failure)] * len(case.samples)
        values = [verdict.value for verdict in result if verdict.value is not None]
        if values and max(values) >= self._best.get(case.reward, (-math.inf,))[0]:
            self._best[case.reward] = max(values), case
        return result


def _part(case: Case, places: list[int]) -> Case:
    samples, openings = [case.samples[place] for place in places], [case.openings[place] for place in places]
    return replace(case, samples=samples, openings=openings)


def _blamed_on_replies(verdicts: list[Verdict]) -> list[Verdict]:
    return [BadReply(failure=verdict.failure) if verdict.failure else verdict for verdict in verdicts]
