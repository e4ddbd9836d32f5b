"""Lets a kernel start while the one before it ends (Hopper's programmatic dependent launch).

A small decode step is some 250 kernels of a few microseconds each, so the gaps between them count.
A kernel launched this way must call `wait_for_previous` before it writes anything, and before it
reads anything that another kernel of the step writes. Weights may be read earlier.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from rollout.ops.card import HOPPER, card_of

PREFETCH_BYTES = 46 * 2**10  # for each multiprocessor; twice as much gains less, and four times as much loses
CACHE_LINE_VALUES = tl.constexpr(64)
PREFETCH = tl.constexpr("prefetch.global.L2 [$1]; mov.b32 $0, 0;")


@cache
def launch_options(device: torch.device, overlap: bool = True) -> dict[str, Any]:
    """A trainer does without `overlap`, as the kernel before may have written the weights."""
    if card_of(device).capability >= HOPPER:
        return {"OVERLAP": True, "launch_pdl": overlap}
    return {"OVERLAP": False}


@triton.jit
def wait_for_previous(OVERLAP: tl.constexpr):
    if OVERLAP:
        gdc_wait()


@triton.jit
def release_next(OVERLAP: tl.constexpr):
    if OVERLAP:
        gdc_launch_dependents()


def prefetched_values(weight: torch.Tensor) -> int:
    """How many at the start of each line of a matrix."""
    values = PREFETCH_BYTES * card_of(weight.device).multiprocessors // weight.itemsize
    return min(weight.shape[1], values // len(weight))


@triton.jit
def prefetch(lines, count, OVERLAP: tl.constexpr):
    """Asks the L2 cache for the start of each line of weights, which keeps memory busy during the wait."""
    if OVERLAP:
        for start in range(0, count, 8 * CACHE_LINE_VALUES):
            column = tl.minimum(start + tl.arange(0, 8) * CACHE_LINE_VALUES, count - 1)
            tl.inline_asm_elementwise(
                PREFETCH, "=r,l", [lines[:, None] + column[None, :]], tl.int32, False, 1
            )
