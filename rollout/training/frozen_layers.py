"""Runs transformers' linear layers and experts on a frozen matrix, quantised or not, and its adapter.

As in the engine, an adapter's share is added before any rounding, which would lose most of a small one.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from rollout.models.adapter import EXPERT_MATRICES
from rollout.models.general import transformers_internals as internals
from rollout.models.parameters import Parameters
from rollout.ops.backend import Matrix
from rollout.ops.quantization import widen
from rollout.training.lora import Adapter

# With a beta of 1, cuBLAS on Hopper rounds its sums before it adds them. So it is given half a share.
BETA = 2
RANK_MULTIPLE = 8  # fast products need rows of whole 16 bytes
Product = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def bind_base(model: Any, base: Parameters) -> dict[str, Matrix]:
    """The model's tensors become views of `base`. The quantised ones are returned in their place."""
    quantised = {
        part: weight.matrix_of(part) for weight in base.weights if weight.scales for part in weight.parts
    }
    for name, tensor in model.state_dict().items():
        if name in quantised:
            module, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(module), attribute, None)
        else:
            internals.set_tensor(model, name, base.targets[base.tied.get(name, name)].view(tensor.shape))
    return {name.removesuffix(".weight"): matrix for name, matrix in quantised.items()}


def take_over_layers(model: Any, adapter: Adapter, quantised: Mapping[str, Matrix]) -> None:
    names = adapter.spec.targets.keys() | quantised.keys()
    for name, module in model.named_modules():
        if name in names:
            module.forward = partial(_linear, module, name, adapter, quantised.get(name))
        elif internals.is_experts(module) and any(f"{name}.{matrix}" in names for matrix in EXPERT_MATRICES):
            module.forward = partial(_experts, module, name, adapter, quantised)


def _linear(
    module: Any, name: str, adapter: Adapter, quantised: Matrix | None, hidden: torch.Tensor
) -> torch.Tensor:
    rows, share = hidden.reshape(-1, hidden.shape[-1]), None
    if factors := adapter.factors(name):
        down, up = factors.rounded(rows.dtype)
        share = rows @ down.T @ (up.T / BETA)
    matrix = quantised or Matrix(module.weight if isinstance(module, torch.nn.Linear) else module.weight.T)
    product = _FrozenProduct.apply(rows, matrix, torch.mm, share)
    if module.bias is not None:
        product = product + module.bias
    return product.unflatten(0, hidden.shape[:-1])


def sort_by_expert(choices: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor, Product]:
    """Each sorted row's expert, its place among the choices, and the grouped product of such rows."""
    experts, order = choices.flatten().sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(count, device=experts.device), right=True, out_int32=True)
    return experts, order, partial(F.grouped_mm, offs=ends)


def _experts(
    module: Any,
    name: str,
    adapter: Adapter,
    quantised: Mapping[str, Matrix],
    hidden: torch.Tensor,
    choices: torch.Tensor,
    shares: torch.Tensor,
) -> torch.Tensor:
    """A grouped product cannot add to another's sums, so the two meet in fp32."""
    experts, order, multiply = sort_by_expert(choices, module.num_experts)

    def product(kind: str, rows: torch.Tensor) -> torch.Tensor:
        values = getattr(module, kind)
        matrix = quantised.get(f"{name}.{kind}") or Matrix(values.mT if module.is_transposed else values)
        total = _FrozenProduct.apply(rows, matrix, multiply, None).float()
        if factors := adapter.factors(f"{name}.{kind}"):
            down, up = factors.rounded(rows.dtype)
            padding = -factors.target.rank % RANK_MULTIPLE
            down, up = F.pad(down, (0, 0, 0, padding)), F.pad(up, (0, padding)).contiguous()
            total = total + multiply(multiply(rows, down.mT), up.mT)
        return total + getattr(module, f"{kind}_bias")[experts] if module.has_bias else total

    first, second = EXPERT_MATRICES
    inner = internals.apply_gate(module, product(first, hidden[order // choices.shape[1]]))
    outputs = product(second, inner.to(hidden.dtype))[order.argsort()]
    return (outputs.unflatten(0, choices.shape) * shares[..., None]).sum(1).to(hidden.dtype)


class _FrozenProduct(torch.autograd.Function):
    """`rows @ matrix.T + BETA * share`. A quantised matrix is widened again for the backward pass."""

    @staticmethod
    def forward(
        context: Any, rows: torch.Tensor, matrix: Matrix, multiply: Product, share: torch.Tensor | None
    ) -> torch.Tensor:
        context.matrix, context.multiply = matrix, multiply
        values = widen(matrix, rows.dtype).mT
        return multiply(rows, values) if share is None else torch.addmm(share, rows, values, beta=BETA)

    @staticmethod
    def backward(context: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        product_grad, rows_grad = upstream[0].contiguous(), None
        if context.needs_input_grad[0]:
            rows_grad = context.multiply(product_grad, widen(context.matrix, product_grad.dtype))
        return rows_grad, None, None, product_grad * BETA if context.needs_input_grad[3] else None
