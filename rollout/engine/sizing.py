"""Settles the device, the dtype and how much KV there is, before anything is allocated."""

import os
from typing import Any

import torch

from rollout.engine.cache_layout import CacheLayout
from rollout.engine.scheduler.limits import Blocks, Limits, most_pages_in_prefill, pages_for
from rollout.engine.scheduler.tables import MOST_SNAPSHOTS, PAGES_TO_ADMIT
from rollout.engine.speculation import most_verified_tokens
from rollout.errors import RolloutError, format_bytes, require_choice, require_integer, require_number
from rollout.models.description import chosen_share_of
from rollout.ops.backend import AttentionShape, RecurrentShape

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
SHORT_DTYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
KV_DTYPES = ("auto", "fp8")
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


def choose_limits(
    config: Any,
    layout: CacheLayout,
    device: torch.device,
    weight_bytes: int,
    is_quantised: bool,
    *,
    max_model_len: int,
    gpu_memory_utilization: float,
    kv_cache_tokens: int | None,
    max_batch_size: int,
    prefill_chunk_tokens: int,
    tensor_parallel: int = 1,
    draft_tokens: int = 0,
    budgets_drafts: bool = False,
) -> Limits:
    """A function of the settings and the card's size alone: what is free today plays no part."""
    require_number("gpu_memory_utilization", gpu_memory_utilization, 0, 1)
    require_integer("max_batch_size", max_batch_size, 1, 4096)
    require_integer("prefill_chunk_tokens", prefill_chunk_tokens, 1, 65_536)
    require_kv_tokens(kv_cache_tokens, max_model_len)
    shape, budget = layout.shape, int(_total_bytes(device) * gpu_memory_utilization)
    verified = most_verified_tokens(max_batch_size, draft_tokens, budgets_drafts)
    step_tokens = max(max_batch_size, verified)
    working = GPU_OVERHEAD_BYTES + _activation_bytes(
        config, shape, layout.recurrent, is_quantised, step_tokens, prefill_chunk_tokens
    )
    if draft_tokens:  # attention's fp32 parts: one of a row's own keys, and one of its prompt
        working += 2 * max_batch_size * (1 + draft_tokens) * shape.query_heads * shape.head_dim * 4
    if tensor_parallel > 1:
        working += NCCL_BYTES + _gathered_logits_bytes(config, step_tokens)
    spare = CPU_KV_BYTES if device.type == "cpu" else budget - weight_bytes - working

    # The cache is counted in blocks if it has them, and else in pages.
    unit_bytes = layout.page_bytes * max(1, layout.pages_per_block)
    sequence_pages = pages_for(max_model_len, shape.page_size)
    window_pages = sequence_pages
    if layout.window:
        window_pages = min(
            window_pages, most_pages_in_prefill(layout.window, prefill_chunk_tokens, shape.page_size)
        )
    least = _units_for(layout, sequence_pages, window_pages, states=1)
    if kv_cache_tokens is None:
        most = max_batch_size * _units_for(layout, sequence_pages, sequence_pages, states=1)
        units = min(most, spare // unit_bytes)
        if units < least and device.type != "cpu":
            raise RolloutError(
                f"Too little KV memory: one request of {max_model_len} tokens needs "
                f"{format_bytes(least * unit_bytes)}, but of the {format_bytes(budget)} "
                f"allowed, weights take {format_bytes(weight_bytes)} and working memory "
                f"{format_bytes(working)}. "
                f"Raise gpu_memory_utilization from {gpu_memory_utilization}, or lower max_model_len."
            )
        units = max(units, least)
        pages = _pages_in(layout, units)
    else:
        pages = pages_for(kv_cache_tokens, shape.page_size)
        states = max_batch_size + max_batch_size // ROWS_PER_SNAPSHOT
        with_one_state, with_all = (_units_for(layout, pages, pages, count) for count in (1, states))
        units = max(with_one_state, min(with_all, spare // unit_bytes))
        if units * unit_bytes > (total := _total_bytes(device)):
            raise RolloutError(
                f"kv_cache_tokens={kv_cache_tokens} needs {format_bytes(units * unit_bytes)}, more than this "
                f"machine's {format_bytes(total)} on {device}. Lower it."
            )
    blocks = (
        Blocks(int(units), layout.pages_per_block, bool(layout.recurrent)) if layout.pages_per_block else None
    )
    return Limits(
        page_size=int(shape.page_size),
        pages=int(pages),
        max_model_len=max_model_len,
        max_batch_size=int(max_batch_size),
        prefill_chunk_tokens=int(prefill_chunk_tokens),
        draft_tokens=draft_tokens,
        verified_tokens=int(verified),
        window=layout.window,
        blocks=blocks,
    )


def _units_for(layout: CacheLayout, pages: int, window_pages: int, states: int) -> int:
    """With blocks, there is also the room that the scheduler wants before it admits a sample."""
    if not layout.pages_per_block:
        return window_pages if layout.window else pages
    others = states + MOST_SNAPSHOTS if layout.recurrent else window_pages + PAGES_TO_ADMIT
    return pages_for(pages + PAGES_TO_ADMIT, layout.pages_per_block) + others


def _pages_in(layout: CacheLayout, units: int) -> int:
    each = layout.pages_per_block
    if not each:
        return units
    return (units - 1) * each if layout.recurrent else units * each // (each + 1)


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


def _gathered_logits_bytes(config: Any, rows: int) -> int:
    """Before they are joined: a rank's own part, the collective's buffer, and the parts cut from that."""
    return 3 * rows * config.vocab_size * 4


def _activation_bytes(
    config: Any,
    shape: AttentionShape,
    recurrent: RecurrentShape | None,
    is_quantised: bool,
    rows: int,
    prefill_tokens: int,
) -> int:
    qkv = (shape.query_heads + 2 * shape.kv_heads) * shape.head_dim
    mlp = 3 * getattr(config, "intermediate_size", 0)
    if chosen_share_of(config):
        inner = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
        mlp = max(mlp, config.num_experts_per_tok * (inner + config.hidden_size))
    delta_net = 12 * recurrent.history[1] if recurrent else 0
    per_token = (4 * config.hidden_size + mlp + 2 * qkv + delta_net) * shape.dtype.itemsize
    logits_and_candidates = 2 * rows * config.vocab_size * 4
    widened_matrix = is_quantised * config.hidden_size * max(qkv, 2 * mlp // 3) * shape.dtype.itemsize
    return (rows + prefill_tokens) * per_token + logits_and_candidates + widened_matrix
