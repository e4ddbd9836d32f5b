"""The gradient of causal attention over a packed row. It uses no atomic adds, so it is repeatable."""

from collections.abc import Iterable

import numpy as np
import torch
import triton
import triton.language as tl

from rollout.ops.kernels import causal
from rollout.ops.kernels.causal import packed_rows, read_tile
from rollout.ops.kernels.softmax_block import base_2_scale

KEYS_PER_TILE = 64
QUERY_LAUNCH = {"KEYS": 64, "num_warps": 4, "num_stages": 2}
KEY_LAUNCH = {"QUERIES": 32, "num_warps": 4, "num_stages": 3}


def key_tiles(segments: Iterable[tuple[range, int]]) -> np.ndarray:
    """A segment is rows of keys, and the end of the rows that see them. Each tile is (first, stop, end)."""
    tiles = np.array(
        [(first, keys.stop, end) for keys, end in segments for first in keys[::KEYS_PER_TILE]], np.int32
    )
    return tiles[np.argsort(tiles[:, 0] - tiles[:, 2], kind="stable")]


def gradient(
    query: torch.Tensor,
    kv: torch.Tensor,
    results: tuple[torch.Tensor, torch.Tensor],
    upstream: torch.Tensor,
    *,
    query_tiles: torch.Tensor,
    key_tiles: torch.Tensor,
) -> torch.Tensor:
    """By the queries, keys and values, side by side. `results` are those of `causal.attend`."""
    (rows, heads, head_dim), kv_heads = query.shape, kv.shape[3]
    output, weights = results
    qkv_grad = query.new_empty(rows, heads + 2 * kv_heads, head_dim)
    overlaps = torch.empty_like(weights)
    shared = {
        "query": query,
        "keys": kv[0],
        "values": kv[1],
        "upstream": upstream,
        "weights": weights,
        "overlaps": overlaps,
        "qkv_grad": qkv_grad,
        "rows": rows,
        "scale": base_2_scale(head_dim),
        "grad_scale": head_dim**-0.5,
        "HEADS": heads,
        "KV_HEADS": kv_heads,
        "HEAD_DIM": head_dim,
    }
    _by_queries[(len(query_tiles) * heads,)](
        query_tiles, output, **shared, QUERIES=causal.QUERIES, **QUERY_LAUNCH
    )
    _by_keys_and_values[(len(key_tiles) * kv_heads,)](key_tiles, **shared, KEYS=KEYS_PER_TILE, **KEY_LAUNCH)
    return qkv_grad


@triton.jit(do_not_specialize=["rows"])
def _by_queries(
    tiles,
    output,
    query,
    keys,
    values,
    upstream,
    weights,
    overlaps,
    qkv_grad,
    rows,
    scale,
    grad_scale,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Also writes `overlaps`, each output's dot product with its gradient."""
    head = tl.program_id(0) % HEADS
    first_row, length, first_position, earlier_keys, offset = read_tile(tiles, tl.program_id(0) // HEADS)
    member = offset + tl.arange(0, QUERIES)
    row = (first_row + tl.minimum(member, length - 1)).to(tl.int64)
    column = tl.arange(0, HEAD_DIM)[None, :]
    place = (row * HEADS + head)[:, None] * HEAD_DIM + column
    queries, output_grad = tl.load(query + place), tl.load(upstream + place)
    overlap = tl.sum(tl.load(output + place).to(tl.float32) * output_grad.to(tl.float32), 1)
    tl.store(overlaps + head * rows + row, overlap, mask=member < length)
    weight = tl.load(weights + head * rows + row)
    end = first_position + tl.minimum(offset + QUERIES, length)

    total = tl.zeros([QUERIES, HEAD_DIM], tl.float32)
    for first in range(0, end, KEYS):
        position = first + tl.arange(0, KEYS)
        key_row = packed_rows(tl.minimum(position, end - 1), first_row, first_position, earlier_keys)
        key_place = (key_row * KV_HEADS + head // (HEADS // KV_HEADS))[:, None] * HEAD_DIM + column
        key_block = tl.load(keys + key_place)
        scores = tl.dot(queries, tl.trans(key_block))
        shares_grad = tl.dot(output_grad, tl.trans(tl.load(values + key_place)))
        shares = tl.exp2(scores * scale - weight[:, None])
        if first + KEYS > first_position + offset:
            shares = tl.where(position[None, :] <= first_position + member[:, None], shares, 0.0)
        total = tl.dot((shares * (shares_grad - overlap[:, None])).to(queries.dtype), key_block, total)

    written = (row * (HEADS + 2 * KV_HEADS) + head)[:, None] * HEAD_DIM + column
    tl.store(qkv_grad + written, (total * grad_scale).to(queries.dtype), mask=member[:, None] < length)


@triton.jit(do_not_specialize=["rows"])
def _by_keys_and_values(
    tiles,
    query,
    keys,
    values,
    upstream,
    weights,
    overlaps,
    qkv_grad,
    rows,
    scale,
    grad_scale,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """A prompt's samples follow it in the row, so all that see a key are the rows from it to `end`."""
    HEADS_PER_KV: tl.constexpr = HEADS // KV_HEADS
    kv_head, entry = tl.program_id(0) % KV_HEADS, tiles + tl.program_id(0) // KV_HEADS * 3
    first_key, stop, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    key_row = first_key + tl.arange(0, KEYS)
    column = tl.arange(0, HEAD_DIM)[None, :]
    key_place = (tl.minimum(key_row, stop - 1).to(tl.int64) * KV_HEADS + kv_head)[:, None] * HEAD_DIM + column
    key_block, value_block = tl.load(keys + key_place), tl.load(values + key_place)

    key_grad = tl.zeros([KEYS, HEAD_DIM], tl.float32)
    value_grad = tl.zeros([KEYS, HEAD_DIM], tl.float32)
    for turn in range(tl.cdiv(end - first_key, QUERIES) * HEADS_PER_KV):
        head = kv_head * HEADS_PER_KV + turn % HEADS_PER_KV
        first = first_key + turn // HEADS_PER_KV * QUERIES
        row = first + tl.arange(0, QUERIES)
        exists = row < end  # a row of zeros adds nothing
        place = (row.to(tl.int64) * HEADS + head)[:, None] * HEAD_DIM + column
        queries = tl.load(query + place, mask=exists[:, None], other=0.0)
        output_grad = tl.load(upstream + place, mask=exists[:, None], other=0.0)
        weight = tl.load(weights + head * rows + row, mask=exists, other=0.0)
        overlap = tl.load(overlaps + head * rows + row, mask=exists, other=0.0)
        scores = tl.dot(key_block, tl.trans(queries))
        shares_grad = tl.dot(value_block, tl.trans(output_grad))
        shares = tl.exp2(scores * scale - weight[None, :])
        if first < first_key + KEYS:
            shares = tl.where(key_row[:, None] <= row[None, :], shares, 0.0)
        value_grad = tl.dot(shares.to(queries.dtype), output_grad, value_grad)
        key_grad = tl.dot((shares * (shares_grad - overlap[None, :])).to(queries.dtype), queries, key_grad)

    written = (key_row.to(tl.int64) * (HEADS + 2 * KV_HEADS) + HEADS + kv_head)[:, None] * HEAD_DIM + column
    is_own = key_row[:, None] < stop
    tl.store(qkv_grad + written, (key_grad * grad_scale).to(key_block.dtype), mask=is_own)
    tl.store(qkv_grad + written + KV_HEADS * HEAD_DIM, value_grad.to(key_block.dtype), mask=is_own)
