"""Products of a few rows that sum their inputs in one pass, and so have the bits of a large product."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from rollout.ops.card import card_of
from rollout.ops.kernels.gate import gate_times
from rollout.ops.kernels.overlap import (
    launch_options,
    prefetch,
    prefetched_values,
    release_next,
    wait_for_previous,
)

MOST_ROWS, MOST_GATED_ROWS = 32, 128
FEWEST_ROWS = 16  # what a product needs


class Tile(NamedTuple):
    lines: int
    inputs: int
    warps: int
    stages: int


# Few lines, so that even a small matrix occupies every multiprocessor. A gated one has lines to spare.
NARROW_TILE, GATED_TILE = Tile(16, 512, 2, 4), Tile(128, 64, 4, 6)


def linear(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    dtype: torch.dtype,
    *,
    gated: bool,
    gelu: bool = False,
    overlap: bool = True,
) -> torch.Tensor:
    """hidden @ weight.T. If `gated`, the SiLU or GELU of its first half times its second half."""
    rows, inputs = hidden.shape
    outputs = len(weight) // 2 if gated else len(weight)
    output = hidden.new_empty(rows, outputs, dtype=dtype)
    tile = GATED_TILE if gated else NARROW_TILE
    tile_rows = max(FEWEST_ROWS, triton.next_power_of_2(rows))
    inputs_per_step = tile.inputs if gated else tile.inputs * FEWEST_ROWS // tile_rows
    stage_bytes = (tile.lines + tile_rows) * inputs_per_step * weight.itemsize
    _linear[(triton.cdiv(len(weight), tile.lines),)](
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
        **launch_options(hidden.device, overlap),
    )
    return output


@triton.jit(do_not_specialize=["rows", "prefetched"])
def _linear(
    hidden,
    weight,
    output,
    rows,
    outputs,
    inputs,
    prefetched,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    LINES: tl.constexpr,
    INPUTS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    OUTPUTS: tl.constexpr = LINES // 2 if GATED else LINES
    first = tl.program_id(0) * OUTPUTS
    line = tl.arange(0, LINES)
    # A gate's line of weights and its partner's are neighbours in the tile.
    line = (first + line // 2) % outputs + line % 2 * outputs if GATED else (first + line) % outputs
    release_next(OVERLAP)
    prefetch(weight + line.to(tl.int64) * inputs, prefetched, OVERLAP)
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

    result = totals.to(output.dtype.element_ty)
    if GATED:  # after rounding, as when the gate is a kernel of its own
        gates, ups = tl.split(tl.reshape(tl.trans(result), [ROWS, OUTPUTS, 2]))
        result = gate_times(gates, ups, GELU)
    written = first + tl.arange(0, OUTPUTS)[None, :]
    tl.store(output + row * outputs + written, result, mask=(row < rows) & (written < outputs))
