"""Moves weights between two processes on one machine, through a bucket that both have mapped.

The sender fills the bucket and describes it; the receiver copies it out. They take strict turns,
and each finishes its copies before it answers, so the bucket is never reused before it is read.
It is mapped once for the life of the pair, so repeated syncs allocate nothing.
"""

import mmap
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from cuda.bindings import driver

from rollout.memory.cuda import DeviceBytes, checked
from rollout.weights.update import WeightUpdate

ALIGNMENT = 16


@dataclass(frozen=True)
class BucketHandle:
    size: int
    cuda_ipc: bytes | None = None
    shared_memory: str | None = None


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
    def __init__(self, size: int, device: torch.device) -> None:
        """A bucket on `device`: CUDA IPC on a GPU, shared memory on the CPU."""
        size = max(ALIGNMENT, size // ALIGNMENT * ALIGNMENT)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
            # Not PyTorch's allocator: with expandable segments its memory has no IPC handle.
            address = checked(driver.cuMemAlloc(size))
            self.handle = BucketHandle(
                size, cuda_ipc=bytes(checked(driver.cuIpcGetMemHandle(address)).reserved)
            )
            self._bucket = torch.as_tensor(DeviceBytes(int(address), size), device=device)
        else:
            # An anonymous file ignores a container's small /dev/shm, and cannot be left behind.
            self._file = open(os.memfd_create("rollout-weights"), "r+b")  # noqa: SIM115
            self._file.truncate(size)
            self.handle = BucketHandle(size, shared_memory=f"/proc/{os.getpid()}/fd/{self._file.fileno()}")
            self._bucket = _open_bucket(self.handle, device)

    def fill(self, tensors: Iterable[tuple[str, torch.Tensor]], dtype: torch.dtype) -> Iterator[list[Piece]]:
        """Yield each time the bucket is full. A tensor may be cut across any number of buckets."""
        pieces: list[Piece] = []
        used = 0
        for name, tensor in tensors:
            values, start = tensor.detach().reshape(-1), 0
            while start < len(values):
                count = min(len(values) - start, (len(self._bucket) - used) // dtype.itemsize)
                piece = Piece(name, tuple(tensor.shape), dtype, start, used, used + count * dtype.itemsize)
                piece.within(self._bucket).copy_(values[start : start + count])
                pieces.append(piece)
                start += count
                used = -(-piece.last // ALIGNMENT) * ALIGNMENT
                if used == len(self._bucket):
                    _finish_copies(self._bucket)
                    yield pieces
                    pieces, used = [], 0
        if pieces:
            _finish_copies(self._bucket)
            yield pieces


class WeightReceiver:
    def __init__(self, handle: BucketHandle, device: torch.device) -> None:
        self._bucket = _open_bucket(handle, device)

    def drain(self, pieces: list[Piece], update: WeightUpdate) -> None:
        for piece in pieces:
            update.write_piece(piece.name, piece.shape, piece.start, piece.within(self._bucket))
        _finish_copies(self._bucket)


def _open_bucket(handle: BucketHandle, device: torch.device) -> torch.Tensor:
    if handle.shared_memory is not None:
        with open(handle.shared_memory, "r+b") as file:
            return torch.frombuffer(mmap.mmap(file.fileno(), handle.size), dtype=torch.uint8)
    torch.cuda.synchronize(device)
    ipc = driver.CUipcMemHandle()
    ipc.reserved = handle.cuda_ipc
    address = checked(
        driver.cuIpcOpenMemHandle(ipc, driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
    )
    return torch.as_tensor(DeviceBytes(int(address), handle.size), device=device)


def _finish_copies(bucket: torch.Tensor) -> None:
    if bucket.is_cuda:
        torch.cuda.synchronize(bucket.device)
