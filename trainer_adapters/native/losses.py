"""Each token's loss, and its weight in an update."""

import torch

from rollout.config import AlgorithmConfig

Diagnostics = dict[str, torch.Tensor]
# veRL's bounds. Without them one outlier token can outweigh a batch, or overflow.
LARGEST_LOG_RATIO = 20.0
LARGEST_KL = 10.0


def policy_losses(
    config: AlgorithmConfig,
    logprobs: torch.Tensor,
    *,
    old: torch.Tensor,
    rollout: torch.Tensor,
    reference: torch.Tensor | None,
    advantages: torch.Tensor,
    sample_lengths: list[int],
) -> tuple[torch.Tensor, Diagnostics]:
    """`old` is the trainer's log-prob before this step's updates, and `rollout` the engine's."""
    log_ratio = logprobs - old
    if config.ratio == "sample" and sample_lengths:
        log_ratio = torch.cat([each.mean().expand_as(each) for each in log_ratio.split(sample_lengths)])
    ratio = log_ratio.clamp(-LARGEST_LOG_RATIO, LARGEST_LOG_RATIO).exp()
    plain = ratio * advantages
    clipped = ratio.clamp(1 - config.clip_low, 1 + config.clip_high) * advantages
    losses = -torch.minimum(plain, clipped)
    diagnostics = {"train/clip_fraction": clipped < plain}
    if config.importance_cap is not None:
        # The tokens came from the engine, whose rounding differs from the trainer's.
        importance = (old - rollout).exp()
        losses = losses * importance.clamp(max=config.importance_cap)
        diagnostics["mismatch/capped_fraction"] = importance > config.importance_cap
    if reference is not None:
        gap = (reference - logprobs).clamp(-LARGEST_LOG_RATIO, LARGEST_LOG_RATIO)
        kl = (gap.exp() - gap - 1).clamp(max=LARGEST_KL)
        losses = losses + config.kl_coef * kl
        diagnostics["train/kl"] = kl.detach()
    return losses, diagnostics


def value_losses(
    values: torch.Tensor, *, old: torch.Tensor, returns: torch.Tensor, clip: float | None
) -> tuple[torch.Tensor, Diagnostics]:
    plain = (values - returns) ** 2
    clipped = plain if clip is None else (values.clamp(old - clip, old + clip) - returns) ** 2
    return 0.5 * torch.maximum(plain, clipped), {"critic/clip_fraction": clipped > plain}


def token_weights(
    average: str, sample_lengths: list[int], *, all_tokens: float, all_samples: float, max_tokens: int
) -> torch.Tensor:
    """The totals are those of the whole update, so that how it is split up makes no difference."""
    divisors = {
        "tokens": [all_tokens] * len(sample_lengths),
        "samples": [all_samples * length for length in sample_lengths],
        "max_tokens": [all_samples * max_tokens] * len(sample_lengths),
    }[average]
    return 1 / torch.tensor(divisors).repeat_interleave(torch.tensor(sample_lengths, dtype=torch.long))
