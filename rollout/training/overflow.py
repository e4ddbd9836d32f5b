"""Says why a gradient was not finite, or an update diverged."""

import torch

from rollout.config import TrainConfig
from rollout.episodes.trajectory import Share
from rollout.errors import RolloutError
from rollout.training.ranks import Ranks

LARGEST_USABLE_REWARD = 1e9


def diverged(config: TrainConfig, dtype: torch.dtype, network: str = "policy") -> RolloutError:
    has_own_rate = network == "critic" and config.algorithm.critic_learning_rate is not None
    setting = "algorithm.critic_learning_rate" if has_own_rate else "trainer.learning_rate"
    other_dtype = ", or set model.dtype=bfloat16" if dtype == torch.float16 else ""
    return RolloutError(
        f"An update made the {network}'s weights diverge, so the step was undone. "
        f"Lower {setting}{other_dtype}."
    )


def explain_gradient(
    config: TrainConfig,
    dtype: torch.dtype,
    share: Share,
    ranks: Ranks,
    *,
    network: str,
    is_first_update: bool,
) -> RolloutError:
    """Every rank must call it."""
    rewards = [(trajectory.reward, trajectory.origin) for trajectory in share.trajectories]
    own_largest = max(rewards, key=lambda pair: abs(pair[0]), default=(0.0, ""))
    reward, origin = max(ranks.gather(own_largest), key=lambda pair: abs(pair[0]))
    summary = f"The {network}'s gradient is not finite, so the step was not applied."
    # Standardised advantages are the same at any scale of the rewards.
    if abs(reward) > LARGEST_USABLE_REWARD and config.algorithm.advantage != "standardised":
        source = f", for {origin}" if origin else ""
        return RolloutError(
            f"{summary} The cause is a reward of {reward:g}{source}. Bound what the reward function returns."
        )
    if not is_first_update:
        return diverged(config, dtype, network)
    if dtype == torch.float16:
        return RolloutError(f"{summary} It overflows float16 at any loss scale. Set model.dtype=bfloat16.")
    return RolloutError(
        f"{summary} The rewards are in range, so earlier steps have made the weights unstable. Move the "
        "newest checkpoint away to resume from the one before, and lower trainer.learning_rate."
    )
