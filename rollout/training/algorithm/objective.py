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
        gap = (batch.reference_logprobs - batch.logprobs).clamp(-LARGEST_LOG_RATIO, LARGEST_LOG_RATIO)
        kl = (gap.exp() - gap - 1).clamp(max=LARGEST_KL)
        losses = losses + config.kl_coef * kl
        shared["train/kl"] = kl.detach()
    if config.entropy_coef:  # its gradient takes another pass over the logits
        losses = losses - config.entropy_coef * batch.entropies
    return losses, metrics | shared


def importance_weights(batch: LossInputs, cap: float) -> tuple[torch.Tensor, torch.Tensor]:
    """They correct for the engine's rounding, or its older weights. It also says which were out of bounds."""
    level, action = batch.config.importance.split("_")
    log_ratios = batch.old_logprobs - batch.rollout_logprobs
    ratios = (batch.sample_sum(log_ratios) if level == "sequence" else log_ratios).exp()
    truncated = ratios.clamp(batch.config.importance_floor, cap)
    is_outside = truncated != ratios
    return truncated.masked_fill(is_outside, 0) if action == "mask" else truncated, is_outside
