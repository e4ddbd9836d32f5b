"""Divides a cache's blocks between pages and whatever else a model keeps, as the work needs them."""

import numpy as np

from rollout.engine.scheduler.limits import Limits
from rollout.engine.scheduler.pages import PagePool


class CacheSpace:
    """The pool of pages holds the blocks that it has cut up. Block 0 holds the scratch page."""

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
