"""GRPO's advantages and per-token loss."""

from statistics import fmean, stdev

import torch

from rollout.config import AlgorithmConfig

STD_EPSILON = 1e-6


def group_advantages(rewards: list[float]) -> list[float]:
    if min(rewards) == max(rewards):
        return [0.0] * len(rewards)
    mean, spread = fmean(rewards), stdev(rewards)
    return [(reward - mean) / (spread + STD_EPSILON) for reward in rewards]


def token_losses(
    config: AlgorithmConfig,
    logprobs: torch.Tensor,
    *,
    old: torch.Tensor,
    rollout: torch.Tensor,
    reference: torch.Tensor | None,
    advantages: torch.Tensor,
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """Each token's loss, and diagnostics.

    `old` is the trainer's log-prob before this step's updates, and `rollout` the engine's.
    """
    ratio = (logprobs - old).exp()
    plain = ratio * advantages
    clipped = ratio.clamp(1 - config.clip_low, 1 + config.clip_high) * advantages
    losses = -torch.minimum(plain, clipped)
    diagnostics = {"train/clip_fraction": clipped < plain, "mismatch/logprob_abs_mean": (old - rollout).abs()}
    if config.importance_cap is not None:
        # The tokens came from the engine, whose rounding differs from the trainer's.
        importance = (old - rollout).exp()
        losses = losses * importance.clamp(max=config.importance_cap)
        diagnostics["mismatch/capped_fraction"] = importance > config.importance_cap
    if reference is not None:
        gap = reference - logprobs
        kl = gap.exp() - gap - 1
        losses = losses + config.kl_coef * kl
        diagnostics["train/kl"] = kl.detach()
    return losses, diagnostics | {"train/loss": losses.detach()}
