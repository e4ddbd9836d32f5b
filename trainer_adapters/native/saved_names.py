"""The names of the text model's tensors in a model's files, where they differ from the trainer's."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Self

import torch

from rollout.weights.layout import is_unused

BESIDE_VISION = "model.language_model."
EXPERT_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


@dataclass(frozen=True)
class SavedNames:
    has_vision: bool
    splits_experts: bool
    """The trainer holds a layer's experts fused, and most files hold them one by one."""

    @classmethod
    def among(cls, names: Collection[str]) -> Self:
        return cls(
            has_vision=any(BESIDE_VISION in name for name in names),
            splits_experts=any(".experts.0." in name and not is_unused(name) for name in names),
        )

    def rename(self, name: str) -> str:
        return (
            BESIDE_VISION + name.removeprefix("model.")
            if self.has_vision and name.startswith("model.")
            else name
        )

    def of(self, name: str, tensor: torch.Tensor) -> list[str]:
        """The saved tensors whose rows, in this order, make up the trainer's."""
        module, _, kind = self.rename(name).rpartition(".")
        if not (self.splits_experts and module.endswith(".experts")):
            return [self.rename(name)]
        return [
            f"{module}.{expert}.{part}.weight" for expert in range(len(tensor)) for part in EXPERT_PARTS[kind]
        ]

    def split(self, name: str, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
        names = self.of(name, tensor)
        if names == [self.rename(name)]:
            yield names[0], tensor
        else:
            yield from zip(names, tensor.flatten(0, 1).chunk(len(names)), strict=True)
