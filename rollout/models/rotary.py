"""Rotary position frequencies, from transformers, and their table."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from rollout.errors import RolloutError, require_choice, require_integer
from rollout.memory.device_memory import DeviceMemory
from rollout.models.description import SLIDING_ATTENTION, head_dim_of
from rollout.ops.backend import upload

# "dynamic" changes nothing within the model's context, and `require_fixed_rotation` covers "longrope".
ROPE_TYPES = ("default", "linear", "llama3", "yarn", "dynamic", "longrope", "proportional")

# On a CPU, a process's first cosine is now and then off by 2e-4 if several threads share it. A table
# filled by that call would differ from its refill at a wake, so the first is made here, on one thread.
torch.zeros(1, device="cpu").cos()


class Rotation(NamedTuple):
    frequencies: tuple[float, ...]
    gain: float
    """Of the cosines and the sines."""

    @property
    def dimensions(self) -> int:
        return 2 * len(self.frequencies)

    def allocate_table(self, memory: DeviceMemory, length: int) -> torch.Tensor:
        return memory.rebuilt("rotary table", [length, self.dimensions], torch.float32, self.fill_table)

    def fill_table(self, table: torch.Tensor) -> None:
        self.table_at(torch.arange(len(table), device=table.device), out=table)

    def table_at(self, positions: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """`positions` has one for each token, or a row with one for each frequency."""
        columns = positions if positions.ndim == 2 else positions[:, None]
        # In fp32, as in training: more precise angles would differ from the trainer's far into a sequence.
        angles = columns.float() * upload(np.array(self.frequencies, np.float32), positions.device)
        return torch.cat([angles.cos(), angles.sin()], dim=1, out=out).mul_(self.gain)


def rotation_of(config: Any, layer_type: str | None = None) -> Rotation:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS  # slow to import

    by_layer_type = _settings_by_layer_type(config)
    layer_type = None if None in by_layer_type else layer_type
    rope, head_dim = by_layer_type[layer_type], head_dim_of(config)
    kind = rope.get("rope_type", "default")
    require_choice("The model's rope_type", kind, ROPE_TYPES)
    rotated = int(head_dim * rope.get("partial_rotary_factor", 1))
    require_choice("The number of rotated dimensions", rotated, range(2, head_dim + 1, 2))
    with torch.device("cpu"):
        if kind == "default":  # which transformers leaves to each model
            exponents = torch.arange(0, rotated, 2, dtype=torch.float32) / rotated
            frequencies, gain = 1.0 / rope["rope_theta"] ** exponents, 1.0
        else:
            frequencies, gain = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    return Rotation(tuple(frequencies.tolist()), float(gain))


def longest_context(config: Any) -> int:
    """The config's, or YaRN's: model cards say to add its block without raising max_position_embeddings."""
    ropes = [rope for kind, rope in _settings_by_layer_type(config).items() if kind != SLIDING_ATTENTION]
    return max(config.max_position_embeddings, min(map(_stretched_by_yarn, ropes), default=0))


def context_length(config: Any, asked: int | None, setting: str = "max_model_len") -> int:
    """What YaRN adds must be asked for, since the KV cache needs room for one request of this length."""
    if asked is None:
        return config.max_position_embeddings
    require_integer(setting, asked, 2)
    if asked > (longest := longest_context(config)):
        remedy = "Lower it"
        if any(map(_stretched_by_yarn, ropes := _settings_by_layer_type(config).values())):
            remedy += ", or raise the YaRN factor in config.json if the model's card allows"
        elif any(ropes):
            remedy += (
                ". If the model's card allows a longer one, add its YaRN block (rope_scaling) to "
                "config.json, or raise max_position_embeddings there"
            )
        raise RolloutError(f"{setting}={asked} is past the model's context of {longest} tokens. {remedy}.")
    return int(asked)


def _stretched_by_yarn(rope: Mapping[str, Any]) -> int:
    if rope.get("rope_type") != "yarn" or not rope.get("factor"):
        return 0
    return int(rope["factor"] * rope["original_max_position_embeddings"])


def longest_fixed_rotation(config: Any) -> int:
    ropes = [rope for rope in _settings_by_layer_type(config).values() if rope.get("rope_type") == "longrope"]
    return min((rope["original_max_position_embeddings"] for rope in ropes), default=sys.maxsize)


def require_fixed_rotation(config: Any, max_length: int) -> None:
    if max_length > (longest := longest_fixed_rotation(config)):
        raise RolloutError(
            f"The model's rope_type is longrope, which turns every position otherwise once a sequence "
            f"passes {longest} tokens, so its cached keys would be wrong. "
            f"Set max_model_len to {longest} or less."
        )


def _settings_by_layer_type(config: Any) -> dict[str | None, Mapping[str, Any]]:
    """Settings that all layers share are under None."""
    rope = getattr(config, "rope_parameters", None) or {}
    return {name: part for name, part in rope.items() if isinstance(part, Mapping)} or {None: rope}
