"""An unmerged adapter's share of a product: down to its rank in a small launch, and back up in the product.

The share is added before the result is rounded. Added to a rounded one, most of a young adapter's is lost.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from rollout.ops.backend import LowRank
from rollout.ops.card import card_of
from rollout.ops.kernels.gate import gate_times
from rollout.ops.kernels.overlap import launch_options, prefetch, release_next, wait_for_previous


class Tile(NamedTuple):
    rows: int
    lines: int
    inputs: int
    stages: int


# The inputs are split over programs, as the factor alone has too few lines to occupy a GPU.
SPLITS = 4
MOST_FEW_ROWS, MOST_ROWS = 32, 1024  # past the second, cuBLAS is as quick
FEW_ROWS_TILE, TILE = Tile(16, 16, 512, 3), Tile(64, 32, 128, 6)
SLICES, MOST_HELD_STEPS = 4, 4  # with few rows, each warp sums its own slice of a step's inputs
EXPANDED_VALUES, EXPANDING_PROGRAMS = 4096, 2  # of a factor's tile; for each multiprocessor
RANKS_PER_STEP = tl.constexpr(64)
NO_PART = tl.constexpr(2**30)


def shrink(hidden: torch.Tensor, adapter: LowRank) -> torch.Tensor:
    """[splits, rows, parts * rank], whose sum over the splits is `hidden @ adapter.down.T`."""
    (rows, inputs), lines = hidden.shape, len(adapter.down)
    if rows > MOST_ROWS:
        return (hidden @ adapter.down.T)[None]
    has_few_rows, low = rows <= MOST_FEW_ROWS, hidden.new_empty(SPLITS, rows, lines)
    tile = FEW_ROWS_TILE if has_few_rows else TILE
    tile_rows, tile_lines = 8 if rows <= 8 else tile.rows, min(tile.lines, adapter.up.shape[1])
    card, stage_bytes = card_of(hidden.device), (tile_rows + tile_lines) * tile.inputs * hidden.itemsize
    steps = triton.cdiv(inputs, tile.inputs * SPLITS)
    _shrink[lines // tile_lines, triton.cdiv(rows, tile_rows), SPLITS](
        *(hidden, adapter.down, low, rows, lines, inputs),
        STEPS=steps,
        HELD_STEPS=steps if steps <= card.stages(MOST_HELD_STEPS, stage_bytes) else 0,
        ROWS=tile_rows,
        LINES=tile_lines,
        INPUTS=tile.inputs,
        # The waiting programs of an MLP's last product would slow the product before it.
        RELEASES_LATE=rows <= 8 and inputs >= 2 * len(adapter.up),
        SLICES=SLICES if has_few_rows else 1,
        num_stages=card.stages(tile.stages, stage_bytes),
        **launch_options(hidden.device),
    )
    return low


def expand(
    hidden: torch.Tensor, adapter: LowRank, product: torch.Tensor, gated: bool, gelu: bool = False
) -> torch.Tensor:
    """Adds the share to the base's `product`. That is in fp32, unless a gate follows and rounds anew."""
    output = hidden.new_empty(len(hidden), len(adapter.up) // (1 + gated))
    bounds = [0, *(() if gated else adapter.later_parts), output.shape[1]]
    side = min(64, max(16, EXPANDED_VALUES // adapter.up.shape[1]))
    row_tiles, line_tiles = (
        triton.cdiv(len(hidden), side),
        triton.cdiv(max(stop - start for start, stop in pairwise(bounds)), side),
    )
    programs = EXPANDING_PROGRAMS * card_of(hidden.device).multiprocessors
    steps = min(8, triton.cdiv(row_tiles * triton.cdiv(output.shape[1], side), programs))
    _expand[triton.cdiv(line_tiles, steps), row_tiles, len(bounds) - 1](
        *(output, product, *output.shape, steps),
        GATED=gated,
        GELU=gelu,
        SIDE=side,
        **arguments(adapter, hidden),
        **launch_options(hidden.device),
    )
    return output


def arguments(
    adapter: LowRank | None, hidden: torch.Tensor, low: torch.Tensor | None = None
) -> dict[str, Any]:
    """Those of a kernel that adds the share. Unless `low` is given, this launches `shrink` for it."""
    if adapter is None:
        return {"low": None, "up": None, "SECOND": 0, "THIRD": 0, "RANK": 0, "PARTS": 0, "SPLITS": 0}
    low = shrink(hidden, adapter) if low is None else low
    second, third = (*adapter.later_parts, NO_PART.value, NO_PART.value)[:2]
    return {
        "low": low,
        "up": adapter.up,
        "SECOND": second,
        "THIRD": third,
        "RANK": adapter.up.shape[-1],
        "PARTS": 1 + len(adapter.later_parts),
        "SPLITS": len(low),
    }


@triton.jit
def part_of(line, SECOND: tl.constexpr, THIRD: tl.constexpr):
    return (line >= SECOND).to(tl.int32) + (line >= THIRD).to(tl.int32)


@triton.jit
def _sum_of_splits(places, stride, SPLITS: tl.constexpr):
    total = tl.load(places).to(tl.float32)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(places + split * stride).to(tl.float32)
    return total.to(places.dtype.element_ty)


@triton.jit
def add_share(
    totals,
    low,
    up,
    line,
    row,
    rows,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    RANK: tl.constexpr,
    PARTS: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """To `totals`, which is [lines, rows]. Every `line` and `row` must exist."""
    STEP: tl.constexpr = RANK if RANK < RANKS_PER_STEP else RANKS_PER_STEP
    for start in tl.range(0, RANK, STEP, num_stages=1):  # stages would take shared memory
        column = start + tl.arange(0, STEP)
        ups = tl.load(up + line[:, None] * RANK + column[None, :])
        lows = ()  # all are asked for before the first is used
        for part in tl.static_range(PARTS):
            places = low + (row[None, :] * PARTS + part) * RANK + column[:, None]
            lows += (_sum_of_splits(places, rows * (PARTS * RANK), SPLITS),)  # type: ignore[assignment]
        for part in tl.static_range(PARTS):
            own = tl.where(part_of(line, SECOND, THIRD)[:, None] == part, ups, tl.zeros_like(ups))
            totals = tl.dot(own, lows[part], totals)
    return totals


@triton.jit
def load_lines(weight, start, column, inputs):
    exists = (start + column < inputs)[:, None, :]
    return tl.load(weight + start, mask=exists, other=0.0, eviction_policy="evict_first")


@triton.jit
def load_values(hidden, start, column, inputs):
    return tl.load(hidden + start, mask=(start + column < inputs)[:, :, None], other=0.0)


@triton.jit(do_not_specialize=["rows"])
def _shrink(
    hidden,
    down,
    low,
    rows,
    lines: tl.constexpr,
    inputs: tl.constexpr,
    STEPS: tl.constexpr,
    HELD_STEPS: tl.constexpr,
    ROWS: tl.constexpr,
    LINES: tl.constexpr,
    INPUTS: tl.constexpr,
    SLICES: tl.constexpr,
    RELEASES_LATE: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    if not RELEASES_LATE:
        release_next(OVERLAP)
    line = tl.program_id(0) * LINES + tl.arange(0, LINES)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    first = tl.program_id(2) * STEPS * INPUTS
    down += line * inputs
    hidden += tl.minimum(row, rows - 1) * inputs
    if SLICES == 1:
        if tl.program_id(1) == 0:
            prefetch(down + first, tl.minimum(STEPS * INPUTS, inputs - first), OVERLAP)
        wait_for_previous(OVERLAP)
        totals = tl.zeros([ROWS, LINES], tl.float32)
        for step in range(STEPS):
            column = first + step * INPUTS + tl.arange(0, INPUTS)[None, :]
            values = tl.load(hidden[:, None] + column, column < inputs, 0.0)
            totals = tl.dot(values, tl.trans(tl.load(down[:, None] + column, column < inputs, 0.0)), totals)
    else:
        totals = _sum_in_slices(hidden, down, first, inputs, STEPS, HELD_STEPS, INPUTS, SLICES, OVERLAP)
    places = low + (tl.program_id(2) * rows + row[:, None]) * lines + line[None, :]
    tl.store(places, totals.to(low.dtype.element_ty), mask=row[:, None] < rows)


@triton.jit
def _sum_in_slices(
    hidden,
    down,
    first,
    inputs,
    STEPS: tl.constexpr,
    HELD_STEPS: tl.constexpr,
    INPUTS: tl.constexpr,
    SLICES: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """With few rows, latency is all. So the factor is loaded before the wait, if there is room to hold it."""
    column = first + tl.arange(0, SLICES)[:, None] * (INPUTS // SLICES) + tl.arange(0, INPUTS // SLICES)
    totals = tl.zeros([SLICES, down.shape[0], hidden.shape[0]], tl.float32)
    if HELD_STEPS == 0:
        prefetch(down + first, tl.minimum(STEPS * INPUTS, inputs - first), OVERLAP)
    down = down[None, :, None] + column[:, None, :]
    hidden = hidden[None, None, :] + column[:, :, None]
    held_lines, held_values = (), ()
    for step in tl.static_range(HELD_STEPS):
        held_lines += (load_lines(down, step * INPUTS, column, inputs),)  # type: ignore[assignment]
    wait_for_previous(OVERLAP)
    release_next(OVERLAP)
    for step in tl.static_range(HELD_STEPS):
        held_values += (load_values(hidden, step * INPUTS, column, inputs),)  # type: ignore[assignment]
    for step in tl.static_range(HELD_STEPS):
        totals = tl.dot(held_lines[step], held_values[step], totals)
    for start in range(HELD_STEPS * INPUTS, STEPS * INPUTS, INPUTS):
        lines = load_lines(down, start, column, inputs)
        totals = tl.dot(lines, load_values(hidden, start, column, inputs), totals)
    return tl.trans(tl.sum(totals, 0))


@triton.jit(do_not_specialize=["rows", "steps"])
def _expand(
    output,
    product,
    rows,
    outputs: tl.constexpr,
    steps,
    low,
    up,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    SIDE: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    RANK: tl.constexpr,
    PARTS: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """A program's tiles are of one part, and lie side by side, so that it sums the splits once."""
    release_next(OVERLAP)
    part = tl.program_id(2)
    first = tl.where(part == 0, 0, tl.where(part == 1, SECOND, THIRD)) + tl.program_id(0) * steps * SIDE
    stop = tl.minimum(outputs, tl.where(part == 0, SECOND, tl.where(part == 1, THIRD, NO_PART)))
    row = tl.program_id(1).to(tl.int64) * SIDE + tl.arange(0, SIDE)[:, None]
    rank = tl.arange(0, RANK)
    low += (tl.minimum(row, rows - 1) * PARTS + part) * RANK + rank[None, :]
    product += row * (2 * outputs if GATED else outputs)
    prefetch(up + tl.minimum(first + tl.arange(0, SIDE), stop - 1) * RANK, RANK, OVERLAP)
    wait_for_previous(OVERLAP)

    lows = _sum_of_splits(low, rows * (PARTS * RANK), SPLITS)
    if GATED:
        partner_lows = _sum_of_splits(low + (PARTS - 1) * RANK, rows * (PARTS * RANK), SPLITS)
    for step in range(steps):
        line = first + step * SIDE + tl.arange(0, SIDE)[None, :]
        exists = (row < rows) & (line < stop)
        lines = up + line * RANK + rank[:, None]
        result = tl.load(product + line, exists).to(tl.float32) + tl.dot(
            lows, tl.load(lines, line < stop, 0.0)
        )
        if GATED:
            partners = tl.dot(partner_lows, tl.load(lines + outputs * RANK, line < stop, 0.0))
            result = gate_times(result, partners + tl.load(product + outputs + line, exists), GELU)
        tl.store(output + row * outputs + line, result.to(output.dtype.element_ty), mask=exists)
