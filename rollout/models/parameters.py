"""A model's weights: declared by their Hugging Face names, stored in one backed-up buffer."""

import math
from collections.abc import Mapping

import torch

from rollout.memory.device_memory import DeviceMemory

ALIGNMENT = 128  # elements; keeps every matrix on a boundary that the fast kernels want


class Weight:
    """One or more checkpoint tensors, stacked along their first axis."""

    tensor: torch.Tensor

    def __init__(self, parts: Mapping[str, tuple[int, ...]]) -> None:
        self.parts = parts
        shapes = list(parts.values())
        self.shape = (sum(shape[0] for shape in shapes), *shapes[0][1:])
        self.padded_size = -(-math.prod(self.shape) // ALIGNMENT) * ALIGNMENT


class Parameters:
    def __init__(self) -> None:
        self.targets: dict[str, torch.Tensor] = {}
        """Where each checkpoint tensor is written. These are the very views that kernels read."""
        self.tied: dict[str, str] = {}
        """Optional names, each for the same tensor as another."""
        self._weights: list[Weight] = []

    def declare(self, parts: Mapping[str, tuple[int, ...]]) -> Weight:
        self._weights.append(Weight(parts))
        return self._weights[-1]

    @property
    def size(self) -> int:
        return sum(weight.padded_size for weight in self._weights)

    def allocate(self, memory: DeviceMemory, dtype: torch.dtype) -> None:
        storage = memory.backed_up("weights", [self.size], dtype)
        blocks = storage.split([weight.padded_size for weight in self._weights])
        for weight, block in zip(self._weights, blocks, strict=True):
            weight.tensor = block[: math.prod(weight.shape)].view(weight.shape)
        self.targets = self.in_use()

    def in_use(self) -> dict[str, torch.Tensor]:
        """Each checkpoint tensor, as cut from what the layers compute with at this moment."""
        views: dict[str, torch.Tensor] = {}
        for weight in self._weights:
            sizes = [shape[0] for shape in weight.parts.values()]
            views.update(zip(weight.parts, weight.tensor.split(sizes), strict=True))
        return views
