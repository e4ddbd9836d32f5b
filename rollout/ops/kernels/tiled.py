"""Tiled products with FP8 weights, or with one matrix for each expert.

FP8 weights are widened and scaled in registers; activations are never quantised.
"""

import sys
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from rollout.ops import fp8
from rollout.ops.backend import ClampedGate, Matrix
from rollout.ops.card import card_of
from rollout.ops.kernels import low_rank
from rollout.ops.kernels.linear import tile_lines
from rollout.ops.kernels.low_rank import add_share
from rollout.ops.kernels.overlap import launch_options, release_next, wait_for_previous


class Routes(NamedTuple):
    queues: torch.Tensor
    """[experts, tokens]: each expert's (token, choice) pairs, numbered in that order."""
    counts: torch.Tensor


class Tile(NamedTuple):
    rows: int
    lines: int
    inputs: int
    warps: int
    stages: int


# Each for up to this many rows per matrix. A card with less shared memory gets fewer stages.
EXPERT_TILES = {4: Tile(16, 64, 128, 4, 3), 32: Tile(32, 64, 128, 4, 3), 64: Tile(64, 128, 64, 4, 3)}
EXPERT_TILES[sys.maxsize] = Tile(128, 128, 64, 4, 3)
DENSE_TILES = {16: Tile(16, 32, 128, 4, 8), 64: Tile(64, 64, 128, 4, 4), 128: Tile(128, 64, 128, 4, 3)}
DENSE_TILES[sys.maxsize] = Tile(256, 128, 64, 8, 4)
MOST_ROWS = 1024  # past this, widening the whole matrix for cuBLAS pays
VALUES_PER_WIDENING = 4096


def widen(weight: Matrix, dtype: torch.dtype) -> torch.Tensor:
    output = torch.empty_like(weight.values, dtype=dtype)
    lines, inputs = output.flatten(0, -2).shape
    blocks, per_program = fp8.block_count(inputs), VALUES_PER_WIDENING // fp8.BLOCK
    _widen[(triton.cdiv(lines * blocks, per_program),)](
        weight.values, weight.scales, output, lines, inputs, per_program, fp8.BLOCK
    )
    return output


