"""Causal attention over samples that are packed into one row, where a prompt's samples share its tokens."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

PACKED_ATTENTION = "rollout_packed"
# Not cuDNN, which builds a plan for every length that it has not seen.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Packing:
    """Attention sees the row unpacked: each sample whole, after a copy of its prompt."""

    lengths: list[int]
    unpack: torch.Tensor | None
    """For each unpacked token, its place in the row. None where no prompt is shared."""
    repack: torch.Tensor | None


def packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    scaling: float,
    packing: Packing,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """From [1, heads, tokens, size] to [1, tokens, heads, size], as transformers has it."""
    parts = (
        _pick(each.transpose(1, 2), packing.unpack).split(packing.lengths, 1) for each in (query, key, value)
    )
    with sdpa_kernel(BACKENDS):
        outputs = [
            scaled_dot_product_attention(
                q.transpose(1, 2),
                k.transpose(1, 2),
                v.transpose(1, 2),
                is_causal=True,
                scale=scaling,
                enable_gqa=True,
            ).transpose(1, 2)
            for q, k, v in zip(*parts, strict=True)
        ]
    return _pick(torch.cat(outputs, 1), packing.repack), None


def _pick(tokens: torch.Tensor, indices: torch.Tensor | None) -> torch.Tensor:
    return tokens if indices is None else tokens.index_select(1, indices)


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
