"""Products of a few rows with a weight matrix, where the time goes into reading the weights.

Unlike cuBLAS, these start to fetch their weights while the kernel before them is still running.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from rollout.ops.kernels.overlap import launch_options, prefetch, release_next, wait_for_previous

MOST_ROWS = 32
PREFETCH_BYTES = 2**24


class Tile(NamedTuple):
    outputs: int
    inputs: int
    slices: int
    warps: int
    stages: int


def choose_tile(rows: int, outputs: int, inputs: int, gated: bool) -> Tile:
    return Tile(16, 64, 4, 4, 4)


def linear(hidden: torch.Tensor, weight: torch.Tensor, gated: bool = False) -> torch.Tensor:
    """hidden @ weight.T. If `gated`, the SiLU of its first half times its second half."""
    rows, inputs = hidden.shape
    outputs = len(weight) // 2 if gated else len(weight)
    tile = choose_tile(rows, outputs, inputs, gated)
    output = hidden.new_empty(rows, outputs)
    _linear[(triton.cdiv(outputs, tile.outputs),)](
        hidden,
        weight,
        output,
        rows,
        outputs,
        inputs,
        min(inputs * 2, PREFETCH_BYTES // len(weight)) // 128 * 16,
        GATED=gated,
        ROWS=max(16, triton.next_power_of_2(rows)),
        OUTPUTS=tile.outputs,
        INPUTS=tile.inputs,
        SLICES=tile.slices,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **launch_options(hidden.device),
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
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SLICES: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    LINES: tl.constexpr = 2 * OUTPUTS if GATED else OUTPUTS
    first = tl.program_id(0) * OUTPUTS
    # A gate's line of weights and its partner's are neighbours in the tile.
    line = tl.arange(0, LINES)
    line = (first + line // 2) % outputs + line % 2 * outputs if GATED else (first + line) % outputs
    weight += line.to(tl.int64) * inputs
    if OVERLAP and prefetched > 0:
        prefetch(weight[:, None] + tl.arange(0, 8)[None, :] * (prefetched // 2), prefetched)
    wait_for_previous(OVERLAP)
    release_next(OVERLAP)

    row = tl.arange(0, ROWS)
    if SLICES == 1:
        column = tl.arange(0, INPUTS)
        total = tl.zeros([LINES, ROWS], tl.float32)
        for start in range(0, inputs, INPUTS):
            exists = start + column < inputs
            left = tl.load(
                weight[:, None] + start + column[None, :],
                mask=exists[None, :],
                other=0.0,
                eviction_policy="evict_first",
            )
            right = tl.load(
                hidden + row[None, :] * inputs + start + column[:, None],
                mask=exists[:, None] & (row[None, :] < rows),
                other=0.0,
            )
            total = tl.dot(left, right, total)
    else:
        column = tl.arange(0, SLICES)[:, None] * INPUTS + tl.arange(0, INPUTS)[None, :]
        totals = tl.zeros([SLICES, LINES, ROWS], tl.float32)
        for start in range(0, inputs, SLICES * INPUTS):
            exists = start + column < inputs
            left = tl.load(
                weight[None, :, None] + start + column[:, None, :],
                mask=exists[:, None, :],
                other=0.0,
                eviction_policy="evict_first",
            )
            right = tl.load(
                hidden + row[None, None, :] * inputs + start + column[:, :, None],
                mask=exists[:, :, None] & (row[None, None, :] < rows),
                other=0.0,
            )
            totals = tl.dot(left, right, totals)
        total = tl.sum(totals, 0)

    result = tl.trans(total)
    if GATED:
        gate, up = tl.split(tl.reshape(result, [ROWS, OUTPUTS, 2]))
        result = gate * tl.sigmoid(gate) * up
    written = first + tl.arange(0, OUTPUTS)[None, :]
    tl.store(
        output + row[:, None] * outputs + written,
        result.to(output.dtype.element_ty),
        mask=(row[:, None] < rows) & (written < outputs),
    )
