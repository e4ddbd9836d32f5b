"""Runs transformers' modules on rounded copies of their fp32 masters, on a rank that has no FSDP to do so."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from rollout.memory.torch_internals import parameters_replaced
from rollout.training.matrices import Matrices, add_product, gradient_of_master


def round_on_use(model: torch.nn.Module, layers: torch.nn.ModuleList, matrices: Matrices) -> None:
    """A layer's copies last only as long as its activations, so a recomputed layer holds none."""
    for layer in layers:
        _round_during(layer, layer.modules(), lambda master: master.detach().to(matrices.dtype))
    in_layers: set[Any] = set(layers.modules())
    for module in in_layers:
        if type(module) is torch.nn.Linear:
            module.forward = partial(_linear, module, module.weight)  # type: ignore[method-assign]
    # The head needs the largest of these in every pass, so they are kept until the next step.
    others = (module for module in model.modules() if module not in in_layers)
    _round_during(model, others, lambda master: matrices.stacked([master]))


def _round_during(
    caller: Any, modules: Iterable[torch.nn.Module], rounded: Callable[[torch.Tensor], torch.Tensor]
) -> None:
    forward = caller.forward
    places = [(module, name) for module in modules for name, _ in module.named_parameters(recurse=False)]

    def run(*arguments: Any, **options: Any) -> Any:
        masters = {place: getattr(*place) for place in places}
        copies = {
            place: _Rounded.apply(master, rounded) for place, master in masters.items() if master is not None
        }
        with parameters_replaced(copies):
            return forward(*arguments, **options)

    caller.forward = run


def _linear(module: torch.nn.Linear, master: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
    return _Product.apply(hidden, master, module.weight.detach(), module.bias)


class _Rounded(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, master: torch.Tensor, rounded: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        context.master = master
        return rounded(master).detach()

    @staticmethod
    def backward(context: Any, *upstream: torch.Tensor) -> tuple[None, None]:
        gradient_of_master(context.master).add_(upstream[0])
        return None, None


class _Product(torch.autograd.Function):
    """A linear layer whose weight's gradient goes straight to the master's."""

    @staticmethod
    def forward(
        context: Any,
        hidden: torch.Tensor,
        master: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
    ) -> torch.Tensor:
        context.master = master
        context.save_for_backward(hidden, weight)
        return F.linear(hidden, weight, bias)

    @staticmethod
    def backward(context: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, weight = context.saved_tensors
        rows = upstream[0].reshape(-1, len(weight))
        add_product(gradient_of_master(context.master), rows.T, hidden.reshape(-1, weight.shape[1]))
        bias_grad = rows.sum(0) if context.needs_input_grad[3] else None
        return (rows @ weight).view(hidden.shape), None, None, bias_grad
