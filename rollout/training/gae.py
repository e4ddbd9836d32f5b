"""How much better than the critic expected each token turned out."""


def generalised_advantages(values: list[float], reward: float, gamma: float, decay: float) -> list[float]:
    """GAE, where `values[t]` is of the state before token t, and the reward comes with the last token."""
    advantages, advantage, target = [], 0.0, reward
    for value in reversed(values):
        advantage = target - value + gamma * decay * advantage
        advantages.append(advantage)
        target = gamma * value
    return advantages[::-1]
