"""A decode step of Gated DeltaNet's short convolution, on histories that stay in their slots."""

import torch
import triton
import triton.language as tl

CHANNELS_PER_PROGRAM = 512


def convolve_step(
    channels: torch.Tensor,
    weights: torch.Tensor,
    histories: torch.Tensor,
    slots: torch.Tensor,
    is_new: torch.Tensor,
    runs: torch.Tensor | None = None,
) -> torch.Tensor:
    output, width = channels.new_empty(channels.shape), channels.shape[1]
    _convolve_step[len(slots), triton.cdiv(width, CHANNELS_PER_PROGRAM)](
        *(channels, weights, histories, slots, is_new, runs, output),
        *(channels.stride(0), histories.stride(0), width, weights.shape[1], CHANNELS_PER_PROGRAM),
    )
    return output


@triton.jit
def read_run(runs, row):
    """Its first token, its count of tokens, and how many of those the state keeps."""
    return tl.load(runs + 3 * row).to(tl.int64), tl.load(runs + 3 * row + 1), tl.load(runs + 3 * row + 2)


@triton.jit
def _convolve_step(
    channels,
    weights,
    histories,
    slots,
    is_new,
    runs,
    output,
    ROW_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if runs is None:
        first, count, kept = row, 1, 1
    else:
        first, count, kept = read_run(runs, row)
        if count == 0:
            return
    exists = channel < WIDTH
    histories += tl.load(slots + row).to(tl.int64) * SLOT_STRIDE + channel
    earlier = ()
    for tap in tl.static_range(TAPS - 1):
        held = tl.where(tl.load(is_new + row), 0.0, tl.load(histories + tap * WIDTH, mask=exists))
        earlier += (held,)  # type: ignore[assignment]
    tl.debug_barrier()  # another thread may write the place that this one has read

    for step in range(count):
        value = tl.load(channels + (first + step) * ROW_STRIDE + channel, mask=exists).to(tl.float32)
        total = value * tl.load(weights + channel * TAPS + TAPS - 1, mask=exists)
        later = ()
        for tap in tl.static_range(TAPS - 2, -1, -1):
            later = (value,) + later  # type: ignore[assignment]  # noqa: RUF005
            value = earlier[tap]
            total += value * tl.load(weights + channel * TAPS + tap, mask=exists)
        earlier = later
        if step + 1 == kept:
            for tap in tl.static_range(TAPS - 1):
                tl.store(histories + tap * WIDTH, earlier[tap], mask=exists)
        result = (total * tl.sigmoid(total)).to(output.dtype.element_ty)
        tl.store(output + (first + step) * WIDTH + channel, result, mask=exists)
