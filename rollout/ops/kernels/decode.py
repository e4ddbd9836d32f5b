"""Split-KV decode attention. A span is a run of keys that a few rows attend to; a merge joins spans."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from rollout.ops.backend import PLAIN_SCORING, AttentionScoring, Runs
from rollout.ops.fp8 import FP8
from rollout.ops.kernels.causal import FEWEST_KEYS, page_stride, paged_rows
from rollout.ops.kernels.overlap import launch_options, release_next, wait_for_previous
from rollout.ops.kernels.query_tiles import FEWEST_QUERIES, count_tiles, queries_per_tile, read_tile
from rollout.ops.kernels.softmax_block import LOG2_E, NO_PEAK, base_2_scale, soft_capped

# Where its page list starts, its first key, its end, and which part of its rows it is.
# Its rows follow, padded with -1.
SPAN_FIELDS = 4
FEW_TOKENS, PARTS_AT_ONCE = 32, 8
# Bytes a0 b0 a1 b1 become the fp16 pairs a0 a1 and b0 b1.
WIDEN_PAIRS = tl.constexpr(
    "{.reg .b32 sorted; .reg .b16 a, b; prmt.b32 sorted, $2, 0, 0x3120; mov.b32 {a, b}, sorted;"
    "cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b;}"
)


class Tiling(NamedTuple):
    keys: int
    warps: int
    stages: int = 5


def tiling_of(queries: int, head_dim: int, in_fp8: bool) -> Tiling:
    if queries == 2 * FEWEST_QUERIES and head_dim <= 128 and not in_fp8:  # a row and its drafts
        return Tiling(32, warps=1) if head_dim == 64 else Tiling(64, warps=2, stages=3)
    # A warp that works alone exchanges nothing through shared memory.
    warps = triton.cdiv(head_dim, 128) if queries == FEWEST_QUERIES else 4
    if head_dim == 64 and not in_fp8:  # small tiles leave room for many programs, as short rows need
        return Tiling(32, warps)
    return Tiling(max(FEWEST_KEYS, 4096 // head_dim), warps)


class Merging(NamedTuple):
    parts: int
    heads: int
    warps: int


def merging_of(tokens: int, heads: int) -> Merging:
    """The fewer the tokens, the more parts each has, which a program then reads side by side."""
    if tokens > FEW_TOKENS:
        return Merging(parts=1, heads=triton.next_power_of_2(heads), warps=4)
    if tokens > FEW_TOKENS // PARTS_AT_ONCE:
        return Merging(parts=PARTS_AT_ONCE, heads=1, warps=1)
    return Merging(parts=2 * PARTS_AT_ONCE, heads=1, warps=4)


def attend(
    query: torch.Tensor,
    kv: torch.Tensor,
    scoring: AttentionScoring = PLAIN_SCORING,
    *,
    pages: torch.Tensor,
    tables: list[torch.Tensor],
    part_ranges: torch.Tensor,
    runs: Runs | None,
    window: int | None,
    depth: int,
    most_parts: int,
) -> torch.Tensor:
    """Each table of spans is one launch. A row has up to `depth` tokens.

    `part_ranges` gives the number of each row's first part, and how many it has. A part holds a span's fp32
    output and base-2 log-sum-exp. A row with only one goes straight to the output.
    """
    tokens, heads, head_dim = query.shape
    page_size, kv_heads = kv.shape[2:4]
    output = torch.empty_like(query)
    parts = query.new_empty(most_parts * depth, heads, head_dim, dtype=torch.float32)
    weights = query.new_empty(most_parts * depth, heads, dtype=torch.float32)
    run_table, owners = runs or (None, None)
    common = {"HEADS": heads, "HEAD_DIM": head_dim, "DEPTH": depth, **launch_options(query.device)}
    for spans in tables:
        width = spans.shape[1] - SPAN_FIELDS
        queries = queries_per_tile(width * depth, heads // kv_heads, head_dim)
        tiling = tiling_of(queries, head_dim, kv.dtype == FP8)
        _attend[kv_heads, len(spans)](
            query,
            kv[0],
            kv[1],
            spans,
            pages,
            part_ranges,
            run_table,
            output,
            parts,
            weights,
            base_2_scale(head_dim, scoring.scale),
            scoring.sinks,
            WINDOW=window,
            SOFT_CAP=scoring.soft_cap,
            KV_HEADS=kv_heads,
            PAGE_SIZE=page_size,
            PAGE_STRIDE=page_stride(kv),
            WIDTH=width,
            QUERIES=queries,
            KEYS=tiling.keys,
            IN_FP8=kv.dtype == FP8,
            # Not for wider products, where Triton 3.6 gets it wrong at head size 64.
            IN_PAIRS=kv.dtype == FP8 and queries == FEWEST_QUERIES,
            COMPILED=not query.is_cpu,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **common,
        )
    merging = merging_of(tokens, heads)
    _merge[tokens, triton.cdiv(heads, merging.heads)](
        *(output, parts, weights, part_ranges, run_table, owners, merging.parts, merging.heads),
        num_warps=merging.warps,
        **common,
    )
    return output


@triton.jit(do_not_specialize_on_alignment=["spans", "pages", "part_ranges"])
def _attend(
    query,
    keys,
    values,
    spans,
    pages,
    part_ranges,
    runs,
    output,
    parts,
    weights,
    scale,
    sinks,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    IN_FP8: tl.constexpr,
    IN_PAIRS: tl.constexpr,
    COMPILED: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    HEADS_PER_KV: tl.constexpr = HEADS // KV_HEADS
    release_next(OVERLAP)
    kv_head, entry = tl.program_id(0), spans + tl.program_id(1) * (4 + WIDTH)
    pages += tl.load(entry)
    start, span_end, cut = tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
    column = tl.arange(0, HEAD_DIM)[None, :]
    if span_end == 0:
        if tl.program_id(1) == 0:  # one must wait, or the next kernel could run ahead of the previous
            wait_for_previous(OVERLAP)
        return

    for tile in tl.range(
        count_tiles(entry + 4, runs, WIDTH, DEPTH, HEADS_PER_KV, QUERIES), disable_licm=True
    ):
        row, depth, token, head, ends, end = read_tile(
            entry + 4, runs, tile, span_end, WIDTH, HEADS_PER_KV, QUERIES
        )
        head += kv_head * HEADS_PER_KV
        place, exists = (token * HEADS + head)[:, None] * HEAD_DIM + column, row >= 0
        first_part = tl.load(part_ranges + 2 * row, mask=exists, other=0)
        part_count = tl.load(part_ranges + 2 * row + 1, mask=exists, other=0)
        wait_for_previous(OVERLAP)
        queries = tl.load(query + place, mask=exists[:, None], other=0.0)
        if IN_FP8:  # one instruction widens FP8 to fp16, and three slow ones to bf16
            queries = queries.to(tl.float16)

        peak = tl.full([QUERIES], NO_PEAK, tl.float32)  # a draft token's window may start past a block
        mass = tl.zeros([QUERIES], tl.float32)
        if sinks is not None:  # counted in a row's first part
            peak = tl.where(cut == 0, tl.load(sinks + head).to(tl.float32) * LOG2_E, peak)
            mass = tl.where(cut == 0, 1.0, mass)
        if WINDOW is not None and runs is not None:
            oldest = tl.load(runs + 3 * row + 2, mask=exists, other=0) + depth - WINDOW + 1
        total = tl.zeros([QUERIES, HEAD_DIM], tl.float32)
        even = tl.zeros([QUERIES, HEAD_DIM // 2], tl.float32)
        odd = even
        for first in range(start, end, KEYS):
            position = first + tl.arange(0, KEYS)
            # Past its end a span rereads its last key: unwritten KV may be NaN, which no mask hides.
            key_row = paged_rows(tl.minimum(position, end - 1), pages, PAGE_SIZE, PAGE_STRIDE)
            line = (key_row * KV_HEADS + kv_head)[:, None]
            offsets = line * HEAD_DIM + column
            scores = tl.dot(queries, tl.trans(tl.load(keys + offsets).to(queries.dtype)))
            scores = soft_capped(scores, scale, SOFT_CAP) * scale
            if WINDOW is not None and runs is not None:  # without runs, the span starts with the window
                scores = tl.where(position[None, :] >= oldest[:, None], scores, -float("inf"))
            scores = tl.where(position[None, :] < ends[:, None], scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            shares, rescale = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            mass = mass * rescale + tl.sum(shares, 1)
            if IN_PAIRS:  # the hardware transposes 16-bit values but not bytes
                pairs = line * (HEAD_DIM // 2) + tl.arange(0, HEAD_DIM // 2)[None, :]
                low, high = _widen(tl.load(values.to(tl.pointer_type(tl.int16)) + pairs), COMPILED)
                even = tl.dot(shares.to(tl.float16), low, even * rescale[:, None])
                odd = tl.dot(shares.to(tl.float16), high, odd * rescale[:, None])
            else:
                block = tl.load(values + offsets).to(queries.dtype)
                total = tl.dot(shares.to(queries.dtype), block, total * rescale[:, None])
            peak = new_peak

        if IN_PAIRS:
            total = tl.interleave(even, odd)
        total /= mass[:, None]
        part = ((first_part + cut) * DEPTH + depth).to(tl.int64) * HEADS + head
        tl.store(weights + part, peak + tl.log2(mass), mask=part_count > 1)
        tl.store(parts + part[:, None] * HEAD_DIM + column, total, mask=part_count[:, None] > 1)
        tl.store(output + place, total.to(output.dtype.element_ty), mask=part_count[:, None] == 1)
    wait_for_previous(OVERLAP)  # if its rows have all ended, it had no tile to wait in


@triton.jit
def _widen(pairs, COMPILED: tl.constexpr):
    if COMPILED:
        low, high = tl.inline_asm_elementwise(
            WIDEN_PAIRS, "=r,=r,r", [pairs], (tl.float16, tl.float16), True, 2
        )
    else:  # the interpreter runs no assembly, and compiled, this takes a third more instructions
        low = pairs.to(tl.int8).to(tl.float8e4nv, bitcast=True).to(tl.float16)
        high = (pairs >> 8).to(tl.int8).to(tl.float8e4nv, bitcast=True).to(tl.float16)
    return low, high


@triton.jit(do_not_specialize_on_alignment=["part_ranges", "owners"])
def _merge(
    output,
    parts,
    weights,
    part_ranges,
    runs,
    owners,
    PARTS: tl.constexpr,
    HEADS_AT_ONCE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Padding has no parts, and gets zeros."""
    release_next(OVERLAP)
    token = tl.program_id(0)
    if runs is None:
        first_part, count, depth = tl.load(part_ranges + 2 * token), tl.load(part_ranges + 2 * token + 1), 0
    else:
        row = tl.load(owners + token)
        first_part, depth = tl.load(part_ranges + 2 * row), token - tl.load(runs + 3 * row)
        count = tl.where(depth < tl.load(runs + 3 * row + 1), tl.load(part_ranges + 2 * row + 1), 0)
    head = tl.program_id(1) * HEADS_AT_ONCE + tl.arange(0, HEADS_AT_ONCE)[None, :, None]
    column = tl.arange(0, HEAD_DIM)[None, None, :]
    wait_for_previous(OVERLAP)
    if count == 1:
        return

    total = tl.zeros([1, HEADS_AT_ONCE, HEAD_DIM], tl.float32)
    peak = tl.full([1, HEADS_AT_ONCE, 1], -float("inf"), tl.float32)
    mass = tl.full([1, HEADS_AT_ONCE, 1], 1.0, tl.float32)
    for first in range(0, count, PARTS):
        cut = first + tl.arange(0, PARTS)[:, None, None]
        part = ((first_part + cut) * DEPTH + depth).to(tl.int64) * HEADS + tl.minimum(head, HEADS - 1)
        weight = tl.load(weights + part, mask=cut < count, other=-float("inf"))
        values = tl.load(parts + part * HEAD_DIM + column, mask=cut < count, other=0.0)
        new_peak = tl.maximum(peak, tl.max(weight, 0, keep_dims=True))
        shares, rescale = tl.exp2(weight - new_peak), tl.exp2(peak - new_peak)
        total = total * rescale + tl.sum(shares * values, 0, keep_dims=True)
        mass = mass * rescale + tl.sum(shares, 0, keep_dims=True)
        peak = new_peak
    place = (token * HEADS + head) * HEAD_DIM + column
    tl.store(output + place, (total / mass).to(output.dtype.element_ty), mask=head < HEADS)
