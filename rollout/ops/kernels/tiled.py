"""Tiled products with quantised weights, or with one matrix for each expert.

Quantised weights are widened and scaled in registers; activations are never quantised.
"""

import sys
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from rollout.ops import fp8
from rollout.ops.backend import ClampedGate, Matrix
from rollout.ops.card import card_of
from rollout.ops.kernels import low_rank, quantised
from rollout.ops.kernels.linear import tile_lines
from rollout.ops.kernels.low_rank import add_share
from rollout.ops.kernels.overlap import launch_options, prefetched_values, release_next, wait_for_previous
from rollout.ops.kernels.quantised import load_tile, prefetch_lines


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
    programs: int = 0
    """For each multiprocessor. A matrix that would have fewer has its inputs split over several."""


# Each for up to this many rows per matrix. A card with less shared memory gets fewer stages.
EXPERT_TILES = {4: Tile(16, 64, 128, 4, 3), 32: Tile(32, 64, 128, 4, 3), 64: Tile(64, 128, 64, 4, 3)}
EXPERT_TILES[sys.maxsize] = Tile(128, 128, 64, 4, 3)
DENSE_TILES = {
    16: Tile(16, 64, 128, 4, 6, programs=4),
    32: Tile(32, 64, 128, 4, 4, programs=4),
    64: Tile(64, 128, 256, 8, 3, programs=1),
    256: Tile(128, 128, 64, 8, 5, programs=2),
    1024: Tile(256, 128, 64, 8, 4, programs=1),
}
MOST_ROWS = max(DENSE_TILES)  # past this, widening the whole matrix for cuBLAS pays
# A small matrix takes one step in each program, whose weights are widened while the kernel before still runs.
ONE_STEP_TILE, MOST_ONE_STEP_ROWS = Tile(0, 64, 512, 4, 1, programs=2), 64
MOST_SPLITS = 16
SUMS_PER_PROGRAM = 512
AWAIT_PRODUCTS = tl.constexpr("wgmma.wait_group.sync.aligned 0; mov.b32 $0, 0;")


