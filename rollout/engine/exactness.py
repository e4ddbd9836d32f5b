"""Which models and settings can run on the kernels that the engine and the built-in trainer share."""

from collections.abc import Mapping
from typing import Any

import torch

from rollout.errors import RolloutError
from rollout.models.description import SLIDING_ATTENTION, head_dim_of, layer_types_of
from rollout.models.layers import GELU
from rollout.models.registry import native_obstacle
from rollout.models.vision.families import placeholder_ids_of
from rollout.ops.card import AMPERE, card_of

DENSE_MODELS = ("llama", "qwen2", "qwen3")
HEAD_DIMS = (64, 128)


def obstacles_to_shared_kernels(config: Any, dtype: torch.dtype, device: torch.device) -> dict[str, bool]:
    """Whether each one applies."""
    obstacles = {
        "a CPU": device.type == "cpu",
        "a GPU before Ampere": device.type == "cuda" and card_of(device).capability < AMPERE,
        f"dtype={str(dtype).removeprefix('torch.')}": dtype != torch.bfloat16,
    }
    if config.model_type not in DENSE_MODELS:
        return obstacles | {f"the architecture {config.model_type}": True}
    return obstacles | {
        "a config that the native path refuses": bool(native_obstacle(config)),
        "a sliding window": SLIDING_ATTENTION in layer_types_of(config),
        "a GELU gate": getattr(config, "hidden_act", None) == GELU,
        f"a head size of {head_dim_of(config)}": head_dim_of(config) not in HEAD_DIMS,
    }


def obstacles_to_exact_mode(config: Any, dtype: torch.dtype, device: torch.device) -> dict[str, bool]:
    """Equal bits also rest on the card's instructions, and have been shown on Hopper alone."""
    is_other_gpu = device.type == "cuda" and not card_of(device).is_hopper
    obstacles = {
        "a GPU other than a Hopper": is_other_gpu,
        "a model with vision": bool(placeholder_ids_of(config)),
    }
    return obstacles | obstacles_to_shared_kernels(config, dtype, device)


def refuse_inexact(obstacles: Mapping[str, bool]) -> None:
    if names := [name for name, applies in obstacles.items() if applies]:
        raise RolloutError(
            f"exact=true cannot give equal bits with {', or with '.join(names)}. "
            "Change that, or set exact=false."
        )
