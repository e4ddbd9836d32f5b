"""Decode attention that never merges: a row goes on from the very state that its bundle reached.

So it takes its keys in the order that a prefill would, whether or not it shares a prompt.
"""

import torch
import triton
import triton.language as tl

from rollout.ops.kernels.causal import paged_rows
from rollout.ops.kernels.overlap import launch_options, release_next, wait_for_previous
from rollout.ops.kernels.softmax_block import KEYS, add_block, base_2_scale, empty_softmax

SPAN_FIELDS = 3  # where its page list starts, its first key and its end; its rows follow, padded with -1
FEWEST_QUERIES = 16  # what a product needs
BUNDLE_LAUNCH = {"num_warps": 4, "num_stages": 5}
ROW_LAUNCH = {64: {"num_warps": 1, "num_stages": 5}, 128: {"num_warps": 4, "num_stages": 5}}


def attend(
    query: torch.Tensor,
    kv: torch.Tensor,
    pages: torch.Tensor,
    row_spans: torch.Tensor,
    bundle_spans: torch.Tensor | None,
) -> torch.Tensor:
    """A row's span starts where its bundle's ends, at a whole number of blocks, or else at 0."""
    rows, heads, head_dim = query.shape
    page_size, kv_heads = kv.shape[2:4]
    output, totals, peaks, masses = torch.empty_like(query), None, None, None
    launches = [(row_spans, output, ROW_LAUNCH[head_dim])]
    if bundle_spans is not None:
        totals = torch.empty_like(query, dtype=torch.float32)
        peaks, masses = (query.new_empty(rows, heads, dtype=torch.float32) for _ in range(2))
        launches.insert(0, (bundle_spans, None, BUNDLE_LAUNCH))  # type: ignore[arg-type]
    for spans, destination, options in launches:
        width = spans.shape[1] - SPAN_FIELDS
        _attend[kv_heads, len(spans)](
            query,
            kv[0],
            kv[1],
            spans,
            pages,
            totals,
            peaks,
            masses,
            destination,
            base_2_scale(head_dim),
            HEADS=heads,
            KV_HEADS=kv_heads,
            HEAD_DIM=head_dim,
            PAGE_SIZE=page_size,
            WIDTH=width,
            QUERIES=max(FEWEST_QUERIES, triton.next_power_of_2(width * heads // kv_heads)),
            **options,
            **launch_options(query.device),
        )
    return output


@triton.jit(do_not_specialize_on_alignment=["spans", "pages"])
def _attend(
    query,
    keys,
    values,
    spans,
    pages,
    totals,
    peaks,
    masses,
    output,
    scale,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Without `output` it leaves its state in `totals`, `peaks` and `masses`."""
    HEADS_PER_KV: tl.constexpr = HEADS // KV_HEADS
    kv_head, entry = tl.program_id(0), spans + tl.program_id(1) * (3 + WIDTH)
    first_page, start, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    seat = tl.arange(0, QUERIES) // HEADS_PER_KV
    row = tl.load(entry + 3 + seat, mask=seat < WIDTH, other=-1)
    line = row * HEADS + kv_head * HEADS_PER_KV + tl.arange(0, QUERIES) % HEADS_PER_KV
    column = tl.arange(0, HEAD_DIM)[None, :]
    place, exists = line[:, None] * HEAD_DIM + column, row >= 0
    wait_for_previous(OVERLAP)
    release_next(OVERLAP)
    if end == 0:
        return

    queries = tl.load(query + place, mask=exists[:, None], other=0.0)
    peak, mass, total = empty_softmax(QUERIES, HEAD_DIM, True)
    if output is not None and totals is not None:
        goes_on = tl.where(start > 0, row, -1) >= 0
        peak = tl.load(peaks + line, mask=goes_on, other=-float("inf"))
        mass += tl.load(masses + line, mask=goes_on, other=0.0)[:, None]
        total = tl.load(totals + place, mask=goes_on[:, None], other=0.0)
    for first in range(start, end, KEYS):
        position = first + tl.arange(0, KEYS)
        # Past its end a span rereads its last key: unwritten KV may be NaN, which no mask hides.
        key_row = paged_rows(tl.minimum(position, end - 1), pages + first_page, PAGE_SIZE)
        key_place = (key_row * KV_HEADS + kv_head)[:, None] * HEAD_DIM + column
        scores = tl.dot(queries, tl.trans(tl.load(keys + key_place)))
        scores = tl.where(position[None, :] < end, scores, -float("inf"))
        peak, mass, total = add_block(peak, mass, total, scores, tl.load(values + key_place), scale, True)

    row_mass = tl.max(mass, 1)  # its columns are equal
    if output is None:
        tl.store(peaks + line, peak, mask=exists)
        tl.store(masses + line, row_mass, mask=exists)
        tl.store(totals + place, total, mask=exists[:, None])
    else:
        tl.store(output + place, (total / row_mass[:, None]).to(queries.dtype), mask=exists[:, None])