def scaled_linear(hidden: torch.Tensor, weight: Matrix, gated: bool) -> torch.Tensor:
    output = hidden.new_empty(len(hidden), len(weight.values) // (1 + gated))
    multiply(hidden.contiguous(), weight, output, gated)
    return output


def multiply(
    hidden: torch.Tensor,
    weight: Matrix,
    output: torch.Tensor,
    gated: bool,
    routes: Routes | None = None,
    shares: torch.Tensor | None = None,
    clamped: ClampedGate | None = None,
) -> None:
    """`hidden` has a row for each token or for each pair, and `output` one for each pair."""
    pairs, outputs = output.shape
    count, tokens = routes.queues.shape if routes else (1, pairs)
    tiles = EXPERT_TILES if routes else DENSE_TILES
    tile = next(each for most, each in tiles.items() if pairs <= most * count)
    stage_bytes = tile.inputs * (tile.rows * hidden.itemsize + tile.lines * weight.values.itemsize)
    most_tiles = triton.cdiv(pairs, tile.rows) + min(count, pairs) - 1
    bias = None if clamped is None else clamped.gate_and_up_bias if gated else clamped.down_bias
    low = None
    if weight.adapter and routes:
        low = hidden.new_empty(1, pairs, weight.adapter.up.shape[-1])
        multiply(hidden, Matrix(weight.adapter.down), low[0], False, routes)
    _product[most_tiles, triton.cdiv(outputs * (1 + gated), tile.lines)](
        hidden,
        weight.values,
        weight.scales,
        output,
        *(routes or (None, None)),
        shares,
        bias,
        tokens,
        LINE_STRIDE=weight.values.stride(-2),
        INPUT_STRIDE=weight.values.stride(-1),
        LIMIT=clamped.limit if clamped else None,
        SHARPNESS=clamped.sharpness if clamped else None,
        PAIRS_PER_INPUT=pairs // len(hidden),
        EXPERTS=count,
        PADDED_EXPERTS=triton.next_power_of_2(count),
        OUTPUTS=outputs,
        INPUTS=hidden.shape[1],
        INPUTS_PER_SCALE=fp8.BLOCK,
        GATED=gated,
        ROWS=tile.rows,
        LINES=tile.lines,
        BLOCK=tile.inputs,
        num_warps=tile.warps,
        num_stages=card_of(hidden.device).stages(tile.stages, stage_bytes),
        **low_rank.arguments(weight.adapter, hidden, low),
        **launch_options(hidden.device),
    )


@triton.jit
def _widen(weight, scales, output, lines, INPUTS: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr):
    PER_LINE: tl.constexpr = (INPUTS + BLOCK - 1) // BLOCK
    block = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    line, column = (block // PER_LINE).to(tl.int64), block % PER_LINE * BLOCK + tl.arange(0, BLOCK)[None, :]
    exists = (line < lines) & (column < INPUTS)
    values = tl.load(weight + line * INPUTS + column, mask=exists, other=0.0).to(tl.float32)
    values *= tl.load(scales + block, mask=line < lines)
    tl.store(output + line * INPUTS + column, values.to(output.dtype.element_ty), mask=exists)


@triton.jit(do_not_specialize=["tokens"])
def _product(
    hidden,
    weight,
    scales,
    output,
    queues,
    counts,
    shares,
    bias,
    tokens,
    low,
    up,
    LINE_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    LIMIT: tl.constexpr,
    SHARPNESS: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    INPUTS_PER_SCALE: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    LINES: tl.constexpr,
    BLOCK: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    RANK: tl.constexpr,
    PARTS: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    tile = tl.program_id(0)
    WRITTEN: tl.constexpr = LINES // 2 if GATED else LINES
    first = tl.program_id(1) * WRITTEN
    ALL_LINES: tl.constexpr = 2 * OUTPUTS if GATED else OUTPUTS
    if GATED and LIMIT is None:
        line = tile_lines(first, OUTPUTS, LINES, True)
    else:
        line = tile_lines(tl.program_id(1) * LINES, ALL_LINES, LINES, False)
    earlier_lines = tl.full([], 0, tl.int64)
    wait_for_previous(OVERLAP)
    release_next(OVERLAP)
    if queues is None:
        pair = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
        has_row = pair < tokens
    else:
        every = tl.arange(0, PADDED_EXPERTS)
        tiles = (tl.load(counts + every, mask=every < EXPERTS, other=0) + ROWS - 1) // ROWS
        is_earlier = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(is_earlier.to(tl.int32)).to(tl.int64)
        if expert >= EXPERTS:
            return
        place = (tile - tl.sum(tl.where(is_earlier, tiles, 0))) * ROWS + tl.arange(0, ROWS)
        has_row = place < tl.load(counts + expert)
        pair = tl.load(queues + expert * tokens + place, mask=has_row, other=0).to(tl.int64)
        earlier_lines = expert * ALL_LINES

    column = tl.arange(0, BLOCK)
    weight += earlier_lines * INPUTS + line[:, None] * LINE_STRIDE + column[None, :] * INPUT_STRIDE
    line += earlier_lines
    hidden += (pair // PAIRS_PER_INPUT)[None, :] * INPUTS + column[:, None]
    SCALES: tl.constexpr = (INPUTS + INPUTS_PER_SCALE - 1) // INPUTS_PER_SCALE
    totals = tl.zeros([LINES, ROWS], tl.float32)
    for start in range(0, INPUTS, BLOCK):
        exists = (start + column < INPUTS) | (INPUTS % BLOCK == 0)
        left = tl.load(weight + start * INPUT_STRIDE, mask=exists[None, :], other=0.0)
        right = tl.load(hidden + start, mask=exists[:, None] & has_row[None, :], other=0.0)
        if scales is not None:
            scale = tl.load(scales + line[:, None] * SCALES + start // INPUTS_PER_SCALE)
            left = (left.to(tl.float32) * scale).to(right.dtype)
        totals = tl.dot(left, right, totals)

    if up is not None:
        held_pair = tl.where(has_row, pair, 0)
        totals = add_share(totals, low, up, line, held_pair, tokens, SECOND, THIRD, RANK, PARTS, SPLITS)
    if bias is not None:
        totals += tl.load(bias + line).to(tl.float32)[:, None]
    result = tl.trans(totals)
    if GATED:
        gate, partner = tl.split(tl.reshape(result, [ROWS, WRITTEN, 2]))
        if LIMIT is None:
            result = gate * tl.sigmoid(gate) * partner
        else:
            gate = tl.minimum(gate, LIMIT, propagate_nan=tl.PropagateNan.ALL)
            partner = tl.clamp(partner, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
            result = gate * tl.sigmoid(gate * SHARPNESS) * (partner + 1)
    if shares is not None:
        result *= tl.load(shares + pair, mask=has_row, other=0.0)[:, None]
    written = first + tl.arange(0, WRITTEN)[None, :]
    mask = has_row[:, None] & (written < OUTPUTS)
    tl.store(output + pair[:, None] * OUTPUTS + written, result.to(output.dtype.element_ty), mask=mask)
