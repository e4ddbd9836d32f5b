"""Every buffer that an engine keeps, each with a tag and a wake policy given at allocation."""

import enum
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import torch

from rollout.errors import RolloutError, format_bytes
from rollout.memory.cuda import CudaRegion, PinnedBytes
from rollout.memory.host import HostRegion

Tag = Literal["weights", "kv_cache"]
TAGS: tuple[Tag, ...] = get_args(Tag)
POISON = 0xFF  # NaN in every float type, and -1 as an index


class WakePolicy(enum.Enum):
    BACKED_UP = "copied to the host in a level 1 sleep, and lost in level 2"
    DISCARDED = "always written before it is read"
    REBUILT = "filled again, in place, on every wake"


@dataclass
class Buffer:
    name: str
    tag: Tag
    policy: WakePolicy
    region: HostRegion | CudaRegion
    rebuild: Callable[[], object] | None = None
    backup: HostRegion | PinnedBytes | None = None

    @property
    def size(self) -> int:
        return self.region.bytes.numel()


class DeviceMemory:
    def __init__(self, device: torch.device, poison_on_wake: bool = False) -> None:
        self.device = device
        self.buffers: list[Buffer] = []
        self.asleep: set[Tag] = set()
        self._poison_on_wake = poison_on_wake
        self._backup_is_current = False
        self.synchronize()  # also creates the CUDA context, which driver calls need

    def backed_up(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return self._allocate(name, shape, dtype, "weights", WakePolicy.BACKED_UP)

    def discarded(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return self._allocate(name, shape, dtype, "kv_cache", WakePolicy.DISCARDED)

    def rebuilt(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, fill: Callable[[torch.Tensor], object]
    ) -> torch.Tensor:
        tensor = self._allocate(name, shape, dtype, "kv_cache", WakePolicy.REBUILT)
        self.buffers[-1].rebuild = lambda: fill(tensor)
        fill(tensor)
        return tensor

    def back_up(self) -> None:
        """Copy the backed-up buffers to the host, unless they are unchanged since the last copy."""
        if self._backup_is_current:
            return
        for buffer in self.buffers:
            if buffer.policy is WakePolicy.BACKED_UP:
                if buffer.backup is None:
                    buffer.backup = self._allocate_backup(buffer.size)
                buffer.backup.bytes.copy_(buffer.region.bytes)
        self._backup_is_current = True

    def invalidate_backup(self) -> None:
        self._backup_is_current = False

    def sleep(self) -> None:
        self.synchronize()
        self.asleep.update(TAGS)
        for buffer in self.buffers:
            buffer.region.unmap()
        self._release_cached_blocks()

    def wake(self, tags: Collection[Tag]) -> None:
        """Map all the buffers with these tags, or none of them."""
        waking = [buffer for buffer in self.buffers if buffer.tag in self.asleep and buffer.tag in tags]
        if not waking:
            return
        self._release_cached_blocks()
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
            if buffer.backup is not None and self._backup_is_current:
                buffer.region.bytes.copy_(buffer.backup.bytes, non_blocking=True)
            if buffer.rebuild is not None:
                buffer.rebuild()
        self.synchronize()
        self.asleep.difference_update(tags)

    def close(self) -> None:
        self.sleep()
        self.buffers.clear()

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _allocate(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, tag: Tag, policy: WakePolicy
    ) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        try:
            region = CudaRegion(size, self.device) if self.device.type == "cuda" else HostRegion(size)
        except (MemoryError, OSError, OverflowError):
            raise self._out_of_memory(f"Allocating the {name}", size) from None
        self.buffers.append(Buffer(name, tag, policy, region))
        return region.bytes.view(dtype).view(*shape)

    def _allocate_backup(self, size: int) -> HostRegion | PinnedBytes:
        try:
            return PinnedBytes(size) if self.device.type == "cuda" else HostRegion(size)
        except (MemoryError, OSError):
            raise RolloutError(
                f"A level 1 sleep needs {format_bytes(size)} of host memory. Free some, or use level 2."
            ) from None

    def _release_cached_blocks(self) -> None:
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
