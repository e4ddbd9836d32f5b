"""Exact mode's decode attention, which takes its keys in the order that a prefill would.

A row goes on from the very state that its group reached, whether or not that was at the end of a split.
Few rows would leave the GPU idle, so their splits get programs of their own, and are folded afterwards.
"""

import torch
import triton
import triton.language as tl

from rollout.ops.backend import PLAIN_SCORING, AttentionScoring, Runs
from rollout.ops.kernels.causal import paged_rows
from rollout.ops.kernels.overlap import launch_options, release_next, wait_for_previous
from rollout.ops.kernels.query_tiles import FEWEST_QUERIES, count_tiles, queries_per_tile, read_tile
from rollout.ops.kernels.softmax_block import (
    KEYS,
    NO_PEAK,
    SPLIT_KEYS,
    add_block,
    base_2_scale,
    empty_softmax,
    fold,
    one_column,
)

SPAN_FIELDS = 3  # where its page list starts, its first key and its end; its rows follow, padded with -1
STAGES = 5
# What a launch does. PREFIXES leaves two states for each query: the folded splits', and the open one's.
WHOLE_ROWS, PREFIXES, AFTER_PREFIXES, SPLITS = map(tl.constexpr, range(4))


def warps_of(queries: int, head_dim: int, in_splits: bool) -> int:
    if queries > FEWEST_QUERIES:
        return 4
    return 2 if in_splits else head_dim // 64  # few programs must each be quick, and many must be small


