"""What the engine needs of a model, and what it gives one for a forward pass."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from rollout.memory.device_memory import DeviceMemory
from rollout.models.parameters import Parameters
from rollout.models.sharding import TensorRanks
from rollout.ops.backend import Attend, ModelNeeds, Ops, Recur, RecurrentShape


@dataclass(frozen=True)
class AttentionLayer:
    """`AttentionScoring` says what the last three mean."""

    window: int | None = None
    """How many keys a query sees, its own among them."""
    scale: float | None = None
    soft_cap: float | None = None
    has_sinks: bool = False

    @property
    def has_plain_scoring(self) -> bool:
        return self.scale is None and self.soft_cap is None and not self.has_sinks


class Heads(NamedTuple):
    """Of one rank, in every attention layer."""

    query: int
    kv: int
    size: int


class LayerCache(NamedTuple):
    """An attention layer writes each token's key and value to `kv[:, page, position % page size]`."""

    kv: torch.Tensor
    write_pages: torch.Tensor
    attend: Attend


class ImageInputs(NamedTuple):
    """Of a row of tokens, some of which are an image's, or come after one."""

    places: torch.Tensor
    features: torch.Tensor | None
    """[places, levels, hidden size]: the embedding, then what is added after each of the first layers."""
    rotary_table: torch.Tensor | None
    """With a row for each token, if the model's rotation has three axes."""

    def spliced(self, embedded: torch.Tensor) -> torch.Tensor:
        if self.features is None:
            return embedded
        return embedded.index_copy(-2, self.places, self._level(0, embedded))

    def after_layer(self, layer: int, hidden: torch.Tensor) -> torch.Tensor:
        if self.features is None or layer + 1 >= self.features.shape[1]:
            return hidden
        return hidden.index_add(-2, self.places, self._level(layer + 1, hidden))

    def _level(self, level: int, like: torch.Tensor) -> torch.Tensor:
        assert self.features is not None
        return self.features[:, level].to(like.dtype).view(*like.shape[:-2], len(self.places), -1)


@dataclass(frozen=True)
class Step:
    """All that a forward pass needs besides its tokens, which are in one row."""

    ops: Ops
    positions: torch.Tensor
    caches: list[LayerCache]
    """One for each of the model's `attention_layers`."""
    recur: Recur | None
    experts: torch.Tensor | None = None
    """Where to record each token's experts: [tokens, layers with experts, chosen]."""
    images: ImageInputs | None = None
    rotary_rows: torch.Tensor | None = None
    """Each token's row of the rotary table, where images have made that differ from its position."""


class Model(Protocol):
    """Building one takes no memory."""

    parameters: Parameters
    ranks: TensorRanks
    heads: Heads
    attention_layers: list[AttentionLayer]
    recurrent: RecurrentShape | None
    output_width: int
    """Of the final hidden states."""
    activation_sizes: Any
    """What the engine sizes its working memory by, under the names that Llama's config has."""
    waits_for_device: bool
    """If a call does, no CUDA graph can hold it."""

    def needs(self) -> ModelNeeds: ...

    def allocate(self, memory: DeviceMemory, max_length: int) -> None:
        """Called once the weights have their memory. Every other tensor gets its own, with a wake policy."""

    def __call__(self, tokens: torch.Tensor, step: Step) -> torch.Tensor:
        """The final hidden states."""

    def logits(self, hidden: torch.Tensor, ops: Ops) -> torch.Tensor:
        """In fp32."""
