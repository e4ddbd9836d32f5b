"""What a back end must compute. The models and the engine see nothing else of it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch

from rollout.ops import int4
from rollout.ops.batches import DecodeBatch, PrefillBatch
from rollout.ops.fp8 import FP8

NORM_EPS = 1e-6  # of the delta rule's queries and keys


class AttentionScoring(NamedTuple):
    """How a layer turns the products of its queries and keys into weights."""

    scale: float | None = None
    """By default, one over the root of the head size."""
    soft_cap: float | None = None
    """A scaled score s becomes cap * tanh(s / cap)."""
    sinks: torch.Tensor | None = None
    """For each query head, the score of an extra key whose value is zero."""


PLAIN_SCORING = AttentionScoring()


class Attend(Protocol):
    def __call__(
        self, query: torch.Tensor, kv: torch.Tensor, scoring: AttentionScoring = ..., /
    ) -> torch.Tensor:
        """From queries [tokens, heads, head size] and one layer's KV. The output has the queries' shape."""


@dataclass(frozen=True)
class AttentionShape:
    """One layer's KV is [2, pages, page_size, kv_heads, head_dim]. Its pages need not be adjacent."""

    query_heads: int
    kv_heads: int
    head_dim: int
    page_size: int
    dtype: torch.dtype
    in_fp8: bool = False
    window: int | None = None
    """How many keys a query sees, its own among them."""
    has_plain_scoring: bool = True

    @property
    def kv_dtype(self) -> torch.dtype:
        return FP8 if self.in_fp8 else self.dtype

    @property
    def bytes_per_token(self) -> int:
        return 2 * self.kv_heads * self.head_dim * self.kv_dtype.itemsize


@dataclass(frozen=True)
class RecurrentShape:
    """Of a model's Gated DeltaNet layers."""

    layers: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    @property
    def history(self) -> tuple[int, int]:
        return self.taps - 1, 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def matrices(self) -> tuple[int, int, int]:
        return self.value_heads, self.key_dim, self.value_dim

    @property
    def bytes_per_state(self) -> int:
        return self.layers * (math.prod(self.history) + math.prod(self.matrices)) * torch.float32.itemsize


@dataclass(frozen=True)
class ModelNeeds:
    """The kernel paths that a model takes. Only those are checked at the start, as each must be compiled."""

    rotated: int
    norm_offset: float = 0.0
    gelu: bool = False
    experts: bool = False
    clamped_gate: bool = False
    quantization: str | None = None
    adapter_rank: int = 0
    soft_cap: float | None = None
    sinks: bool = False
    rotary_rows: bool = False
    recurrent: RecurrentShape | None = None


class DeltaInputs(NamedTuple):
    """One row for each token. The last two are in fp32, with a column for each value head."""

    channels: torch.Tensor
    """The queries, the keys, then the values."""
    log_decays: torch.Tensor
    rates: torch.Tensor

    def split(self, matrices: torch.Tensor) -> list[torch.Tensor]:
        """The queries, keys and values, by head, for states shaped like `matrices`."""
        heads, key_dim, value_dim = matrices.shape[1:]
        key_size = (self.channels.shape[1] - heads * value_dim) // 2
        parts = self.channels.split([key_size, key_size, heads * value_dim], dim=1)
        sizes = key_dim, key_dim, value_dim
        return [part.unflatten(1, (-1, size)) for part, size in zip(parts, sizes, strict=True)]


Recur = Callable[[int, torch.Tensor, DeltaInputs], torch.Tensor]
"""(layer, the convolution's weights, inputs) -> [tokens, value heads, value size]."""


class LowRank(NamedTuple):
    """An adapter on a matrix that stacks up to three parts, each with factors of its own."""

    down: torch.Tensor
    """[parts * rank, inputs]. The rank is a power of two, from 16 on."""
    up: torch.Tensor
    """[outputs, rank], with the adapter's scale in it."""
    later_parts: tuple[int, ...] = ()
    """The first output of each part but the first."""

    def share(self, hidden: torch.Tensor) -> torch.Tensor:
        """What it adds to the product."""
        lows = (hidden @ self.down.T).split(self.up.shape[1], dim=1)
        ups = self.up.tensor_split(self.later_parts)
        return torch.cat([low @ up.T for low, up in zip(lows, ups, strict=True)], dim=1)


class Matrix(NamedTuple):
    """For experts, each tensor has a first axis more."""

    values: torch.Tensor
    scales: torch.Tensor | None = None
    """With quantised values only. Their dtype says which format they have."""
    adapter: LowRank | None = None

    @property
    def inputs(self) -> int:
        return self.values.shape[-1] * (int4.PER_WORD if self.values.dtype == int4.WORD else 1)

    def of_expert(self, expert: int) -> "Matrix":
        adapter = self.adapter and LowRank(self.adapter.down[expert], self.adapter.up[expert])
        return Matrix(self.values[expert], None if self.scales is None else self.scales[expert], adapter)


class Routing(NamedTuple):
    chosen: int
    renormalise: bool
    """Whether the chosen experts' shares are scaled to a sum of 1."""
    first: int
    """The number of this rank's first expert."""


class ClampedGate(NamedTuple):
    """Of gpt-oss's experts, which have biases, and whose gates alternate with their partners."""

    gate_and_up_bias: torch.Tensor
    down_bias: torch.Tensor
    limit: float
    sharpness: float


