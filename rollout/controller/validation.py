"""Measures the present weights on the held-out prompts."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from rollout.config import TrainConfig
from rollout.controller.metrics import record
from rollout.controller.open_groups import EpisodeGroup
from rollout.controller.sampler import Sampler
from rollout.controller.task import Task
from rollout.engine.requests import derive_key
from rollout.episodes.episode import Verdict
from rollout.rewards.failures import count_every_sample
from rollout.rewards.passes import PassRule
from rollout.tracking.tracker import Tracker
from rollout.types import SamplingParams

logger = logging.getLogger(__name__)


def validate(
    config: TrainConfig,
    task: Task,
    sampler: Sampler,
    tracker: Tracker,
    step: int,
    on_progress: Callable[[int], None] = lambda groups: None,
) -> list[EpisodeGroup]:
    groups = sampler.sample(task.val, _seeded_params(config, task), "validate", on_progress)
    groups = with_every_sample_counted(groups, task)
    if task.pass_rule and task.pass_rule.threshold == 1 and config.validation.n > 1:
        _warn_of_larger_rewards(groups, task.pass_rule)
    record(tracker, groups, "val", step, config.samples.prompts, task.pass_rule)
    return groups


def with_every_sample_counted(groups: list[EpisodeGroup], task: Task) -> list[EpisodeGroup]:
    weights = {source.name: source.weight for source in task.rewards}
    scores = count_every_sample([[each.score for each in group.episodes] for group in groups], weights)
    counted = []
    for group, own in zip(groups, scores, strict=True):
        # A sample that ended in an error counts as 0, but only for the rewards that its row gets.
        example = group.problem.example
        left_out = {name: Verdict() for name in weights if not task.by_source.applies(name, example)}
        own = [replace(score, verdicts=score.verdicts | left_out) for score in own]
        pairs = zip(group.episodes, own, strict=True)
        counted.append(replace(group, episodes=[each.with_score(score) for each, score in pairs]))
    return counted


def describe_validation(config: TrainConfig, task: Task) -> str:
    params = config.validation.params(config.sampling)
    samples = "one sample" if params.n == 1 else f"{params.n} samples"
    manner = f"at temperature {params.temperature:g} and top_p {params.top_p:g}"
    rule = task.pass_rule or "For pass@1, name the reward for a right answer in validation.pass_rewards"
    return (
        f"Validation draws {samples} of up to {params.max_tokens} tokens for each prompt, "
        f"{manner if params.temperature else 'greedily'}. {rule}."
    )


def _seeded_params(config: TrainConfig, task: Task) -> list[SamplingParams]:
    """By the row's place in its set alone, so that `rollout eval` on a checkpoint draws as its step did."""
    params, seeded = config.validation.params(config.sampling), []
    places: Counter[str] = Counter()
    for problem in task.val:
        name = problem.dataset or ""
        seeded.append(replace(params, seed=derive_key(config.seed, "val", name, places[name])))
        places[name] += 1
    return seeded


def _warn_of_larger_rewards(groups: Sequence[EpisodeGroup], rule: PassRule) -> None:
    scores = (episode.score for group in groups for episode in group.episodes)
    largest = max((value for score in scores for value in rule.values(score)), default=0)
    if largest > 1:
        logger.warning(
            "%s, and one got %g. If a right answer earns more than 1, set validation.pass_threshold.",
            rule,
            largest,
        )
