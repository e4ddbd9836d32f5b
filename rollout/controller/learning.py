"""One RL step's updates, from its scored episodes. It uses only what a user's own loop can."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from rollout.config import AlgorithmConfig
from rollout.errors import RolloutError
from rollout.policy.learner import Learner, Loss
from rollout.training.algorithm.advantages import STD_EPSILON, generalised_advantages
from rollout.training.failures import GradientNotFinite
from rollout.training.sequences import TokenSequence, by_episode

Batch = list[TokenSequence]
LARGEST_USABLE_REWARD = 1e9


def learn(
    policy: Learner, minibatches: list[Batch], rewards: list[float], loss: Loss = None
) -> dict[str, float]:
    """All or nothing. `rewards` has one for each sequence of each minibatch in turn."""
    algorithm, sizes = policy.config.algorithm, [len(batch) for batch in minibatches if batch]
    sequences, network = [each for batch in minibatches for each in batch], "policy"
    metrics: dict[str, float] = {}
    try:
        with policy.transaction():
            sequences = policy.with_frozen_logprobs(sequences)
            if algorithm.has_critic:
                sequences, metrics = with_gae(policy, sequences, rewards, algorithm)
            # The first update's own forward pass still sees the old weights.
            first, later = sequences[: sizes[0]], sequences[sizes[0] :]
            later = _with_old_logprobs(later, policy.logprobs(later))
            logprobs = policy.forward_backward(first, loss, decoupled=True)
            updates = [policy.optim_step()]
            if algorithm.epochs_per_step > 1:
                first = _with_old_logprobs(first, logprobs)
            schedule = _split(first + later, sizes) * algorithm.epochs_per_step
            for batch in schedule[1:]:
                policy.forward_backward(batch, loss)
                updates.append(policy.optim_step())
            network = "critic"
            for batch in schedule if algorithm.has_critic else ():
                policy.forward_backward(batch, "value")
                updates.append(policy.optim_step())
    except GradientNotFinite:
        _blame_a_reward(network, sequences, rewards, algorithm)
        raise
    return metrics | _combined(updates) | {"train/tokens": sum(each.target_count for each in sequences)}


def with_gae(
    policy: Learner, sequences: Batch, rewards: list[float], config: AlgorithmConfig
) -> tuple[Batch, dict[str, float]]:
    """The critic's advantages, standardised over every token of the step."""
    values = [each.numpy() for each in policy.logprobs(sequences, "critic")]
    by_place: dict[int, np.ndarray] = {}
    for episode in by_episode(sequences):
        own_values, order = [values[place] for place in episode], _as_drawn(sequences, episode)
        in_order = np.concatenate(own_values)[order].tolist()
        found = np.empty(len(order))
        found[order] = generalised_advantages(in_order, rewards[episode[0]], config.gamma, config.gae_lambda)
        by_place |= zip(episode, np.split(found, np.cumsum([*map(len, own_values)])[:-1]), strict=True)
    raw = [by_place[place] for place in range(len(sequences))]
    all_values, all_raw = np.concatenate(values, dtype=np.float64), np.concatenate(raw)
    mean, variance = all_raw.mean(), all_raw.var()
    metrics = {"critic/value_mean": float(all_values.mean())}
    if (variance_of_returns := (all_values + all_raw).var()) > STD_EPSILON**2:
        metrics["critic/explained_variance"] = float(1 - variance / variance_of_returns)
    return [
        each.with_columns(
            advantages=(own - mean) / (variance**0.5 + STD_EPSILON), old_values=old, returns=old + own
        )
        for each, own, old in zip(sequences, raw, values, strict=True)
    ], metrics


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
