"""Products of a few rows with a weight matrix, where the time goes into reading the weights.

At these sizes cuBLAS adds a kernel to sum its slices. Each of these is one launch, which starts to read its
weights while the kernels before it still run.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from rollout.ops.backend import LowRank
from rollout.ops.card import card_of
from rollout.ops.kernels import low_rank
from rollout.ops.kernels.gate import gate_times
from rollout.ops.kernels.low_rank import add_share, load_lines, load_values, part_of
from rollout.ops.kernels.overlap import (
    launch_options,
    prefetch,
    prefetched_values,
    release_next,
    wait_for_previous,
)

FEWEST_ROWS, MOST_ROWS, MOST_ROWS_IF_NARROW = 8, 16, 32
LINES = 16  # per program: few, so that even a small matrix occupies every multiprocessor
SLICES, INPUTS = 4, 128  # in a step, each warp sums its own slice of the inputs
MOST_HELD_STEPS = 4
MOST_RANK = 128
MOST_ONE_PASS_ROWS, MOST_GATED_ROWS = 32, 128
FEWEST_ONE_PASS_ROWS = 16  # what a product needs


class Tile(NamedTuple):
    lines: int
    stages: int
    held_steps: int = 0
    """Their weights are loaded before the wait for the previous kernel."""


def is_narrow(weight: torch.Tensor) -> bool:
    """Whether each program can have a multiprocessor to itself."""
    return len(weight) <= LINES * card_of(weight.device).multiprocessors


def most_rows(weight: torch.Tensor, gated: bool, adapter: LowRank | None = None) -> int:
    """A program holds its lines of an adapter whole, and they must be of one part."""
    if adapter and (adapter.up.shape[1] > MOST_RANK or any(start % LINES for start in adapter.later_parts)):
        return 0
    return MOST_ROWS_IF_NARROW if is_narrow(weight) and not gated else MOST_ROWS


def tile_of(rows: int, weight: torch.Tensor, gated: bool) -> Tile:
    card, lines = card_of(weight.device), 2 * LINES if gated else LINES
    stage_bytes = (lines + rows) * SLICES * INPUTS * weight.itemsize
    if gated:  # here and below, the last stage multiplies, and needs no buffer
        return Tile(lines, 1 + card.stages(2, stage_bytes))
    steps = triton.cdiv(weight.shape[1], SLICES * INPUTS)
    all_start_at_once = len(weight) * rows <= LINES * card.multiprocessors * MOST_ROWS
    if steps <= card.stages(MOST_HELD_STEPS, stage_bytes) and all_start_at_once:
        return Tile(lines, stages=1, held_steps=steps)
    # Stages take shared memory. A narrow matrix takes over half, so no two programs share a multiprocessor.
    if is_narrow(weight):
        return Tile(lines, 1 + card.stages(5 if rows <= MOST_ROWS else 4, stage_bytes))
    return Tile(lines, 1 + card.stages(4 if rows == FEWEST_ROWS else 3, stage_bytes))


def linear(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    gated: bool = False,
    gelu: bool = False,
    adapter: LowRank | None = None,
) -> torch.Tensor:
    """hidden @ weight.T. If `gated`, the SiLU or GELU of its first half times its second half."""
    rows, inputs = hidden.shape
    outputs = len(weight) // 2 if gated else len(weight)
    output = hidden.new_empty(rows, outputs)
    tile_rows = max(FEWEST_ROWS, triton.next_power_of_2(rows))
    tile = tile_of(tile_rows, weight, gated)
    _linear[(triton.cdiv(len(weight), tile.lines),)](
        *(hidden, weight, output, rows, outputs, inputs, prefetched_values(weight)),
        GATED=gated,
        GELU=gelu,
        ROWS=tile_rows,
        LINES=tile.lines,
        SLICES=SLICES,
        INPUTS=INPUTS,
        HELD_STEPS=tile.held_steps,
        num_warps=SLICES,
        num_stages=tile.stages,
        **low_rank.arguments(adapter, hidden),
        **launch_options(hidden.device),
    )
    return output


@triton.jit
def tile_lines(first, outputs, LINES: tl.constexpr, GATED: tl.constexpr):
    """The lines of weights for the outputs from `first` on. A gate's and its partner's are neighbours."""
    line = tl.arange(0, LINES)
    return (first + line // 2) % outputs + line % 2 * outputs if GATED else (first + line) % outputs


@triton.jit
def _store_tile(output, result, first, rows, outputs, GATED: tl.constexpr, GELU: tl.constexpr):
    if GATED:  # after rounding, as when the gate is a kernel of its own
        gates, ups = tl.split(tl.reshape(result, [result.shape[0], result.shape[1] // 2, 2]))
        result = gate_times(gates, ups, GELU)
    written = first + tl.arange(0, result.shape[1])[None, :]
    row = tl.arange(0, result.shape[0])[:, None]
    exists = (row < rows) & (written < outputs)
    tl.store(output + row * outputs + written, result, mask=exists)


@triton.jit(do_not_specialize=["rows", "prefetched"])
def _linear(
    hidden,
    weight,
    output,
    rows,
    outputs,
    inputs,
    prefetched,
    low,
    up,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    LINES: tl.constexpr,
    SLICES: tl.constexpr,
    INPUTS: tl.constexpr,
    HELD_STEPS: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    RANK: tl.constexpr,
    PARTS: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    OUTPUTS: tl.constexpr = LINES // 2 if GATED else LINES
    STEP: tl.constexpr = SLICES * INPUTS
    first = tl.program_id(0) * OUTPUTS
    line = tile_lines(first, outputs, LINES, GATED)
    RELEASES_LATE: tl.constexpr = GATED and up is None  # with an adapter, only a small kernel comes next
    if not RELEASES_LATE:
        release_next(OVERLAP)
    row = tl.arange(0, ROWS)
    column = tl.arange(0, SLICES)[:, None] * INPUTS + tl.arange(0, INPUTS)[None, :]
    if HELD_STEPS == 0:
        prefetch(weight + line.to(tl.int64) * inputs, prefetched, OVERLAP)
    if up is not None:  # one more step, in which each warp takes one split of the shrunk inputs
        tl.static_assert(SPLITS == SLICES)
        rank = tl.arange(0, RANK * PARTS if GATED else RANK)
        part = part_of(first, SECOND, THIRD)
        is_own = (part_of(line, SECOND, THIRD)[:, None] == part + rank[None, :] // RANK)[None]
        split = tl.arange(0, SLICES)[:, None, None]
        ups = tl.load(up + line[None, :, None] * RANK + rank[None, None, :] % RANK + 0 * split)
        low += ((split * rows + tl.minimum(row, rows - 1)[None, None, :]) * PARTS + part) * RANK
    weight += line.to(tl.int64)[None, :, None] * inputs + column[:, None, :]
    hidden += tl.minimum(row, rows - 1)[None, None, :] * inputs + column[:, :, None]
    held_lines = ()
    for step in tl.static_range(HELD_STEPS):
        held_lines += (load_lines(weight, step * STEP, column, inputs),)  # type: ignore[assignment]
    wait_for_previous(OVERLAP)

    held_values = ()  # all are asked for before the first is used
    for step in tl.static_range(HELD_STEPS):
        held_values += (load_values(hidden, step * STEP, column, inputs),)  # type: ignore[assignment]
    if up is not None:
        lows = tl.load(low + rank[None, :, None])
    totals = tl.zeros([SLICES, LINES, ROWS], tl.float32)
    for step in tl.static_range(HELD_STEPS):
        totals = tl.dot(held_lines[step], held_values[step], totals)
    if up is not None and ROWS > 8:  # with more rows, it is too much to hold through the loop
        totals = tl.dot(tl.where(is_own, ups, tl.zeros_like(ups)), lows, totals)
    for start in range(HELD_STEPS * STEP, inputs, STEP):
        lines = load_lines(weight, start, column, inputs)
        totals = tl.dot(lines, load_values(hidden, start, column, inputs), totals)
    if RELEASES_LATE:  # since the next kernel's waiting programs would slow a layer's longest product
        release_next(OVERLAP)

    if up is not None and ROWS == 8:
        totals = tl.dot(tl.where(is_own, ups, tl.zeros_like(ups)), lows, totals)
    result = tl.trans(tl.sum(totals, 0)).to(output.dtype.element_ty)
    _store_tile(output, result, first, rows, outputs, GATED, GELU)


class OnePassTile(NamedTuple):
    lines: int
    inputs: int
    warps: int
    stages: int


# Few lines, so that even a small matrix occupies every multiprocessor. A gated one has lines to spare.
NARROW_TILE, GATED_TILE = OnePassTile(16, 512, 2, 4), OnePassTile(128, 64, 4, 6)


def one_pass(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    dtype: torch.dtype,
    *,
    gated: bool,
    gelu: bool = False,
    overlap: bool = True,
    adapter: LowRank | None = None,
) -> torch.Tensor:
    """As `linear`, but it sums the inputs in one pass, and so has the bits of a large product."""
    assert gated or adapter is None
    rows, inputs = hidden.shape
    outputs = len(weight) // 2 if gated else len(weight)
    output = hidden.new_empty(rows, outputs, dtype=dtype)
    tile = GATED_TILE if gated else NARROW_TILE
    tile_rows = max(FEWEST_ONE_PASS_ROWS, triton.next_power_of_2(rows))
    inputs_per_step = tile.inputs if gated else tile.inputs * FEWEST_ONE_PASS_ROWS // tile_rows
    stage_bytes = (tile.lines + tile_rows) * inputs_per_step * weight.itemsize
    _one_pass[(triton.cdiv(len(weight), tile.lines),)](
        hidden,
        weight,
        output,
        rows,
        outputs,
        inputs,
        prefetched_values(weight),
        GATED=gated,
        GELU=gelu,
        ROWS=tile_rows,
        LINES=tile.lines,
        INPUTS=inputs_per_step,
        num_warps=tile.warps,
        num_stages=card_of(hidden.device).stages(tile.stages, stage_bytes),
        **low_rank.arguments(adapter, hidden),
        **launch_options(hidden.device, overlap),
    )
    return output


@triton.jit(do_not_specialize=["rows", "prefetched"])
def _one_pass(
    hidden,
    weight,
    output,
    rows,
    outputs,
    inputs,
    prefetched,
    low,
    up,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    LINES: tl.constexpr,
    INPUTS: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    RANK: tl.constexpr,
    PARTS: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    OUTPUTS: tl.constexpr = LINES // 2 if GATED else LINES
    first = tl.program_id(0) * OUTPUTS
    line = tile_lines(first, outputs, LINES, GATED)
    release_next(OVERLAP)
    prefetch(weight + line.to(tl.int64) * inputs, prefetched, OVERLAP)
    if up is not None:
        prefetch(up + line * RANK, RANK, OVERLAP)
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, INPUTS)[None, :]
    weight += line.to(tl.int64)[:, None] * inputs + column
    hidden += row * inputs + column
    wait_for_previous(OVERLAP)

    totals = tl.zeros([LINES, ROWS] if GATED else [ROWS, LINES], tl.float32)
    for start in range(0, inputs, INPUTS):
        exists = start + column < inputs
        values = tl.load(hidden + start, mask=exists & (row < rows), other=0.0)
        lines = tl.load(weight + start, mask=exists, other=0.0, eviction_policy="evict_first")
        # Hopper's fastest instruction needs 64 on the left, which only a gated tile's lines have.
        left, right = (lines, values) if GATED else (values, lines)
        totals = tl.dot(left, tl.trans(right), totals)
    if up is not None:
        held_row = tl.minimum(tl.arange(0, ROWS), rows - 1)
        totals = add_share(totals, low, up, line, held_row, rows, SECOND, THIRD, RANK, PARTS, SPLITS)

    result = totals.to(output.dtype.element_ty)
    _store_tile(output, tl.trans(result) if GATED else result, first, rows, outputs, GATED, GELU)
