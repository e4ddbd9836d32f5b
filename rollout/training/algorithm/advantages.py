"""The built-in advantages: how much better than its prompt's others each sample did."""

from collections.abc import Callable

import torch

from rollout.training.algorithm.inputs import AdvantageInputs

STD_EPSILON = 1e-6


def centred(batch: AdvantageInputs) -> torch.Tensor:
    return batch.rewards - batch.group_mean(batch.rewards)


def standardised(batch: AdvantageInputs) -> torch.Tensor:
    return centred(batch) / (batch.group_std(batch.rewards) + STD_EPSILON)


def leave_one_out(batch: AdvantageInputs) -> torch.Tensor:
    """RLOO: the reward minus the mean of the others."""
    size = batch.group_size()
    return centred(batch) * size / (size - 1).clamp(min=1)


def zeros(batch: AdvantageInputs) -> torch.Tensor:
    return torch.zeros_like(batch.rewards)


ADVANTAGES: dict[str, Callable[..., object]] = {
    "standardised": standardised,
    "centred": centred,
    "leave_one_out": leave_one_out,
    "gae": zeros,  # the critic replaces them with its own, for each token
    "none": zeros,
}


def generalised_advantages(
    values: list[float], reward: float, gamma: float, decay: float, penalties: list[float] | None = None
) -> list[float]:
    """GAE, where `values[t]` is of the state before token t, which costs `penalties[t]`.

    The reward comes with the last token.
    """
    advantages, advantage, target = [], 0.0, reward
    for value, penalty in zip(reversed(values), reversed(penalties or [0.0] * len(values)), strict=True):
        advantage = target - penalty - value + gamma * decay * advantage
        advantages.append(advantage)
        target = gamma * value
    return advantages[::-1]
