"""Decides what each step runs: prefill of all that can be admitted, and then decode."""

import bisect
import itertools
from collections import OrderedDict
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rollout.engine.scheduler.draft_budget import DraftBudget, StepCost
from rollout.engine.scheduler.expert_log import ExpertLog
from rollout.engine.scheduler.limits import Limits
from rollout.engine.scheduler.pages import CacheSpace
from rollout.engine.scheduler.sequence import Drawn, Sequence
from rollout.engine.scheduler.slots import SlotTable
from rollout.engine.scheduler.tables import PREFILL_ROW, PageTable, StateTable
from rollout.images.layout import ImageLayout
from rollout.ops.batches import (
    DecodeBatch,
    DecodeResults,
    PrefillBatch,
    PrefillChunk,
    PromptScores,
    TokenMasks,
)
from rollout.types import FinishReason

# Even the shortest prefill takes a step, so requests that trickle in would keep all the others from decoding.
DECODE_STEPS_BETWEEN_ADMISSIONS = 8


@dataclass
class Counters:
    prefilled_tokens: int = 0
    cached_tokens: int = 0
    decode_steps: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass
class _Prefill:
    """Sequences with equal content, whose KV is being computed once for all of them."""

    tokens: np.ndarray
    keys: np.ndarray
    images: ImageLayout | None
    sequences: list[Sequence]
    done: int
    snapshot_at: list[int]
    scores: tuple[PromptScores, ...]

    def chunk_end(self, budget: int) -> int:
        """Never among tokens that see one another."""
        end = min(len(self.tokens) - 1, self.done + budget, *self.snapshot_at)
        spans = self.images.spans if self.images else ()
        return next((max(span.start, self.done) for span in spans if end in span), end)