def dense_tile(rows: int, weight: Matrix) -> tuple[Tile, int]:
    """With the number of inputs that each program sums."""
    multiprocessors = card_of(weight.values.device).multiprocessors

    def fitted(tile: Tile) -> tuple[Tile, int]:
        if weight.values.dtype == fp8.FP8:  # whose values take twice the shared memory
            tile = tile._replace(inputs=min(tile.inputs, fp8.BLOCK))
        unsplit = triton.cdiv(rows, tile.rows) * triton.cdiv(len(weight.values), tile.lines)
        splits = min(max(1, tile.programs * multiprocessors // unsplit), MOST_SPLITS)
        return tile, triton.cdiv(weight.inputs, splits * tile.inputs) * tile.inputs

    usual = next(each for most, each in DENSE_TILES.items() if rows <= most)
    tile, span = fitted(ONE_STEP_TILE._replace(rows=usual.rows))
    return (tile, span) if rows <= MOST_ONE_STEP_ROWS and span == tile.inputs else fitted(usual)


def scaled_linear(
    hidden: torch.Tensor, weight: Matrix, gated: bool, bias: torch.Tensor | None = None
) -> torch.Tensor:
    hidden, rows, lines = hidden.contiguous(), len(hidden), len(weight.values)
    output = hidden.new_empty(rows, lines // (1 + gated))
    tile, span = dense_tile(rows, weight)
    if span >= weight.inputs:
        _launch(hidden, weight, output, gated, tile, span, bias)
        return output
    sums = hidden.new_empty(triton.cdiv(weight.inputs, span), rows, lines, dtype=torch.float32)
    _launch(hidden, weight, sums, False, tile, span, bias)
    _sum_splits[triton.cdiv(output.shape[1], SUMS_PER_PROGRAM), rows](
        *(sums, output, output.shape[1], len(sums), gated, SUMS_PER_PROGRAM), **launch_options(hidden.device)
    )
    return output


def multiply(
    hidden: torch.Tensor,
    weight: Matrix,
    output: torch.Tensor,
    gated: bool,
    routes: Routes,
    shares: torch.Tensor | None = None,
    clamped: ClampedGate | None = None,
) -> None:
    """By experts. `hidden` has a row for each token or for each pair, and `output` one for each pair."""
    tile = next(each for most, each in EXPERT_TILES.items() if len(output) <= most * len(routes.queues))
    bias = None if clamped is None else clamped.gate_and_up_bias if gated else clamped.down_bias
    _launch(hidden, weight, output, gated, tile, weight.inputs, bias, routes, shares, clamped)


def _launch(
    hidden: torch.Tensor,
    weight: Matrix,
    output: torch.Tensor,
    gated: bool,
    tile: Tile,
    span: int,
    bias: torch.Tensor | None,
    routes: Routes | None = None,
    shares: torch.Tensor | None = None,
    clamped: ClampedGate | None = None,
) -> None:
    """If a program's `span` is less than all inputs, `output` has a first axis more, for the splits."""
    pairs, outputs = output.shape[-2:]
    count, tokens = routes.queues.shape if routes else (1, pairs)
    splits, packed = triton.cdiv(weight.inputs, span), weight.inputs // weight.values.shape[-1]
    stage_bytes = tile.inputs * (tile.rows * hidden.itemsize + tile.lines * weight.values.itemsize // packed)
    most_tiles = triton.cdiv(pairs, tile.rows) + min(count, pairs) - 1
    prefetched = 0 if routes else min(span, prefetched_values(weight.values) * packed // splits)
    low = None
    if weight.adapter and routes:
        low = hidden.new_empty(1, pairs, weight.adapter.up.shape[-1])
        multiply(hidden, Matrix(weight.adapter.down), low[0], False, routes)
    _product[most_tiles, triton.cdiv(outputs * (1 + gated), tile.lines), splits](
        hidden,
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
        SPAN=span,
        PREFETCHED=prefetched,
        GATED=gated,
        ROWS=tile.rows,
        LINES=tile.lines,
        BLOCK=tile.inputs,
        IS_HOPPER=card_of(hidden.device).is_hopper,
        num_warps=tile.warps,
        num_stages=card_of(hidden.device).stages(tile.stages, stage_bytes),
        **quantised.arguments(weight),
        **low_rank.arguments(weight.adapter, hidden, low),
        **launch_options(hidden.device),
    )


@triton.jit
def _sum_splits(
    sums,
    output,
    OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    release_next(OVERLAP)
    row, column = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    LINES: tl.constexpr = 2 * OUTPUTS if GATED else OUTPUTS
    result, partner = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    wait_for_previous(OVERLAP)
    for split in tl.static_range(SPLITS):
        places = sums + (split * tl.num_programs(1) + row) * LINES + column
        result += tl.load(places, mask=column < OUTPUTS, other=0.0)
        if GATED:
            partner += tl.load(places + OUTPUTS, mask=column < OUTPUTS, other=0.0)
    if GATED:
        result = result * tl.sigmoid(result) * partner
    tl.store(output + row * OUTPUTS + column, result.to(output.dtype.element_ty), mask=column < OUTPUTS)


@triton.jit(do_not_specialize=["tokens"])
def _product(
    hidden,
    output,
    queues,
    counts,
    shares,
    bias,
    tokens,
    weight,
    scales,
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
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    PREFETCHED: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    LINES: tl.constexpr,
    BLOCK: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    RANK: tl.constexpr,
    PARTS: tl.constexpr,
    SPLITS: tl.constexpr,
    IS_HOPPER: tl.constexpr,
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
    dtype: tl.constexpr = hidden.dtype.element_ty
    split = tl.program_id(2) if SPAN < INPUTS else 0
    IS_HELD: tl.constexpr = queues is None and SPAN == BLOCK
    if queues is None:
        release_next(OVERLAP)
    if IS_HELD:
        left = load_tile(weight, scales, line.to(tl.int64), split * SPAN, dtype, INPUTS, GROUP, BLOCK)
    elif queues is None:
        prefetch_lines(weight, scales, line.to(tl.int64), split * SPAN, PREFETCHED, INPUTS, GROUP, OVERLAP)
    wait_for_previous(OVERLAP)
    if queues is None:
        pair = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
        has_row = pair < tokens
    else:
        release_next(OVERLAP)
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
    if scales is None:
        weight += earlier_lines * INPUTS + line[:, None] * LINE_STRIDE + column[None, :] * INPUT_STRIDE
    line += earlier_lines
    hidden += (pair // PAIRS_PER_INPUT)[None, :] * INPUTS + column[:, None]
    totals = tl.zeros([LINES, ROWS], tl.float32)
    span = SPAN if IS_HELD or INPUTS % SPAN == 0 else tl.minimum(SPAN, INPUTS - split * SPAN)
    for offset in range(0, span, BLOCK):
        start = split * SPAN + offset
        exists = (start + column < INPUTS) | (INPUTS % BLOCK == 0)
        if scales is None:
            left = tl.load(weight + start * INPUT_STRIDE, mask=exists[None, :], other=0.0)
        elif not IS_HELD:
            left = load_tile(weight, scales, line, start, dtype, INPUTS, GROUP, BLOCK)
        right = tl.load(hidden + start, mask=exists[:, None] & has_row[None, :], other=0.0)
        totals = tl.dot(left, right, totals)
        if IS_HOPPER and scales is not None and not IS_HELD:
            # Triton 3.6 lets the next step overwrite the registers of `left` while tensor cores still read
            # them: https://github.com/triton-lang/triton/issues/9433
            tl.inline_asm_elementwise(AWAIT_PRODUCTS, "=r", [], tl.int32, is_pure=False, pack=1)

    if split == 0:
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
    output += split * tokens * OUTPUTS
    tl.store(output + pair[:, None] * OUTPUTS + written, result.to(output.dtype.element_ty), mask=mask)