def attend(
    query: torch.Tensor,
    kv: torch.Tensor,
    scoring: AttentionScoring = PLAIN_SCORING,
    *,
    pages: torch.Tensor,
    row_spans: torch.Tensor,
    prefix_spans: torch.Tensor,
    split_spans: torch.Tensor,
    runs: Runs | None,
    depth: int,
    most_keys: int,
) -> torch.Tensor:
    """A row's span starts where its group's ends, at a whole number of blocks, or else at 0.

    A step without groups may have `split_spans`, which cut the rows' spans at the ends of splits.
    """
    assert scoring == PLAIN_SCORING, "exact mode refuses other models"
    tokens, heads, head_dim = query.shape
    page_size, kv_heads = kv.shape[2:4]
    in_splits = len(split_spans) > 0
    if len(prefix_spans):
        launches, state_count = [(prefix_spans, PREFIXES), (row_spans, AFTER_PREFIXES)], 2
    elif in_splits:
        launches, state_count = [(split_spans, SPLITS)], triton.cdiv(most_keys, SPLIT_KEYS.value)
    else:
        launches, state_count = [(row_spans, WHOLE_ROWS)], 1
    output = torch.empty_like(query)
    totals = query.new_empty(tokens, heads, state_count, head_dim, dtype=torch.float32)
    peaks_and_masses = query.new_empty(tokens, heads, state_count, 2, dtype=torch.float32)
    run_table, owners = runs or (None, None)
    common = {"HEADS": heads, "HEAD_DIM": head_dim, **launch_options(query.device)}
    for spans, job in launches:
        width = spans.shape[1] - SPAN_FIELDS
        queries = queries_per_tile(width * depth, heads // kv_heads, head_dim)
        _attend[kv_heads, len(spans)](
            query,
            kv[0],
            kv[1],
            spans,
            pages,
            run_table,
            totals,
            peaks_and_masses,
            state_count,
            output,
            base_2_scale(head_dim),
            JOB=job.value,
            KV_HEADS=kv_heads,
            PAGE_SIZE=page_size,
            WIDTH=width,
            DEPTH=depth,
            QUERIES=queries,
            num_warps=warps_of(queries, head_dim, in_splits),
            num_stages=STAGES,
            **common,
        )
    if in_splits:
        _fold_splits[heads, tokens](
            totals, peaks_and_masses, state_count, row_spans, run_table, owners, output, num_warps=1, **common
        )
    return output


@triton.jit
def _store_state(totals, peaks_and_masses, state, exists, peak, mass, total, HEAD_DIM: tl.constexpr):
    tl.store(peaks_and_masses + 2 * state, peak, mask=exists)
    tl.store(peaks_and_masses + 2 * state + 1, tl.max(mass, 1), mask=exists)
    tl.store(
        totals + state[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :], total, mask=exists[:, None]
    )


@triton.jit
def _load_state(totals, peaks_and_masses, state, exists, HEAD_DIM: tl.constexpr):
    peak = tl.load(peaks_and_masses + 2 * state, mask=exists, other=NO_PEAK)
    mass = tl.load(peaks_and_masses + 2 * state + 1, mask=exists, other=0.0)
    place = state[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    return peak, mass[:, None], tl.load(totals + place, mask=exists[:, None], other=0.0)


@triton.jit(do_not_specialize=["state_count"], do_not_specialize_on_alignment=["spans", "pages"])
def _attend(
    query,
    keys,
    values,
    spans,
    pages,
    runs,
    totals,
    peaks_and_masses,
    state_count,
    output,
    scale,
    JOB: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    QUERIES: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    HEADS_PER_KV: tl.constexpr = HEADS // KV_HEADS
    release_next(OVERLAP)
    kv_head, entry = tl.program_id(0), spans + tl.program_id(1) * (3 + WIDTH)
    pages += tl.load(entry)
    start, span_end = tl.load(entry + 1), tl.load(entry + 2)
    column = tl.arange(0, HEAD_DIM)[None, :]
    if span_end == 0:
        if tl.program_id(1) == 0:  # one must wait, or the next kernel could run ahead of the previous
            wait_for_previous(OVERLAP)
        return

    for tile in tl.range(
        count_tiles(entry + 3, runs, WIDTH, DEPTH, HEADS_PER_KV, QUERIES), disable_licm=True
    ):
        row, _, token, head, ends, end = read_tile(
            entry + 3, runs, tile, span_end, WIDTH, HEADS_PER_KV, QUERIES
        )
        line = token * HEADS + kv_head * HEADS_PER_KV + head
        place, state, exists = line[:, None] * HEAD_DIM + column, line * state_count, row >= 0
        wait_for_previous(OVERLAP)
        queries = tl.load(query + place, mask=exists[:, None], other=0.0)
        past_peak, past_mass, past_total = empty_softmax(QUERIES, HEAD_DIM, False)
        peak, mass, total = empty_softmax(QUERIES, HEAD_DIM, True)
        if JOB == AFTER_PREFIXES:
            goes_on = tl.where(start > 0, row, -1) >= 0
            past_peak, past_mass, past_total = _load_state(totals, peaks_and_masses, state, goes_on, HEAD_DIM)
            peak, open_mass, total = _load_state(totals, peaks_and_masses, state + 1, goes_on, HEAD_DIM)
            mass += open_mass

        for split in range(start // SPLIT_KEYS, tl.cdiv(end, SPLIT_KEYS)):
            split_end = (split + 1) * SPLIT_KEYS
            for first in range(tl.maximum(start, split * SPLIT_KEYS), tl.minimum(end, split_end), KEYS):
                position = first + tl.arange(0, KEYS)
                # Past its end a span rereads its last key: unwritten KV may be NaN, which no mask hides.
                key_row = paged_rows(tl.minimum(position, end - 1), pages, PAGE_SIZE, PAGE_SIZE)
                key_place = (key_row * KV_HEADS + kv_head)[:, None] * HEAD_DIM + column
                scores = tl.dot(queries, tl.trans(tl.load(keys + key_place)))
                scores = tl.where(position[None, :] < ends[:, None], scores, -float("inf"))
                block = tl.load(values + key_place)
                peak, mass, total = add_block(peak, mass, total, scores, block, scale, True)
            if JOB == SPLITS:
                _store_state(totals, peaks_and_masses, state + split, exists, peak, mass, total, HEAD_DIM)
                peak, mass, total = empty_softmax(QUERIES, HEAD_DIM, True)
            elif JOB != PREFIXES or split_end <= end:
                past_peak, past_mass, past_total = fold(
                    past_peak, past_mass, past_total, peak, one_column(mass), total
                )
                peak, mass, total = empty_softmax(QUERIES, HEAD_DIM, True)

        if JOB == PREFIXES:
            _store_state(totals, peaks_and_masses, state, exists, past_peak, past_mass, past_total, HEAD_DIM)
            _store_state(totals, peaks_and_masses, state + 1, exists, peak, mass, total, HEAD_DIM)
        elif JOB != SPLITS:
            tl.store(output + place, (past_total / past_mass).to(queries.dtype), mask=exists[:, None])
    wait_for_previous(OVERLAP)  # if its rows have all ended, it had no tile to wait in


@triton.jit(do_not_specialize=["state_count"], do_not_specialize_on_alignment=["spans", "owners"])
def _fold_splits(
    totals,
    peaks_and_masses,
    state_count,
    spans,
    runs,
    owners,
    output,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    release_next(OVERLAP)
    token = tl.program_id(1)
    if runs is None:
        end = tl.load(spans + token * 4 + 2)
    else:
        run = runs + 3 * tl.load(owners + token)
        depth = token - tl.load(run)
        end = tl.where(depth < tl.load(run + 1), tl.load(run + 2) + depth + 1, 0)
    line = token * HEADS + tl.program_id(0) + tl.arange(0, 1)
    wait_for_previous(OVERLAP)
    if end == 0:
        return

    peak, mass, total = empty_softmax(1, HEAD_DIM, False)
    count = tl.cdiv(end, SPLIT_KEYS)
    for first in range(0, count, 4):
        for offset in tl.static_range(4):  # so that their loads overlap
            split = first + offset + tl.arange(0, 1)
            split_peak, split_mass, split_total = _load_state(
                totals, peaks_and_masses, line * state_count + split, split < count, HEAD_DIM
            )
            peak, mass, total = fold(peak, mass, total, split_peak, split_mass, split_total)
    place = line[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    tl.store(output + place, (total / mass).to(output.dtype.element_ty))
