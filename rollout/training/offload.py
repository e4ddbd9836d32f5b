"""A host copy of the trainer's tensors, which stands in for them while the engine has the GPU.

It is also what a step that fails or is stopped goes back to, and what a background save reads.
"""

from collections.abc import Iterable
from contextlib import nullcontext, suppress

import torch
import torch.distributed as dist

from rollout.errors import RolloutError, format_bytes
from rollout.memory.cuda import PinnedBytes
from rollout.memory.host import HostRegion, spare_host_bytes
from rollout.training.file_writer import FileWriter
from rollout.training.tensor_files import local_part

ALIGNMENT = 16


class HostCopy:
    def __init__(self, tensors: Iterable[torch.Tensor], device: torch.device) -> None:
        """The tensors must only ever be changed in place."""
        # Small ones first: the GPU queues only about a thousand copies, and the host waits for the rest.
        self._tensors = sorted(tensors, key=lambda tensor: tensor.nbytes)
        self._device = device
        self._copies: list[torch.Tensor] = []
        self._clones: list[torch.Tensor] = []
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._is_current = False
        self._freed: list[tuple[torch.UntypedStorage, int]] = []
        self._borrowers: list[FileWriter] = []

    def refresh(self) -> None:
        """On a stream of its own, so that passes go on meanwhile."""
        if self._is_current or not self._tensors:
            return
        while self._borrowers:
            self._borrowers.pop().give_back()
        self._copies = self._copies or self._allocate()
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for shard, copy in zip(self._clones or self._shards(), self._copies, strict=True):
                copy.copy_(shard, non_blocking=True)
        if self._clones:
            self.wait()  # before their memory is used again
        self._is_current, self._clones = True, []

    def lend(self, writer: FileWriter) -> None:
        """Until the next refresh. A trainer that has done without a host copy gets one only if it fits."""
        shards = self._shards()
        if not self._copies:
            of_all_ranks = sum(shard.nbytes for shard in shards) * dist.get_world_size()
            if of_all_ranks > spare_host_bytes():
                return
        self.refresh()
        if self._stream:
            self._stream.synchronize()
        writer.borrow(zip(shards, self._copies, strict=True))
        self._borrowers.append(writer)

    def clone_on_device(self) -> None:
        """Far quicker than `refresh`, and as good for `restore`, until `free_device` needs the room."""
        if not (self._is_current or self._clones):
            with suppress(torch.OutOfMemoryError):
                self._clones = [shard.clone() for shard in self._shards()]
        if not self._clones:
            self.refresh()

    def free_device(self) -> None:
        if self._clones:
            self.refresh()

    def wait(self) -> None:
        """Before the tensors are changed."""
        if self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)

    def drop_clones(self) -> None:
        self._clones = []

    def mark_stale(self) -> None:
        self._is_current, self._clones = False, []

    def restore(self) -> None:
        for shard, copy in zip(self._shards(), self._clones or self._copies, strict=True):
            shard.copy_(copy, non_blocking=True)
        if self._device.type == "cuda":
            torch.cuda.synchronize()

    def offload(self) -> None:
        """Storage is emptied in place, so every view stays valid."""
        if self._device.type != "cuda":
            return
        self.refresh()
        torch.cuda.synchronize()
        for shard in self._shards():
            storage = shard.untyped_storage()
            if storage.nbytes():  # after a reload that ran out of room, only some are
                self._freed.append((storage, storage.nbytes()))
                storage.resize_(0)

    def reload(self) -> None:
        """If the GPU has too little room, it can be called again."""
        if not self._freed:
            return
        for storage, size in self._freed:
            if not storage.nbytes():
                storage.resize_(size)
        self.restore()
        self._freed = []

    def _shards(self) -> list[torch.Tensor]:
        return [local_part(tensor) for tensor in self._tensors]

    def _allocate(self) -> list[torch.Tensor]:
        shards = self._shards()
        sizes = [-(-shard.nbytes // ALIGNMENT) * ALIGNMENT for shard in shards]
        total = max(ALIGNMENT, sum(sizes))
        try:
            self._memory = PinnedBytes(total) if self._device.type == "cuda" else HostRegion(total)
        except (MemoryError, OSError):
            raise RolloutError(
                f"The trainer needs {format_bytes(total)} of host memory for a copy of its state. "
                "Free some, or spread the workers over more nodes."
            ) from None
        parts = self._memory.bytes[: sum(sizes)].split(sizes)
        return [
            part[: shard.nbytes].view(shard.dtype).view(shard.shape)
            for shard, part in zip(shards, parts, strict=True)
        ]
