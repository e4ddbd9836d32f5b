"""Head norms, rotation and the KV write in one launch."""

import torch
import triton
import triton.language as tl

from rollout.ops import fp8
from rollout.ops.backend import HeadNorms, TokenPositions
from rollout.ops.kernels.overlap import launch_options, release_next, wait_for_previous

HEADS_PER_PROGRAM = 8


def rotate_and_store(
    qkv: torch.Tensor,
    norms: HeadNorms | None,
    token_positions: TokenPositions,
    kv: torch.Tensor,
    overlap: bool = True,
) -> torch.Tensor:
    page_size, kv_heads, head_dim = kv.shape[2:]
    heads = qkv.shape[1] // head_dim
    query = qkv.new_empty(len(qkv), heads - 2 * kv_heads, head_dim)
    _rotate_and_store[len(qkv), triton.cdiv(heads, HEADS_PER_PROGRAM)](
        qkv,
        query,
        kv[0],
        kv[1],
        *token_positions,
        *(norms or (None, None, 0.0, 0.0)),
        *kv.stride()[1:4],
        QUERY_HEADS=query.shape[1],
        KV_HEADS=kv_heads,
        HALF=head_dim // 2,
        ROTATED=token_positions.rotary_table.shape[1] // 2,
        LARGEST=fp8.LARGEST if kv.dtype == fp8.FP8 else None,
        PAGE_SIZE=page_size,
        HEADS=HEADS_PER_PROGRAM,
        enable_fp_fusion=False,  # so that the trainer's variant rounds as the engine's does
        **launch_options(qkv.device, overlap),
    )
    return query


@triton.jit
def _rotate_and_store(
    qkv,
    query,
    keys,
    values,
    positions,
    write_pages,
    rotary_table,
    rotary_rows,
    query_norm,
    key_norm,
    eps,
    OFFSET: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROTATED: tl.constexpr,
    LARGEST: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    release_next(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    column = tl.arange(0, HALF)[None, :]
    exists = head < QUERY_HEADS + 2 * KV_HEADS
    is_query = head < QUERY_HEADS
    is_value = head >= QUERY_HEADS + KV_HEADS

    position = tl.load(positions + token).to(tl.int64)
    page = tl.load(write_pages + token).to(tl.int64)
    row = position if rotary_rows is None else tl.load(rotary_rows + token).to(tl.int64)
    angles = rotary_table + row * 2 * ROTATED + column
    if ROTATED == HALF:
        cos, sin = tl.load(angles), tl.load(angles + ROTATED)
        partner = HALF
    else:  # the dimensions past the rotated ones are paired too, and turned by nothing
        turns = column < ROTATED
        cos, sin = tl.load(angles, mask=turns, other=1.0), tl.load(angles + ROTATED, mask=turns, other=0.0)
        column, partner = tl.where(turns, column, column + ROTATED), tl.where(turns, ROTATED, HALF - ROTATED)
    if query_norm is not None:
        first_gain = tl.where(is_query, tl.load(query_norm + column), tl.load(key_norm + column))
        second_gain = tl.where(
            is_query, tl.load(query_norm + column + partner), tl.load(key_norm + column + partner)
        )
    wait_for_previous(OVERLAP)

    source = qkv + (token * (QUERY_HEADS + 2 * KV_HEADS) + head) * 2 * HALF + column
    raw_first = tl.load(source, mask=exists, other=0.0)
    raw_second = tl.load(source + partner, mask=exists, other=0.0)
    first, second = raw_first.to(tl.float32), raw_second.to(tl.float32)
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, axis=1) / (2 * HALF) + eps)[:, None]
        first *= scale * (first_gain.to(tl.float32) + OFFSET)
        second *= scale * (second_gain.to(tl.float32) + OFFSET)
    new_first = (first * cos - second * sin).to(raw_first.dtype)
    new_second = (second * cos + first * sin).to(raw_first.dtype)

    place = page * PAGE_STRIDE + position % PAGE_SIZE * TOKEN_STRIDE + column
    to_query = query + (token * QUERY_HEADS + head) * 2 * HALF + column
    to_key = keys + place + (head - QUERY_HEADS) * HEAD_STRIDE
    to_value = values + place + (head - QUERY_HEADS - KV_HEADS) * HEAD_STRIDE
    tl.store(to_query, new_first, mask=is_query)
    tl.store(to_query + partner, new_second, mask=is_query)
    _store_kv(to_key, new_first, ~is_query & ~is_value, LARGEST)
    _store_kv(to_key + partner, new_second, ~is_query & ~is_value, LARGEST)
    _store_kv(to_value, raw_first, is_value & exists, LARGEST)
    _store_kv(to_value + partner, raw_second, is_value & exists, LARGEST)


@triton.jit
def _store_kv(places, values, mask, LARGEST: tl.constexpr):
    if LARGEST is not None:
        values = tl.clamp(values.to(tl.float32), -LARGEST, LARGEST, propagate_nan=tl.PropagateNan.ALL)
    tl.store(places, values.to(places.dtype.element_ty), mask=mask)
