"""Causal attention over samples that are packed into one row, where a prompt's samples share its tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from rollout.errors import RolloutError
from rollout.images.layout import Span
from rollout.ops.backend import AttentionScoring
from rollout.ops.reference import dense_attention
from rollout.training.block_attention import attend_in_blocks
from rollout.training.flash_attention import flash_attention, suits_flash_attention
from rollout.training.packing import Packing

# Not cuDNN, which builds a plan for every length that it has not seen.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# What transformers' layers hand on to attention, although it was meant for them.
WITHOUT_EFFECT = ("position_ids", "cache_position", "use_cache", "output_attentions", "output_router_logits")
NEUTRAL_VALUES = {"dropout": 0, "is_causal": True}


def packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None = None,
    *,
    packing: Packing,
    spans: Sequence[Span] = (),
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """From [1, heads, tokens, size] to [1, tokens, heads, size], as transformers has it."""
    _refuse_unknown(module, {"attention_mask": attention_mask, **others})
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    if packing.key_places is not None:
        key, value = (states.index_select(0, packing.key_places) for states in (key, value))
    if sliding_window is not None and sliding_window >= max(packing.key_lengths):
        sliding_window = None
    scale = query.shape[2] ** -0.5 if scaling is None else scaling
    scoring = AttentionScoring(scale, softcap, s_aux)
    output = _causal(query, key, value, packing, scoring, sliding_window)
    for span in spans:
        keys = slice(first := sum(packing.key_lengths[: span.part]), first + span.positions.stop)
        own = _both_ways(query[span.rows], key[keys], value[keys], scoring, sliding_window)
        output = output.slice_scatter(own, 0, span.rows.start, span.rows.stop)
    return output[None], None


def _causal(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    packing: Packing,
    scoring: AttentionScoring,
    window: int | None,
) -> torch.Tensor:
    if suits_flash_attention(query, value, packing, scoring):
        return flash_attention(query, key, value, packing, scoring, window)
    runs = zip(
        query.split(packing.query_lengths),
        key.split(packing.key_lengths),
        value.split(packing.key_lengths),
        strict=True,
    )
    if window is not None or scoring.soft_cap is not None or scoring.sinks is not None:
        return torch.cat([attend_in_blocks(*run, scoring, window) for run in runs])
    with sdpa_kernel(BACKENDS):
        return torch.cat([_attend(*run, scoring.scale) for run in runs], 1)[0]


def _both_ways(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: AttentionScoring, window: int | None
) -> torch.Tensor:
    """The queries are those of the last keys, and see all of those."""
    visible = query.new_ones(len(query), len(key), dtype=torch.bool)
    visible.triu_(len(key) - len(query) - (window or len(key)) + 1)
    query, key, value = (each.transpose(0, 1)[None] for each in (query, key, value))
    with sdpa_kernel(BACKENDS):
        return dense_attention(query, key, value, visible, scoring)[0].transpose(0, 1)


def _refuse_unknown(module: torch.nn.Module, arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if value is None or name in WITHOUT_EFFECT:
            continue
        if name not in NEUTRAL_VALUES or value != NEUTRAL_VALUES[name]:
            raise RolloutError(
                f"{type(module).__name__} gives its attention the argument {name}, which the built-in "
                "trainer cannot honour. Use another model, or another trainer."
            )


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scaling: float | None
) -> torch.Tensor:
    borrowed = len(key) - len(query)
    mask = query.new_ones(len(query), len(key), dtype=torch.bool).tril_(borrowed) if borrowed else None
    query, key, value = (each.transpose(0, 1)[None] for each in (query, key, value))
    return scaled_dot_product_attention(
        query, key, value, mask, is_causal=not borrowed, scale=scaling, enable_gqa=True
    ).transpose(1, 2)
