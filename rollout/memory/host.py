"""Regions of host memory. Unmapping really loses their contents, as it does on a GPU."""

import ctypes
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

CLOSE_ON_EXEC = 1
RESERVED_FRACTION = 0.2  # Ray ends workers when less than a twentieth is left
PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
# By controller, which version 2 of cgroups leaves empty: a group's limit, its use, and its counts' prefix.
CGROUP_NAMES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def anonymous_file(name: str) -> int:
    """The descriptor of a file in memory. It is asked of libc, as conda's Python lacks `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class HostRegion:
    def __init__(self, size: int, huge_pages: bool = False) -> None:
        self._pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        if huge_pages:
            with suppress(OSError):  # only a hint, which some kernels do not know
                self._pages.madvise(mmap.MADV_HUGEPAGE)
        self.bytes = torch.frombuffer(self._pages, dtype=torch.uint8)

    def map(self) -> None:
        """The kernel supplies pages as they are touched."""

    def unmap(self) -> None:
        self._pages.madvise(mmap.MADV_DONTNEED)


def spare_host_bytes() -> int:
    """What can be taken for a while, leaving a reserve on the machine and in any container or Slurm job."""
    machine = _counts(PROC / "meminfo")
    limits = [(1024 * machine["MemTotal:"], 1024 * machine["MemAvailable:"]), *_cgroup_limits()]
    return max(0, min(available - int(RESERVED_FRACTION * total) for total, available in limits))


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """Each limit on this process, and what is available of it. The page cache gives way."""
    for line in (PROC / "self/cgroup").read_text().splitlines():
        _, controller, group = line.split(":", 2)
        if controller not in CGROUP_NAMES:
            continue
        limit_file, use_file, prefix = CGROUP_NAMES[controller]
        own = Path(group.lstrip("/"))
        for folder in (CGROUPS / controller / each for each in (own, *own.parents)):
            # A container sees only some of the groups, and one without a limit says "max".
            with suppress(OSError, ValueError):
                limit, used = (int((folder / name).read_text()) for name in (limit_file, use_file))
                counts = _counts(folder / "memory.stat") if (folder / "memory.stat").exists() else {}
                cached = sum(counts.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
                yield limit, limit - used + cached


def _counts(path: Path) -> dict[str, int]:
    return {name: int(count) for name, count, *_ in map(str.split, path.read_text().splitlines())}
