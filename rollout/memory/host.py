"""Regions of host memory. Unmapping really loses their contents, as it does on a GPU."""

import mmap
from contextlib import suppress

import torch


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
