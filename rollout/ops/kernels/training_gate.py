"""An MLP's gate with its gradient, for two products that need not lie side by side."""

from typing import Any

import torch
import triton
import triton.language as tl

from rollout.ops.kernels.gate import BLOCK, gate_gradients, gate_times


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gates: torch.Tensor, ups: torch.Tensor, gelu: bool) -> torch.Tensor:
        context.save_for_backward(gates, ups)
        context.gelu = gelu
        output, (grid, arguments) = gates.new_empty(gates.shape), _tiling(gates, ups)
        _forward[grid](output, *arguments, gelu)
        return output

    @staticmethod
    def backward(context: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gates, ups = context.saved_tensors
        gates_grad, ups_grad = gates.new_empty(gates.shape), ups.new_empty(ups.shape)
        grid, arguments = _tiling(gates, ups)
        _backward[grid](upstream[0].contiguous(), gates_grad, ups_grad, *arguments, context.gelu)
        return gates_grad, ups_grad, None


def _tiling(gates: torch.Tensor, ups: torch.Tensor) -> tuple[tuple[int, int], tuple[Any, ...]]:
    """The grid, and the arguments that both kernels take."""
    width = gates.shape[-1]
    gates, ups = gates.reshape(-1, width), ups.reshape(-1, width)
    assert gates.stride(1) == ups.stride(1) == 1
    columns = min(BLOCK, triton.next_power_of_2(width))
    grid = triton.cdiv(len(gates), BLOCK // columns), triton.cdiv(width, columns)
    return grid, (gates, ups, len(gates), gates.stride(0), ups.stride(0), width, BLOCK // columns, columns)


@triton.jit
def _read(
    gates, ups, rows, gates_stride, ups_stride, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """A tile of each, its places in a contiguous tensor, and which of those exist."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    exists = (row < rows) & (column < WIDTH)
    gate_tile = tl.load(gates + row * gates_stride + column, mask=exists)
    return gate_tile, tl.load(ups + row * ups_stride + column, mask=exists), row * WIDTH + column, exists


@triton.jit(do_not_specialize=["rows"])
def _forward(
    output,
    gates,
    ups,
    rows,
    gates_stride,
    ups_stride,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GELU: tl.constexpr,
):
    gate_tile, up_tile, place, exists = _read(
        gates, ups, rows, gates_stride, ups_stride, WIDTH, ROWS, COLUMNS
    )
    tl.store(output + place, gate_times(gate_tile, up_tile, GELU), mask=exists)


@triton.jit(do_not_specialize=["rows"])
def _backward(
    upstream,
    gates_grad,
    ups_grad,
    gates,
    ups,
    rows,
    gates_stride,
    ups_stride,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GELU: tl.constexpr,
):
    gate_tile, up_tile, place, exists = _read(
        gates, ups, rows, gates_stride, ups_stride, WIDTH, ROWS, COLUMNS
    )
    by_gates, by_ups = gate_gradients(gate_tile, up_tile, tl.load(upstream + place, mask=exists), GELU)
    tl.store(gates_grad + place, by_gates, mask=exists)
    tl.store(ups_grad + place, by_ups, mask=exists)
