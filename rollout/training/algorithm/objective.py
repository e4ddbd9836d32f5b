"""Each token's whole loss, with the terms that any loss may have."""

from dataclasses import replace

import torch

from rollout.training.algorithm.hooks import Hook, Results
from rollout.training.algorithm.inputs import LARGEST_LOG_RATIO, LossInputs

LARGEST_KL = 10.0  # veRL's bound. Without it one outlier token can outweigh a batch.


def token_losses(loss: Hook, batch: LossInputs) -> Results:
    config = batch.config
    shared = {"train/entropy": batch.entropies.detach()}
    if batch.teacher_logprobs is not None:
        shared["train/teacher_kl"] = excess = batch.old_logprobs - batch.teacher_logprobs
        batch = replace(batch, advantages=batch.advantages - config.teacher_coef * excess)
    losses, metrics = loss(batch)
    # DPPO's ratio is already against the rollout's probabilities.
    if config.importance_cap is not None and (loss.name, loss.is_built_in) != ("dppo", True):
        weights, shared["mismatch/capped_fraction"] = importance_weights(batch, config.importance_cap)
        losses = losses * weights
    if batch.reference_logprobs is not None:
        kl = kl_estimates(batch.logprobs, batch.reference_logprobs, config.kl_estimator)
        shared["train/kl"] = kl.detach()
        if config.has_kl_in_loss:
            losses = losses + config.kl_coef * kl
    if config.entropy_coef:  # its gradient takes another pass over the logits
        losses = losses - config.entropy_coef * batch.entropies
    return losses, metrics | shared


def kl_estimates(logprobs: torch.Tensor, reference_logprobs: torch.Tensor, estimator: str) -> torch.Tensor:
    """Each token's, of the KL from the reference."""
    excess = logprobs - reference_logprobs
    match estimator:
        case "k1":
            return excess
        case "abs":
            return excess.abs()
        case "k2":
            return excess.square() / 2
        case "k3":
            bounded = excess.clamp(-LARGEST_LOG_RATIO, LARGEST_LOG_RATIO)
            return ((-bounded).exp() + bounded - 1).clamp(max=LARGEST_KL)
    # Only k2's gradient is on average that of the KL, so these take it, and keep their own value.
    k2 = kl_estimates(logprobs, reference_logprobs, "k2")
    value = kl_estimates(logprobs.detach(), reference_logprobs, estimator.removesuffix("+"))
    return value + (k2 - k2.detach())


def importance_weights(batch: LossInputs, cap: float) -> tuple[torch.Tensor, torch.Tensor]:
    """They correct for the engine's rounding, or its older weights. It also says which were out of bounds."""
    level, action = batch.config.importance.split("_")
    log_ratios = batch.old_logprobs - batch.rollout_logprobs
    ratios = (batch.sample_sum(log_ratios) if level == "sequence" else log_ratios).exp()
    truncated = ratios.clamp(batch.config.importance_floor, cap)
    is_outside = truncated != ratios
    return truncated.masked_fill(is_outside, 0) if action == "mask" else truncated, is_outside
