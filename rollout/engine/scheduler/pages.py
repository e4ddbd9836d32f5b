"""Reference-counted KV pages, the prefix cache over them, and their share of a hybrid cache's blocks."""

import hashlib
from collections import OrderedDict

import numpy as np

from rollout.engine.scheduler.limits import Limits
from rollout.ops.batches import SCRATCH_PAGE


class PagePool:
    """A full page can be published under a hash of every token up to its end.

    A published page that nobody holds stays findable until its space is needed.
    """

    def __init__(self, last_page: int, page_size: int, starts_empty: bool = False) -> None:
        self.count = 0 if starts_empty else last_page
        self.page_size = page_size
        self._holders = np.zeros(last_page + 1, np.int32)
        self._free = dict.fromkeys(range(self.count, SCRATCH_PAGE, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # published and unheld, oldest first
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def has_prefixes(self) -> bool:
        return bool(self._page_of)

    def allocate(self, count: int) -> np.ndarray:
        taken = [self._free.popitem()[0] if self._free else self._evict() for _ in range(count)]
        pages = np.array(taken, np.int32)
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
                self._free[page] = None

    def adopt(self, pages: range) -> None:
        self._free.update(dict.fromkeys(reversed(pages)))
        self.count += len(pages)

    def give_up(self, pages: range) -> None:
        """Nobody may hold them."""
        for page in pages:
            if page in self._hash_of:
                del self._idle[page], self._page_of[self._hash_of.pop(page)]
            else:
                del self._free[page]
        self.count -= len(pages)

    def unheld_runs(self, length: int) -> np.ndarray:
        """For each aligned run of this many pages, whether nobody holds any."""
        return self._holders.reshape(-1, length).max(1) == 0

    def find(self, tokens: np.ndarray, past_gaps: bool) -> np.ndarray:
        """The published pages of `tokens`. With `past_gaps`, the scratch page stands for a missing one."""
        pages, digest = [], b""
        for index in range(len(tokens) // self.page_size):
            digest = self._extend(digest, tokens, index)
            if digest not in self._page_of and not past_gaps:
                break
            pages.append(self._page_of.get(digest, SCRATCH_PAGE))
        return np.array(pages, np.int32)

    def publish(self, tokens: np.ndarray, pages: np.ndarray, skipped: int = 0) -> None:
        """Offer the pages that `tokens` fills, which must be written before any later step reads.

        `pages` starts after the `skipped` first.
        """
        full = pages[: max(0, len(tokens) // self.page_size - skipped)].tolist()
        first = len(full)
        while first > 0 and full[first - 1] not in self._hash_of:
            first -= 1
        digest = self._hash_of[full[first - 1]] if first else b""
        for index in range(skipped + first if first else 0, skipped + len(full)):
            digest = self._extend(digest, tokens, index)
            if index >= skipped and digest not in self._page_of:
                self._page_of[digest] = full[index - skipped]
                self._hash_of[full[index - skipped]] = digest

    def forget_prefixes(self) -> None:
        self._free.update(self._idle)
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


class CacheSpace:
    """Divides a cache's blocks between pages and whatever else a model keeps, as the work needs them.

    The pool of pages holds the blocks that it has cut up. Block 0 holds the scratch page.
    """

    def __init__(self, limits: Limits) -> None:
        count = limits.blocks.count if limits.blocks else 0
        self.blocks = PagePool(count, limits.page_size)
        self._is_cut = np.zeros(count + 1, bool)
        self._pages_each = limits.blocks.pages_each if limits.blocks else 1
        self.last_page = (count + 1) * self._pages_each - 1 if limits.blocks else limits.pages
        self.pages = PagePool(self.last_page, limits.page_size, starts_empty=limits.blocks is not None)

    @property
    def held(self) -> int:
        """How many pages and whole blocks samples hold."""
        cut = int(self._is_cut.sum())
        return self.pages.count - self.pages.available + self.blocks.count - self.blocks.available - cut

    @property
    def is_empty(self) -> bool:
        return not (self.held or self.pages.has_prefixes or self.blocks.has_prefixes)

    def make_room(self, pages: int, blocks: int = 0) -> bool:
        """Whether so many of each can then be allocated."""
        if blocks > self.blocks.available:
            self._join_pages(blocks - self.blocks.available, pages)
        elif pages > self.pages.free and self.blocks.count:
            self._cut_blocks(pages, blocks)
        return pages <= self.pages.available and blocks <= self.blocks.available

    def forget_prefixes(self) -> None:
        self.pages.forget_prefixes()
        self.blocks.forget_prefixes()

    def _cut_blocks(self, pages: int, kept_blocks: int) -> None:
        """Free blocks are used before cached pages, and those before cached blocks."""
        to_spare_cache = min(self._blocks_for(pages - self.pages.free), self.blocks.free - kept_blocks)
        count = max(0, to_spare_cache, self._blocks_for(pages - self.pages.available))
        if count <= self.blocks.available - kept_blocks:
            for block in self.blocks.allocate(count).tolist():
                self._is_cut[block] = True
                self.pages.adopt(self._pages_of(block))

    def _join_pages(self, count: int, kept_pages: int) -> None:
        if self.pages.available - count * self._pages_each < kept_pages:
            return
        blocks = np.flatnonzero(self._is_cut & self.pages.unheld_runs(self._pages_each))[:count]
        if len(blocks) == count:
            for block in blocks.tolist():
                self.pages.give_up(self._pages_of(block))
            self._is_cut[blocks] = False
            self.blocks.release(blocks)

    def _blocks_for(self, pages: int) -> int:
        return -(-pages // self._pages_each)

    def _pages_of(self, block: int) -> range:
        return range(block * self._pages_each, (block + 1) * self._pages_each)
