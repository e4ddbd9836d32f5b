"""The formats in which a matrix can be held with fewer bits."""

import torch

from rollout.ops import fp8
from rollout.ops.backend import Matrix


def widen(matrix: Matrix, dtype: torch.dtype) -> torch.Tensor:
    """The values that products use, of a dense matrix or of all experts, without the adapter."""
    if matrix.scales is None:
        return matrix.values
    if not matrix.values.is_cuda:
        return fp8.dequantise(matrix.values, matrix.scales).to(dtype)
    from rollout.ops.kernels import tiled  # a CPU install has no Triton

    return tiled.widen(matrix, dtype)


def round_trip(values: torch.Tensor, quantization: str) -> torch.Tensor:
    """What an engine would compute with, if it were sent this weight in its own dtype."""
    return widen(Matrix(*fp8.quantise(values.flatten(0, -2))), values.dtype).view(values.shape)
