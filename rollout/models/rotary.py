"""Rotary position frequencies and their table."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from rollout.errors import require_choice

# On a CPU, a process's first cosine is now and then off by 2e-4 if several threads share it. A table
# filled by that call would differ from its refill at a wake, so the first is made here, on one thread.
torch.zeros(1, device="cpu").cos()


def rotary_frequencies(rope: Mapping[str, Any], head_dim: int) -> torch.Tensor:
    kind = rope.get("rope_type", "default")
    require_choice("The model's rope_type", kind, ("default", "linear", "llama3"))
    rotated = int(head_dim * rope.get("partial_rotary_factor", 1))
    require_choice("The number of rotated dimensions", rotated, range(2, head_dim + 1, 2))
    # In fp32, as in training: more precise angles would differ from the trainer's far into a sequence.
    exponents = torch.arange(0, rotated, 2, dtype=torch.float32, device="cpu") / rotated
    frequencies = 1.0 / rope["rope_theta"] ** exponents
    if kind == "linear":
        return frequencies / rope["factor"]
    if kind == "llama3":
        # Waves that turn often within the original context are kept, slow ones are stretched,
        # and those between are blended.
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        return frequencies * kept + frequencies / rope["factor"] * (1 - kept)
    return frequencies


def fill_rotary_table(frequencies: torch.Tensor, table: torch.Tensor) -> None:
    positions = torch.arange(len(table), dtype=torch.float32, device=table.device)
    angles = positions[:, None] * frequencies.to(table.device)
    torch.cat([angles.cos(), angles.sin()], dim=1, out=table)
