"""The built-in losses. Each gives every token's loss; `objective.py` adds what they have in common."""

from collections.abc import Callable

import torch

from rollout.errors import require_choice, require_number
from rollout.training.algorithm.inputs import LossInputs, Metrics

DPPO_THRESHOLDS = {"tv": 0.15, "kl": 0.05}


def clipped(batch: LossInputs) -> tuple[torch.Tensor, Metrics]:
    """PPO's: a token stops learning once its ratio has moved far enough."""
    ratios, config = batch.ratios(), batch.config
    plain = ratios * batch.advantages
    bounded = ratios.clamp(1 - config.clip_low, 1 + config.clip_high) * batch.advantages
    gains, metrics = torch.minimum(plain, bounded), {"clip_fraction": bounded < plain}
    if config.dual_clip is not None:
        metrics["dual_clip_fraction"] = is_far = (batch.advantages < 0) & (ratios > config.dual_clip)
        gains = torch.where(is_far, config.dual_clip * batch.advantages, gains)
    return -gains, metrics


def cispo(batch: LossInputs) -> tuple[torch.Tensor, Metrics]:
    """The clip bounds a token's weight, and every token keeps a gradient."""
    ratios, config = batch.ratios().detach(), batch.config
    weights = ratios.clamp(1 - config.clip_low, 1 + config.clip_high)
    return -weights * batch.advantages * batch.logprobs, {"clip_fraction": weights != ratios}


def sapo(batch: LossInputs, tau_positive: float = 1.0, tau_negative: float = 1.05) -> torch.Tensor:
    """A smooth gate in place of the clip, which closes faster where the advantage is negative."""
    require_number("algorithm.options.tau_positive", tau_positive, 1e-6)
    require_number("algorithm.options.tau_negative", tau_negative, 1e-6)
    ratios = batch.ratios()
    tau = torch.where(batch.advantages > 0, ratios.new_tensor(tau_positive), tau_negative)
    return -4 / tau * torch.sigmoid(tau * (ratios - 1)) * batch.advantages


def dppo(
    batch: LossInputs, divergence: str = "tv", threshold: float | None = None, ratio_cap: float = 20.0
) -> tuple[torch.Tensor, Metrics]:
    """A token stops learning once its probability, not its ratio, has moved far enough from the rollout's."""
    require_choice("algorithm.options.divergence", divergence, DPPO_THRESHOLDS)
    threshold = DPPO_THRESHOLDS[divergence] if threshold is None else threshold
    require_number("algorithm.options.threshold", threshold, 0)
    require_number("algorithm.options.ratio_cap", ratio_cap, 1)
    logprobs = batch.logprobs.detach()
    # Over the tokens that filters now keep, the rollout's probability can come out above 1.
    rollout_logprobs = batch.rollout_logprobs.clamp(max=0)
    now, drawn = logprobs.exp(), rollout_logprobs.exp()
    if divergence == "tv":
        distance = (now - drawn).abs()
    else:  # between "this token" and "any other"
        others = (1 - drawn + 1e-8) / (1 - now + 1e-8)
        distance = drawn * (rollout_logprobs - logprobs) + (1 - drawn) * others.log()
    is_stopped = (distance > threshold) & ((now - drawn) * batch.advantages > 0)
    weights = batch.ratios(against=batch.rollout_logprobs).detach().clamp(max=ratio_cap) * ~is_stopped
    # The last factor is 1, with the log-prob's gradient, which the cap thus bounds and does not remove.
    return -weights * batch.advantages * (batch.logprobs - logprobs).exp(), {"clip_fraction": is_stopped}


LOSSES: dict[str, Callable[..., object]] = {"clipped": clipped, "cispo": cispo, "sapo": sapo, "dppo": dppo}
# These two are no policy losses, and get none of their common terms.
CROSS_ENTROPY, VALUE = "cross_entropy", "value"


def value_losses(
    values: torch.Tensor, old: torch.Tensor, returns: torch.Tensor, clip: float | None
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    plain = (values - returns) ** 2
    clipped = plain if clip is None else (values.clamp(old - clip, old + clip) - returns) ** 2
    return 0.5 * torch.maximum(plain, clipped), {"critic/clip_fraction": clipped > plain}
