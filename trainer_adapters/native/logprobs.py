"""Target log-probs from hidden states, a slice of rows at a time, so that no batch of logits is held."""

from collections.abc import Iterator
from typing import Any

import torch

LOGITS_PER_SLICE = 2**28


class TargetLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, hidden: torch.Tensor, head: torch.Tensor, targets: torch.Tensor, temperature: float
    ) -> torch.Tensor:
        context.save_for_backward(hidden, head, targets)
        context.temperature = temperature
        logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        for rows, logits in _sliced_logits(hidden, head, temperature):
            logprobs[rows] = logits.log_softmax(-1).gather(1, targets[rows, None])[:, 0]
        return logprobs

    @staticmethod
    def backward(context: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None, None]:
        hidden, head, targets = context.saved_tensors
        scale = upstream[0][:, None] / context.temperature
        hidden_grad, head_grad = torch.empty_like(hidden), torch.zeros_like(head, dtype=torch.float32)
        for rows, logits in _sliced_logits(hidden, head, context.temperature):
            # The derivative by the logits is one-hot minus softmax.
            logits_grad = (
                logits.softmax(-1).mul_(-scale[rows]).scatter_add_(1, targets[rows, None], scale[rows])
            )
            logits_grad = logits_grad.to(hidden.dtype)
            hidden_grad[rows] = logits_grad @ head
            head_grad += logits_grad.T @ hidden[rows]
        return hidden_grad, head_grad.to(head.dtype), None, None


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
