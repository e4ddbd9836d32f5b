"""From a step's scored groups to each trainer's minibatches. It runs once, before anything is sharded."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, stdev

from rollout.balance import balance
from rollout.config import AlgorithmConfig
from rollout.trajectory import Share, Trajectory

STD_EPSILON = 1e-6


def plan_step(
    groups: Sequence[list[Trajectory]], config: AlgorithmConfig, workers: int, weight_version: int
) -> list[Share]:
    """The minibatches are fixed first, so that they do not depend on the number of workers."""
    groups = [with_advantages(group, place, config) for place, group in enumerate(groups)]
    shares = [Share([], weight_version) for _ in range(workers)]
    group_counts = [0] * workers
    for update in range(config.updates_per_step):
        members = groups[update :: config.updates_per_step]
        parts = balance([_token_count(group) for group in members], [0] * workers)
        # A small minibatch leaves the last parts empty. They go to the workers that already have most.
        for worker, part in zip(sorted(range(workers), key=group_counts.__getitem__), parts, strict=True):
            shares[worker].minibatches.append([trajectory for index in part for trajectory in members[index]])
            group_counts[worker] += len(part)
    return shares


def with_advantages(group: list[Trajectory], place: int, config: AlgorithmConfig) -> list[Trajectory]:
    """A critic replaces them with its own, for each token. Rows stay behind, as some are large."""
    rewards = [trajectory.reward for trajectory in group]
    advantages = group_advantages(rewards, standardise=config.advantage == "standardised")
    return [
        replace(trajectory, advantage=advantage, group=place, row={})
        for trajectory, advantage in zip(group, advantages, strict=True)
    ]


def group_advantages(rewards: list[float], standardise: bool) -> list[float]:
    if min(rewards) == max(rewards):
        return [0.0] * len(rewards)
    mean, scale = fmean(rewards), stdev(rewards) + STD_EPSILON if standardise else 1
    return [(reward - mean) / scale for reward in rewards]


def has_signal(group: list[Trajectory]) -> bool:
    return len({trajectory.reward for trajectory in group}) > 1


def _token_count(group: list[Trajectory]) -> int:
    return sum(len(trajectory.prompt_ids) + len(trajectory.tokens) for trajectory in group)
