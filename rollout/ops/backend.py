"""What a back end must compute. The models and the engine see nothing else of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch

from rollout.batches import DecodeBatch, PrefillBatch

Attend = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""(queries [tokens, heads, head size], one layer's KV) -> output, shaped like the queries."""


@dataclass(frozen=True)
class AttentionShape:
    """One layer's KV is [2, pages, page_size, kv_heads, head_dim]."""

    query_heads: int
    kv_heads: int
    head_dim: int
    page_size: int
    dtype: torch.dtype

    @property
    def bytes_per_token(self) -> int:
        return 2 * self.kv_heads * self.head_dim * self.dtype.itemsize


class HeadNorms(NamedTuple):
    """RMS norms applied to each query and key head before rotation."""

    query: torch.Tensor
    key: torch.Tensor
    eps: float


class Placement(NamedTuple):
    """Where each token of a step sits in its sequence, and in the KV cache."""

    positions: torch.Tensor
    write_pages: torch.Tensor
    rotary_table: torch.Tensor
    """[max positions, head size] in fp32: the cosines, then the sines."""


class SamplingRows(NamedTuple):
    """One entry per row of logits."""

    key_low: torch.Tensor
    key_high: torch.Tensor
    temperature: torch.Tensor
    top_k: torch.Tensor
    top_p: torch.Tensor
    min_p: torch.Tensor
    filtered_logprobs: torch.Tensor


class DecodeShape(NamedTuple):
    """Decode steps of equal shape launch the same kernels, so one CUDA graph serves them all."""

    rows: int
    grouped: bool = False


class Attention(Protocol):
    """A plan holds until the next one is made."""

    graph_shapes: list[DecodeShape]

    def plan_prefill(self, batch: PrefillBatch) -> Attend: ...

    def plan_decode(self, batch: DecodeBatch, shape: DecodeShape | None = None) -> tuple[DecodeShape, Attend]:
        """Choose a shape with at least the batch's rows, unless one is given."""


class Ops(Protocol):
    def rms_norm(self, hidden: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor: ...

    def add_rms_norm(
        self, hidden: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
    ) -> torch.Tensor:
        """Add `hidden` to `residual` in place and return the sum's norm. May overwrite `hidden`."""

    def linear(
        self, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, gated: bool
    ) -> torch.Tensor:
        """If `gated`, the SiLU of the product's first half times its second half."""

    def rotate_and_store(
        self, qkv: torch.Tensor, norms: HeadNorms | None, placement: Placement, kv: torch.Tensor
    ) -> torch.Tensor:
        """Normalise and rotate queries and keys, write keys and values to `kv`, return the queries."""

    def logits(self, hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """In fp32."""

    def sample(
        self, logits: torch.Tensor, rows: SamplingRows, drawable: int, out: tuple[torch.Tensor, torch.Tensor]
    ) -> None:
        """Write each row's token (below `drawable`) and its log-prob, which is NaN for bad logits."""


def stage(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A host tensor that can be copied to `device` without waiting for the step that is running."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    return stage(array, device).to(device, non_blocking=True)
