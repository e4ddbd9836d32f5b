"""A layer's products as the engine makes them: one for all the linear modules of an input."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.nn.functional as F

from rollout.ops import exact_products
from rollout.ops.quantization import widen
from rollout.training.frozen_layers import BETA, RANK_MULTIPLE
from rollout.training.lora import Adapter, Factors
from rollout.training.matrices import Gradients, Matrices, add_product

AddGradients = Callable[[Gradients, torch.Tensor], None]
"""Adds those of a product's parameters, once it is given the product's input."""


class Projection:
    """The linear modules of one input, as a single product."""

    def __init__(self, modules: Mapping[str, torch.nn.Linear], matrices: Matrices) -> None:
        self._names, self._modules = list(modules), list(modules.values())
        self._matrices = matrices

    @property
    def weight(self) -> torch.Tensor:
        return self._matrices.stacked([module.weight for module in self._modules])

    @property
    def bias(self) -> torch.Tensor | None:
        if self._modules[0].bias is None:
            return None
        return self._matrices.stacked([module.bias for module in self._modules])

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        if self._matrices.exact:
            return exact_products.linear(hidden, self.weight, self.bias, gated=False, overlap=False)
        return F.linear(hidden, self.weight, self.bias)

    def backward(self, upstream: torch.Tensor) -> tuple[torch.Tensor, AddGradients]:
        """The gradient by the input comes first, as the input may be made again from it."""
        return upstream @ self.weight, partial(self._add_gradients, upstream)

    def _add_gradients(self, upstream: torch.Tensor, gradients: Gradients, hidden: torch.Tensor) -> None:
        parts = upstream.split([module.out_features for module in self._modules], dim=1)
        for module, part in zip(self._modules, parts, strict=True):
            add_product(self._matrices.gradient_of(module.weight, gradients), part.T, hidden)
            if module.bias is not None:
                gradients[module.bias] = part.sum(0, dtype=torch.float32)


class FrozenProjection(Projection):
    """Only its adapter gets gradients. That one's share is the first term of the product's fp32 sums."""

    def __init__(self, modules: Mapping[str, torch.nn.Linear], matrices: Matrices, adapter: Adapter) -> None:
        super().__init__(modules, matrices)
        self._adapter = adapter
        self._stack = matrices.frozen_stacks.get(tuple(f"{name}.weight" for name in modules))

    @property
    def weight(self) -> torch.Tensor:
        return widen(self._stack, self._matrices.dtype) if self._stack else super().weight

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        if not (parts := self._adapted_parts()):
            return super().__call__(hidden)
        down, up = self._stacked_factors(parts)
        share, bias = hidden @ down.T @ (up.T / BETA), self.bias
        product = share.addmm_(hidden, self.weight.T, beta=BETA)
        return product if bias is None else product.add_(bias)

    def backward(self, upstream: torch.Tensor) -> tuple[torch.Tensor, AddGradients]:
        if not (parts := self._adapted_parts()):
            return upstream @ self.weight, lambda *_: None
        down, up = self._stacked_factors(parts)
        low_grad = upstream @ up

        def add_gradients(gradients: Gradients, hidden: torch.Tensor) -> None:
            down_grad = torch.mm(low_grad.T, hidden, out_dtype=torch.float32)
            up_grad = torch.mm(upstream.T, hidden @ down.T, out_dtype=torch.float32)
            for factors, lines, ranks in parts:
                gradients[factors.a] = down_grad[ranks]
                gradients[factors.b] = up_grad[lines, ranks] * factors.target.scale

        return (low_grad @ down).addmm_(upstream, self.weight), add_gradients

    def _adapted_parts(self) -> list[tuple[Factors, slice, slice]]:
        """Each with its lines of the product, and its place among the stacked ranks."""
        parts, line, rank = [], 0, 0
        for name, module in zip(self._names, self._modules, strict=True):
            if factors := self._adapter.factors(name):
                lines, ranks = slice(line, line + module.out_features), slice(rank, rank + len(factors.a))
                parts.append((factors, lines, ranks))
                rank = ranks.stop
            line += module.out_features
        return parts

    def _stacked_factors(
        self, parts: list[tuple[Factors, slice, slice]]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Down, and up with a block for each part."""
        first, dtype = parts[0][0].a, self._matrices.dtype
        rank = -(-parts[-1][2].stop // RANK_MULTIPLE) * RANK_MULTIPLE
        down = first.new_zeros(rank, first.shape[1], dtype=dtype)
        up = first.new_zeros(sum(module.out_features for module in self._modules), rank, dtype=dtype)
        for factors, lines, ranks in parts:
            down[ranks] = factors.a
            torch.mul(factors.b, factors.target.scale, out=up[lines, ranks])
        return down, up


def projection_of(modules: Mapping[str, torch.nn.Linear], matrices: Matrices) -> Projection:
    adapter = matrices.adapter
    return FrozenProjection(modules, matrices, adapter) if adapter else Projection(modules, matrices)
