"""4-bit weights, with the numbers of AWQ's and GPTQ's asymmetric format: (level - zero) * scale.

Each group of a row's inputs has a scale and a whole zero, which lie side by side in bf16. The product is
exact in fp32, so it is rounded once, and to the same value by PyTorch and by a kernel's 16-bit arithmetic.

A 16-bit word holds one level from each quarter of its group. One mask over two words thus gives two
neighbouring inputs, as tensor cores want them.
"""

import math

import torch

WORD, SCALE = torch.int16, torch.bfloat16
PER_WORD, LARGEST = 4, 15
GROUP, SMALLEST_GROUP = 64, 8


def group_size(inputs: int) -> int:
    return math.gcd(inputs, GROUP)


def quantise(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    groups = rows.unflatten(-1, (-1, group_size(rows.shape[-1])))
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    # In double precision, so that the rounded result is the same on every device.
    scales = ((high.double() - low.double()) / LARGEST).float().clamp(min=torch.finfo(SCALE).tiny).to(SCALE)
    zeros = (low.abs() / scales.float()).round()
    levels = (groups / scales.float()).float().round_().add_(zeros).clamp_(0, LARGEST).to(WORD)
    first, second, third, fourth = levels.chunk(PER_WORD, -1)
    words = first | second << 4 | third << 8 | fourth << 12
    return words.flatten(-2), torch.cat([scales, zeros.to(SCALE)], -1).flatten(-2)


def dequantise(words: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    scales, zeros = scales.to(dtype).unflatten(-1, (-1, 2)).split(1, -1)
    words = words.unflatten(-1, (scales.shape[-2], -1))
    levels = torch.cat([words >> shift & LARGEST for shift in (0, 4, 8, 12)], -1)
    return levels.to(dtype).sub_(zeros).mul_(scales).flatten(-2)
