"""Decides what each step runs: prefill while anything can be admitted, otherwise decode."""

from collections import OrderedDict
from dataclasses import dataclass

import numpy as np

from rollout.batches import DecodeBatch, PrefillBatch, PrefillChunk
from rollout.scheduler.pages import PagePool
from rollout.scheduler.sequence import Sequence
from rollout.scheduler.slots import SlotTable
from rollout.types import FinishReason


@dataclass(frozen=True)
class Limits:
    page_size: int
    pages: int
    max_model_len: int
    max_batch_size: int
    prefill_chunk_tokens: int


@dataclass
class Counters:
    prefilled_tokens: int = 0
    cached_tokens: int = 0
    decode_steps: int = 0
    preemptions: int = 0


@dataclass
class _Prefill:
    """Sequences with equal tokens, whose KV is being computed once for all of them."""

    tokens: np.ndarray
    sequences: list[Sequence]
    pages: np.ndarray
    done: int


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.counters = Counters()
        self.weight_version = 0
        self.unfinished: dict[Sequence, None] = {}  # in order of arrival
        self._finished: list[Sequence] = []
        self._prefill: _Prefill | None
        self._clear()

    def add(self, sequence: Sequence) -> None:
        self.unfinished[sequence] = None
        self._enqueue(sequence)

    def next_batch(self) -> PrefillBatch | DecodeBatch | None:
        prefill = self._next_prefill()
        return prefill if prefill.chunks else self._next_decode()

    def record(self, batch: DecodeBatch, tokens: np.ndarray, logprobs: np.ndarray) -> None:
        for slot, reason in self._slots.record(batch, tokens, logprobs).items():
            self._finish(self._vacate(slot, publish=reason != "error"), reason)

    def take_finished(self) -> list[Sequence]:
        finished, self._finished = self._finished, []
        return finished

    def abort(self, sequences: list[Sequence]) -> None:
        slot_of = {sequence: slot for slot, sequence in self._slots.sequences.items()}
        for sequence in sequences:
            if sequence not in self.unfinished:
                continue
            if sequence in slot_of:
                self._vacate(slot_of[sequence])
            elif self._prefill and sequence in self._prefill.sequences:
                self._prefill.sequences.remove(sequence)
                if not self._prefill.sequences:
                    self.pages.release(self._prefill.pages)
                    self._prefill = None
            else:
                self._dequeue(sequence.all_tokens().tobytes(), [sequence])
            self._finish(sequence, "abort")

    def restart(self) -> None:
        """Forget all KV. Unfinished sequences keep their tokens, and are prefilled again.

        No batch may be awaiting `record`.
        """
        for slot in list(self._slots.sequences):
            self._slots.vacate(slot, self.weight_version)
        self._clear()
        for sequence in self.unfinished:
            self._enqueue(sequence)

    def _clear(self) -> None:
        limits = self.limits
        self.pages = PagePool(limits.pages, limits.page_size)
        self._slots = SlotTable(limits.max_batch_size, limits.max_model_len, limits.page_size)
        # Keyed by tokens, which regroups the samples of a prompt that arrive as separate requests.
        self._waiting: OrderedDict[bytes, dict[Sequence, None]] = OrderedDict()
        self._prefill = None

    def _enqueue(self, sequence: Sequence, first: bool = False) -> None:
        key = sequence.all_tokens().tobytes()
        self._waiting.setdefault(key, {})[sequence] = None
        if first:
            self._waiting.move_to_end(key, last=False)

    def _dequeue(self, key: bytes, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            del self._waiting[key][sequence]
        if not self._waiting[key]:
            del self._waiting[key]

    def _next_prefill(self) -> PrefillBatch:
        batch = PrefillBatch([], [])
        budget = self.limits.prefill_chunk_tokens
        while budget > 0 and (prefill := self._prefill or self._admit()):
            end = min(len(prefill.tokens) - 1, prefill.done + budget)
            if end > prefill.done:
                pages = prefill.pages[: self._pages_for(end)]
                batch.chunks.append(PrefillChunk(prefill.tokens[prefill.done : end], prefill.done, pages))
                # A layer writes all of a step's KV before it attends, so even this step may use them.
                self.pages.publish(prefill.tokens[:end], pages)
                self.counters.prefilled_tokens += end - prefill.done
                budget -= end - prefill.done
                prefill.done = end
            self._prefill = prefill if end < len(prefill.tokens) - 1 else None
            if self._prefill is None:
                batch.page_copies.extend(self._fork(prefill))
        return batch

    def _admit(self) -> _Prefill | None:
        """Start the oldest waiting group if it fits.

        No decode runs until its prefill ends, so the slots and pages counted here stay free for `_fork`.
        """
        if not self._waiting:
            return None
        key, group = next(iter(self._waiting.items()))
        running = len(self._slots.sequences)
        count = min(len(group), self._slots.size)
        if running + count > self._slots.size:
            return None
        tokens = np.frombuffer(key, np.int32)
        cached = self.pages.find_prefix(tokens[:-1])
        fresh = self._pages_for(len(tokens) - 1) - len(cached)
        spare = self.pages.available - self.pages.count_unheld(cached) - fresh
        # Every sequence should be able to grow by a page, or it would be preempted at once.
        if running and spare < running + 2 * count:
            return None
        count = max(1, min(count, spare // 2))

        sequences = list(group)[:count]
        self._dequeue(key, sequences)
        self.pages.hold(cached)
        pages = np.concatenate([cached, self.pages.allocate(fresh)])
        self.counters.cached_tokens += len(cached) * self.limits.page_size
        return _Prefill(tokens, sequences, pages, done=len(cached) * self.limits.page_size)

    def _fork(self, prefill: _Prefill) -> list[tuple[int, int]]:
        """Seat the group: full pages are shared, and a part-filled one is copied for each sample."""
        full = (len(prefill.tokens) - 1) // self.limits.page_size
        shared, tail = prefill.pages[:full], prefill.pages[full:]
        copies: list[tuple[int, int]] = []
        self._slots.seat(prefill.sequences[0], prefill.tokens, prefill.pages)
        for sequence in prefill.sequences[1:]:
            self.pages.hold(shared)
            own = self.pages.allocate(len(tail))
            copies += zip(tail.tolist(), own.tolist(), strict=True)
            self._slots.seat(sequence, prefill.tokens, np.concatenate([shared, own]))
        return copies

    def _next_decode(self) -> DecodeBatch | None:
        slots = self._slots.runnable()
        while len(growing := self._slots.needing_a_page(slots)) > self.pages.available:
            # The youngest loses least. Its noise is keyed, so it goes on as if never stopped.
            self._enqueue(self._vacate(int(slots[-1])), first=True)
            self.counters.preemptions += 1
            slots = slots[:-1]
        if not len(slots):
            return None
        if len(growing):
            self._slots.append_pages(growing, self.pages.allocate(len(growing)))
        self.counters.decode_steps += 1
        return self._slots.advance(slots)

    def _vacate(self, slot: int, publish: bool = True) -> Sequence:
        sequence, pages = self._slots.vacate(slot, self.weight_version)
        if publish:
            self.pages.publish(sequence.all_tokens()[:-1], pages)
        self.pages.release(pages)
        return sequence

    def _finish(self, sequence: Sequence, reason: FinishReason) -> None:
        sequence.finish_reason = reason
        del self.unfinished[sequence]
        self._finished.append(sequence)

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.limits.page_size)
