"""Hands samples to the scorers as they are generated, and turns the verdicts into one reward each."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from rollout.chat.replies import DEFAULT_FORMAT
from rollout.chat.transcripts import reply_opening
from rollout.config import TrainConfig
from rollout.data.examples import Example
from rollout.episodes.episode import Episode, Score, Verdict
from rollout.errors import RolloutError
from rollout.rewards.built_in import AGAINST_ANSWER, INSTANT, MODELS
from rollout.rewards.calls import RewardCalls
from rollout.rewards.classifier import ClassifierReward
from rollout.rewards.failures import Outage, is_due_to_reply, score_of, settle
from rollout.rewards.hooks import describe_call, require_arguments, try_reward
from rollout.rewards.judge import JudgeReward
from rollout.rewards.model_reward import ModelReward
from rollout.rewards.options import require_all_taken
from rollout.rewards.pool import ScorerPool
from rollout.rewards.references import Reference
from rollout.rewards.reward_models import RewardModels
from rollout.rewards.scored_task import ScoredTask
from rollout.rewards.scorer import AnswerTrial, ScorerProcess, against_answer
from rollout.rewards.signatures import Case, Signature
from rollout.rewards.trial import unearnable_notes, why_too_long, why_unearnable
from rollout.workers.calls import Failure

logger = logging.getLogger(__name__)
TRIAL_SECONDS = 20.0
TRIALS_AT_ONCE = 16


@dataclass(frozen=True)
class Pending:
    """A group that is being scored."""

    origin: str
    sample_count: int
    cases: list[tuple[Case, Future[list[Verdict]] | list[Verdict]]]
    """Each with its verdicts to come, or with those that it got on the spot."""
    model_inputs: dict[int, list[Any]]
    """For each reward that is a model, by its index."""


class RewardsFailed(RolloutError):
    """Too many samples could not be scored."""


@contextmanager
def start_scoring(config: TrainConfig, task: ScoredTask) -> Iterator["Scoring"]:
    """Needs a Ray connection."""
    scoring = config.scoring
    if all(source.setting in (*INSTANT, *MODELS) for source in task.rewards):
        yield Scoring(config, task, None, [Signature()] * len(task.rewards))
    else:
        settings = (
            task.columns,
            scoring.format_pattern,
            scoring.timeout_s,
            config.steps,
            config.reward_options,
            config.code.limits(),
        )
        with closing(ScorerPool(config, ScorerProcess, task.rewards, *settings)) as pool:
            yield Scoring(config, task, pool, pool.start())


class Scoring:
    def __init__(
        self, config: TrainConfig, task: ScoredTask, pool: ScorerPool | None, signatures: list[Signature]
    ) -> None:
        self._config = config.scoring
        self._sources = task.rewards
        self._by_source = task.by_source
        self._chat = task.chat
        self._reply_format = task.chat.reply_format if task.chat else DEFAULT_FORMAT
        self._max_tokens = task.max_tokens
        self._weights = {source.name: source.weight for source in task.rewards}
        self._pool = pool
        self._calls = RewardCalls(pool, signatures) if pool else None
        self._signatures = signatures
        self._as_messages = [False] * len(signatures)
        self._model_rewards: dict[int, ModelReward[Any]] = {}
        self.models: RewardModels | None = None
        """Set by whoever starts them, which is after the checks here."""
        self.notes: list[str] = [task.by_source.note] if task.by_source.note else []
        """How each of the user's functions and models will be called, and which rows no reply could earn."""
        require_all_taken(
            task.rewards, [signature.taken_options for signature in signatures], config.reward_options
        )
        graded: dict[str, list[Example]] = {}
        for index, (source, signature) in enumerate(zip(task.rewards, signatures, strict=True)):
            own_rows = task.scored_by(source.name)
            if not (examples := [problem.example for problem in own_rows.train + own_rows.val]):
                continue
            if source.setting in AGAINST_ANSWER:
                graded[source.setting] = examples
            if source.setting in MODELS:
                is_judge = source.setting == "judge"
                model = JudgeReward(config.judge) if is_judge else ClassifierReward(config.classifier)
                model.require_readable(examples)
                self._model_rewards[index] = model
                self.notes.append(model.note)
            elif self._calls and source.code:
                require_arguments(source.setting, signature, own_rows)
                trial = partial(self._calls.try_answer, index, examples[0])
                self._as_messages[index] = try_reward(source.setting, signature, examples[0], config, trial)
                self.notes.append(describe_call(source.setting, signature, self._as_messages[index]))
            elif self._calls and source.setting not in INSTANT:
                self._calls.try_answer(index, examples[0])  # so that a good reply is known
        for reward, examples in graded.items():
            self.notes += unearnable_notes(reward, examples, partial(self._try_answers, reward))

    @property
    def needs_devices(self) -> bool:
        """Whether the policy's engines must sleep during `finish`."""
        return bool(self._model_rewards)

    def begin(self, example: Example, samples: list[Episode], step: int) -> Pending:
        """It waits for no scorer. Instant rewards are given here, while other groups are still drawn."""
        openings = [self._opening(example, sample) for sample in samples]
        slim = [sample.for_rewards() for sample in samples]
        singly = [slice(place, place + 1) for place in range(len(samples))]
        case_of = partial(Case, reply_format=self._reply_format)
        applies = [self._by_source.applies(source.name, example) for source in self._sources]
        cases = [
            case_of(index, example, slim[part], step, self._as_messages[index], openings[part])
            for index, signature in enumerate(self._signatures)
            for part in (singly if signature.style == "sample" else [slice(None)])
            if samples and applies[index] and index not in self._model_rewards
        ]
        submitted = [(case, self._submit(case)) for case in cases]
        model_inputs = {
            index: model.inputs(case_of(index, example, slim, step, openings=openings))
            if applies[index]
            else []
            for index, model in self._model_rewards.items()
        }
        return Pending(example.origin, len(samples), submitted, model_inputs)

    def finish(self, groups: list[Pending], while_waiting: Callable[[], None]) -> list[list[Score]]:
        if not self._sources:
            return [[Score(0.0, {}) for _ in range(group.sample_count)] for group in groups]
        total, policy = sum(group.sample_count for group in groups), self._config.on_failure
        scores: list[list[Score]] = []
        failures: list[str] = []
        unexplained: list[str] = []
        from_models = {index: self._ask_model(index, groups) for index in self._model_rewards}
        for place, group in enumerate(groups):
            columns: list[list[Verdict]] = [[] for _ in self._sources]
            for index, verdicts in from_models.items():
                columns[index] = verdicts[place]
            for case, verdicts_or_future in group.cases:
                columns[case.reward] += _awaited(verdicts_or_future, while_waiting)
            columns = [column or [Verdict()] * group.sample_count for column in columns]  # for other rows
            named = (dict(zip(self._weights, row, strict=True)) for row in zip(*columns, strict=True))
            scores.append([score_of(verdicts, self._weights) for verdicts in named])
            for score in (score for score in scores[-1] if score.failure):
                failures.append(f"{group.origin}: {score.failure}")
                if policy in ("skip", "stop") or not is_due_to_reply(score):
                    unexplained.append(failures[-1])
            self._stop_if_too_many(unexplained, total)
        scores = settle(scores, self._weights, policy)
        left_out = sum(score.reward is None for group in scores for score in group)
        if left_out == total > 0:
            raise _too_many(failures, total)
        if failures:
            earned = "0, or their group's lowest reward" if isinstance(policy, str) else f"{policy:g}"
            logger.warning(
                "%d of %d samples could not be scored: %d earn %s, and %d are not trained on. "
                "The first is from %s.",
                *(len(failures), total, len(failures) - left_out, earned, left_out, failures[0]),
            )
        return scores

    def _ask_model(self, index: int, groups: list[Pending]) -> list[list[Verdict]]:
        assert self.models is not None
        return self._model_rewards[index].verdicts(
            self.models, [group.model_inputs[index] for group in groups]
        )

    def _opening(self, example: Example, episode: Episode) -> str:
        """What the prompt or the template wrote of the last turn, which is the one that is graded."""
        seen = episode.context()
        opened = self._chat.opened_thought(seen) if seen and self._chat else ""
        return reply_opening(example.prompt, episode.turn_start == 0 and not episode.is_agent, opened)

    def _try_answers(self, reward: str, answers: list[Reference]) -> dict[Reference, str | None]:
        if self._pool is None or reward in INSTANT:
            return {answer: self._try_here(reward, answer) for answer in answers}
        reasons: dict[Reference, str | None] = {}
        deadline = time.monotonic() + TRIAL_SECONDS
        for first in range(0, len(answers), TRIALS_AT_ONCE):
            batch = answers[first : first + TRIALS_AT_ONCE]
            futures = [self._pool.submit(AnswerTrial(reward, answer)) for answer in batch]
            for answer, future in zip(batch, futures, strict=True):
                result = future.result()
                reasons[answer] = (
                    f"its scorer {result.reason}" if isinstance(result, Failure) else result[0].failure
                )
            if time.monotonic() > deadline:
                break
        return reasons

    def _try_here(self, reward: str, answer: Reference) -> str | None:
        reason, chat = why_unearnable(reward, answer), self._chat
        if reason is None and reward == "exact" and chat:
            return why_too_long(answer, lambda text: len(chat.tokenize(text)), self._max_tokens)
        return reason

    def _submit(self, case: Case) -> Future[list[Verdict]] | list[Verdict]:
        setting = self._sources[case.reward].setting
        if setting == "environment":
            return [_environments_verdict(episode) for episode in case.samples]
        if self._calls is None or setting in INSTANT:
            return against_answer(setting, case)
        return self._calls.submit(case)

    def _stop_if_too_many(self, failures: list[str], total: int) -> None:
        if failures and self._config.on_failure == "stop":
            raise RewardsFailed(f"{failures[0]}. The run stops, as scoring.on_failure=stop.")
        if len(failures) > self._config.max_failed_fraction * total:
            raise _too_many(failures, total)


def _awaited(
    verdicts: Future[list[Verdict]] | list[Verdict], while_waiting: Callable[[], None]
) -> list[Verdict]:
    if not isinstance(verdicts, Future):
        return verdicts
    while not wait([verdicts], timeout=0.2).done:
        while_waiting()
    return verdicts.result()


def _environments_verdict(episode: Episode) -> Verdict:
    if not episode.failure:
        return Verdict(episode.environment_reward)
    # One with no tokens failed before the model had written anything.
    return Verdict(failure=episode.failure) if episode.token_ids else Outage(failure=episode.failure)


def _too_many(failures: list[str], total: int) -> RewardsFailed:
    return RewardsFailed(
        f"At least {len(failures)} of {total} samples could not be scored, which is too many "
        f"(see scoring.max_failed_fraction). The first is from {failures[0]}."
    )
