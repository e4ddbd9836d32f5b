"""Decode attention in parts. A span is a run of KV tokens that a few rows attend to; a merge joins spans."""

import math

import torch
import triton
import triton.language as tl

from rollout.ops.fp8 import FP8
from rollout.ops.kernels.overlap import launch_options, release_next, wait_for_previous

FEWEST_QUERIES = 16  # what a product needs; a single row is padded to it
VALUES_PER_LOAD = 4096
STAGES = 5
FEW_ROWS, SPANS_AT_ONCE = 32, 16  # few rows have many spans, which the merge then reads side by side
# Bytes a0 b0 a1 b1 become the fp16 pairs a0 a1 and b0 b1.
WIDEN_PAIRS = tl.constexpr(
    "{.reg .b32 sorted; .reg .b16 a, b; prmt.b32 sorted, $2, 0, 0x3120; mov.b32 {a, b}, sorted;"
    "cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b;}"
)


def attend(
    query: torch.Tensor, kv: torch.Tensor, spans: torch.Tensor, pages: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each span and place in it, the fp32 output and base-2 log-sum-exp.

    A span is its first token and its end, counted along `pages`, then its rows, padded with -1.
    """
    _, heads, head_dim = query.shape
    page_size, kv_heads = kv.shape[2:4]
    count, width = len(spans), spans.shape[1] - 2
    outputs = query.new_empty(count, width, heads, head_dim, dtype=torch.float32)
    weights = query.new_empty(count, width, heads, dtype=torch.float32)
    queries = max(FEWEST_QUERIES, triton.next_power_of_2(width * heads // kv_heads))
    # A warp that works alone exchanges nothing through shared memory.
    warps = triton.cdiv(head_dim, 128) if queries == FEWEST_QUERIES else 4
    _attend[kv_heads, count](
        query,
        kv[0],
        kv[1],
        spans,
        pages,
        outputs,
        weights,
        math.log2(math.e) * head_dim**-0.5,
        HEADS=heads,
        KV_HEADS=kv_heads,
        HEAD_DIM=head_dim,
        PAGE_SIZE=page_size,
        WIDTH=width,
        QUERIES=queries,
        TOKENS=VALUES_PER_LOAD // head_dim,
        IN_FP8=kv.dtype == FP8,
        # Not for bundles: with their wider products, Triton 3.6 gets it wrong at head size 64.
        IN_PAIRS=kv.dtype == FP8 and queries == FEWEST_QUERIES,
        COMPILED=query.is_cuda,
        num_warps=warps,
        num_stages=STAGES,
        **launch_options(query.device),
    )
    return outputs, weights


def merge(
    results: tuple[torch.Tensor, torch.Tensor],
    parts: tuple[torch.Tensor, torch.Tensor],
    seats: torch.Tensor,
    onto_results: bool,
) -> None:
    """In fp32. Each pair is (output, base-2 log-sum-exp). With `onto_results`, they are one more part."""
    rows, heads, head_dim = results[0].shape
    spans, heads_at_once = (SPANS_AT_ONCE, 1) if rows <= FEW_ROWS else (1, triton.next_power_of_2(heads))
    _merge[rows, triton.cdiv(heads, heads_at_once)](
        *(*results, *parts, seats, onto_results),
        *(parts[0].shape[1], heads, head_dim, spans, heads_at_once),
        **launch_options(seats.device),
    )


@triton.jit
def _attend(
    query,
    keys,
    values,
    spans,
    pages,
    outputs,
    weights,
    scale,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    TOKENS: tl.constexpr,
    IN_FP8: tl.constexpr,
    IN_PAIRS: tl.constexpr,
    COMPILED: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    HEADS_PER_KV: tl.constexpr = HEADS // KV_HEADS
    kv_head, span = tl.program_id(0), tl.program_id(1)
    entry = spans + span * (2 + WIDTH)
    start, end = tl.load(entry), tl.load(entry + 1)
    place = tl.arange(0, QUERIES) // HEADS_PER_KV
    head = kv_head * HEADS_PER_KV + tl.arange(0, QUERIES) % HEADS_PER_KV
    row = tl.load(entry + 2 + place, mask=place < WIDTH, other=-1)
    column = tl.arange(0, HEAD_DIM)[None, :]
    wait_for_previous(OVERLAP)
    release_next(OVERLAP)
    if start == end:
        return

    queries = tl.load(
        query + (row * HEADS + head)[:, None] * HEAD_DIM + column, mask=row[:, None] >= 0, other=0.0
    )
    if IN_FP8:  # one instruction widens FP8 to fp16, and three slow ones to bf16
        queries = queries.to(tl.float16)
    peak = tl.full([QUERIES], -float("inf"), tl.float32)
    mass = tl.zeros([QUERIES], tl.float32)
    total = tl.zeros([QUERIES, HEAD_DIM], tl.float32)
    even = tl.zeros([QUERIES, HEAD_DIM // 2], tl.float32)
    odd = even
    for first in range(start, end, TOKENS):
        token = first + tl.arange(0, TOKENS)
        # Past its end a span rereads its last token: unwritten KV may be NaN, which no mask hides.
        read = tl.minimum(token, end - 1)
        page = tl.load(pages + read // PAGE_SIZE).to(tl.int64)
        line = ((page * PAGE_SIZE + read % PAGE_SIZE) * KV_HEADS + kv_head)[:, None]
        offsets = line * HEAD_DIM + column
        scores = tl.dot(queries, tl.trans(tl.load(keys + offsets).to(queries.dtype))) * scale
        scores = tl.where(token[None, :] < end, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shares, rescale = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        mass = mass * rescale + tl.sum(shares, 1)
        if IN_PAIRS:  # the hardware transposes 16-bit values but not bytes
            places = line * (HEAD_DIM // 2) + tl.arange(0, HEAD_DIM // 2)[None, :]
            low, high = _widen(tl.load(values.to(tl.pointer_type(tl.int16)) + places), COMPILED)
            even = tl.dot(shares.to(tl.float16), low, even * rescale[:, None])
            odd = tl.dot(shares.to(tl.float16), high, odd * rescale[:, None])
        else:
            tile = tl.load(values + offsets).to(queries.dtype)
            total = tl.dot(shares.to(queries.dtype), tile, total * rescale[:, None])
        peak = new_peak

    if IN_PAIRS:
        total = tl.interleave(even, odd)
    written = (span * WIDTH + place) * HEADS + head
    tl.store(weights + written, peak + tl.log2(mass), mask=row >= 0)
    tl.store(outputs + written[:, None] * HEAD_DIM + column, total / mass[:, None], mask=row[:, None] >= 0)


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


@triton.jit
def _merge(
    outputs,
    weights,
    parts,
    part_weights,
    seats,
    ONTO_RESULTS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SPANS: tl.constexpr,
    HEADS_AT_ONCE: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    row = tl.program_id(0)
    first_seat, count = tl.load(seats + 2 * row), tl.load(seats + 2 * row + 1)
    head = tl.program_id(1) * HEADS_AT_ONCE + tl.arange(0, HEADS_AT_ONCE)[None, :, None]
    column = tl.arange(0, HEAD_DIM)[None, None, :]
    exists = head < HEADS
    wait_for_previous(OVERLAP)
    release_next(OVERLAP)
    if count == 0:
        return

    outputs += (row * HEADS + head) * HEAD_DIM + column
    weights += row * HEADS + head
    total = tl.zeros([1, HEADS_AT_ONCE, HEAD_DIM], tl.float32)
    peak = tl.full([1, HEADS_AT_ONCE, 1], -float("inf"), tl.float32)
    if ONTO_RESULTS:
        total, peak = tl.load(outputs, mask=exists).to(tl.float32), tl.load(weights, mask=exists)
    mass = tl.full([1, HEADS_AT_ONCE, 1], 1.0, tl.float32)
    for first in range(0, count, SPANS):
        span = first + tl.arange(0, SPANS)[:, None, None]
        part = (first_seat + span * WIDTH) * HEADS + tl.minimum(head, HEADS - 1)
        weight = tl.load(part_weights + part, mask=span < count, other=-float("inf"))
        values = tl.load(parts + part * HEAD_DIM + column, mask=span < count, other=0.0)
        new_peak = tl.maximum(peak, tl.max(weight, 0, keep_dims=True))
        shares, rescale = tl.exp2(weight - new_peak), tl.exp2(peak - new_peak)
        total = total * rescale + tl.sum(shares * values, 0, keep_dims=True)
        mass = mass * rescale + tl.sum(shares, 0, keep_dims=True)
        peak = new_peak
    tl.store(outputs, (total / mass).to(outputs.dtype.element_ty), mask=exists)
    if not ONTO_RESULTS:
        tl.store(weights, peak + tl.log2(mass), mask=exists)
