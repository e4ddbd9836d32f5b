"""The residual add and the RMS norm after it, in one launch."""

import torch
import triton
import triton.language as tl

from rollout.ops.kernels.overlap import launch_options, release_next, wait_for_previous


def rms_norm(hidden: torch.Tensor, weight: torch.Tensor, eps: float, offset: float = 0.0) -> torch.Tensor:
    return norm_into(torch.empty_like(hidden), hidden, None, weight, eps, offset)


def add_rms_norm(
    hidden: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float, offset: float = 0.0
) -> torch.Tensor:
    return norm_into(hidden, hidden, residual, weight, eps, offset)


def norm_into(
    output: torch.Tensor,
    hidden: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    eps: float,
    offset: float = 0.0,
    overlap: bool = True,
) -> torch.Tensor:
    """With a `residual`, `hidden` is added to it in place, and the norm is that of the sum."""
    rows, width = hidden.shape
    block = triton.next_power_of_2(width)
    options = {"num_warps": min(16, max(1, block // 256)), **launch_options(hidden.device, overlap)}
    # Unfused, so that it rounds alike with and without a residual, which exact mode needs.
    _add_rms_norm[(rows,)](
        hidden, residual, weight, output, eps, offset, width, block, enable_fp_fusion=False, **options
    )
    return output


@triton.jit
def _add_rms_norm(
    hidden,
    residual,
    weight,
    output,
    eps,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    release_next(OVERLAP)
    column = tl.arange(0, BLOCK)
    exists = column < WIDTH
    place = tl.program_id(0).to(tl.int64) * WIDTH + column
    gain = tl.load(weight + column, mask=exists).to(tl.float32) + OFFSET
    wait_for_previous(OVERLAP)
    total = tl.load(hidden + place, mask=exists, other=0.0).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + place, mask=exists, other=0.0).to(tl.float32)
        rounded = total.to(residual.dtype.element_ty)
        tl.store(residual + place, rounded, mask=exists)
        total = rounded.to(tl.float32)
    normed = total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps) * gain
    tl.store(output + place, normed.to(hidden.dtype.element_ty), mask=exists)