class HeadNorms(NamedTuple):
    """RMS norms applied to each query and key head before rotation."""

    query: torch.Tensor
    key: torch.Tensor
    eps: float
    offset: float = 0.0


class TokenPositions(NamedTuple):
    """Where each token of a step sits in its sequence, and in the KV cache."""

    positions: torch.Tensor
    write_pages: torch.Tensor
    rotary_table: torch.Tensor
    """[max positions, rotated dimensions] in fp32: the cosines, then the sines."""
    rotary_rows: torch.Tensor | None = None
    """Each token's row of that, if it is not its position."""


class SamplingRows(NamedTuple):
    """One entry per row of logits."""

    key_low: torch.Tensor
    key_high: torch.Tensor
    temperature: torch.Tensor
    top_k: torch.Tensor
    top_p: torch.Tensor
    min_p: torch.Tensor
    filtered_logprobs: torch.Tensor


INPUT_FIELDS = ("tokens", "slots", "owners", "positions", "write_pages", *SamplingRows._fields)
"""Of a decode step's table of inputs, which has a column for each token. An owner is a row of the batch."""


class DecodeShape(NamedTuple):
    """Decode steps of equal shape launch the same kernels, so one CUDA graph serves them all."""

    tokens: int
    grouped: bool = False
    verifies: bool = False


class Runs(NamedTuple):
    """Where a verifying step's rows lie among its tokens. The step itself fills these in, on the device."""

    table: torch.Tensor
    """For each row: its first token, its count of tokens, and the position of the first."""
    owners: torch.Tensor
    """Each token's row. Tokens after the last run are padding, and name row 0."""


@dataclass(frozen=True)
class DecodeLimits:
    rows: int
    pages_per_row: int
    grouping: bool
    draft_tokens: int = 0
    verified_tokens: int = 0


class Attention(Protocol):
    """A plan holds until the next one is made."""

    graph_shapes: list[DecodeShape]

    def plan_prefill(self, batch: PrefillBatch) -> Attend: ...

    def plan_decode(
        self, batch: DecodeBatch, shape: DecodeShape | None = None, runs: Runs | None = None
    ) -> tuple[DecodeShape, Attend]:
        """Choose a shape with room for the batch, unless one is given. Only a verifying one reads `runs`."""


class Ops(Protocol):
    def rms_norm(
        self, hidden: torch.Tensor, weight: torch.Tensor, eps: float, offset: float = 0.0
    ) -> torch.Tensor:
        """The gain is `weight + offset`."""

    def add_rms_norm(
        self,
        hidden: torch.Tensor,
        residual: torch.Tensor,
        weight: torch.Tensor,
        eps: float,
        offset: float = 0.0,
    ) -> torch.Tensor:
        """Add `hidden` to `residual` in place and return the sum's norm. May overwrite `hidden`."""

    def linear(
        self, hidden: torch.Tensor, weight: Matrix, bias: torch.Tensor | None, gated: bool, gelu: bool = False
    ) -> torch.Tensor:
        """If `gated`, the SiLU or the tanh GELU of the product's first half, times its second half."""

    def experts(
        self,
        hidden: torch.Tensor,
        scores: torch.Tensor,
        routing: Routing,
        gate_and_up: Matrix,
        down: Matrix,
        clamped: ClampedGate | None = None,
        record: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """This rank's gated MLPs among each token's best, weighted by the softmax of all ranks' `scores`.

        The chosen experts' numbers are written to `record`.
        """

    def convolve_step(
        self,
        channels: torch.Tensor,
        weights: torch.Tensor,
        histories: torch.Tensor,
        slots: torch.Tensor,
        is_new: torch.Tensor,
        runs: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The SiLU of a causal convolution, for one token a row, which then joins `histories[slots]`.

        `runs` gives each row its first token, its count of tokens, and how many of those join. That is at
        least one, unless the row has none.
        """

    def delta_chunks(
        self, inputs: DeltaInputs, states: torch.Tensor, starts: np.ndarray
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The gated delta rule over runs of tokens, each from its own state. Returns the final states too."""

    def delta_step(
        self,
        inputs: DeltaInputs,
        states: torch.Tensor,
        slots: torch.Tensor,
        is_new: torch.Tensor,
        runs: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The same, in place on `states[slots]`, for rows as in `convolve_step`. A new one starts at 0."""

    def rotate_and_store(
        self, qkv: torch.Tensor, norms: HeadNorms | None, token_positions: TokenPositions, kv: torch.Tensor
    ) -> torch.Tensor:
        """Normalise and rotate queries and keys, write keys and values to `kv`, return the queries."""

    def logits(self, hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """In fp32."""

    def sample(
        self,
        logits: torch.Tensor,
        rows: SamplingRows,
        vocab_limit: int,
        out: tuple[torch.Tensor, torch.Tensor],
    ) -> None:
        """Write each row's token (below `vocab_limit`) and its log-prob, which is NaN for bad logits."""

    def logprobs_of(
        self, logits: torch.Tensor, tokens: torch.Tensor, temperatures: torch.Tensor, vocab_limit: int
    ) -> torch.Tensor:
        """The unfiltered log-probs that `sample` reports when it draws these tokens."""


def stage(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A host tensor that can be copied to `device` without waiting for the step that is running."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    return stage(array, device).to(device, non_blocking=True)
