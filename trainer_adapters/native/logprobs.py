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
        context.save_for_backward(hidden, head, targets)
        context.temperature = temperature
        logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        entropies = torch.empty_like(logprobs)
        for rows, logits in _sliced_logits(hidden, head, temperature):
            everything = logits.log_softmax(-1)
            logprobs[rows] = everything.gather(1, targets[rows, None])[:, 0]
            entropies[rows] = -torch.exp(everything, out=logits).mul_(everything).sum(-1)
        context.mark_non_differentiable(entropies)
        return logprobs, entropies

    @staticmethod
    def backward(context: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, head, targets = context.saved_tensors
        scale = upstream[0][:, None] / context.temperature
        hidden_grad = torch.empty_like(hidden)
        head_grad = torch.zeros_like(head, dtype=torch.float32) if context.needs_input_grad[1] else None
        for rows, logits in _sliced_logits(hidden, head, context.temperature):
            # The derivative by the logits is one-hot minus softmax.
            logits_grad = (
                logits.softmax(-1).mul_(-scale[rows]).scatter_add_(1, targets[rows, None], scale[rows])
            )
            logits_grad = logits_grad.to(hidden.dtype)
            hidden_grad[rows] = logits_grad @ head
            if head_grad is not None:
                head_grad += logits_grad.T @ hidden[rows]
        return hidden_grad, None if head_grad is None else head_grad.to(head.dtype), None, None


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
