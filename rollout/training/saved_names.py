"""The names of the text model's tensors in a model's files, where they differ from the trainer's."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import torch

from rollout.weights.tensor_names import beside_vision, checkpoint_name, name_in_tower, text_module_in

OLD_PREFIX = "language_model."  # before the text model's whole name, as in Gemma 3's files
FIRST_EXPERT = ".0.gate_proj.weight"
EXPERT_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


@dataclass(frozen=True)
class SavedNames:
    """Files that name tensors in any other way are saved under the modules' names, which also load."""

    text_module: str | None
    """What a model with vision calls its text model."""
    has_old_prefix: bool
    split_experts: frozenset[str]
    """The modules whose experts the files hold one by one. The trainer holds them fused."""
    tower: Mapping[str, str]

    @classmethod
    def among(cls, names: Collection[str]) -> Self:
        return cls(
            text_module=text_module_in(name for name in names if name.startswith("model.")),
            tower={held: name for name in names if (held := name_in_tower(name))},
            has_old_prefix=any(name.startswith(OLD_PREFIX + "model.") for name in names),
            split_experts=frozenset(
                checkpoint_name(name).removesuffix(FIRST_EXPERT)
                for name in names
                if name.endswith(FIRST_EXPERT)
            ),
        )

    def rename(self, name: str) -> str:
        """As the whole model's modules have it."""
        return beside_vision(name, self.text_module)

    def of(self, name: str, tensor: torch.Tensor) -> list[str]:
        """The saved tensors whose rows, in this order, make up the trainer's."""
        if held := name_in_tower(name):
            return [self.tower.get(held, name)]
        saved = OLD_PREFIX + name if self.has_old_prefix else self.rename(name)
        if not self._is_split(name):
            return [saved]
        module, _, kind = saved.rpartition(".")
        return [
            f"{module}.{expert}.{part}.weight" for expert in range(len(tensor)) for part in EXPERT_PARTS[kind]
        ]

    def split(self, name: str, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
        names = self.of(name, tensor)
        parts = tensor.flatten(0, 1).chunk(len(names)) if self._is_split(name) else [tensor]
        return zip(names, parts, strict=True)

    def _is_split(self, name: str) -> bool:
        module, _, kind = name.rpartition(".")
        return module in self.split_experts and kind in EXPERT_PARTS
