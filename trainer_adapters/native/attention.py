"""Causal attention over samples that are packed into one row, where a prompt's samples share its tokens."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from rollout.ops.backend import upload
from rollout.ops.page_lists import running_total
from rollout.torch_internals import causal_flash_attention

PACKED_ATTENTION = "rollout_packed"
# Not cuDNN, which builds a plan for every length that it has not seen.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Packing:
    """The row is a series of runs. Each attends to itself and to the prompt, if an earlier run holds that."""

    def __init__(self, runs: list[tuple[range, range]], device: torch.device) -> None:
        """Each run is its borrowed prompt's places in the row, then its own."""
        self.runs = runs
        self.query_lengths = [len(own) for _, own in runs]
        self.key_lengths = [len(prompt) + len(own) for prompt, own in runs]
        self.query_starts = torch.from_numpy(running_total(self.query_lengths)).to(device)
        self.key_starts = torch.from_numpy(running_total(self.key_lengths)).to(device)

    @cached_property
    def key_places(self) -> torch.Tensor | None:
        if self.key_lengths == self.query_lengths:
            return None
        places = [np.arange(each.start, each.stop) for run in self.runs for each in run]
        return upload(np.concatenate(places), self.key_starts.device)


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
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    if packing.key_places is not None:
        key, value = (each.index_select(0, packing.key_places) for each in (key, value))
    if _suits_flash_attention(query):
        output = causal_flash_attention(
            query,
            key,
            value,
            query_starts=packing.query_starts,
            key_starts=packing.key_starts,
            longest_query=max(packing.query_lengths),
            longest_key=max(packing.key_lengths),
            scale=scaling,
        )
        return output[None], None
    runs = (
        query.split(packing.query_lengths),
        key.split(packing.key_lengths),
        value.split(packing.key_lengths),
    )
    with sdpa_kernel(BACKENDS):
        return torch.cat([_attend(*run, scaling) for run in zip(*runs, strict=True)], 1), None


def _suits_flash_attention(query: torch.Tensor) -> bool:
    fits = query.is_cuda and query.itemsize == 2 and query.shape[2] in range(8, 257, 8)
    return fits and torch.cuda.get_device_capability(query.device) >= (8, 0)


def _attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scaling: float) -> torch.Tensor:
    borrowed = len(key) - len(query)
    mask = query.new_ones(len(query), len(key), dtype=torch.bool).tril_(borrowed) if borrowed else None
    query, key, value = (each.transpose(0, 1)[None] for each in (query, key, value))
    return scaled_dot_product_attention(
        query, key, value, mask, is_causal=not borrowed, scale=scaling, enable_gqa=True
    ).transpose(1, 2)


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
