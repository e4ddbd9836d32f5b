"""Turns quantised weights into the values that `ops/quantization.py` defines: a tile, or a whole matrix."""

from typing import Any

import torch
import triton
import triton.language as tl

from rollout.ops import fp8, int4
from rollout.ops.backend import Matrix
from rollout.ops.kernels.overlap import prefetch

WIDENED_LINES, WIDENED_INPUTS = 16, 256
IS_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)  # the interpreter runs no assembly


def _unpacking(kind: str, offset: int, one: int) -> tl.constexpr:
    """Of two words ($4), with their scales ($5) and their zeros plus the offset, negated ($6).

    A level in the lowest bits of `offset` adds itself to it. Ampere has no bf16 arithmetic but `fma`.
    """
    steps = (
        f"shr.u32 x, $4, {4 * quarter}; lop3.b32 x, x, 0x000f000f, {offset * 0x10001}, 0xea; "
        f"fma.rn.{kind}x2 x, x, one, $6; fma.rn.{kind}x2 ${quarter}, x, $5, zero;"
        for quarter in range(4)
    )
    constants = f"mov.b32 one, {one * 0x10001}; mov.b32 zero, 0x80008000;"
    return tl.constexpr(f"{{ .reg .b32 x, one, zero; {constants} {' '.join(steps)} }}")


UNPACK_BF16, UNPACK_FP16 = _unpacking("bf16", 0x4300, 0x3F80), _unpacking("f16", 0x6400, 0x3C00)


def arguments(weight: Matrix) -> dict[str, Any]:
    """Those of a kernel that calls `load_tile`."""
    scales, group = weight.scales, fp8.BLOCK
    if scales is not None and weight.values.dtype == int4.WORD:
        scales = scales.view(torch.int32)  # a scale and its zero come in one load
        group = weight.inputs // scales.shape[-1]
    return {"weight": weight.values, "scales": scales, "INPUTS": weight.inputs, "GROUP": group}


def widen(weight: Matrix, dtype: torch.dtype) -> torch.Tensor:
    output = weight.values.new_empty(*weight.values.shape[:-1], weight.inputs, dtype=dtype)
    lines = output.numel() // weight.inputs
    _widen[(triton.cdiv(lines, WIDENED_LINES) * triton.cdiv(weight.inputs, WIDENED_INPUTS),)](
        output, lines, **arguments(weight), LINES=WIDENED_LINES, BLOCK=WIDENED_INPUTS
    )
    return output


@triton.jit
def load_tile(
    weight,
    scales,
    line,
    start,
    dtype: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """[lines, BLOCK], from input `start` on. Every `line` must exist, and past the inputs it holds zeros."""
    LINES: tl.constexpr = line.shape[0]
    GROUPS: tl.constexpr = (BLOCK + GROUP - 1) // GROUP
    ALL_GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    PACKED: tl.constexpr = 4 if weight.dtype.element_ty == tl.int16 else 1
    column = start // PACKED + tl.arange(0, BLOCK // PACKED)[None, :]
    group = start // GROUP + tl.arange(0, GROUPS)[None, :]
    weight += line[:, None] * (INPUTS // PACKED) + column
    scales += line[:, None] * ALL_GROUPS + group
    if INPUTS % BLOCK == 0:
        values, scale = tl.load(weight), tl.load(scales)
    else:
        values = tl.load(weight, mask=column < INPUTS // PACKED, other=0.0)
        scale = tl.load(scales, mask=group < ALL_GROUPS, other=0.0)
    values = tl.reshape(values, [LINES, GROUPS, BLOCK // PACKED // GROUPS])
    if PACKED == 1:
        values = (values.to(tl.float32) * scale[:, :, None]).to(dtype)
    else:
        values = _unpack(values, scale[:, :, None], dtype)
    return tl.reshape(values, [LINES, BLOCK])


@triton.jit
def prefetch_lines(
    weight,
    scales,
    line,
    start,
    COUNT: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Of each `line`, up to `COUNT` inputs from `start` on."""
    PACKED: tl.constexpr = 4 if weight.dtype.element_ty == tl.int16 else 1
    count = tl.minimum(COUNT, INPUTS - start)
    prefetch(weight + (line * INPUTS + start) // PACKED, count // PACKED, OVERLAP)
    prefetch(scales + line * tl.cdiv(INPUTS, GROUP) + start // GROUP, count // GROUP, OVERLAP)


@triton.jit
def _unpack(words, scale_and_zero, dtype: tl.constexpr):
    """From [lines, groups, words] to [lines, groups, 2, 2, words], whose middle axes count the quarters."""
    scale = (scale_and_zero << 16).to(tl.float32, bitcast=True).to(dtype)
    zero = (scale_and_zero & -0x10000).to(tl.float32, bitcast=True)
    if IS_COMPILED and dtype != tl.float32:
        IS_BF16: tl.constexpr = dtype == tl.bfloat16
        first, second, third, fourth = tl.inline_asm_elementwise(
            UNPACK_BF16 if IS_BF16 else UNPACK_FP16,
            "=r,=r,=r,=r,r,r,r",
            [words, scale, ((-128 if IS_BF16 else -1024) - zero).to(dtype)],
            (scale.dtype, scale.dtype, scale.dtype, scale.dtype),
            is_pure=True,
            pack=2,
        )
    else:
        first = (((words & 15) - zero) * scale).to(dtype)
        second = (((words >> 4 & 15) - zero) * scale).to(dtype)
        third = (((words >> 8 & 15) - zero) * scale).to(dtype)
        fourth = (((words >> 12 & 15) - zero) * scale).to(dtype)
    return tl.permute(tl.join(tl.join(first, second), tl.join(third, fourth)), [0, 1, 4, 3, 2])


@triton.jit
def _widen(
    output,
    lines,
    weight,
    scales,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    LINES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    BLOCKS: tl.constexpr = (INPUTS + BLOCK - 1) // BLOCK
    line = (tl.program_id(0) // BLOCKS).to(tl.int64) * LINES + tl.arange(0, LINES)
    start = tl.program_id(0) % BLOCKS * BLOCK
    dtype: tl.constexpr = output.dtype.element_ty
    values = load_tile(weight, scales, tl.minimum(line, lines - 1), start, dtype, INPUTS, GROUP, BLOCK)
    column = start + tl.arange(0, BLOCK)[None, :]
    exists = (line[:, None] < lines) & (column < INPUTS)
    tl.store(output + line[:, None] * INPUTS + column, values, mask=exists)
