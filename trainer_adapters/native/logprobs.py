"""Log-probs and entropies from hidden states, in slices of rows, so that no batch of logits is held."""

from collections.abc import Iterator
from typing import Any

import torch

LOGITS_PER_SLICE = 2**28


class TargetLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, hidden: torch.Tensor, head: torch.Tensor, targets: torch.Tensor, temperature: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        summarise = _kernels().summarise if hidden.is_cuda else _summarise
        logprobs, totals, entropies = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(3))
        for rows, logits in _sliced_logits(hidden, head, temperature):
            totals[rows], entropies[rows] = summarise(logits)
            logprobs[rows] = logits.gather(1, targets[rows, None])[:, 0] - totals[rows]
        context.save_for_backward(hidden, head, targets, totals)
        context.temperature = temperature
        context.mark_non_differentiable(entropies)
        return logprobs, entropies

    @staticmethod
    def backward(context: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, head, targets, totals = context.saved_tensors
        gradient = _kernels().gradient if hidden.is_cuda else _gradient
        scales = (upstream[0] / context.temperature).contiguous()
        hidden_grad = torch.empty_like(hidden)
        head_grad = torch.zeros_like(head, dtype=torch.float32) if context.needs_input_grad[1] else None
        for rows, logits in _sliced_logits(hidden, head, context.temperature):
            logits_grad = gradient(logits, totals[rows], targets[rows], scales[rows], hidden.dtype)
            hidden_grad[rows] = logits_grad @ head
            if head_grad is not None:
                head_grad += logits_grad.T @ hidden[rows]
        return hidden_grad, None if head_grad is None else head_grad.to(head.dtype), None, None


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
) -> torch.Tensor:
    """The derivative by the logits is one-hot minus softmax."""
    shares = (logits - totals[:, None]).exp_()
    return shares.mul_(-scales[:, None]).scatter_add_(1, targets[:, None], scales[:, None]).to(dtype)


def _sliced_logits(
    hidden: torch.Tensor, head: torch.Tensor, temperature: float
) -> Iterator[tuple[slice, torch.Tensor]]:
    size = max(1, LOGITS_PER_SLICE // len(head))
    for first in range(0, len(hidden), size):
        rows = slice(first, first + size)
        if hidden.is_cuda and hidden.dtype != torch.float32:
            logits = torch.mm(hidden[rows], head.T, out_dtype=torch.float32)  # unrounded, as in the engine
        else:
            logits = (hidden[rows] @ head.T).float()
        yield rows, logits if temperature == 1 else logits.div_(temperature)
