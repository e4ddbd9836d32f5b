"""Log-probs and entropies from hidden states, in slices of rows, so that no batch of logits is held."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn.functional import logsigmoid

LOGITS_PER_SLICE = 2**28
NEVER = -1e15  # a logit whose chance is 0, and whose square is still finite


class TargetLogprobs(torch.autograd.Function):
    """The logits are `cap * tanh(scale * (hidden @ head.T + bias) / cap) / temperature`.

    It returns each target's log-prob and entropy among the first `drawable_ids`, and the log of their mass.
    """

    @staticmethod
    def forward(
        context: Any,
        hidden: torch.Tensor,
        head: torch.Tensor,
        targets: torch.Tensor,
        temperature: float,
        bias: torch.Tensor | None = None,
        scale: float = 1.0,
        cap: float | None = None,
        drawable_ids: int | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        summarise = _kernels().summarise if hidden.is_cuda else _summarise
        # The same logits are bound * tanh(x / bound), where x is the product over this temperature.
        context.temperature = temperature / scale
        context.bound = None if cap is None else cap / temperature
        logprobs, totals, entropies = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(3))
        log_masses = torch.zeros_like(logprobs)
        for rows, logits in _sliced_logits(hidden, head, bias, context.temperature, context.bound):
            padding = hide_padding(logits, drawable_ids)
            totals[rows], entropies[rows] = summarise(logits)
            if padding is not None:
                log_masses[rows] = logsigmoid(totals[rows] - padding)
            logprobs[rows] = logits.gather(1, targets[rows, None])[:, 0] - totals[rows]
        context.save_for_backward(hidden, head, bias, targets, totals, entropies)
        context.set_materialize_grads(False)  # most losses leave the entropies out
        context.mark_non_differentiable(log_masses)
        context.drawable_ids = drawable_ids
        return logprobs, entropies, log_masses

    @staticmethod
    def backward(context: Any, *upstream: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        hidden, head, bias, targets, totals, entropies = context.saved_tensors
        gradient = _kernels().gradient if hidden.is_cuda else _gradient
        scales, entropy_scales = scales_of(upstream, totals, context.temperature)
        hidden_grad = torch.empty_like(hidden)
        head_grad = torch.zeros_like(head, dtype=torch.float32) if context.needs_input_grad[1] else None
        trains_bias = bias is not None and context.needs_input_grad[4]
        bias_grad = torch.zeros_like(bias, dtype=torch.float32) if trains_bias else None
        for rows, logits in _sliced_logits(hidden, head, bias, context.temperature, context.bound):
            hide_padding(logits, context.drawable_ids)
            entropy = None if entropy_scales is None else (entropies[rows], entropy_scales[rows])
            logits_grad = gradient(logits, totals[rows], targets[rows], scales[rows], hidden.dtype, entropy)
            if context.bound is not None:  # tanh's slope is 1 - tanh squared
                logits_grad *= logits.div_(context.bound).square_().neg_().add_(1)
            hidden_grad[rows] = logits_grad @ head
            if head_grad is not None:
                head_grad += logits_grad.T @ hidden[rows]
            if bias_grad is not None:
                bias_grad += logits_grad.sum(0, dtype=torch.float32)
        head_grad = None if head_grad is None else head_grad.to(head.dtype)
        bias_grad = None if bias_grad is None else bias_grad.to(bias.dtype)
        return hidden_grad, head_grad, None, None, bias_grad, None, None, None


def hide_padding(logits: torch.Tensor, drawable_ids: int | None) -> torch.Tensor | None:
    """Takes out the ids from `drawable_ids` on, in place. Returns their log-sum-exp, if there are any."""
    if drawable_ids is None or drawable_ids >= logits.shape[1]:
        return None
    log_sums = logits[:, drawable_ids:].logsumexp(-1)
    logits[:, drawable_ids:] = NEVER
    return log_sums


def scales_of(
    upstream: Sequence[torch.Tensor | None], like: torch.Tensor, temperature: float
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """What the derivatives of the log-probs and of the entropies are multiplied by."""
    by_logprobs, by_entropies = (
        None if gradient is None else (gradient / temperature).contiguous() for gradient in upstream[:2]
    )
    return torch.zeros_like(like) if by_logprobs is None else by_logprobs, by_entropies


def _kernels() -> Any:
    from rollout.ops.kernels import training_logits  # a CPU install has no Triton

    return training_logits


def _summarise(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    totals = logits.logsumexp(-1)
    logprobs = logits - totals[:, None]
    return totals, -logprobs.exp().mul_(logprobs).sum(-1)


def _gradient(
    logits: torch.Tensor,
    totals: torch.Tensor,
    targets: torch.Tensor,
    scales: torch.Tensor,
    dtype: torch.dtype,
    entropy: tuple[torch.Tensor, torch.Tensor] | None,
) -> torch.Tensor:
    """By the logits, a log-prob's derivative is one-hot minus p, and the entropy H's is -p (log p + H)."""
    logprobs, factors = logits - totals[:, None], scales[:, None]
    if entropy is not None:
        entropies, entropy_scales = entropy
        factors = (logprobs + entropies[:, None]).mul_(entropy_scales[:, None]).add_(factors)
    return logprobs.exp_().mul_(factors).neg_().scatter_add_(1, targets[:, None], scales[:, None]).to(dtype)


def _sliced_logits(
    hidden: torch.Tensor,
    head: torch.Tensor,
    bias: torch.Tensor | None,
    temperature: float,
    bound: float | None,
) -> Iterator[tuple[slice, torch.Tensor]]:
    size = max(1, LOGITS_PER_SLICE // len(head))
    for first in range(0, len(hidden), size):
        rows = slice(first, first + size)
        if hidden.is_cuda and hidden.dtype != torch.float32:
            logits = torch.mm(hidden[rows], head.T, out_dtype=torch.float32)  # unrounded, as in the engine
        else:
            logits = (hidden[rows] @ head.T).float()
        if bias is not None:
            logits += bias
        if temperature != 1:
            logits /= temperature
        yield rows, logits if bound is None else logits.div_(bound).tanh_().mul_(bound)
