"""An RMS norm with its gradient. transformers' own makes a dozen passes over fp32 copies of its input."""

from typing import Any

import torch
import triton
import triton.language as tl

VALUES_PER_TILE = 4096
MOST_PROGRAMS = 512  # each leaves a partial sum of the gain's gradient


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, hidden: torch.Tensor, weight: torch.Tensor, eps: float, offset: float
    ) -> torch.Tensor:
        hidden = hidden.contiguous()
        context.save_for_backward(hidden, weight)
        context.settings = eps, offset
        output, (tiles, sizes) = torch.empty_like(hidden), _tiling(hidden, eps, offset)
        _forward[(tiles,)](hidden, weight, output, *sizes, num_warps=8)
        return output

    @staticmethod
    def backward(context: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, weight = context.saved_tensors
        hidden_grad, weight_grad = gradients(hidden, weight, upstream[0].contiguous(), *context.settings)
        return hidden_grad, weight_grad.to(weight.dtype), None, None


def gradients(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    upstream: torch.Tensor,
    eps: float,
    offset: float = 0.0,
    residual_grad: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """By `hidden`, plus `residual_grad` if that went past the norm, and in fp32 by `weight`."""
    hidden_grad, (tiles, sizes) = torch.empty_like(hidden), _tiling(hidden, eps, offset)
    parts = weight.new_empty(min(tiles, MOST_PROGRAMS), len(weight), dtype=torch.float32)
    _backward[(len(parts),)](hidden, weight, upstream, residual_grad, hidden_grad, parts, *sizes, num_warps=8)
    return hidden_grad, parts.sum(0)


def _tiling(hidden: torch.Tensor, eps: float, offset: float) -> tuple[int, tuple[float, ...]]:
    """The number of tiles, and the kernels' last arguments."""
    width = hidden.shape[-1]
    block = triton.next_power_of_2(width)
    rows, rows_per_tile = hidden.numel() // width, max(1, VALUES_PER_TILE // block)
    return triton.cdiv(rows, rows_per_tile), (rows, eps, offset, width, rows_per_tile, block)


@triton.jit(do_not_specialize=["rows"])
def _forward(
    hidden,
    weight,
    output,
    rows,
    eps,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    place, exists = row * WIDTH + column, (row < rows) & (column < WIDTH)
    gain = tl.load(weight + column, mask=column < WIDTH).to(tl.float32) + OFFSET
    values = tl.load(hidden + place, mask=exists, other=0.0).to(tl.float32)
    normed = values * tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    tl.store(output + place, (normed * gain).to(output.dtype.element_ty), mask=exists)


@triton.jit(do_not_specialize=["rows"])
def _backward(
    hidden,
    weight,
    upstream,
    residual_grad,
    hidden_grad,
    parts,
    rows,
    eps,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    column = tl.arange(0, BLOCK)[None, :]
    gain = tl.load(weight + column, mask=column < WIDTH, other=0.0).to(tl.float32) + OFFSET
    gain_grad = tl.zeros([ROWS, BLOCK], tl.float32)
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = first + tl.arange(0, ROWS).to(tl.int64)[:, None]
        place, exists = row * WIDTH + column, (row < rows) & (column < WIDTH)
        values = tl.load(hidden + place, mask=exists, other=0.0).to(tl.float32)
        output_grad = tl.load(upstream + place, mask=exists, other=0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
        normed, normed_grad = values * scale, output_grad * gain
        gain_grad += output_grad * normed
        grad = scale * (normed_grad - normed * (tl.sum(normed_grad * normed, 1, keep_dims=True) / WIDTH))
        if residual_grad is not None:
            grad += tl.load(residual_grad + place, mask=exists).to(tl.float32)
        tl.store(hidden_grad + place, grad.to(hidden_grad.dtype.element_ty), mask=exists)
    tl.store(
        parts + tl.program_id(0) * WIDTH + column, tl.sum(gain_grad, 0, keep_dims=True), mask=column < WIDTH
    )
