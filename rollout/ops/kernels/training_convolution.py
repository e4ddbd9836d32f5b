"""Gated DeltaNet's short convolution and SiLU, with their gradient, over sequences that share tokens."""

from typing import Any

import torch
import triton
import triton.language as tl

TOKENS_PER_PROGRAM = 32


class Convolution(torch.autograd.Function):
    """From [the row's tokens, heads, size] to [the sequences' tokens, heads * repeats, size].

    The sequences lie end to end. Each of their tokens has its place in the row, and its position.
    """

    @staticmethod
    def forward(
        context: Any,
        inputs: torch.Tensor,
        weight: torch.Tensor,
        places: torch.Tensor,
        positions: torch.Tensor,
        repeats: int,
    ) -> torch.Tensor:
        _, heads, size = inputs.shape
        assert inputs.stride()[1:] == (size, 1) and weight.is_contiguous()
        context.save_for_backward(inputs, weight, places, positions)
        output = inputs.new_empty(len(places), heads * repeats, size)
        grid, sizes = _tiling(inputs, weight, places)
        _forward[grid](inputs, weight, places, positions, output, *sizes, inputs.stride(0), repeats)
        return output

    @staticmethod
    def backward(context: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, weight, places, positions = context.saved_tensors
        (grid, sizes), output_grad = _tiling(inputs, weight, places), upstream[0].contiguous()
        sums_grad = inputs.new_empty(len(places), *inputs.shape[1:])
        parts = weight.new_empty(grid[0], weight.shape[1], len(weight), dtype=torch.float32)
        _by_sums_and_weight[grid](
            *(inputs, weight, places, positions, output_grad, sums_grad, parts, *sizes),
            *(inputs.stride(0), output_grad.shape[1] // inputs.shape[1]),
        )
        inputs_grad = inputs.new_zeros(inputs.shape, dtype=torch.float32)
        _by_inputs[grid](sums_grad, weight, places, positions, inputs_grad, *sizes)
        return inputs_grad.to(inputs.dtype), parts.sum(0).T.to(weight.dtype), None, None, None


def _tiling(
    inputs: torch.Tensor, weight: torch.Tensor, places: torch.Tensor
) -> tuple[tuple[int, int], tuple[int, ...]]:
    """The grid, and the arguments that all the kernels take."""
    _, heads, size = inputs.shape
    sizes = len(places), heads, size, weight.shape[1], TOKENS_PER_PROGRAM, triton.next_power_of_2(size)
    return (triton.cdiv(len(places), TOKENS_PER_PROGRAM), heads), sizes


@triton.jit
def _tile(SIZE: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr):
    """Its tokens, its channels, and which of those exist."""
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    return token, tl.program_id(1) * SIZE + column, column < SIZE


@triton.jit
def _earlier(inputs, places, token, position, channel, is_channel, back, STRIDE: tl.constexpr):
    """The input of that many tokens back, or 0 before its sequence's start."""
    row = tl.load(places + token - back, mask=position >= back, other=0)
    values = tl.load(inputs + row * STRIDE + channel, mask=(position >= back) & is_channel, other=0.0)
    return values.to(tl.float32)


@triton.jit
def _tap(weight, channel, is_channel, back, TAPS: tl.constexpr):
    return tl.load(weight + channel * TAPS + TAPS - 1 - back, mask=is_channel, other=0.0).to(tl.float32)


@triton.jit
def _sums(
    inputs, weight, places, token, position, channel, is_channel, TAPS: tl.constexpr, STRIDE: tl.constexpr
):
    total = tl.zeros([token.shape[0], channel.shape[1]], tl.float32)
    for back in tl.static_range(TAPS):
        earlier = _earlier(inputs, places, token, position, channel, is_channel, back, STRIDE)
        total += earlier * _tap(weight, channel, is_channel, back, TAPS)
    return total


@triton.jit
def _first_repeat(token, channel, HEADS: tl.constexpr, SIZE: tl.constexpr, REPEATS: tl.constexpr):
    return (token * HEADS * REPEATS + tl.program_id(1) * (REPEATS - 1)) * SIZE + channel


@triton.jit(do_not_specialize=["count"])
def _forward(
    inputs,
    weight,
    places,
    positions,
    output,
    count,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    STRIDE: tl.constexpr,
    REPEATS: tl.constexpr,
):
    token, channel, is_channel = _tile(SIZE, TOKENS, BLOCK)
    position = tl.load(positions + token, mask=token < count, other=-1)
    total = _sums(inputs, weight, places, token, position, channel, is_channel, TAPS, STRIDE)
    result = (total * tl.sigmoid(total)).to(output.dtype.element_ty)
    output += _first_repeat(token, channel, HEADS, SIZE, REPEATS)
    for repeat in tl.static_range(REPEATS):
        tl.store(output + repeat * SIZE, result, mask=(token < count) & is_channel)


@triton.jit(do_not_specialize=["count"])
def _by_sums_and_weight(
    inputs,
    weight,
    places,
    positions,
    upstream,
    sums_grad,
    parts,
    count,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    STRIDE: tl.constexpr,
    REPEATS: tl.constexpr,
):
    token, channel, is_channel = _tile(SIZE, TOKENS, BLOCK)
    position, exists = tl.load(positions + token, mask=token < count, other=-1), (token < count) & is_channel
    total = _sums(inputs, weight, places, token, position, channel, is_channel, TAPS, STRIDE)
    upstream += _first_repeat(token, channel, HEADS, SIZE, REPEATS)
    grad = tl.zeros_like(total)
    for repeat in tl.static_range(REPEATS):
        grad += tl.load(upstream + repeat * SIZE, mask=exists, other=0.0).to(tl.float32)
    opening = tl.sigmoid(total)
    grad *= opening * (1 + total * (1 - opening))
    tl.store(sums_grad + token * HEADS * SIZE + channel, grad.to(sums_grad.dtype.element_ty), mask=exists)
    for back in tl.static_range(TAPS):
        earlier = _earlier(inputs, places, token, position, channel, is_channel, back, STRIDE)
        part = parts + (tl.program_id(0).to(tl.int64) * TAPS + TAPS - 1 - back) * HEADS * SIZE + channel
        tl.store(part, tl.sum(grad * earlier, 0, keep_dims=True), mask=is_channel)


@triton.jit(do_not_specialize=["count"])
def _by_inputs(
    sums_grad,
    weight,
    places,
    positions,
    inputs_grad,
    count,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token, channel, is_channel = _tile(SIZE, TOKENS, BLOCK)
    total = tl.zeros([TOKENS, BLOCK], tl.float32)
    for ahead in tl.static_range(TAPS):
        sees = tl.load(positions + token + ahead, mask=token + ahead < count, other=-1) >= ahead
        later = tl.load(
            sums_grad + (token + ahead) * HEADS * SIZE + channel, mask=sees & is_channel, other=0.0
        )
        total += later.to(tl.float32) * _tap(weight, channel, is_channel, ahead, TAPS)
    row = tl.load(places + token, mask=token < count, other=0)
    tl.atomic_add(
        inputs_grad + row * HEADS * SIZE + channel, total, mask=(token < count) & is_channel, sem="relaxed"
    )
