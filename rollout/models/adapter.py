"""What a LoRA adapter adapts, and how peft names and lays out its two factors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

EXPERT_MATRICES = ("gate_up_proj", "down_proj")
"""In the order in which peft wraps them, the first innermost."""


class MatrixShape(NamedTuple):
    outputs: int
    inputs: int
    experts: int = 0


class Target(NamedTuple):
    """Its matrix gains `scale * B @ A`."""

    shape: MatrixShape
    rank: int
    scale: float

    @property
    def factor_shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """Of A and of B, as peft holds them."""
        width = self.rank * max(1, self.shape.experts)
        return (width, self.shape.inputs), (self.shape.outputs, width)

    def unstack_a(self, factor: torch.Tensor) -> torch.Tensor:
        """[experts, rank, inputs], if there are experts."""
        return factor.unflatten(0, (-1, self.rank)) if self.shape.experts else factor

    def unstack_b(self, factor: torch.Tensor) -> torch.Tensor:
        """[experts, outputs, rank], if there are experts."""
        return factor.unflatten(1, (self.rank, -1)).permute(2, 0, 1) if self.shape.experts else factor


@dataclass(frozen=True)
class AdapterSpec:
    """An adapter without its values."""

    targets: Mapping[str, Target]
    """By the name of a linear module, or of the parameter that holds a matrix for each expert."""
    adapts_vision: bool = False
    """Whether it also changes parts that text never reaches, which `targets` leave out."""

    def layer_name(self, target: str) -> str:
        """That of peft's layer, whose parameters are `lora_A.weight` and `lora_B.weight`."""
        if not self.targets[target].shape.experts:
            return target
        module, _, matrix = target.rpartition(".")
        is_inner = matrix == EXPERT_MATRICES[0] and f"{module}.{EXPERT_MATRICES[1]}" in self.targets
        return f"{module}.base_layer" if is_inner else module
