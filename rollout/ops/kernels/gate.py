"""An MLP's gate: the SiLU or the tanh GELU of each row's first half, times its second half."""

import math

import torch
import triton
import triton.language as tl

from rollout.ops.kernels.overlap import launch_options, release_next, wait_for_previous

BLOCK = 1024
GELU_CUBE = tl.constexpr(0.044715)
GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))  # as (1 + tanh x) / 2 is the sigmoid of 2x


def gate(product: torch.Tensor, gelu: bool = False) -> torch.Tensor:
    rows, width = len(product), product.shape[1] // 2
    output = product.new_empty(rows, width)
    _gate[(rows * triton.cdiv(width, BLOCK),)](
        product, output, width, BLOCK, gelu, **launch_options(product.device)
    )
    return output


def gradient_in_place(product: torch.Tensor, upstream: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradient by `product` in its place, and the gate's output in that of `upstream`.

    The next product's gradient needs that output, which is cheaper to write again than to keep.
    """
    rows, width = upstream.shape
    _gradient[(rows * triton.cdiv(width, BLOCK),)](product, upstream, width, BLOCK)
    return product, upstream


@triton.jit
def _opening(wide, GELU: tl.constexpr):
    return tl.sigmoid((wide + wide * GELU_CUBE * wide * wide) * GELU_SLOPE if GELU else wide)


@triton.jit
def gate_times(gates, ups, GELU: tl.constexpr = False):
    wide = gates.to(tl.float32)
    return (wide * _opening(wide, GELU) * ups.to(tl.float32)).to(gates.dtype)


@triton.jit
def gate_gradients(gates, ups, upstream, GELU: tl.constexpr = False):
    """By `gates` and by `ups`."""
    wide, output_grad = gates.to(tl.float32), upstream.to(tl.float32)
    opening = _opening(wide, GELU)
    steepness = (wide + wide * GELU_CUBE * wide * wide * 3) * GELU_SLOPE if GELU else wide
    gates_grad = output_grad * ups.to(tl.float32) * opening * (1 + steepness * (1 - opening))
    return gates_grad.to(gates.dtype), (output_grad * wide * opening).to(ups.dtype)


@triton.jit
def _places(WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row_start = (tl.program_id(0) // BLOCKS).to(tl.int64) * WIDTH
    column = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    return 2 * row_start + column, row_start + column, column < WIDTH


@triton.jit
def _gate(
    product, output, WIDTH: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr, OVERLAP: tl.constexpr
):
    release_next(OVERLAP)
    source, place, exists = _places(WIDTH, BLOCK)
    wait_for_previous(OVERLAP)
    gates, ups = tl.load(product + source, mask=exists), tl.load(product + source + WIDTH, mask=exists)
    tl.store(output + place, gate_times(gates, ups, GELU), mask=exists)


@triton.jit
def _gradient(product, upstream, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    source, place, exists = _places(WIDTH, BLOCK)
    gates, ups = tl.load(product + source, mask=exists), tl.load(product + source + WIDTH, mask=exists)
    gates_grad, ups_grad = gate_gradients(gates, ups, tl.load(upstream + place, mask=exists))
    tl.store(product + source, gates_grad, mask=exists)
    tl.store(product + source + WIDTH, ups_grad, mask=exists)
    tl.store(upstream + place, gate_times(gates, ups), mask=exists)
