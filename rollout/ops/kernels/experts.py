"""Tiled products with FP8 weights, or with one matrix for each expert.

Rows are sorted by expert, and each program finds its own expert, so the host waits for nothing and
a CUDA graph can hold the step. FP8 weights are widened in registers; activations are never quantised.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from rollout.ops import fp8
from rollout.ops.backend import Matrix


class Routes(NamedTuple):
    order: torch.Tensor
    """The (token, choice) pairs, by expert. Those for another rank's experts come last."""
    counts: torch.Tensor


def experts(
    hidden: torch.Tensor, choices: torch.Tensor, shares: torch.Tensor, gate_and_up: Matrix, down: Matrix
) -> torch.Tensor:
    count, (tokens, chosen) = len(down.values), choices.shape
    owners = choices.flatten().clamp(-1, count).remainder_(count + 1)
    counts = owners.new_zeros(count + 1).scatter_add_(0, owners, torch.ones_like(owners))
    routes = Routes(owners.argsort(), counts)
    inner = hidden.new_empty(tokens * chosen, down.values.shape[2])
    _launch(hidden, gate_and_up, inner, True, routes, None)
    outputs = hidden.new_zeros(tokens * chosen, hidden.shape[1])
    _launch(inner, down, outputs, False, routes, shares.contiguous())
    return outputs.view(tokens, chosen, -1).sum(1)


def scaled_linear(hidden: torch.Tensor, weight: Matrix, gated: bool) -> torch.Tensor:
    output = hidden.new_empty(len(hidden), len(weight.values) // (1 + gated))
    _launch(hidden.contiguous(), weight, output, gated, None, None)
    return output


def _launch(
    hidden: torch.Tensor,
    weight: Matrix,
    output: torch.Tensor,
    gated: bool,
    routes: Routes | None,
    shares: torch.Tensor | None,
) -> None:
    pairs, outputs = output.shape
    count = len(weight.values) if routes else 1
    rows = 16 if pairs <= 16 * count else 64 if pairs <= 128 * count else 128
    lines = 64 if rows == 16 else 128
    tiles = triton.cdiv(pairs, rows) + min(count, pairs) - 1
    _product[tiles, triton.cdiv(outputs * (1 + gated), lines)](
        hidden,
        *weight,
        output,
        *(routes or (None, None)),
        shares,
        pairs,
        PAIRS_PER_INPUT=pairs // len(hidden),
        EXPERTS=count,
        PADDED_EXPERTS=triton.next_power_of_2(count),
        OUTPUTS=outputs,
        INPUTS=hidden.shape[1],
        GATED=gated,
        ROWS=rows,
        LINES=lines,
        BLOCK=64 if weight.scales is None else fp8.BLOCK,
        num_warps=8 if rows == 128 else 4,
        num_stages=3,
    )


@triton.jit(do_not_specialize=["pairs"])
def _product(
    hidden,
    weight,
    scales,
    output,
    order,
    counts,
    shares,
    pairs,
    PAIRS_PER_INPUT: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    LINES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    tile = tl.program_id(0)
    WRITTEN: tl.constexpr = LINES // 2 if GATED else LINES
    first = tl.program_id(1) * WRITTEN
    line = tl.arange(0, LINES).to(tl.int64)
    # A gate's line of weights and its partner's are neighbours in the tile.
    line = (first + line // 2) % OUTPUTS + line % 2 * OUTPUTS if GATED else (first + line) % OUTPUTS
    if order is None:
        pair = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
        has_row = pair < pairs
    else:
        every = tl.arange(0, PADDED_EXPERTS)
        sizes = tl.load(counts + every, mask=every < EXPERTS, other=0)
        tiles = (sizes + ROWS - 1) // ROWS
        is_earlier = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(is_earlier.to(tl.int64))
        if expert >= EXPERTS:
            return
        place = (tile - tl.sum(tl.where(is_earlier, tiles, 0))) * ROWS + tl.arange(0, ROWS)
        has_row = place < tl.load(counts + expert)
        pair = tl.load(order + tl.sum(tl.where(is_earlier, sizes, 0)) + place, mask=has_row, other=0)
        line += expert * (2 * OUTPUTS if GATED else OUTPUTS)

    column = tl.arange(0, BLOCK)
    weight += line[:, None] * INPUTS + column[None, :]
    hidden += (pair // PAIRS_PER_INPUT)[None, :] * INPUTS + column[:, None]
    BLOCKS: tl.constexpr = (INPUTS + BLOCK - 1) // BLOCK
    totals = tl.zeros([LINES, ROWS], tl.float32)
    for block in range(BLOCKS):
        exists = block * BLOCK + column < INPUTS
        left = tl.load(weight + block * BLOCK, mask=exists[None, :], other=0.0)
        right = tl.load(hidden + block * BLOCK, mask=exists[:, None] & has_row[None, :], other=0.0)
        if scales is None:
            totals = tl.dot(left, right, totals)
        else:
            totals += tl.dot(left.to(right.dtype), right) * tl.load(scales + line * BLOCKS + block)[:, None]

    result = tl.trans(totals)
    if GATED:
        gate, up = tl.split(tl.reshape(result, [ROWS, WRITTEN, 2]))
        result = gate * tl.sigmoid(gate) * up
    if shares is not None:
        result *= tl.load(shares + pair, mask=has_row, other=0.0)[:, None]
    written = first + tl.arange(0, WRITTEN)[None, :]
    mask = has_row[:, None] & (written < OUTPUTS)
    tl.store(output + pair[:, None] * OUTPUTS + written, result.to(output.dtype.element_ty), mask=mask)
