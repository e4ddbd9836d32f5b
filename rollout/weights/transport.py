"""Moves weights between two processes on one machine, through two buckets that both have mapped.

The sender fills one bucket and describes it, while the receiver copies the other out. Each finishes
its copies before it answers, and the sender may be at most one bucket ahead, so none is reused
before it is read. They are mapped once for the life of the pair, so repeated syncs allocate nothing.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch

from rollout.memory.shared import SharedBytes
from rollout.models.parameters import SCALES
from rollout.ops.fp8 import FP8
from rollout.weights.update import WeightUpdate

ALIGNMENT = 16


@dataclass(frozen=True)
class Piece:
    """Elements of a tensor from `start` on, lying in the bucket's bytes `first` to `last`."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    start: int
    first: int
    last: int

    def within(self, bucket: torch.Tensor) -> torch.Tensor:
        return bucket[self.first : self.last].view(self.dtype)


class WeightSender:
    def __init__(self, bucket_bytes: int, device: torch.device) -> None:
        self._bucket_bytes = max(ALIGNMENT, bucket_bytes // ALIGNMENT * ALIGNMENT)
        self._memory = SharedBytes(2 * self._bucket_bytes, device)
        self._buckets, self.handle = self._memory.bytes, self._memory.handle

    def fill(self, tensors: Iterable[tuple[str, torch.Tensor]], dtype: torch.dtype) -> Iterator[list[Piece]]:
        """Yield each time a bucket is full. A tensor may be cut across any number of buckets."""
        pieces: list[Piece] = []
        extents = itertools.cycle([(0, self._bucket_bytes), (self._bucket_bytes, 2 * self._bucket_bytes)])
        used, end = next(extents)
        for name, tensor in tensors:
            values, start, sent_as = tensor.detach().reshape(-1), 0, dtype_in_transit(name, tensor, dtype)
            # An engine quantises whole rows, and takes an FP8 tensor's own scales all at once.
            row = tensor.shape[-1] if tensor.dim() and not name.endswith(SCALES) else len(values)
            unit = row if row * sent_as.itemsize <= self._bucket_bytes else 1
            while start < len(values):
                count = min(len(values) - start, (end - used) // sent_as.itemsize // unit * unit)
                piece = Piece(
                    name, tuple(tensor.shape), sent_as, start, used, used + count * sent_as.itemsize
                )
                piece.within(self._buckets).copy_(values[start : start + count])
                if count:
                    pieces.append(piece)
                start += count
                used = -(-piece.last // ALIGNMENT) * ALIGNMENT
                if used == end or start < len(values):
                    _finish_copies(self._buckets)
                    yield pieces
                    pieces, (used, end) = [], next(extents)
        if pieces:
            _finish_copies(self._buckets)
            yield pieces

    def bucket_of(self, pieces: list[Piece]) -> tuple[torch.Tensor, list[Piece]]:
        """The bytes that `pieces` fill, and their places in those, for a receiver that maps no bucket."""
        offset = pieces[0].first
        moved = [replace(piece, first=piece.first - offset, last=piece.last - offset) for piece in pieces]
        return self._buckets[offset : pieces[-1].last], moved


def dtype_in_transit(name: str, tensor: torch.Tensor, engine_dtype: torch.dtype) -> torch.dtype:
    """Weights that are already quantised, and their scales, travel as they are."""
    return tensor.dtype if tensor.dtype == FP8 or name.endswith(SCALES) else engine_dtype


def drain(buckets: torch.Tensor, pieces: list[Piece], update: WeightUpdate) -> None:
    for piece in pieces:
        update.write_piece(piece.name, piece.shape, piece.start, piece.within(buckets))
    _finish_copies(buckets)


def _finish_copies(bucket: torch.Tensor) -> None:
    if bucket.is_cuda:
        torch.cuda.synchronize(bucket.device)
