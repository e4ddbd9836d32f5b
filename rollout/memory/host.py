"""Regions of host memory. Unmapping really loses their contents, as it does on a GPU."""

import ctypes
import mmap
import os
from contextlib import suppress

import torch

CLOSE_ON_EXEC = 1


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
