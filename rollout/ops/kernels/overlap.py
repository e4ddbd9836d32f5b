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


@cache
def launch_options(device: torch.device, overlap: bool = True) -> dict[str, Any]:
    """A trainer does without `overlap`, as the kernel before may have written the weights."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0):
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
