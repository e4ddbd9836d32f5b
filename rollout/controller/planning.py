"""From a step's scored groups to each trainer's minibatches. It runs once, before anything is sharded."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import torch

from rollout.config import AlgorithmConfig, TrainConfig
from rollout.episodes.trajectory import Score, Share, Trajectory
from rollout.training.algorithm.hooks import Hook
from rollout.training.algorithm.inputs import AdvantageInputs
from rollout.workers.balance import balance

Groups = Sequence[list[Trajectory]]


def plan_step(
    groups: Groups, config: TrainConfig, weight_version: int, advantage: Hook | None = None
) -> tuple[list[Share], dict[str, float]]:
    algorithm, metrics = config.algorithm, {}
    if algorithm.overlong_buffer:
        groups, metrics["reward/overlong_penalty"] = _with_overlong_penalty(groups, algorithm)
    groups, own_metrics = with_advantages(groups, algorithm, weight_version + 1, advantage)
    if algorithm.mask_truncated:
        groups = [[trajectory for trajectory in group if trajectory.ending != "length"] for group in groups]
    return deal_out(groups, algorithm.updates_per_step, config.workers, weight_version), metrics | own_metrics


def deal_out(groups: Groups, updates: int, workers: int, weight_version: int) -> list[Share]:
    """The minibatches are fixed first, so that they do not depend on the number of workers."""
    shares = [Share([], weight_version) for _ in range(workers)]
    group_counts = [0] * workers
    for update in range(updates):
        # Rows stay behind, as some are large.
        members = [[replace(trajectory, row={}) for trajectory in group] for group in groups[update::updates]]
        parts = balance([_token_count(group) for group in members], [0] * workers)
        # A small minibatch leaves the last parts empty. They go to the workers that already have most.
        for worker, part in zip(sorted(range(workers), key=group_counts.__getitem__), parts, strict=True):
            shares[worker].minibatches.append([trajectory for index in part for trajectory in members[index]])
            group_counts[worker] += len(part)
    return shares


def with_advantages(
    groups: Groups, config: AlgorithmConfig, step: int, advantage: Hook | None = None
) -> tuple[Groups, dict[str, float]]:
    trajectories = [trajectory for group in groups for trajectory in group]
    if not trajectories:
        return groups, {}
    scores = [_score(trajectory) for trajectory in trajectories]
    names = dict.fromkeys(name for score in scores for name in score.verdicts)
    inputs = AdvantageInputs(
        rewards=_column([score.reward for score in scores]),
        named_rewards={name: _column([named_reward(score, name) for score in scores]) for name in names},
        lengths=torch.tensor([int(trajectory.tokens["loss_mask"].sum()) for trajectory in trajectories]),
        truncated=torch.tensor([trajectory.ending == "length" for trajectory in trajectories]),
        group_sizes=[len(group) for group in groups if group],
        step=step,
        config=config,
    )
    advantages, metrics = (advantage or Hook("advantage", config))(inputs)
    remaining = iter(advantages.tolist())
    return [
        [replace(trajectory, advantage=next(remaining), group=place) for trajectory in group]
        for place, group in enumerate(groups)
    ], {name: values.double().mean().item() for name, values in metrics.items()}


def named_reward(score: Score, name: str | None) -> float | None:
    """The total, the reward NAME, or NAME/KEY of the dict that it returned."""
    if name is None:
        return score.reward
    reward, _, key = name.partition("/")
    if (verdict := score.verdicts.get(reward)) is None:
        return None
    value = verdict.details.get(key) if key else verdict.value
    return value if isinstance(value, float | int) else None


def distinct_rewards(group: list[Trajectory], name: str | None) -> int:
    return len({named_reward(_score(trajectory), name) for trajectory in group} - {None})


def _with_overlong_penalty(groups: Groups, config: AlgorithmConfig) -> tuple[Groups, float]:
    """DAPO's soft punishment, and its mean."""
    penalties = []

    def penalised(trajectory: Trajectory) -> Trajectory:
        room = 0 if trajectory.ending == "length" else trajectory.max_tokens - len(trajectory.tokens)
        penalties.append(config.overlong_penalty * max(0, 1 - room / config.overlong_buffer))
        return replace(
            trajectory, score=replace(_score(trajectory), reward=trajectory.reward - penalties[-1])
        )

    shaped = [[penalised(trajectory) for trajectory in group] for group in groups]
    return shaped, fmean(penalties or [0])


def _score(trajectory: Trajectory) -> Score:
    assert trajectory.score is not None
    return trajectory.score


def _column(values: list[float | None]) -> torch.Tensor:
    return torch.tensor([math.nan if value is None else value for value in values], dtype=torch.float64)


def _token_count(group: list[Trajectory]) -> int:
    return sum(len(trajectory.prompt_ids) + len(trajectory.tokens) for trajectory in group)
