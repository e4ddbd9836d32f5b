"""The gradient of the head norms and the rotation."""

import torch
import triton
import triton.language as tl

from rollout.ops.backend import HeadNorms, TokenPositions

MOST_PROGRAMS = 1024  # each leaves a partial sum of the gains' gradients


def gradient_in_place(
    qkv_grad: torch.Tensor,
    qkv: torch.Tensor | None,
    norms: HeadNorms | None,
    token_positions: TokenPositions,
    kv_heads: int,
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Takes `qkv_grad`, [rows, heads, head size], back to before both. Returns the two gains' gradients."""
    rows, all_heads, head_dim = qkv_grad.shape
    query_heads, programs = all_heads - 2 * kv_heads, min(rows, MOST_PROGRAMS)
    padded_heads = triton.next_power_of_2(query_heads + kv_heads)
    parts = qkv_grad.new_empty(programs, 2, head_dim, dtype=torch.float32) if norms else None
    _gradient[(programs,)](
        qkv_grad,
        qkv,
        token_positions.positions,
        token_positions.rotary_table,
        norms.query if norms else None,
        norms.key if norms else None,
        parts,
        rows,
        norms.eps if norms else 0.0,
        QUERY_HEADS=query_heads,
        KV_HEADS=kv_heads,
        HALF=head_dim // 2,
        HEADS=padded_heads,
        num_warps=min(16, max(1, padded_heads * head_dim // 512)),
    )
    if parts is None:
        return None
    query_gain_grad, key_gain_grad = parts.sum(0)
    return query_gain_grad, key_gain_grad


@triton.jit(do_not_specialize=["rows"])
def _gradient(
    qkv_grad,
    qkv,
    positions,
    rotary_table,
    query_norm,
    key_norm,
    parts,
    rows,
    eps,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEADS: tl.constexpr,
):
    head, column = tl.arange(0, HEADS)[:, None], tl.arange(0, HALF)[None, :]
    exists, is_query = head < QUERY_HEADS + KV_HEADS, head < QUERY_HEADS
    if query_norm is not None:
        first_gain = tl.where(is_query, tl.load(query_norm + column), tl.load(key_norm + column))
        second_gain = tl.where(
            is_query, tl.load(query_norm + column + HALF), tl.load(key_norm + column + HALF)
        )
    first_gain_grad = tl.zeros([HEADS, HALF], tl.float32)
    second_gain_grad = tl.zeros([HEADS, HALF], tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        angles = rotary_table + tl.load(positions + row).to(tl.int64) * 2 * HALF + column
        cos, sin = tl.load(angles), tl.load(angles + HALF)
        place = (tl.cast(row, tl.int64) * (QUERY_HEADS + 2 * KV_HEADS) + head) * 2 * HALF + column
        turned_first = tl.load(qkv_grad + place, mask=exists, other=0.0).to(tl.float32)
        turned_second = tl.load(qkv_grad + place + HALF, mask=exists, other=0.0).to(tl.float32)
        first_grad = turned_first * cos + turned_second * sin
        second_grad = turned_second * cos - turned_first * sin
        if query_norm is not None:
            first = tl.load(qkv + place, mask=exists, other=0.0).to(tl.float32)
            second = tl.load(qkv + place + HALF, mask=exists, other=0.0).to(tl.float32)
            scale = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / (2 * HALF) + eps)
            first, second = first * scale, second * scale
            first_gain_grad += first_grad * first
            second_gain_grad += second_grad * second
            first_grad, second_grad = first_grad * first_gain, second_grad * second_gain
            along = tl.sum(first_grad * first + second_grad * second, 1, keep_dims=True) / (2 * HALF)
            first_grad = scale * (first_grad - first * along)
            second_grad = scale * (second_grad - second * along)
        tl.store(qkv_grad + place, first_grad.to(qkv_grad.dtype.element_ty), mask=exists)
        tl.store(qkv_grad + place + HALF, second_grad.to(qkv_grad.dtype.element_ty), mask=exists)

    if query_norm is not None:
        part = parts + tl.program_id(0) * 4 * HALF + column
        for is_key in tl.static_range(2):
            counts = exists & (head >= QUERY_HEADS) if is_key else is_query
            written = part + is_key * 2 * HALF
            tl.store(written, tl.sum(tl.where(counts, first_gain_grad, 0.0), 0, keep_dims=True))
            tl.store(written + HALF, tl.sum(tl.where(counts, second_gain_grad, 0.0), 0, keep_dims=True))
