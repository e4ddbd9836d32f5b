"""From a step's scored groups to its minibatches. They do not depend on the number of workers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

import torch

from rollout.config import AlgorithmConfig
from rollout.episodes.episode import Episode, Score
from rollout.training.algorithm.hooks import Hook
from rollout.training.algorithm.inputs import AdvantageInputs
from rollout.training.sequences import TokenSequence

Groups = Sequence[list[Episode]]


def plan_step(
    groups: Groups,
    config: AlgorithmConfig,
    step: int,
    advantage: Hook | None = None,
    on_advantage: Callable[[Episode, float], None] = lambda episode, advantage: None,
    penalise: Callable[[Groups], tuple[Groups, dict[str, float]]] = lambda groups: (groups, {}),
) -> tuple[list[list[TokenSequence]], list[float], dict[str, float]]:
    """A minibatch for each update, the reward of each of their sequences in turn, and metrics.

    `on_advantage` is told of each episode that is trained on. `penalise` lowers rewards, and has metrics.
    """
    shaped, metrics = penalise(groups)
    if config.overlong_buffer:
        shaped, metrics["reward/overlong_penalty"] = _with_overlong_penalty(shaped, config)
    advantages, own_metrics = group_advantages(shaped, config, step, advantage)
    minibatches: list[list[TokenSequence]] = [[] for _ in range(config.updates_per_step)]
    rewards: list[float] = []
    for update, minibatch in enumerate(minibatches):
        for place in range(update, len(groups), len(minibatches)):
            for given, episode, own in zip(groups[place], shaped[place], advantages[place], strict=True):
                if config.mask_truncated and episode.is_truncated:
                    continue
                on_advantage(given, own)
                sequences = episode.sequences
                if len(sequences) > 1:
                    sequences = [replace(sequence, episode=len(rewards)) for sequence in sequences]
                minibatch += [sequence.with_columns(advantages=own) for sequence in sequences]
                rewards += [episode.reward] * len(sequences)
    return minibatches, rewards, metrics | own_metrics


def group_advantages(
    groups: Groups, config: AlgorithmConfig, step: int, advantage: Hook | None = None
) -> tuple[list[list[float]], dict[str, float]]:
    episodes = [episode for group in groups for episode in group]
    if not episodes:
        return [[] for _ in groups], {}
    scores = [_score(episode) for episode in episodes]
    names = dict.fromkeys(name for score in scores for name in score.verdicts)
    inputs = AdvantageInputs(
        rewards=_column([score.reward for score in scores]),
        named_rewards={name: _column([score.value_of(name) for score in scores]) for name in names},
        lengths=torch.tensor([episode.drawn_count for episode in episodes]),
        truncated=torch.tensor([episode.is_truncated for episode in episodes]),
        group_sizes=[len(group) for group in groups if group],
        step=step,
        config=config,
        rows=[dict(episode.row) for episode in episodes],  # a change in place must not reach the data
        texts=[episode.text for episode in episodes],
    )
    advantages, metrics = (advantage or Hook("advantage", config))(inputs)
    remaining = iter(advantages.tolist())
    means = {name: values.double().mean().item() for name, values in metrics.items()}
    return [[next(remaining) for _ in group] for group in groups], means


def distinct_rewards(group: list[Episode], name: str | None) -> int:
    return len({_score(episode).value_of(name) for episode in group} - {None})


def _with_overlong_penalty(groups: Groups, config: AlgorithmConfig) -> tuple[Groups, float]:
    """DAPO's soft punishment, and its mean."""
    penalties = []

    def penalised(episode: Episode) -> Episode:
        penalties.append(config.overlong_penalty * max(0, 1 - episode.spare_tokens / config.overlong_buffer))
        return episode.with_score(replace(_score(episode), reward=episode.reward - penalties[-1]))

    shaped = [[penalised(episode) for episode in group] for group in groups]
    return shaped, fmean(penalties or [0])


def _score(episode: Episode) -> Score:
    assert episode.score is not None
    return episode.score


def _column(values: list[float | None]) -> torch.Tensor:
    return torch.tensor([math.nan if value is None else value for value in values], dtype=torch.float64)
