"""How much better than expected a sample, or a token, turned out."""

from statistics import fmean, stdev

STD_EPSILON = 1e-6


def group_advantages(rewards: list[float], standardise: bool) -> list[float]:
    if min(rewards) == max(rewards):
        return [0.0] * len(rewards)
    mean, scale = fmean(rewards), stdev(rewards) + STD_EPSILON if standardise else 1
    return [(reward - mean) / scale for reward in rewards]


def generalised_advantages(values: list[float], reward: float, gamma: float, decay: float) -> list[float]:
    """GAE, where `values[t]` is of the state before token t, and the reward comes with the last token."""
    advantages, advantage, target = [], 0.0, reward
    for value in reversed(values):
        advantage = target - value + gamma * decay * advantage
        advantages.append(advantage)
        target = gamma * value
    return advantages[::-1]