class Scheduler:
    def __init__(self, limits: Limits, step_cost: StepCost | None = None) -> None:
        """With a `step_cost`, drafts are verified only where they are expected to pay."""
        self.limits = limits
        self._step_cost = step_cost
        self.counters = Counters()
        self.weight_version = 0
        self.unfinished: dict[Sequence, None] = {}  # in order of arrival
        self._finished: list[Sequence] = []
        self._prefill: _Prefill | None
        self._steps_until_admission: int
        self._clear()

    def add(self, sequence: Sequence) -> None:
        if not self.unfinished:  # drafts shape the batches, so earlier calls would change this one's rounding
            self._forget_drafts()
        self.unfinished[sequence] = None
        self._enqueue(sequence)

    def next_batch(self) -> PrefillBatch | DecodeBatch | None:
        if self.limits.window or self.limits.blocks:
            self._slide()
        if self._steps_until_admission and (decode := self._next_decode()) is not None:
            self._steps_until_admission -= 1
            return decode
        prefill = self._next_prefill()
        has_admitted_all = 0 < prefill.token_count < self.limits.prefill_chunk_tokens and not self._prefill
        self._steps_until_admission = DECODE_STEPS_BETWEEN_ADMISSIONS if has_admitted_all else 0
        return prefill if prefill.chunks or prefill.block_copies else self._next_decode()

    def record(self, batch: DecodeBatch, results: DecodeResults) -> None:
        current = self._slots.holds(batch)
        positions = self._slots.last_recorded(batch.slots)
        counts, ended = self._slots.record(batch, results)
        if self._expert_log and results.experts is not None:
            rows, columns = np.nonzero(np.arange(results.places.shape[1]) < counts[:, None])
            inputs = positions[rows] + columns
            pages = batch.pages[rows, inputs // self.limits.page_size]
            self._expert_log.write(pages, inputs, results.experts[results.places[rows, columns]])
        if results.drafts is not None and current.any():
            self._draft_budget.observe(results.drafts, len(batch))
            self.counters.drafted_tokens += int(results.drafts.verified[current].sum())
            self.counters.accepted_tokens += int(np.maximum(counts - 1, 0).sum())
        for slot, reason in ended.items():
            self._finish(self._deallocate(slot, publish=reason != "error"), reason)

    def token_masks(self, batch: DecodeBatch) -> TokenMasks | None:
        return self._slots.token_masks(batch)

    def record_prefill(self, batch: PrefillBatch, experts: np.ndarray | None) -> None:
        if self._expert_log and experts is not None:
            self._expert_log.write_prefill(batch, experts)

    def drawn(self, sequence: Sequence, first: int) -> Drawn:
        tokens, logprobs = sequence.token_ids[first:], sequence.logprobs[first:]
        if sequence.slot is not None:
            skipped = max(0, first - len(sequence.token_ids))
            new_tokens, new_logprobs = (
                each[skipped:].tolist() for each in self._slots.recorded(sequence.slot)
            )
            tokens, logprobs = tokens + new_tokens, logprobs + new_logprobs
        return Drawn(tokens, logprobs, sequence.top_logprobs[first:], sequence.finish_reason)

    def take_finished(self) -> list[Sequence]:
        finished, self._finished = self._finished, []
        return finished

    def abort(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if sequence not in self.unfinished:
                continue
            if sequence.slot is not None:
                self._deallocate(sequence.slot)
            elif self._prefill and sequence in self._prefill.sequences:
                self._prefill.sequences.remove(sequence)
                if not self._prefill.sequences:
                    self._release(PREFILL_ROW)
                    self._prefill = None
            else:
                self._dequeue(sequence.content_keys().tobytes(), [sequence])
            self._finish(sequence, "abort")

    def forget_prefixes(self) -> None:
        self.space.forget_prefixes()

    def restart(self) -> None:
        """Forget all KV. Unfinished sequences keep their tokens, and are prefilled again.

        No batch may be awaiting `record`.
        """
        for slot in list(self._slots.sequences):
            self._free_slot(slot)
        self._clear()
        for sequence in self.unfinished:
            self._enqueue(sequence)

    def _clear(self) -> None:
        limits = self.limits
        self.space = space = CacheSpace(limits)
        self._pages = PageTable(space.pages, limits, None if limits.blocks else limits.window)
        self._blocks: PageTable | StateTable | None = None
        if limits.blocks and limits.blocks.hold_states:
            self._blocks = StateTable(space.blocks, limits)
        elif limits.blocks:
            self._blocks = PageTable(space.blocks, limits, limits.window)
        self._expert_log = None
        if limits.recorded_experts:
            self._expert_log = ExpertLog(space.last_page, limits.page_size, limits.recorded_experts)
        self._tables = [table for table in (self._pages, self._blocks) if table]
        self._slots = SlotTable(
            limits.max_batch_size, limits.max_model_len, limits.page_size, limits.draft_tokens
        )
        self._forget_drafts()
        # Keyed by content, which regroups the samples of a prompt that arrive as separate requests.
        self._waiting: OrderedDict[bytes, dict[Sequence, None]] = OrderedDict()
        self._prefill = None
        self._steps_until_admission = 0

    def _forget_drafts(self) -> None:
        self._draft_budget = DraftBudget(
            self.limits.draft_tokens, self.limits.verified_tokens, self._step_cost
        )
        self._resets_draft_table = True

    def _enqueue(self, sequence: Sequence, first: bool = False) -> None:
        key = sequence.content_keys().tobytes()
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
            end = prefill.chunk_end(budget)
            if end > prefill.done:
                budget -= end - prefill.done
                batch.chunks.append(self._take_chunk(prefill, end))
            elif end < len(prefill.tokens) - 1:  # its next image needs more than the budget's rest
                budget = 0
            self._prefill = prefill if end < len(prefill.tokens) - 1 else None
            if self._prefill is None:
                self._fork(prefill, batch)
        return batch

    def _take_chunk(self, prefill: _Prefill, end: int) -> PrefillChunk:
        keys, tokens = prefill.keys[:end], prefill.tokens[prefill.done : end]
        pages = self._pages.extend_prefill(keys)
        chunk = PrefillChunk(tokens, prefill.done, pages, scores=prefill.scores, images=prefill.images)
        if isinstance(self._blocks, PageTable):
            chunk = replace(chunk, window_pages=self._blocks.extend_prefill(keys))
        elif self._blocks:
            source, destination = self._blocks.advance_prefill(keys, end in prefill.snapshot_at)
            chunk = replace(chunk, state_source=source, state_destination=destination)
            prefill.snapshot_at = [edge for edge in prefill.snapshot_at if edge > end]
        self.counters.prefilled_tokens += end - prefill.done
        prefill.done = end
        return chunk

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
        first = next(iter(group))
        tokens, keys = first.all_tokens(), first.content_keys()
        asked = (each.prompt_scores for each in itertools.islice(group, count))
        scores = tuple({each: None for each in asked if each and not each.is_complete})
        # Scoring needs the hidden state of every token, which no cache has.
        cached, snapshot_at = self._reuse(keys[: 0 if scores else -1])

        def lacks_room(samples: int) -> bool:
            needs = (table.needed_to_admit(len(tokens) - 1, samples, running) for table in self._tables)
            return not self.space.make_room(*needs)

        if lacks_room(count):
            if running:
                self._release(PREFILL_ROW)
                return None
            count = bisect.bisect_left(range(1, count), True, key=lacks_room)
            if not count and self._blocks and cached:  # its cached pages may be spread over every block
                self._release(PREFILL_ROW)
                self._slide()
                self.forget_prefixes()
                return self._admit()

        sequences = list(group)[: max(1, count)]
        self._dequeue(key, sequences)
        self.counters.cached_tokens += cached
        return _Prefill(tokens, keys, first.images, sequences, cached, snapshot_at, scores)

    def _reuse(self, tokens: np.ndarray) -> tuple[int, list[int]]:
        """Takes hold of the longest cached prefix. Returns its length, and where to take new snapshots."""
        size = self.limits.page_size
        pages, is_usable = self._pages.find(tokens)
        if self._blocks:
            blocks, have_blocks = self._blocks.find(tokens[: len(pages) * size])
            is_usable &= have_blocks
        count = int(np.flatnonzero(is_usable)[-1])
        self._pages.begin_prefill(pages[:count])
        if self._blocks:
            self._blocks.begin_prefill(blocks[:count])
        # Where this prompt parts from an earlier one, and its own last page edge.
        edges = {len(pages), len(tokens) // size} if isinstance(self._blocks, StateTable) else set()
        return count * size, sorted(edge * size for edge in edges if edge > count)

    def _fork(self, prefill: _Prefill, batch: PrefillBatch) -> None:
        slots = [self._slots.assign(sequence, prefill.tokens) for sequence in prefill.sequences]
        batch.page_copies.extend(self._pages.fork(slots, prefill.done))
        if self._blocks:
            batch.block_copies.extend(self._blocks.fork(slots, prefill.done))

    def _slide(self) -> None:
        rows, positions = self._slots.positions()
        if self._prefill:
            rows, positions = np.append(rows, PREFILL_ROW), np.append(positions, self._prefill.done)
        for table in self._tables:
            table.slide(rows, positions)

    def _next_decode(self) -> DecodeBatch | None:
        slots = self._slots.runnable()
        budget = self._draft_budget.choose(len(slots), partial(self._slots.kv_tokens, slots))
        while True:
            reach = self._slots.reach(slots, budget)
            missing = [table.missing(slots, reach) for table in self._tables]
            if self.space.make_room(*map(len, missing)):
                break
            # Preempt the youngest, which has least to recompute. Keyed noise keeps its tokens the same.
            self._enqueue(self._deallocate(int(slots[-1])), first=True)
            self.counters.preemptions += 1
            slots = slots[:-1]
        if not len(slots):
            return None
        for table, growing in zip(self._tables, missing, strict=True):
            table.grow(growing)
        self.counters.decode_steps += 1
        resets_draft_table, self._resets_draft_table = self._resets_draft_table, False
        blocks = self._blocks.of_rows(slots) if self._blocks else None
        return self._slots.advance(slots, self._pages.of_rows(slots), blocks, budget, resets_draft_table)

    def _deallocate(self, slot: int, publish: bool = True) -> Sequence:
        sequence = self._free_slot(slot)
        if publish:
            for table in self._tables:
                table.publish(slot, sequence.content_keys()[:-1])
        self._release(slot)
        return sequence

    def _free_slot(self, slot: int) -> Sequence:
        has_drawn = len(self._slots.recorded(slot)[0]) > 0  # else its prefill may never have run
        sequence = self._slots.free(slot, self.weight_version)
        if self._expert_log and has_drawn:
            length = len(sequence.prompt) + len(sequence.token_ids) - 1
            sequence.experts = self._expert_log.extended(sequence.experts, self._pages.held_by(slot), length)
        return sequence

    def _release(self, row: int) -> None:
        for table in self._tables:
            table.release(row)

    def _finish(self, sequence: Sequence, reason: FinishReason) -> None:
        sequence.finish_reason, sequence.matcher = reason, None
        del self.unfinished[sequence]
        self._finished.append(sequence)
