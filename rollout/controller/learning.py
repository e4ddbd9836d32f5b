"""One RL step's updates, from its scored episodes. It uses only what a user's own loop can."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np
import torch

from rollout.config import AlgorithmConfig
from rollout.episodes.episode import Episode
from rollout.errors import RolloutError
from rollout.policy.learner import Learner, Loss
from rollout.training.algorithm.advantages import STD_EPSILON, generalised_advantages
from rollout.training.algorithm.losses import LOSSES
from rollout.training.algorithm.objective import kl_estimates
from rollout.training.failures import GradientNotFinite
from rollout.training.sequences import TokenSequence, by_episode

Batch = list[TokenSequence]
LARGEST_USABLE_REWARD = 1e9
IDLE_EPISODES_CHECKED = 32  # in each update
KL_PENALTY = "reward/kl_penalty"


def learn(
    policy: Learner, minibatches: list[Batch], rewards: list[float], loss: Loss = None
) -> dict[str, float]:
    """All or nothing. `rewards` has one for each sequence of each minibatch in turn."""
    algorithm, given = policy.config.algorithm, [each for batch in minibatches for each in batch]
    if (loss or algorithm.loss) in LOSSES and not (algorithm.has_other_terms or algorithm.has_critic):
        minibatches = [_with_few_idle_episodes(batch, algorithm) for batch in minibatches]
    sizes = [len(batch) for batch in minibatches if batch]
    sequences, network = [each for batch in minibatches for each in batch], "policy"
    metrics: dict[str, float] = {}
    try:
        with policy.transaction():
            sequences = policy.with_frozen_logprobs(sequences)
            is_warm_up = policy.version < algorithm.critic_warmup_steps
            # The first update's own forward pass still sees the old weights. But GAE may need them before
            # that, and in the critic's warm-up the guard has no other pass.
            needs_all = is_warm_up or (algorithm.has_critic and algorithm.kl_in == "reward")
            later = slice(0 if needs_all else sizes[0], None)
            sequences[later] = _with_old_logprobs(sequences[later], policy.logprobs(sequences[later]))
            if algorithm.has_critic:
                sequences, metrics = with_gae(policy, sequences, rewards, algorithm)
            batches = _split(sequences, sizes)
            updates = [] if is_warm_up else _update_policy(policy, batches, loss)
            network = "critic"
            for batch in batches * algorithm.epochs_per_step if algorithm.has_critic else ():
                policy.forward_backward(batch, "value")
                updates.append(policy.optim_step())
    except GradientNotFinite:
        _blame_a_reward(network, given, rewards, algorithm)
        raise
    return metrics | _combined(updates) | {"train/tokens": sum(each.target_count for each in given)}


def with_kl_penalty(
    policy: Learner, groups: Sequence[list[Episode]]
) -> tuple[list[list[Episode]], dict[str, float]]:
    """Takes the penalties of an episode's tokens off its reward, for an advantage without a critic."""
    episodes = [episode for group in groups for episode in group]
    sequences = policy.with_frozen_logprobs(each for episode in episodes for each in episode.sequences)
    scored = zip(sequences, policy.logprobs(sequences), strict=True)
    penalties = []

    def penalised(episode: Episode) -> Episode:
        assert episode.score is not None
        own = [next(scored) for _ in episode.sequences]
        by_token = (_kl_penalties(each, logprobs.numpy(), policy.config.algorithm) for each, logprobs in own)
        penalties.append(sum(float(each.sum()) for each in by_token))
        score = replace(episode.score, reward=episode.reward - penalties[-1])
        # They now hold the reference's log-probs, which so take no second pass.
        return episode.with_score(score).with_sequences([each for each, _ in own])

    shaped = [[penalised(episode) for episode in group] for group in groups]
    return shaped, {KL_PENALTY: fmean(penalties or [0])}


def with_gae(
    policy: Learner, sequences: Batch, rewards: list[float], config: AlgorithmConfig
) -> tuple[Batch, dict[str, float]]:
    """The critic's advantages, standardised over every token of the step."""
    values = [each.numpy() for each in policy.logprobs(sequences, "critic")]
    penalties = [_kl_penalties(each, each.old_logprobs, config) for each in sequences]
    episodes = by_episode(sequences)
    by_place: dict[int, np.ndarray] = {}
    for episode in episodes:
        own_values, order = [values[place] for place in episode], _as_drawn(sequences, episode)
        found = np.empty(len(order))
        found[order] = generalised_advantages(
            np.concatenate(own_values)[order].tolist(),
            rewards[episode[0]],
            config.gamma,
            config.gae_lambda,
            np.concatenate([penalties[place] for place in episode])[order].tolist(),
        )
        by_place |= zip(episode, np.split(found, np.cumsum([*map(len, own_values)])[:-1]), strict=True)
    raw = [by_place[place] for place in range(len(sequences))]
    all_values, all_raw = np.concatenate(values, dtype=np.float64), np.concatenate(raw)
    mean, variance = all_raw.mean(), all_raw.var()
    metrics = {"critic/value_mean": float(all_values.mean())}
    if config.kl_in == "reward":
        metrics[KL_PENALTY] = float(np.concatenate(penalties).sum()) / len(episodes)
    if (variance_of_returns := (all_values + all_raw).var()) > STD_EPSILON**2:
        metrics["critic/explained_variance"] = float(1 - variance / variance_of_returns)
    return [
        each.with_columns(
            advantages=(own - mean) / (variance**0.5 + STD_EPSILON), old_values=old, returns=old + own
        )
        for each, own, old in zip(sequences, raw, values, strict=True)
    ], metrics


