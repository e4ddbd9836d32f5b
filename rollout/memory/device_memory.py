"""Every buffer that an engine keeps, each with a tag and a wake policy given at allocation."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import torch

from rollout.errors import RolloutError, format_bytes
from rollout.memory.checksums import checksums_of
from rollout.memory.cuda import CudaRegion, PinnedBytes
from rollout.memory.host import HostRegion

Tag = Literal["weights", "kv_cache"]
TAGS: tuple[Tag, ...] = get_args(Tag)
POISON = 0xFF  # NaN in every float type, and -1 as an index


@dataclass
class Buffer:
    name: str
    tag: Tag
    region: HostRegion | CudaRegion
    rebuild: Callable[[], object] | None = None
    backup: HostRegion | PinnedBytes | None = None
    checksum: int | None = None
    """Of what a wake must put back, if anything."""

    @property
    def size(self) -> int:
        return self.region.bytes.numel()

    def current_checksum(self) -> int:
        return checksums_of({self.name: self.region.bytes})[self.name]

    def is_damaged(self) -> bool:
        return self.checksum is not None and self.checksum != self.current_checksum()


class DeviceMemory:
    def __init__(self, device: torch.device, poison_on_wake: bool = False) -> None:
        self.device = device
        self.buffers: list[Buffer] = []
        self.asleep: set[Tag] = set()
        self._poison_on_wake = poison_on_wake
        self._residents: list[Callable[[], Iterable[object]]] = []
        self.synchronize()  # also creates the CUDA context, which driver calls need

    def backed_up(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """A sleep loses it, unless `back_up` has copied it to the host."""
        return self._allocate(name, shape, dtype, "weights")

    def discarded(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """It must always be written before it is read."""
        return self._allocate(name, shape, dtype, "kv_cache")

    def rebuilt(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, fill: Callable[[torch.Tensor], object]
    ) -> torch.Tensor:
        """Filled again, in place, on every wake."""
        tensor = self.discarded(name, shape, dtype)
        self.buffers[-1].rebuild = lambda: fill(tensor)
        fill(tensor)
        self.buffers[-1].checksum = self.buffers[-1].current_checksum()
        return tensor

    def resident(self, find: Callable[[], Iterable[object]]) -> None:
        """Declare small tensors that stay on the device through a sleep, such as a library's own."""
        self._residents.append(find)

    def resident_tensors(self) -> list[torch.Tensor]:
        backups = [buffer.backup.bytes for buffer in self.buffers if buffer.backup is not None]
        return backups + [
            each for find in self._residents for each in find() if isinstance(each, torch.Tensor)
        ]

    def buffer_of(self, tensor: torch.Tensor) -> Buffer | None:
        if tensor.device != self.device or tensor.layout != torch.strided:
            return None
        address = tensor.data_ptr()
        return next(
            (each for each in self.buffers if 0 <= address - each.region.bytes.data_ptr() < each.size), None
        )

    def back_up(self, names: Collection[str]) -> None:
        """Copy these buffers to the host, unless they are unchanged since the last copy."""
        for buffer in self.buffers:
            if buffer.name in names and buffer.checksum is None:
                if buffer.backup is None:
                    buffer.backup = self._allocate_backup(buffer.size)
                buffer.backup.bytes.copy_(buffer.region.bytes)
                buffer.checksum = buffer.current_checksum()

    def invalidate_backup(self, name: str) -> None:
        for buffer in self.buffers:
            if buffer.name == name:
                buffer.checksum = None

    def sleep(self) -> None:
        self.synchronize()
        self.asleep.update(TAGS)
        for buffer in self.buffers:
            buffer.region.unmap()
        self.release_cached_blocks()

    def wake(self, tags: Collection[Tag]) -> None:
        """Map all the buffers with these tags, or none of them."""
        waking = [buffer for buffer in self.buffers if buffer.tag in self.asleep and buffer.tag in tags]
        if not waking:
            return
        self.release_cached_blocks()
        try:
            for buffer in waking:
                buffer.region.map()
        except MemoryError:
            for buffer in waking:
                buffer.region.unmap()
            names = " and ".join(sorted({buffer.tag for buffer in waking}))
            raise self._out_of_memory(f"Waking {names}", sum(buffer.size for buffer in waking)) from None
        for buffer in waking:
            if self._poison_on_wake:
                buffer.region.bytes.fill_(POISON)
            if buffer.backup is not None and buffer.checksum is not None:
                buffer.region.bytes.copy_(buffer.backup.bytes, non_blocking=True)
            if buffer.rebuild is not None:
                buffer.rebuild()
        self.synchronize()
        if damaged := [each.name for each in waking if each.is_damaged()]:
            for buffer in waking:
                buffer.region.unmap()
            raise RolloutError(
                f"The wake did not restore the {' and '.join(damaged)}, so the engine stays asleep. "
                "Create a new engine, and run `rollout doctor` if this happens again."
            )
        self.asleep.difference_update(tags)

    def close(self) -> None:
        self.sleep()
        self.buffers.clear()
        self._residents.clear()

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _allocate(self, name: str, shape: Sequence[int], dtype: torch.dtype, tag: Tag) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        try:
            region = CudaRegion(size, self.device) if self.device.type == "cuda" else HostRegion(size)
        except (MemoryError, OSError, OverflowError):
            raise self._out_of_memory(f"Allocating the {name}", size) from None
        self.buffers.append(Buffer(name, tag, region))
        return region.bytes.view(dtype).view(*shape)

    def _allocate_backup(self, size: int) -> HostRegion | PinnedBytes:
        try:
            return PinnedBytes(size) if self.device.type == "cuda" else HostRegion(size)
        except (MemoryError, OSError):
            raise RolloutError(
                f"This sleep needs {format_bytes(size)} of host memory. Free some, or, if the engine has no "
                "adapter, use level 2."
            ) from None

    def release_cached_blocks(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def _out_of_memory(self, action: str, needed: int) -> RolloutError:
        if self.device.type != "cuda":
            return RolloutError(
                f"{action} needs {format_bytes(needed)}, more than this machine can give. "
                "Lower kv_cache_tokens or max_model_len, or use a smaller model."
            )
        free, _ = torch.cuda.mem_get_info(self.device)
        return RolloutError(
            f"{action} needs {format_bytes(needed)} of GPU memory, but {format_bytes(free)} is free. "
            "Free some (offload the trainer) and try again, or lower gpu_memory_utilization."
        )
