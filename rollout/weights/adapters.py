"""Reads an adapter in peft's format, and refuses one that is more than plain LoRA on this model."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from rollout.errors import RolloutError, list_some
from rollout.models.adapter import EXPERT_MATRICES, AdapterSpec, MatrixShape, Target
from rollout.models.registry import read_json
from rollout.weights.adapter_layout import INNER, factor_of
from rollout.weights.file_names import ADAPTER_CONFIG
from rollout.weights.tensor_names import is_unused

ADAPTER_FILE = "adapter_model.safetensors"


@dataclass(frozen=True)
class StoredAdapter:
    spec: AdapterSpec
    tensors: dict[str, torch.Tensor]
    """Under peft's names."""


def read_adapter(folder: Path, adaptable: Mapping[str, MatrixShape]) -> StoredAdapter:
    tensors = load_file(folder / ADAPTER_FILE)
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    return StoredAdapter(spec_of(read_json(folder / ADAPTER_CONFIG), shapes, adaptable), tensors)


def spec_of(
    settings: Mapping[str, Any], shapes: Mapping[str, Sequence[int]], adaptable: Mapping[str, MatrixShape]
) -> AdapterSpec:
    """From peft's config and the shapes of the adapter's tensors, for a model with these matrices."""
    factors = {name: factor_of(name) for name in shapes if not is_unused(name)}
    if others := [name for name, factor in factors.items() if factor is None]:
        raise RolloutError(f"The adapter has {list_some(others)}, which plain LoRA lacks.")
    shapes_of_a = {factor[0]: shapes[name] for name, factor in factors.items() if factor and factor[1] == "A"}
    targets = {}
    for layer, shape_of_a in shapes_of_a.items():
        name = _target_name(layer, shapes_of_a, adaptable)
        rank = shape_of_a[0] // max(1, adaptable[name].experts)
        targets[name] = Target(adaptable[name], rank, _scale_of(name, rank, settings))
    return AdapterSpec(targets)


def _target_name(
    layer: str, shapes_of_a: Mapping[str, Sequence[int]], adaptable: Mapping[str, MatrixShape]
) -> str:
    if layer in adaptable:
        return layer
    first, second = (f"{layer.removesuffix(INNER)}.{matrix}" for matrix in EXPERT_MATRICES)
    if first not in adaptable or not adaptable[first].experts:
        raise RolloutError(f"The adapter adapts {layer}, which is no linear layer of this model's blocks.")
    if layer.endswith(INNER):
        return first
    is_first = layer + INNER not in shapes_of_a and shapes_of_a[layer][1] == adaptable[first].inputs
    return first if is_first else second


def _scale_of(name: str, rank: int, settings: Mapping[str, Any]) -> float:
    patterns = (settings.get("alpha_pattern") or {}).items()
    alphas = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", name))
    return next(alphas, settings["lora_alpha"]) / (math.sqrt(rank) if settings.get("use_rslora") else rank)
