"""Attention of a bundle's rows over their shared prompt, and its merge with each row's own part."""

import math

import torch
import triton
import triton.language as tl

from rollout.ops.kernels.overlap import launch_options, release_next, wait_for_previous

QUERIES = 64  # a bundle's rows times the query heads of one KV head
VALUES_PER_LOAD = 4096
STAGES = 5


def attend_shared(
    query: torch.Tensor, kv: torch.Tensor, spans: torch.Tensor, pages: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each span and place in it, the fp32 output and base-2 log-sum-exp. See `bundles.SharedWork`."""
    _, heads, head_dim = query.shape
    page_size, kv_heads = kv.shape[2:4]
    count, width = len(spans), spans.shape[1] - 2
    outputs = query.new_empty(count, width, heads, head_dim, dtype=torch.float32)
    weights = query.new_empty(count, width, heads, dtype=torch.float32)
    _attend_shared[kv_heads, count](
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
        QUERIES=max(QUERIES, triton.next_power_of_2(heads // kv_heads)),
        TOKENS=VALUES_PER_LOAD // head_dim,
        num_stages=STAGES,
        **launch_options(query.device),
    )
    return outputs, weights


def merge(
    own: tuple[torch.Tensor, torch.Tensor], shared: tuple[torch.Tensor, torch.Tensor], seats: torch.Tensor
) -> torch.Tensor:
    """In fp32, into `own`'s output. Both parts are (output, base-2 log-sum-exp)."""
    rows, heads, head_dim = own[0].shape
    sizes = shared[0].shape[1], heads, triton.next_power_of_2(heads), head_dim
    _merge[(rows,)](*own, *shared, seats, *sizes, **launch_options(seats.device))
    return own[0]


@triton.jit
def _attend_shared(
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
    OVERLAP: tl.constexpr,
):
    HEADS_PER_KV: tl.constexpr = HEADS // KV_HEADS
    kv_head, span = tl.program_id(0), tl.program_id(1)
    entry = spans + span * (2 + WIDTH)
    start, end = tl.load(entry) * PAGE_SIZE, tl.load(entry + 1) * PAGE_SIZE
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
    peak = tl.full([QUERIES], -float("inf"), tl.float32)
    mass = tl.zeros([QUERIES], tl.float32)
    total = tl.zeros([QUERIES, HEAD_DIM], tl.float32)
    for first in range(start, end, TOKENS):
        token = first + tl.arange(0, TOKENS)
        # Past its end a span rereads its last page: unwritten KV may be NaN, which no mask hides.
        page = tl.load(pages + tl.minimum(token, end - 1) // PAGE_SIZE).to(tl.int64)
        offsets = ((page * PAGE_SIZE + token % PAGE_SIZE) * KV_HEADS + kv_head)[:, None] * HEAD_DIM + column
        scores = tl.dot(queries, tl.trans(tl.load(keys + offsets).to(queries.dtype))) * scale
        scores = tl.where(token[None, :] < end, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shares, rescale = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        mass = mass * rescale + tl.sum(shares, 1)
        tile = tl.load(values + offsets).to(queries.dtype)
        total = tl.dot(shares.to(queries.dtype), tile, total * rescale[:, None])
        peak = new_peak

    written = (span * WIDTH + place) * HEADS + head
    tl.store(weights + written, peak + tl.log2(mass), mask=row >= 0)
    tl.store(outputs + written[:, None] * HEAD_DIM + column, total / mass[:, None], mask=row[:, None] >= 0)


@triton.jit
def _merge(
    own,
    own_weights,
    shared,
    shared_weights,
    seats,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    row = tl.program_id(0)
    first_seat, count = tl.load(seats + 2 * row), tl.load(seats + 2 * row + 1)
    head = tl.arange(0, PADDED_HEADS)[:, None]
    column = tl.arange(0, HEAD_DIM)[None, :]
    exists = head < HEADS
    wait_for_previous(OVERLAP)
    release_next(OVERLAP)
    if count == 0:
        return

    own += (row * HEADS + head) * HEAD_DIM + column
    total = tl.load(own, mask=exists).to(tl.float32)
    peak = tl.load(own_weights + row * HEADS + head, mask=exists)
    mass = tl.full([PADDED_HEADS, 1], 1.0, tl.float32)
    for span in range(count):
        part = (first_seat + span * WIDTH) * HEADS + head
        weight = tl.load(shared_weights + part, mask=exists)
        new_peak = tl.maximum(peak, weight)
        share, rescale = tl.exp2(weight - new_peak), tl.exp2(peak - new_peak)
        total = total * rescale + share * tl.load(shared + part * HEAD_DIM + column, mask=exists)
        mass = mass * rescale + share
        peak = new_peak
    tl.store(own, (total / mass).to(own.dtype.element_ty), mask=exists)
