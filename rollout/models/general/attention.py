"""Reads a call to transformers' attention interface, and the mask that comes with it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch

from rollout.errors import RolloutError
from rollout.ops.backend import AttentionScoring

MaskFunction = Callable[..., torch.Tensor]
"""Whether a query sees a key, from the batch's, the head's, the query's and the key's indices."""
HARMLESS_TENSORS = ("position_ids", "cache_position")


@dataclass(frozen=True)
class AttentionCall:
    """The tensors are [1, heads, tokens, head size]."""

    module: torch.nn.Module
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    mask: torch.Tensor | None
    scoring: AttentionScoring

    @classmethod
    def of(
        cls,
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        *,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: torch.Tensor | None = None,
        **others: Any,
    ) -> Self:
        for name, other in others.items():
            if isinstance(other, torch.Tensor) and name not in HARMLESS_TENSORS:
                raise RolloutError(f"its attention takes {name}, which paged attention lacks")
        scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
        return cls(module, query, key, value, attention_mask, AttentionScoring(scale, softcap, s_aux))


def visible_keys(mask_function: MaskFunction, queries: torch.Tensor, key_count: int) -> torch.Tensor:
    zero, keys = torch.zeros(1, 1, dtype=torch.long), torch.arange(key_count)
    return mask_function(zero, zero, queries[:, None], keys[None]).expand(len(queries), key_count)


def window_of(mask_function: MaskFunction, context: int) -> int | None:
    """It asks the mask about the whole context, since no short sequence shows a long window."""
    queries = torch.tensor([0, 1, context // 3, context // 2, context - 2, context - 1])
    try:
        visible = visible_keys(mask_function, queries, context)
    except IndexError as error:
        raise RolloutError("its attention mask depends on the tokens") from error
    window, ages = int(visible[-1].sum()), queries[:, None] - torch.arange(context)
    if (visible & (ages < 0)).any():
        raise RolloutError("its attention is not causal")
    if not torch.equal(visible, (ages >= 0) & (ages < window)):
        raise RolloutError("its attention is in chunks, or has another mask than a causal or a sliding one")
    return window if window < context else None
