"""Checksums that are computed where the tensors are, at the speed of the device's memory."""

import zlib
from collections.abc import Mapping

import torch

VALUES_PER_CAST = 2**25  # bounds the temporary that a change of dtype needs


class Checksums:
    """Each row of a tensor is summed as integers, and the sums are hashed in order.

    Tensors with the same shape and bits agree on any device. It detects accidents, not tampering.
    """

    def __init__(self, dtype: torch.dtype | None = None) -> None:
        """With a `dtype`, each tensor is taken as it would be after rounding to it."""
        self._dtype = dtype
        self._sums: dict[str, list[tuple[tuple[int, ...], torch.Tensor]]] = {}

    def add(
        self, name: str, tensor: torch.Tensor, dtype: torch.dtype | None = None, place: tuple[int, ...] = ()
    ) -> None:
        """A tensor may come as several runs of rows, in any order, if `place` sorts them."""
        rows, dtype = tensor.detach().reshape(-1, *tensor.shape[-1:] or [1]), dtype or self._dtype
        blocks = (
            [rows] if dtype in (None, rows.dtype) else rows.split(max(1, VALUES_PER_CAST // rows.shape[1]))
        )
        self._sums.setdefault(name, []).extend((place, _row_sums(block.to(dtype))) for block in blocks)

    def result(self) -> dict[str, int]:
        """Waits for the device, once."""
        ordered = {
            name: [sums for _, sums in sorted(parts, key=lambda part: part[0])]
            for name, parts in self._sums.items()
        }
        pieces = [piece for parts in ordered.values() for piece in parts]
        if not pieces:
            return {}
        # A checkpoint mixes trained tensors on the GPU with untrained ones from the host.
        sums = torch.cat([piece.to(pieces[0].device) for piece in pieces]).cpu().numpy()
        checksums, first = {}, 0
        for name, parts in ordered.items():
            count = sum(map(len, parts))
            checksums[name] = zlib.crc32(sums[first : first + count].data)
            first += count
        return checksums


def checksums_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, int]:
    checksums = Checksums()
    for name, tensor in tensors.items():
        checksums.add(name, tensor)
    return checksums.result()


def differing(expected: Mapping[str, int], found: Mapping[str, int]) -> list[str]:
    return [name for name, checksum in expected.items() if found.get(name) != checksum]


def _row_sums(rows: torch.Tensor) -> torch.Tensor:
    if not rows.is_contiguous() or rows.storage_offset() * rows.itemsize % 8:
        rows = rows.clone(memory_format=torch.contiguous_format)
    return rows.view(torch.uint8 if rows.shape[1] * rows.itemsize % 8 else torch.int64).sum(1)
