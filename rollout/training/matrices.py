"""A model's weights in the engine's dtype, and the fp32 sums of their gradients."""

from collections.abc import Mapping

import torch

from rollout.ops.backend import Matrix
from rollout.training.lora import Adapter

Gradients = dict[torch.Tensor, torch.Tensor]
"""By parameter, for autograd to add up."""


class Matrices:
    def __init__(
        self,
        dtype: torch.dtype,
        *,
        are_masters: bool,
        exact: bool,
        adapter: Adapter | None = None,
        frozen_stacks: Mapping[tuple[str, ...], Matrix] | None = None,
    ) -> None:
        """Without FSDP, a trained network's parameters are its fp32 masters, and we do the rounding.

        `frozen_stacks` has those that lie stacked already, by their parts' names.
        """
        self.dtype = dtype
        self.exact = exact
        self.adapter = adapter
        self.frozen_stacks = frozen_stacks or {}
        self._are_masters = are_masters
        self._copies: dict[torch.Tensor, torch.Tensor] = {}

    def stacked(self, parameters: list[torch.Tensor]) -> torch.Tensor:
        if not self._are_masters:
            return _stack(parameters)
        if parameters[0] not in self._copies:
            self._copies[parameters[0]] = _stack([each.detach().to(self.dtype) for each in parameters])
        return self._copies[parameters[0]]

    def forget_copies(self) -> None:
        """They are out of date once the optimizer has stepped."""
        self._copies.clear()

    def gradient_of(self, parameter: torch.Tensor, gradients: Gradients) -> torch.Tensor:
        """The fp32 sum to add to."""
        if self._are_masters:
            return gradient_of_master(parameter)
        if parameter not in gradients:
            gradients[parameter] = torch.zeros_like(parameter, dtype=torch.float32)
        return gradients[parameter]


def gradient_of_master(master: torch.Tensor) -> torch.Tensor:
    """Adding to it directly saves autograd a pass over it."""
    if master.grad is None:
        master.grad = torch.zeros_like(master)
    return master.grad


def add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """On a GPU, with no rounding before the fp32 `total`."""
    if left.is_cuda and left.dtype != torch.float32:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:
        total += left @ right


def _stack(parts: list[torch.Tensor]) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
