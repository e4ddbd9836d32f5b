"""Runs a loss that spans sequences in the caller's process, and differentiates it by the log-probs."""

import inspect
import reprlib
from collections.abc import Callable
from typing import Any

import torch

from rollout.errors import RolloutError
from rollout.training.algorithm.hooks import with_metrics
from rollout.training.sequences import TokenSequence

CustomLoss = Callable[[list[TokenSequence], list[torch.Tensor]], Any]


@torch.enable_grad()
def differentiate(
    function: CustomLoss, sequences: list[TokenSequence], logprobs: list[torch.Tensor]
) -> tuple[float, list[torch.Tensor], dict[str, float]]:
    """The loss, its gradient by each sequence's log-probs, and its metrics."""
    try:
        inspect.signature(function).bind(sequences, logprobs)
    except TypeError as error:
        raise RolloutError(f"A custom loss is called as function(sequences, logprobs): {error}.") from None
    leaves = [each.clone().requires_grad_() for each in logprobs]
    result = function(list(sequences), list(leaves))
    loss, metrics = with_metrics(result)
    if not (torch.is_tensor(loss) and loss.numel() == 1):
        raise RolloutError(
            "A custom loss must return a tensor of one number, or that and a dict of metrics, "
            f"not {reprlib.repr(result)}."
        )
    gradients = torch.autograd.grad(loss, leaves, allow_unused=True) if loss.requires_grad else ()
    if all(gradient is None for gradient in gradients):
        raise RolloutError(
            "The custom loss has no gradient: it must depend on the log-probs that it is given."
        )
    filled = [
        torch.zeros_like(leaf) if gradient is None else gradient
        for leaf, gradient in zip(leaves, gradients, strict=True)
    ]
    if not (loss.isfinite() and all(gradient.isfinite().all() for gradient in filled)):
        raise RolloutError(f"The custom loss ({loss.item():g}) or its gradient is not finite.")
    means = {f"loss/{name}": torch.as_tensor(value).double().mean().item() for name, value in metrics.items()}
    return loss.item(), filled, means
