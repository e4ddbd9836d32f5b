"""A model's matrices as the engine holds them: stacked by their input, and in its dtype."""

import torch

from rollout.ops import exact_products

Gradients = dict[torch.Tensor, torch.Tensor]
"""By parameter, for autograd to add up."""


class Projection:
    """The linear modules of one input, as a single product."""

    def __init__(self, modules: list[torch.nn.Linear], matrices: "Matrices") -> None:
        self._modules = modules
        self._matrices = matrices

    @property
    def weight(self) -> torch.Tensor:
        return self._matrices.stacked([module.weight for module in self._modules])

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        bias = None
        if self._modules[0].bias is not None:
            bias = self._matrices.stacked([module.bias for module in self._modules])
        if self._matrices.exact:
            return exact_products.linear(hidden, self.weight, bias, gated=False, overlap=False)
        return torch.nn.functional.linear(hidden, self.weight, bias)

    def add_gradients(self, gradients: Gradients, upstream: torch.Tensor, hidden: torch.Tensor) -> None:
        parts = upstream.split([module.out_features for module in self._modules], dim=1)
        for module, part in zip(self._modules, parts, strict=True):
            total = self._matrices.gradient_of(module.weight, gradients)
            torch.addmm(total, part.T, hidden, out_dtype=torch.float32, out=total)
            if module.bias is not None:
                gradients[module.bias] = part.sum(0, dtype=torch.float32)


class Matrices:
    def __init__(self, dtype: torch.dtype, *, are_masters: bool, exact: bool) -> None:
        """Without FSDP, a trained network's parameters are its fp32 masters, and we do the rounding."""
        self.dtype = dtype
        self.exact = exact
        self._are_masters = are_masters
        self._copies: dict[torch.Tensor, torch.Tensor] = {}

    def stacked(self, parameters: list[torch.Tensor]) -> torch.Tensor:
        if not self._are_masters:
            return parameters[0] if len(parameters) == 1 else torch.cat(parameters)
        if parameters[0] not in self._copies:
            self._copies[parameters[0]] = torch.cat([each.detach().to(self.dtype) for each in parameters])
        return self._copies[parameters[0]]

    def forget_copies(self) -> None:
        """They are out of date once the optimizer has stepped."""
        self._copies.clear()

    def gradient_of(self, parameter: torch.Tensor, gradients: Gradients) -> torch.Tensor:
        """The fp32 sum to add to. A master's is its own `grad`, which saves autograd a pass over it."""
        if self._are_masters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            return parameter.grad
        if parameter not in gradients:
            gradients[parameter] = torch.zeros_like(parameter, dtype=torch.float32)
        return gradients[parameter]
