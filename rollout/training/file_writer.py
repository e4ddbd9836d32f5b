"""Writes tensors to files on several threads, which touch neither the GPU nor torch.distributed."""

import hashlib
import os
import stat
import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue

import torch

from rollout.memory.host import HostRegion, spare_host_bytes

THREADS = 8  # each takes a whole file, since the kernel lets only one at a time write to it
BLOCK_BYTES = 2**26
MEMORY_POLL_S = 0.05

Digests = dict[Path, str]
"""The SHA-256 of each file that asked for one."""


@dataclass
class Block:
    offset: int
    """In its file."""
    size: int
    content: torch.Tensor | None
    """Bytes on the host, until they are written."""
    lock: threading.Lock = field(default_factory=threading.Lock)
    is_released: threading.Event = field(default_factory=threading.Event)

    def release(self) -> None:
        with self.lock:
            self.content = None
        self.is_released.set()


class FileWriter:
    """Each tensor is written as it was when it was given.

    The writer reads it from a borrowed host copy, or else makes its own, and frees that once it is written.
    It copies only into memory that is spare, and otherwise waits for the disk.
    """

    def __init__(self, flushes: bool = False, uses_spare_memory: bool = True) -> None:
        self._flushes = flushes
        self._uses_spare_memory = uses_spare_memory
        self._threads = ThreadPoolExecutor(THREADS, "file-writer")
        self._files: dict[Path, Future[str | None]] = {}
        self._host_copies: dict[int, torch.Tensor] = {}
        """By their original's address."""
        self._addresses: list[int] = []
        self._borrowed: list[Block] = []
        self._copied: deque[Block] = deque()
        self._allowance = 0

    def borrow(self, originals_and_copies: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Views of an original are then read from its host copy, which must not change until `give_back`."""
        for original, copy in originals_and_copies:
            if original.is_contiguous() and original.numel():
                self._host_copies[original.data_ptr()] = _bytes_of(copy)
        self._addresses = sorted(self._host_copies)

    def give_back(self) -> None:
        """Copies what has not been written yet. It starts at the end, which the threads reach last."""
        self._host_copies, self._addresses = {}, []
        while self._borrowed:
            block = self._borrowed.pop()
            while not (block.is_released.is_set() or self._take_memory(block.size)):
                block.is_released.wait(MEMORY_POLL_S)
            with block.lock:
                if block.content is not None:
                    block.content = _copy_of(block.content)

    @contextmanager
    def file(self, path: Path, hashed: bool = False) -> Iterator[Callable[[int, torch.Tensor], None]]:
        """Yields a function that writes a tensor at an offset. A file that is `hashed` must come in order."""
        path.parent.mkdir(parents=True, exist_ok=True)
        queue: SimpleQueue[Block | None] = SimpleQueue()
        self._files[path] = self._threads.submit(self._write, path, iter(queue.get, None), hashed)

        def write_at(offset: int, tensor: torch.Tensor) -> None:
            for block in self._blocks(offset, _bytes_of(tensor)):
                queue.put(block)

        try:
            yield write_at
        finally:
            queue.put(None)

    @property
    def is_writing(self) -> bool:
        return not all(file.done() for file in self._files.values())

    def wait(self) -> None:
        self._threads.shutdown()

    def finish(self) -> Digests:
        """Waits for every file, and raises the first one's error."""
        self.wait()
        return {path: digest for path, file in self._files.items() if (digest := file.result())}

    def _blocks(self, offset: int, content: torch.Tensor) -> Iterator[Block]:
        borrowed = self._in_host_copy(content)
        for start in range(0, len(content), BLOCK_BYTES):
            part = (content if borrowed is None else borrowed)[start : start + BLOCK_BYTES]
            if borrowed is None:
                # Without spare memory, one block is still copied while another is written.
                while not self._take_memory(len(part)) and len(self._copied) > 1:
                    self._copied.popleft().is_released.wait()
                part = _copy_of(part)
            block = Block(offset + start, len(part), part)
            (self._copied if borrowed is None else self._borrowed).append(block)
            yield block

    def _in_host_copy(self, content: torch.Tensor) -> torch.Tensor | None:
        place = bisect_right(self._addresses, content.data_ptr())
        if not place:
            return None
        address = self._addresses[place - 1]
        copy, start = self._host_copies[address], content.data_ptr() - address
        return copy[start : start + len(content)] if start + len(content) <= len(copy) else None

    def _take_memory(self, size: int) -> bool:
        """It is measured again for each block's worth, as other ranks take from the same memory."""
        if self._allowance < size and self._uses_spare_memory and spare_host_bytes() >= BLOCK_BYTES:
            self._allowance = BLOCK_BYTES
        if self._allowance < size:
            return False
        self._allowance -= size
        return True

    def _write(self, path: Path, blocks: Iterator[Block], hashed: bool) -> str | None:
        digest = hashlib.sha256()
        try:
            with path.open("wb") as file:
                for block in blocks:
                    try:
                        with block.lock:
                            assert block.content is not None
                            file.seek(block.offset)
                            file.write(block.content.numpy().data)
                            if hashed:
                                digest.update(block.content.numpy().data)
                    finally:
                        block.release()
                if self._flushes:
                    file.flush()
                    os.fsync(file.fileno())
            path.chmod(stat.S_IMODE(path.parent.stat().st_mode) & 0o666)  # for whoever can read the folder
        finally:
            for block in blocks:  # after a failure, so that nothing waits for them
                block.release()
        return digest.hexdigest() if hashed else None


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def _copy_of(content: torch.Tensor) -> torch.Tensor:
    """In pages of its own, which go back to the system when it is freed."""
    return HostRegion(len(content), huge_pages=True).bytes.copy_(content)
