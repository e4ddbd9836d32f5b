"""Finds the queries of a tile in decode attention, where a span has several rows and a row several tokens."""

import triton
import triton.language as tl

from rollout.ops.kernels.softmax_block import most_queries

FEWEST_QUERIES = 16  # what a product needs
MOST_QUERIES = 64


def queries_per_tile(tokens: int, heads_per_kv: int, head_dim: int) -> int:
    wanted = max(FEWEST_QUERIES, triton.next_power_of_2(tokens * heads_per_kv))
    return min(wanted, MOST_QUERIES, most_queries(head_dim))


@triton.jit
def count_tiles(
    members, runs, WIDTH: tl.constexpr, DEPTH: tl.constexpr, HEADS_PER_KV: tl.constexpr, QUERIES: tl.constexpr
):
    MOST: tl.constexpr = (WIDTH * DEPTH * HEADS_PER_KV + QUERIES - 1) // QUERIES
    if runs is None or MOST == 1:  # a constant spares the kernel its loop
        return MOST
    else:
        return tl.cdiv(tl.sum(_token_counts(members, runs, WIDTH)) * HEADS_PER_KV, QUERIES)


@triton.jit
def read_tile(
    members, runs, tile, end, WIDTH: tl.constexpr, HEADS_PER_KV: tl.constexpr, QUERIES: tl.constexpr
):
    """For each query: its row or -1, its depth in that, its token, its head, and the end of its keys.

    `members` points to WIDTH rows, padded with -1. Without `runs`, each row is one token that sees all keys.
    """
    query = tile * QUERIES + tl.arange(0, QUERIES)
    number, head = query // HEADS_PER_KV, query % HEADS_PER_KV
    ends = tl.zeros([QUERIES], tl.int32) + end
    if runs is None:
        row = tl.load(members + number, mask=number < WIDTH, other=-1)
        token, depth = row, tl.zeros([QUERIES], tl.int32)
    else:
        counts = _token_counts(members, runs, WIDTH)
        is_past = number[:, None] >= tl.cumsum(counts, 0)[None, :]
        member = tl.sum(is_past.to(tl.int32), 1)
        depth = number - tl.sum(tl.where(is_past, counts[None, :], 0), 1)
        row = tl.load(members + member, mask=member < WIDTH, other=-1)
        token = tl.load(runs + 3 * row, mask=row >= 0, other=0) + depth
        ends = tl.minimum(ends, tl.load(runs + 3 * row + 2, mask=row >= 0, other=0) + depth + 1)
        end = tl.max(tl.where(row >= 0, ends, 0))
        ends = tl.where(row >= 0, ends, end)
    return row, depth, token, head, ends, end


@triton.jit
def _token_counts(members, runs, WIDTH: tl.constexpr):
    member = tl.arange(0, triton.next_power_of_2(WIDTH))
    rows = tl.load(members + member, mask=member < WIDTH, other=-1)
    return tl.load(runs + 3 * rows + 1, mask=rows >= 0, other=0)
