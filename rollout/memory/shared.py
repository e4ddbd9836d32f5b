"""Memory that another process on the machine can map: by CUDA IPC on a GPU, and by a file in memory else."""

import mmap
import os
from dataclasses import dataclass

import torch

from rollout.memory.cuda import allocate_shared, open_shared
from rollout.memory.host import anonymous_file


@dataclass(frozen=True)
class MemoryHandle:
    size: int
    cuda_ipc: bytes | None = None
    shared_memory: str | None = None

    def open(self, device: torch.device) -> torch.Tensor:
        if self.shared_memory is not None:
            with open(self.shared_memory, "r+b") as file:
                return torch.frombuffer(mmap.mmap(file.fileno(), self.size), dtype=torch.uint8)
        assert self.cuda_ipc is not None
        return open_shared(self.cuda_ipc, self.size, device)


class SharedBytes:
    """Its handle opens for as long as it lives."""

    def __init__(self, size: int, device: torch.device) -> None:
        if device.type == "cuda":
            self.bytes, cuda_ipc = allocate_shared(size, device)
            self.handle = MemoryHandle(size, cuda_ipc=cuda_ipc)
        else:
            # An anonymous file ignores a container's small /dev/shm, and cannot be left behind.
            self._file = open(anonymous_file("rollout-weights"), "r+b")  # noqa: SIM115
            self._file.truncate(size)
            self.handle = MemoryHandle(size, shared_memory=f"/proc/{os.getpid()}/fd/{self._file.fileno()}")
            self.bytes = self.handle.open(device)
