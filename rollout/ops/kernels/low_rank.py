"""An unmerged adapter's share of a product: down to its rank in a small launch, and back up in the product.

The share joins the product's fp32 sums. Added to a rounded product, most of a young adapter's would be lost.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from rollout.ops.backend import LowRank
from rollout.ops.kernels.overlap import launch_options, release_next, wait_for_previous

ROWS, LINES, SLICES, INPUTS = 16, 16, 4, 128  # in a step, each warp sums its own slice of the inputs
# For up to this many rows, the inputs are split over so many programs. Past them all, cuBLAS is as quick.
SPLITS = {32: 8, 256: 2, 1024: 1}
EXPANDED_ROWS, EXPANDED_LINES = 64, 128
RANKS_PER_STEP = tl.constexpr(64)
NO_PART = 2**30


def shrink(hidden: torch.Tensor, adapter: LowRank) -> torch.Tensor:
    """[splits, rows, parts * rank], whose sum over the splits is `hidden @ adapter.down.T`."""
    (rows, inputs), lines = hidden.shape, len(adapter.down)
    if rows > max(SPLITS):
        return (hidden @ adapter.down.T)[None]
    all_steps = triton.cdiv(inputs, SLICES * INPUTS)
    steps = triton.cdiv(all_steps, next(splits for most, splits in SPLITS.items() if rows <= most))
    low = hidden.new_empty(triton.cdiv(all_steps, steps), rows, lines, dtype=torch.float32)
    _shrink[lines // LINES, triton.cdiv(rows, ROWS), len(low)](
        *(hidden, adapter.down, low, rows, lines, inputs),
        STEPS=steps,
        ROWS=8 if rows <= 8 else ROWS,
        LINES=LINES,
        SLICES=SLICES,
        INPUTS=INPUTS,
        num_warps=SLICES,
        **launch_options(hidden.device),
    )
    return low


def expand(hidden: torch.Tensor, adapter: LowRank) -> torch.Tensor:
    """The share alone, for cuBLAS to add its sums to."""
    output = hidden.new_empty(len(hidden), len(adapter.up))
    _expand[triton.cdiv(len(adapter.up), EXPANDED_LINES), triton.cdiv(len(hidden), EXPANDED_ROWS)](
        output,
        *output.shape,
        ROWS=EXPANDED_ROWS,
        LINES=EXPANDED_LINES,
        **arguments(adapter, hidden),
        **launch_options(hidden.device),
    )
    return output


def arguments(
    adapter: LowRank | None, hidden: torch.Tensor, low: torch.Tensor | None = None
) -> dict[str, Any]:
    """Those of a kernel that calls `add_share`. Unless `low` is given, this launches `shrink` for it."""
    if adapter is None:
        return {"low": None, "up": None, "SECOND": 0, "THIRD": 0, "RANK": 0, "PARTS": 0, "SPLITS": 0}
    low = shrink(hidden, adapter) if low is None else low
    second, third = (*adapter.later_parts, NO_PART, NO_PART)[:2]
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
    part_of_line = ((line >= SECOND).to(tl.int32) + (line >= THIRD).to(tl.int32))[:, None]
    for start in tl.range(0, RANK, STEP, num_stages=1):  # stages would take shared memory
        column = start + tl.arange(0, STEP)
        ups = tl.load(up + line[:, None] * RANK + column[None, :])
        for part in tl.static_range(PARTS):
            places = low + (row[None, :] * PARTS + part) * RANK + column[:, None]
            lows = tl.load(places)
            for split in tl.static_range(1, SPLITS):
                lows += tl.load(places + rows * (split * PARTS * RANK))
            own = ups if PARTS == 1 else tl.where(part_of_line == part, ups, tl.zeros_like(ups))
            totals = tl.dot(own, lows.to(ups.dtype), totals)
    return totals


@triton.jit(do_not_specialize=["rows"])
def _shrink(
    hidden,
    down,
    low,
    rows,
    lines: tl.constexpr,
    inputs: tl.constexpr,
    STEPS: tl.constexpr,
    ROWS: tl.constexpr,
    LINES: tl.constexpr,
    SLICES: tl.constexpr,
    INPUTS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    release_next(OVERLAP)
    STEP: tl.constexpr = SLICES * INPUTS
    line = tl.program_id(0) * LINES + tl.arange(0, LINES)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(2) * STEPS * STEP + tl.arange(0, SLICES)[:, None] * INPUTS + tl.arange(0, INPUTS)
    down += line[None, :, None] * inputs + column[:, None, :]
    hidden += tl.minimum(row, rows - 1)[None, None, :] * inputs + column[:, :, None]
    HELD_STEPS: tl.constexpr = STEPS if STEPS <= 4 else 0
    held = ()
    for step in tl.static_range(HELD_STEPS):
        held += (load_lines(down, step * STEP, column, inputs),)  # type: ignore[assignment]
    wait_for_previous(OVERLAP)

    values = ()  # all are asked for before the first is used
    for step in tl.static_range(HELD_STEPS):
        values += (load_values(hidden, step * STEP, column, inputs),)  # type: ignore[assignment]
    totals = tl.zeros([SLICES, LINES, ROWS], tl.float32)
    for step in tl.static_range(HELD_STEPS):
        totals = tl.dot(held[step], values[step], totals)
    for start in range(HELD_STEPS * STEP, STEPS * STEP, STEP):
        weights = load_lines(down, start, column, inputs)
        totals = tl.dot(weights, load_values(hidden, start, column, inputs), totals)
    places = low + (tl.program_id(2) * rows + row[None, :]) * lines + line[:, None]
    tl.store(places, tl.sum(totals, 0), mask=row[None, :] < rows)


@triton.jit
def load_lines(weight, start, column, inputs):
    exists = (start + column < inputs)[:, None, :]
    return tl.load(weight + start, mask=exists, other=0.0, eviction_policy="evict_first")


@triton.jit
def load_values(hidden, start, column, inputs):
    return tl.load(hidden + start, mask=(start + column < inputs)[:, :, None], other=0.0)


@triton.jit(do_not_specialize=["rows"])
def _expand(
    output,
    rows,
    outputs: tl.constexpr,
    low,
    up,
    ROWS: tl.constexpr,
    LINES: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    RANK: tl.constexpr,
    PARTS: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    release_next(OVERLAP)
    line = tl.program_id(0) * LINES + tl.arange(0, LINES)
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    wait_for_previous(OVERLAP)
    share = add_share(
        tl.zeros([LINES, ROWS], tl.float32),
        low,
        up,
        line % outputs,
        tl.minimum(row, rows - 1),
        rows,
        SECOND,
        THIRD,
        RANK,
        PARTS,
        SPLITS,
    )
    exists = (row[:, None] < rows) & (line[None, :] < outputs)
    places = output + row[:, None] * outputs + line[None, :]
    tl.store(places, tl.trans(share).to(output.dtype.element_ty), mask=exists)
