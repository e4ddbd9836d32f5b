"""The residual add and the RMS norm after it, in one launch."""

import torch
import triton
import triton.language as tl

from rollout.ops.kernels.overlap import launch_options, release_next, wait_for_previous


def add_rms_norm(
    hidden: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> torch.Tensor:
    rows, width = hidden.shape
    block = triton.next_power_of_2(width)
    warps = min(16, max(1, block // 256))
    _add_rms_norm[(rows,)](
        hidden, residual, weight, eps, width, block, num_warps=warps, **launch_options(hidden.device)
    )
    return hidden


@triton.jit
def _add_rms_norm(
    hidden, residual, weight, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
):
    release_next(OVERLAP)
    column = tl.arange(0, BLOCK)
    exists = column < WIDTH
    place = tl.program_id(0).to(tl.int64) * WIDTH + column
    gain = tl.load(weight + column, mask=exists).to(tl.float32)
    wait_for_previous(OVERLAP)
    total = tl.load(hidden + place, mask=exists, other=0.0).to(tl.float32)
    total += tl.load(residual + place, mask=exists, other=0.0).to(tl.float32)
    tl.store(residual + place, total.to(residual.dtype.element_ty), mask=exists)
    normed = total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps) * gain
    tl.store(hidden + place, normed.to(hidden.dtype.element_ty), mask=exists)
