"""The adapter that a run begins with: a stored one, or a new one on the layers that the settings name."""

import math
from collections.abc import Mapping

import torch

from rollout.config import LoraConfig
from rollout.errors import RolloutError
from rollout.models.adapter import AdapterSpec, MatrixShape, Target
from rollout.weights.adapters import read_adapter


def first_adapter(
    config: LoraConfig, adaptable: Mapping[str, MatrixShape]
) -> tuple[AdapterSpec, dict[str, torch.Tensor] | None]:
    """With its tensors under peft's names, unless it is new."""
    if config.path is not None:
        stored = read_adapter(config.path, adaptable)
        _refuse_contradictions(config, stored.spec)
        return stored.spec, stored.tensors
    in_blocks = {
        name: shape for name, shape in adaptable.items() if any(part.isdigit() for part in name.split("."))
    }
    kinds = sorted({name.rpartition(".")[2] for name in in_blocks})
    if not kinds:
        raise RolloutError(
            "LoRA adapts plain Linear and Conv1D layers and fused experts, and this model has none. "
            "Set lora.rank=0."
        )
    if unknown := [name for name in config.targets if name not in kinds]:
        raise RolloutError(f"lora.targets names {unknown}, and this model can have adapters only on {kinds}.")
    scale = (config.alpha or 2 * config.rank) / config.rank
    targets = {
        name: Target(shape, config.rank, scale)
        for name, shape in in_blocks.items()
        if name.rpartition(".")[2] in (config.targets or kinds)
    }
    return AdapterSpec(targets), None


def _refuse_contradictions(config: LoraConfig, spec: AdapterSpec) -> None:
    ranks = sorted({target.rank for target in spec.targets.values()})
    alphas = sorted({target.scale * target.rank for target in spec.targets.values()})
    kinds = sorted({name.rpartition(".")[2] for name in spec.targets})
    for key, given, stored, agrees in (
        ("rank", config.rank, ranks, ranks == [config.rank]),
        ("alpha", config.alpha, alphas, all(math.isclose(alpha, config.alpha or 0) for alpha in alphas)),
        ("targets", config.targets, kinds, set(kinds) == set(config.targets)),
    ):
        if given and not agrees:
            raise RolloutError(
                f"lora.{key} is {given}, but the adapter {config.path} has {', '.join(map(str, stored))}. "
                f"Leave lora.{key} out. To train a new one on top, merge this one with `rollout export`."
            )