def _with_few_idle_episodes(batch: Batch, config: AlgorithmConfig) -> Batch:
    """An episode whose advantage is zero has no gradient, and needs no pass.

    A few stay for the guard, and count for all of them in the loss's average and in the metrics.
    """
    idle = [own for own in by_episode(batch) if all(_is_idle(batch[place]) for place in own)]
    if len(idle) <= IDLE_EPISODES_CHECKED:
        return batch
    checked = [idle[number * len(idle) // IDLE_EPISODES_CHECKED] for number in range(IDLE_EPISODES_CHECKED)]
    idle_places, checked_places = ({place for own in part for place in own} for part in (idle, checked))

    def tokens(places: set[int]) -> int:
        return sum(batch[place].target_count for place in places)

    by_tokens = config.average == "tokens"
    multiplicity = tokens(idle_places) / tokens(checked_places) if by_tokens else len(idle) / len(checked)
    return [
        replace(each, multiplicity=multiplicity) if place in checked_places else each
        for place, each in enumerate(batch)
        if place in checked_places or place not in idle_places
    ]


def _is_idle(sequence: TokenSequence) -> bool:
    """One without targets is not counted in any average, so it cannot stand for others."""
    return sequence.target_count > 0 and sequence.advantages is not None and not sequence.advantages.any()


def _update_policy(policy: Learner, batches: list[Batch], loss: Loss) -> list[dict[str, float]]:
    """Only the first batch may lack its old log-probs."""
    first, *later = batches
    logprobs = policy.forward_backward(first, loss, decoupled=True)
    updates = [policy.optim_step()]
    if more_epochs := policy.config.algorithm.epochs_per_step - 1:
        later += [_with_old_logprobs(first, logprobs), *later] * more_epochs
    for batch in later:
        policy.forward_backward(batch, loss)
        updates.append(policy.optim_step())
    return updates


def _kl_penalties(sequence: TokenSequence, logprobs: np.ndarray, config: AlgorithmConfig) -> np.ndarray:
    """What each target takes off the reward. `logprobs` are the policy's, before the step."""
    if config.kl_in != "reward":
        return np.zeros(sequence.target_count)
    kl = kl_estimates(torch.tensor(logprobs), torch.tensor(sequence.reference_logprobs), config.kl_estimator)
    return config.kl_coef * kl.double().numpy()


def _as_drawn(sequences: Batch, episode: list[int]) -> np.ndarray:
    """The order of an episode's targets. An agent may go back and forth between its sequences."""
    if len(episode) == 1:
        return np.arange(sequences[episode[0]].target_count)
    return np.concatenate([sequences[place].call_numbers for place in episode]).argsort(kind="stable")


def _with_old_logprobs(sequences: Batch, logprobs: Sequence) -> Batch:
    return [
        each.with_columns(old_logprobs=own.numpy()) for each, own in zip(sequences, logprobs, strict=True)
    ]


def _split(sequences: Batch, sizes: list[int]) -> list[Batch]:
    ends = np.cumsum(sizes).tolist()
    return [sequences[end - size : end] for size, end in zip(sizes, ends, strict=True)]


def _combined(updates: list[dict[str, float]]) -> dict[str, float]:
    """Most are means over the tokens of all updates."""
    by_name: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
    for update in updates:
        tokens = update.pop("train/tokens", None) or update.pop("critic/tokens")
        for name, value in update.items():
            by_name[name].append((value, tokens))
    combined = {}
    for name, pairs in by_name.items():
        values, tokens_of_each = zip(*pairs, strict=True)
        if name == "mismatch/routing_fraction":  # of the weights before the step
            combined[name] = values[0]
        elif name in ("train/grad_norm", "critic/grad_norm"):
            combined[name] = max(values)
        elif name in ("train/loss", "critic/loss"):
            combined[name] = sum(values) / len(values)
        elif len(set(values)) == 1 or name in ("train/loss_scale", "critic/loss_scale"):
            combined[name] = values[-1]
        else:
            combined[name] = float(np.average(values, weights=tokens_of_each))
    return combined


def _blame_a_reward(network: str, sequences: Batch, rewards: list[float], config: AlgorithmConfig) -> None:
    reward, sequence = max(zip(rewards, sequences, strict=True), key=lambda pair: abs(pair[0]))
    # Standardised advantages are the same at any scale of the rewards.
    if abs(reward) > LARGEST_USABLE_REWARD and config.advantage != "standardised":
        source = f", for {sequence.origin}" if sequence.origin else ""
        raise RolloutError(
            f"{GradientNotFinite.summary(network)} The cause is a reward of {reward:g}{source}. "
            "Bound what the reward function returns."
        ) from None
