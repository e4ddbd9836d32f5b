"""Causal attention for runs of queries. Their keys are in pages, or in a trainer's packed row."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from rollout.ops.backend import PLAIN_SCORING, AttentionScoring
from rollout.ops.card import Card, card_of
from rollout.ops.kernels.softmax_block import (
    KEYS,
    LOG2_E,
    SPLIT_KEYS,
    add_block,
    base_2_scale,
    empty_softmax,
    fold,
    most_queries,
    one_column,
    soft_capped,
)

QUERIES = 64  # in a tile of the plan
FEWEST_KEYS = 16  # what a product needs
SCRATCH_BYTES = 2**11  # of shared memory, beside the tiles


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def tiling_of(head_dim: int, is_paged: bool, card: Card) -> Tiling:
    """Shared memory must hold the queries, and two blocks each of keys and values, in half precision."""
    queries, keys = min(QUERIES, most_queries(head_dim)), KEYS.value
    while keys > FEWEST_KEYS and (queries + 4 * keys) * head_dim * 2 + SCRATCH_BYTES > card.shared_bytes:
        keys //= 2
    # Page ids take half of the stages. Wide heads have no room for more.
    stages = 5 if is_paged and head_dim <= 128 else 3
    return Tiling(queries, keys, warps=4 if head_dim <= 256 else 8, stages=stages)


class Run(NamedTuple):
    """Queries in consecutive rows, at consecutive positions."""

    first_row: int
    length: int
    first_position: int
    earlier_keys: int
    """With pages, where its page list starts. Else the row of the keys before `first_position`."""


TILE_FIELDS = tl.constexpr(5)


def query_tiles(runs: Iterable[Run]) -> np.ndarray:
    """Each tile is its run, then its own offset in that. Those with most keys come first, to end sooner."""
    tiles = np.array([(*run, offset) for run in runs for offset in range(0, run.length, QUERIES)], np.int32)
    return tiles[np.argsort(-(tiles[:, 2] + tiles[:, 4]), kind="stable")]


def attend(
    query: torch.Tensor,
    kv: torch.Tensor,
    tiles: torch.Tensor,
    pages: torch.Tensor | None,
    *,
    exact: bool,
    window: int | None = None,
    scoring: AttentionScoring = PLAIN_SCORING,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output, and the base-2 log-sum-exp as [heads, rows]. Without `pages`, a page of `kv` is a row."""
    rows, heads, head_dim = query.shape
    output, weights = torch.empty_like(query), query.new_empty(heads, rows, dtype=torch.float32)
    tiling = tiling_of(head_dim, pages is not None, card_of(query.device))
    _attend[(len(tiles) * (QUERIES // tiling.queries) * heads,)](
        query,
        kv[0],
        kv[1],
        tiles,
        pages,
        output,
        weights,
        rows,
        base_2_scale(head_dim, scoring.scale),
        scoring.sinks,
        WINDOW=window,
        SOFT_CAP=scoring.soft_cap,
        HEADS=heads,
        KV_HEADS=kv.shape[3],
        HEAD_DIM=head_dim,
        PAGE_SIZE=kv.shape[2],
        PAGE_STRIDE=page_stride(kv),
        PARTS=QUERIES // tiling.queries,
        QUERIES=tiling.queries,
        KEYS=tiling.keys,
        EXACT=exact,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return output, weights


def page_stride(kv: torch.Tensor) -> int:
    """In tokens."""
    return kv.stride(1) // (kv.shape[3] * kv.shape[4])


@triton.jit
def read_tile(tiles, number):
    entry = tiles + number * TILE_FIELDS
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3), tl.load(entry + 4)


@triton.jit
def packed_rows(positions, first_row, first_position, earlier_keys):
    """A shared prompt is read where it lies, so no keys are gathered."""
    shift = tl.where(positions < first_position, earlier_keys, first_row - first_position)
    return (positions + shift).to(tl.int64)


@triton.jit
def paged_rows(positions, pages, PAGE_SIZE: tl.constexpr, PAGE_STRIDE: tl.constexpr):
    return tl.load(pages + positions // PAGE_SIZE).to(tl.int64) * PAGE_STRIDE + positions % PAGE_SIZE


@triton.jit(do_not_specialize=["rows"])
def _attend(
    query,
    keys,
    values,
    tiles,
    pages,
    output,
    weights,
    rows,
    scale,
    sinks,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PARTS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    EXACT: tl.constexpr,
):
    """A tile of the plan is shared among PARTS programs for each head."""
    head, part = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS
    first_row, length, first_position, earlier_keys, offset = read_tile(tiles, part // PARTS)
    if PARTS > 1:
        offset += part % PARTS * QUERIES
        if offset >= length:
            return
    member = offset + tl.arange(0, QUERIES)
    row = first_row + tl.minimum(member, length - 1)
    column = tl.arange(0, HEAD_DIM)[None, :]
    place = (row.to(tl.int64) * HEADS + head)[:, None] * HEAD_DIM + column
    queries = tl.load(query + place)
    end = first_position + tl.minimum(offset + QUERIES, length)

    peak, mass, total = empty_softmax(QUERIES, HEAD_DIM, EXACT)
    past_peak, past_mass, past_total = empty_softmax(QUERIES, HEAD_DIM, False)
    if sinks is not None:
        peak = tl.zeros_like(peak) + tl.load(sinks + head).to(tl.float32) * LOG2_E
        mass += 1.0
    start = 0 if WINDOW is None else tl.maximum(first_position + offset - WINDOW + 1, 0)
    for first in range(start, end, KEYS):
        position = first + tl.arange(0, KEYS)
        read = tl.minimum(position, end - 1)  # unwritten KV may be NaN, which no mask hides
        if pages is None:
            key_row = packed_rows(read, first_row, first_position, earlier_keys)
        else:
            key_row = paged_rows(read, pages + earlier_keys, PAGE_SIZE, PAGE_STRIDE)
        key_place = (key_row * KV_HEADS + head // (HEADS // KV_HEADS))[:, None] * HEAD_DIM + column
        scores = tl.dot(queries, tl.trans(tl.load(keys + key_place).to(queries.dtype)))
        scores = soft_capped(scores, scale, SOFT_CAP)
        if WINDOW is not None:
            oldest = first_position + tl.minimum(member, length - 1) - WINDOW + 1
            scores = tl.where(position[None, :] >= oldest[:, None], scores, -float("inf"))
        if first + KEYS > first_position + offset:
            scores = tl.where(position[None, :] <= first_position + member[:, None], scores, -float("inf"))
        block = tl.load(values + key_place).to(queries.dtype)
        peak, mass, total = add_block(peak, mass, total, scores, block, scale, EXACT)
        if EXACT:  # noqa: SIM102 - only this test is made when compiling
            if (first + KEYS) % SPLIT_KEYS.value == 0:
                past_peak, past_mass, past_total = fold(
                    past_peak, past_mass, past_total, peak, one_column(mass), total
                )
                peak, mass, total = empty_softmax(QUERIES, HEAD_DIM, EXACT)

    if EXACT:
        peak, mass, total = fold(past_peak, past_mass, past_total, peak, one_column(mass), total)
    row_mass = tl.max(mass, 1)
    tl.store(output + place, (total / row_mass[:, None]).to(queries.dtype), mask=member[:, None] < length)
    tl.store(weights + head * rows + row, peak + tl.log2(row_mass), mask=member < length)
