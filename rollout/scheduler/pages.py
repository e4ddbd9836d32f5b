"""Reference-counted KV pages, and the prefix cache over them."""

import hashlib
from collections import OrderedDict

import numpy as np

from rollout.batches import SCRATCH_PAGE


class PagePool:
    """A full page can be published under a hash of every token up to its end.

    A published page that nobody holds stays findable until its space is needed.
    """

    def __init__(self, count: int, page_size: int) -> None:
        self.count = count
        self.page_size = page_size
        self._holders = np.zeros(count + 1, np.int32)
        self._free = list(range(count, SCRATCH_PAGE, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # published and unheld, oldest first
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def is_empty(self) -> bool:
        return len(self._free) == self.count and not self._page_of

    def allocate(self, count: int) -> np.ndarray:
        pages = np.array([self._free.pop() if self._free else self._evict() for _ in range(count)], np.int32)
        self._holders[pages] = 1
        return pages

    def hold(self, pages: np.ndarray) -> None:
        for page in pages[self._holders[pages] == 0].tolist():
            del self._idle[page]
        self._holders[pages] += 1

    def release(self, pages: np.ndarray) -> None:
        self._holders[pages] -= 1
        # Last page first, so that eviction trims a prefix from its end.
        for page in pages[self._holders[pages] == 0][::-1].tolist():
            if page in self._hash_of:
                self._idle[page] = None
            else:
                self._free.append(page)

    def count_unheld(self, pages: np.ndarray) -> int:
        return int((self._holders[pages] == 0).sum())

    def find_prefix(self, tokens: np.ndarray) -> np.ndarray:
        """The published pages that `tokens` starts with."""
        pages, digest = [], b""
        for index in range(len(tokens) // self.page_size):
            digest = self._extend(digest, tokens, index)
            if digest not in self._page_of:
                break
            pages.append(self._page_of[digest])
        return np.array(pages, np.int32)

    def publish(self, tokens: np.ndarray, pages: np.ndarray) -> None:
        """Offer the pages that `tokens` fills. Their KV must be written before any later step reads."""
        full = pages[: len(tokens) // self.page_size].tolist()
        first = len(full)
        while first > 0 and full[first - 1] not in self._hash_of:
            first -= 1
        digest = self._hash_of[full[first - 1]] if first else b""
        for index in range(first, len(full)):
            digest = self._extend(digest, tokens, index)
            if digest not in self._page_of:
                self._page_of[digest] = full[index]
                self._hash_of[full[index]] = digest

    def forget_prefixes(self) -> None:
        self._free.extend(self._idle)
        self._idle.clear()
        self._page_of.clear()
        self._hash_of.clear()

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._hash_of.pop(page)]
        return page

    def _extend(self, digest: bytes, tokens: np.ndarray, index: int) -> bytes:
        page = tokens[index * self.page_size : (index + 1) * self.page_size]
        return hashlib.sha256(digest + page.tobytes()).digest()
