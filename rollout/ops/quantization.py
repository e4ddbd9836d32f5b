"""The formats in which a matrix can be held with fewer bits. Each quantises a row by itself, in groups."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from rollout.ops import fp8, int4
from rollout.ops.backend import Matrix

VALUES_PER_QUANTISATION = 2**25  # bounds its temporaries


@dataclass(frozen=True)
class WeightFormat:
    label: str
    dtype: torch.dtype
    inputs_per_value: int
    scale_dtype: torch.dtype
    scales_per_group: int
    group_size: Callable[[int], int]
    """For a whole row of so many inputs."""
    quantise: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
    dequantise: Callable[[torch.Tensor, torch.Tensor, torch.dtype], torch.Tensor]
    width_multiple: int = 1


FORMATS = {
    "fp8": WeightFormat("FP8", fp8.FP8, 1, torch.float32, 1, fp8.group_size, fp8.quantise, fp8.dequantise),
    "int4": WeightFormat(
        label="int4",
        dtype=int4.WORD,
        inputs_per_value=int4.PER_WORD,
        scale_dtype=int4.SCALE,
        scales_per_group=2,
        group_size=int4.group_size,
        quantise=int4.quantise,
        dequantise=int4.dequantise,
        width_multiple=int4.SMALLEST_GROUP,
    ),
}


def format_of(matrix: Matrix) -> WeightFormat:
    return next(each for each in FORMATS.values() if each.dtype == matrix.values.dtype)


def quantise(values: torch.Tensor, quantization: str | None) -> Matrix:
    """A dense matrix or all experts, as an engine would hold them."""
    if quantization is None:
        return Matrix(values)
    runs = values.flatten(0, -2).split(max(1, VALUES_PER_QUANTISATION // values.shape[-1]))
    parts = zip(*map(FORMATS[quantization].quantise, runs), strict=True)
    quantised, scales = (torch.cat(part).unflatten(0, values.shape[:-1]) for part in parts)
    return Matrix(quantised, scales)


def dequantise(matrix: Matrix, dtype: torch.dtype) -> torch.Tensor:
    """The values that products use, of a dense matrix or of all experts, without the adapter."""
    if matrix.scales is None:
        return matrix.values
    return format_of(matrix).dequantise(matrix.values, matrix.scales, dtype)


def widen(matrix: Matrix, dtype: torch.dtype) -> torch.Tensor:
    """The same bits as `dequantise`, which a GPU gets from one kernel."""
    if matrix.scales is None or not matrix.values.is_cuda:
        return dequantise(matrix, dtype)
    from rollout.ops.kernels import quantised  # a CPU install has no Triton

    return quantised.widen(matrix, dtype)


def round_trip(values: torch.Tensor, quantization: str) -> torch.Tensor:
    """What an engine would compute with, if it were sent this weight in its own dtype."""
    return widen(quantise(values, quantization), values.dtype)
