"""What each running sample holds of the cache: pages of KV for one kind of layer, or a recurrent state.

A table has a row for each slot, and a last one for the prefill that is under way.
"""

import numpy as np

from rollout.engine.scheduler.limits import Limits, most_pages_in_prefill, pages_for
from rollout.engine.scheduler.pages import PagePool
from rollout.ops.batches import SCRATCH_PAGE

PREFILL_ROW = -1
PAGES_TO_ADMIT = 2  # a sample's copy of the prompt's last page, and one to grow into
MOST_SNAPSHOTS = 2  # that one prefill takes
Copies = list[tuple[int, int]]


class PageTable:
    """With a `window`, a row lets go of the pages that its layers can no longer read."""

    def __init__(self, pool: PagePool, limits: Limits, window: int | None) -> None:
        self._pool = pool
        self._window = window
        self._page_size = limits.page_size
        self._chunk_tokens = limits.prefill_chunk_tokens
        rows = limits.max_batch_size + 1
        self._pages = np.zeros((rows, pages_for(limits.max_model_len, limits.page_size)), np.int32)
        self._firsts = np.zeros(rows, np.int32)
        self._ends = np.zeros(rows, np.int32)

    def find(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The cached pages, and for each count of them, from 0, whether a prefill can go on from there."""
        cached = self._pool.find(tokens, past_gaps=self._window is not None)
        counts = np.arange(len(cached) + 1)
        gaps_before = np.cumsum([0, *(cached == SCRATCH_PAGE)])
        return cached, gaps_before == gaps_before[self._first_read(counts * self._page_size)]

    def begin_prefill(self, cached: np.ndarray) -> None:
        first = int(self._first_read(np.array(len(cached) * self._page_size)))
        self._pages[PREFILL_ROW, : len(cached)] = cached
        self._firsts[PREFILL_ROW], self._ends[PREFILL_ROW] = first, len(cached)
        self._pool.hold(cached[first:])

    def needed_to_admit(self, tokens: int, samples: int, running: int) -> int:
        """Every sample should be able to grow by a page, or it would be preempted at once."""
        fresh = pages_for(tokens, self._page_size) - int(self._ends[PREFILL_ROW])
        if self._window is not None:
            fresh = min(fresh, most_pages_in_prefill(self._window, self._chunk_tokens, self._page_size))
        return fresh + running + PAGES_TO_ADMIT * samples

    def extend_prefill(self, tokens: np.ndarray) -> np.ndarray:
        """Returns the pages of `tokens`. Those before the window are meaningless."""
        first, end = self._ends[PREFILL_ROW], pages_for(len(tokens), self._page_size)
        self._pages[PREFILL_ROW, first:end] = self._pool.allocate(end - first)
        self._ends[PREFILL_ROW] = end
        # A layer writes all of a step's KV before it attends, so even this step may use them.
        self.publish(PREFILL_ROW, tokens)
        return self._pages[PREFILL_ROW, :end].copy()

    def fork(self, slots: list[int], tokens: int) -> Copies:
        """Gives each sample the prefill's pages: full ones are shared, and a part-filled one is copied."""
        first, full, end = self._firsts[PREFILL_ROW], tokens // self._page_size, self._ends[PREFILL_ROW]
        pages, copies = self._pages[PREFILL_ROW], []
        self._pages[slots, :end], self._firsts[slots], self._ends[slots] = pages[:end], first, end
        for slot in slots[1:]:
            self._pool.hold(pages[first:full])
            if full < end:
                [self._pages[slot, full]] = self._pool.allocate(1)
                copies.append((int(pages[full]), int(self._pages[slot, full])))
        self._firsts[PREFILL_ROW] = self._ends[PREFILL_ROW] = 0
        return copies

    def slide(self, rows: np.ndarray, positions: np.ndarray) -> None:
        """Between batches only: within one, a chunk would overwrite a page that another still reads."""
        if self._window is None:
            return
        # A page more is kept, so that a sample leaves a whole window before its last page edge.
        firsts = self._first_read(positions - self._page_size - 1)
        has_moved = firsts > self._firsts[rows]
        for row, first in zip(rows[has_moved].tolist(), firsts[has_moved].tolist(), strict=True):
            self._pool.release(self._pages[row, self._firsts[row] : first])
            self._firsts[row] = first

    def missing(self, slots: np.ndarray, reach: np.ndarray) -> np.ndarray:
        """A slot is listed once for each page that it needs to write up to its `reach`."""
        return np.repeat(slots, np.maximum(reach // self._page_size + 1 - self._ends[slots], 0))

    def grow(self, missing: np.ndarray) -> None:
        for slot, page in zip(missing.tolist(), self._pool.allocate(len(missing)).tolist(), strict=True):
            self._pages[slot, self._ends[slot]] = page
            self._ends[slot] += 1

    def of_rows(self, slots: np.ndarray) -> np.ndarray:
        return self._pages[slots, : self._ends[slots].max()]

    def publish(self, row: int, tokens: np.ndarray) -> None:
        self._pool.publish(tokens, self.held_by(row), skipped=int(self._firsts[row]))

    def release(self, row: int) -> None:
        self._pool.release(self.held_by(row))
        self._firsts[row] = self._ends[row] = 0

    def held_by(self, row: int) -> np.ndarray:
        return self._pages[row, self._firsts[row] : self._ends[row]]

    def _first_read(self, positions: np.ndarray) -> np.ndarray:
        if self._window is None:
            return np.zeros_like(positions)
        return np.maximum(positions - self._window + 1, 0) // self._page_size


class StateTable:
    """A prefix can be reused only where the state after it was kept, as a snapshot at a page edge."""

    def __init__(self, pool: PagePool, limits: Limits) -> None:
        self._pool = pool
        self._page_size = limits.page_size
        self._states = np.full(limits.max_batch_size + 1, SCRATCH_PAGE, np.int32)
        self._latest = SCRATCH_PAGE  # has the state after the prefill's last chunk
        self._snapshots_in_use: list[int] = []

    def find(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        snapshots = self._pool.find(tokens, past_gaps=True)
        return snapshots, np.append(True, snapshots != SCRATCH_PAGE)

    def begin_prefill(self, snapshots: np.ndarray) -> None:
        self._latest = int(snapshots[-1]) if len(snapshots) else SCRATCH_PAGE
        self._pool.hold(snapshots[-1:])
        self._snapshots_in_use += snapshots[-1:].tolist()

    def needed_to_admit(self, tokens: int, samples: int, running: int) -> int:
        return samples + MOST_SNAPSHOTS

    def advance_prefill(self, tokens: np.ndarray, takes_snapshot: bool) -> tuple[int, int]:
        """Where the chunk that ends `tokens` reads its state, and where it writes."""
        source = self._latest
        if takes_snapshot:
            snapshot = self._pool.allocate(1)
            self._pool.publish(tokens, snapshot, skipped=len(tokens) // self._page_size - 1)
            self._latest = int(snapshot[0])
            self._snapshots_in_use.append(self._latest)
        else:
            self._latest = self._own_state()
        return source, self._latest

    def fork(self, slots: list[int], tokens: int) -> Copies:
        states = [self._own_state(), *self._pool.allocate(len(slots) - 1).tolist()]
        self._states[slots], self._states[PREFILL_ROW] = states, SCRATCH_PAGE
        latest, self._latest = self._latest, SCRATCH_PAGE
        return [(latest, state) for state in states if tokens and state != latest]

    def slide(self, rows: np.ndarray, positions: np.ndarray) -> None:
        """The last batch's snapshots may now be evicted, unless the prefill goes on from one."""
        in_use, self._snapshots_in_use = self._snapshots_in_use, []
        for snapshot in in_use:
            if snapshot == self._latest:
                self._snapshots_in_use.append(snapshot)
            else:
                self._pool.release(np.array([snapshot]))

    def missing(self, slots: np.ndarray, reach: np.ndarray) -> np.ndarray:
        return slots[:0]

    def grow(self, missing: np.ndarray) -> None:
        """A state has a fixed size."""

    def of_rows(self, slots: np.ndarray) -> np.ndarray:
        return self._states[slots, None]

    def publish(self, row: int, tokens: np.ndarray) -> None:
        """A sample's state is past its last page edge, and a step ahead of its tokens."""

    def release(self, row: int) -> None:
        if self._states[row] != SCRATCH_PAGE:
            self._pool.release(self._states[[row]])
            self._states[row] = SCRATCH_PAGE
        if row == PREFILL_ROW:
            self._latest = SCRATCH_PAGE

    def _own_state(self) -> int:
        if self._states[PREFILL_ROW] == SCRATCH_PAGE:
            [self._states[PREFILL_ROW]] = self._pool.allocate(1)
        return int(self._states[PREFILL_ROW])
