"""Settles the device, the dtype and how much KV there is, before anything is allocated."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from rollout.engine.cache_layout import CacheLayout
from rollout.engine.scheduler.limits import Blocks, Limits, most_pages_in_prefill, pages_for
from rollout.engine.scheduler.tables import MOST_SNAPSHOTS, PAGES_TO_ADMIT
from rollout.engine.speculation import most_verified_tokens
from rollout.errors import RolloutError, format_bytes, require_choice, require_integer, require_number
from rollout.models.description import chosen_share_of

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
SHORT_DTYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
KV_DTYPES = ("auto", "fp8")
DEFAULT_UTILIZATION, DEFAULT_BATCH_SIZE, DEFAULT_PREFILL_TOKENS = 0.8, 512, 8192
ROWS_PER_SNAPSHOT = 4
CPU_KV_BYTES = 2**31
# The CUDA context, the graphs, and the workspaces of cuBLAS and FlashInfer.
GPU_OVERHEAD_BYTES = 2**30
NCCL_BYTES = 2**30  # an allowance for a communicator's channels and kernels


def choose_device(device: str | torch.device) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise RolloutError(f"device must be auto, cpu, cuda or cuda:N, not {device!r}.")
    if chosen.type == "cpu":
        return torch.device("cpu")
    if (chosen.index or 0) >= torch.cuda.device_count():
        raise RolloutError(f"device is {device}, but PyTorch sees {torch.cuda.device_count()} GPUs. Use cpu.")
    return torch.device("cuda", torch.cuda.current_device() if chosen.index is None else chosen.index)


def choose_dtype(dtype: str | torch.dtype, device_type: str) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    name = SHORT_DTYPE_NAMES.get(name, name)
    require_choice("dtype", name, ("auto", *DTYPES))
    if name == "auto":
        return torch.bfloat16 if device_type == "cuda" else torch.float32
    return DTYPES[name]


@dataclass(frozen=True)
class EngineSizing:
    """What an engine with these settings takes on a GPU."""

    config: Any
    layout: CacheLayout
    weight_bytes: int
    is_quantised: bool
    max_model_len: int
    kv_cache_tokens: int | None
    max_batch_size: int
    prefill_chunk_tokens: int
    tensor_parallel: int = 1
    draft_tokens: int = 0
    budgets_drafts: bool = False

    def __post_init__(self) -> None:
        require_integer("max_batch_size", self.max_batch_size, 1, 4096)
        require_integer("prefill_chunk_tokens", self.prefill_chunk_tokens, 1, 65_536)
        require_kv_tokens(self.kv_cache_tokens, self.max_model_len)

    @property
    def verified_tokens(self) -> int:
        return most_verified_tokens(self.max_batch_size, self.draft_tokens, self.budgets_drafts)

    @property
    def prefill_bytes(self) -> int:
        return self.prefill_chunk_tokens * self._bytes_per_token

    @property
    def working_bytes(self) -> int:
        """The temporaries of a decode step and of a prefill."""
        config, shape, rows = self.config, self.layout.shape, self.max_batch_size
        step_tokens = max(rows, self.verified_tokens)
        # In the graphs' pool, and outside it. Ranks add their own part, a collective's buffer and its parts.
        logits = (5 if self.tensor_parallel > 1 else 2) * step_tokens * config.vocab_size * 4
        total = step_tokens * self._bytes_per_token + self.prefill_bytes + logits
        if self.is_quantised:  # one matrix is widened at a time
            total += config.hidden_size * max(self._qkv, 2 * self._mlp // 3) * shape.dtype.itemsize
        if self.draft_tokens:  # attention's fp32 parts: one of a row's own keys, and one of its prompt
            total += 2 * rows * (1 + self.draft_tokens) * shape.query_heads * shape.head_dim * 4
        if recurrent := self.layout.recurrent:
            # Every layer's inputs, and the output's gate beside them, wait until drafts are accepted.
            values = recurrent.history[1] + recurrent.value_heads * recurrent.value_dim
            kept = values * shape.dtype.itemsize + 2 * recurrent.value_heads * 4
            total += self.verified_tokens * recurrent.layers * kept
        return total + (self.tensor_parallel > 1) * NCCL_BYTES

    @property
    def bytes_beside_cache(self) -> int:
        return self.weight_bytes + GPU_OVERHEAD_BYTES + self.working_bytes

    @property
    def unit_bytes(self) -> int:
        """The cache is counted in blocks if it has them, and else in pages."""
        return self.layout.page_bytes * max(1, self.layout.pages_per_block)

    @property
    def least_units(self) -> int:
        """Those of one request."""
        layout, page_size = self.layout, self.layout.shape.page_size
        pages = window_pages = pages_for(self.max_model_len, page_size)
        if layout.window:
            window_pages = min(
                pages, most_pages_in_prefill(layout.window, self.prefill_chunk_tokens, page_size)
            )
        return _units_for(layout, pages, window_pages, states=1)

    def units_in(self, spare_bytes: int) -> int:
        """No more than a full batch could use, and no fewer than the settings need."""
        layout, rows = self.layout, self.max_batch_size
        pages = pages_for(self.kv_cache_tokens or self.max_model_len, layout.shape.page_size)
        least, most = self.least_units, rows * _units_for(layout, pages, pages, states=1)
        if self.kv_cache_tokens is not None:
            states = rows + rows // ROWS_PER_SNAPSHOT
            least, most = (_units_for(layout, pages, pages, count) for count in (1, states))
        return max(least, min(most, spare_bytes // self.unit_bytes))

    def pages_in(self, units: int) -> int:
        if self.kv_cache_tokens is not None:
            return pages_for(self.kv_cache_tokens, self.layout.shape.page_size)
        if not (each := self.layout.pages_per_block):
            return units
        return (units - 1) * each if self.layout.recurrent else units * each // (each + 1)

    def require_one_request(self, card_bytes: int, gpu_memory_utilization: float) -> None:
        budget, needed = int(card_bytes * gpu_memory_utilization), self.least_units * self.unit_bytes
        if self.kv_cache_tokens is None and budget - self.bytes_beside_cache < needed:
            raise RolloutError(
                f"Too little KV memory: one request of {self.max_model_len} tokens needs "
                f"{format_bytes(needed)}, but of the {format_bytes(budget)} "
                f"allowed, weights take {format_bytes(self.weight_bytes)} and working memory "
                f"{format_bytes(GPU_OVERHEAD_BYTES + self.working_bytes)}. "
                f"Raise gpu_memory_utilization from {gpu_memory_utilization}, or lower max_model_len."
            )

    @property
    def _qkv(self) -> int:
        shape = self.layout.shape
        return (shape.query_heads + 2 * shape.kv_heads) * shape.head_dim

    @property
    def _mlp(self) -> int:
        config = self.config
        dense = 3 * getattr(config, "intermediate_size", 0)
        if not chosen_share_of(config):
            return dense
        inner = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
        return max(dense, config.num_experts_per_tok * (inner + config.hidden_size))

    @property
    def _bytes_per_token(self) -> int:
        layout = self.layout
        delta_net = 12 * layout.recurrent.history[1] if layout.recurrent else 0
        values = 4 * self.config.hidden_size + self._mlp + 2 * self._qkv + delta_net
        return values * layout.shape.dtype.itemsize


def choose_limits(
    config: Any,
    layout: CacheLayout,
    device: torch.device,
    weight_bytes: int,
    is_quantised: bool,
    *,
    gpu_memory_utilization: float,
    **settings: Any,
) -> Limits:
    """A function of the settings and the card's size alone: what is free today plays no part."""
    require_number("gpu_memory_utilization", gpu_memory_utilization, 0, 1)
    sizing, total = EngineSizing(config, layout, weight_bytes, is_quantised, **settings), _total_bytes(device)
    spare = CPU_KV_BYTES
    if device.type != "cpu":
        sizing.require_one_request(total, gpu_memory_utilization)
        spare = int(total * gpu_memory_utilization) - sizing.bytes_beside_cache
    units = int(sizing.units_in(spare))
    if sizing.kv_cache_tokens is not None and (needed := units * sizing.unit_bytes) > total:
        raise RolloutError(
            f"kv_cache_tokens={sizing.kv_cache_tokens} needs {format_bytes(needed)}, more than this "
            f"machine's {format_bytes(total)} on {device}. Lower it."
        )
    return Limits(
        page_size=int(layout.shape.page_size),
        pages=int(sizing.pages_in(units)),
        max_model_len=sizing.max_model_len,
        max_batch_size=int(sizing.max_batch_size),
        prefill_chunk_tokens=int(sizing.prefill_chunk_tokens),
        draft_tokens=sizing.draft_tokens,
        verified_tokens=int(sizing.verified_tokens),
        window=layout.window,
        blocks=Blocks(units, layout.pages_per_block, bool(layout.recurrent))
        if layout.pages_per_block
        else None,
    )


def _units_for(layout: CacheLayout, pages: int, window_pages: int, states: int) -> int:
    """With blocks, there is also the room that the scheduler wants before it admits a sample."""
    if not layout.pages_per_block:
        return window_pages if layout.window else pages
    others = states + MOST_SNAPSHOTS if layout.recurrent else window_pages + PAGES_TO_ADMIT
    return pages_for(pages + PAGES_TO_ADMIT, layout.pages_per_block) + others


def require_kv_tokens(kv_cache_tokens: int | None, max_model_len: int) -> None:
    if kv_cache_tokens is None:
        return
    require_integer("kv_cache_tokens", kv_cache_tokens, 1)
    if kv_cache_tokens < max_model_len:
        raise RolloutError(
            f"Too little KV memory: it holds {kv_cache_tokens} tokens, but one request may need "
            f"{max_model_len}. Raise kv_cache_tokens to {max_model_len}, or lower max_model_len."
        )


def _total_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
