"""Which layers share a table of pages, and how many bytes a model keeps for a sample."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch

from rollout.engine.scheduler.limits import pages_for
from rollout.errors import RolloutError
from rollout.models.interface import Model
from rollout.ops.backend import AttentionShape, RecurrentShape


@dataclass(frozen=True)
class LayerKind:
    shape: AttentionShape
    layers: list[int]
    """Their numbers among the model's attention layers."""

    @property
    def bytes_per_token(self) -> int:
        return len(self.layers) * self.shape.bytes_per_token


@dataclass(frozen=True)
class CacheLayout:
    kinds: list[LayerKind]
    """The full layers, then the sliding ones, where the model has them. The first kind's KV is in pages."""
    recurrent: RecurrentShape | None

    @classmethod
    def of(cls, model: Model, dtype: torch.dtype, page_size: int, in_fp8: bool, max_length: int) -> Self:
        """A window that no sequence outgrows is as none."""
        by_window: dict[int | None, list[int]] = {}
        for number, layer in enumerate(model.attention_layers):
            slides = layer.window is not None and layer.window < max_length
            by_window.setdefault(layer.window if slides else None, []).append(number)
        if len(sizes := sorted(filter(None, by_window))) > 1:
            raise RolloutError(
                f"The model has sliding windows of several sizes, {sizes}. Only one is supported."
            )
        shape, kinds = AttentionShape(*model.heads, page_size, dtype, in_fp8), []
        for window in sorted(by_window, key=bool):
            is_plain = all(model.attention_layers[number].has_plain_scoring for number in by_window[window])
            kinds.append(
                LayerKind(replace(shape, window=window, has_plain_scoring=is_plain), by_window[window])
            )
        return cls(kinds, model.recurrent)

    @property
    def shape(self) -> AttentionShape:
        return self.kinds[0].shape

    @property
    def shapes(self) -> list[AttentionShape]:
        return [kind.shape for kind in self.kinds]

    @property
    def window(self) -> int | None:
        return self.kinds[-1].shape.window

    @property
    def page_bytes(self) -> int:
        return self.kinds[0].bytes_per_token * self.shape.page_size

    @cached_property
    def pages_per_block(self) -> int:
        """Enough for a recurrent state, or for a page of the second kind of layer. 0 if there is neither."""
        if self.recurrent:
            return pages_for(self.recurrent.bytes_per_state, self.page_bytes)
        return pages_for(len(self.kinds[1].layers), len(self.kinds[0].layers)) if len(self.kinds) > 1 else 0

    def bytes_per_token(self, sliding: bool) -> int:
        return sum(kind.bytes_per_token for kind in self.kinds if bool(kind.shape.window) == sliding)

    def sequence_bytes(self, length: int) -> int:
        """Of its KV."""
        return sum(kind.bytes_per_token * min(length, kind.shape.window or length) for kind in self.kinds)
