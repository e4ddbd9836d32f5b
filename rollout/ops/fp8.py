"""FP8 values. A weight has one fp32 scale for each run of `BLOCK` inputs of each row; KV has none."""

import torch
import torch.nn.functional as F

FP8 = torch.float8_e4m3fn
LARGEST = torch.finfo(FP8).max
BLOCK = 128


def group_size(inputs: int) -> int:
    """Whatever the width, as a last block may be short."""
    return BLOCK


def block_count(size: int) -> int:
    return -(-size // BLOCK)


def saturate(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """PyTorch alone would turn a value past FP8's range into NaN."""
    return (values.clamp(-LARGEST, LARGEST) if dtype == FP8 else values).to(dtype)


def quantise(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    width = rows.shape[1]
    blocks = F.pad(rows.float(), (0, -width % BLOCK)).view(len(rows), -1, BLOCK)
    # In double precision, so that the rounded result is the same on every device.
    scales = (blocks.abs().amax(-1).double() / LARGEST).float().clamp(min=torch.finfo(torch.float32).tiny)
    return saturate((blocks / scales[..., None]).flatten(1)[:, :width], FP8).contiguous(), scales


def dequantise(
    weight: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    return (weight.float() * scales.repeat_interleave(BLOCK, -1)[..., : weight.shape[-1]]).to(dtype)


def scales_by_row(block_scales: torch.Tensor, rows: int) -> torch.Tensor:
    """From a checkpoint's scales, which each serve a square block."""
    return block_scales.float().repeat_interleave(BLOCK, -2)[..., :rows, :]
