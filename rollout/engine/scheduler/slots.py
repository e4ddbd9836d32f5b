"""The running sequences, as columns of arrays, so that a decode step needs no loop over them."""

import itertools
from collections import Counter
from typing import TYPE_CHECKING

import numpy as np

from rollout.engine.scheduler.sequence import Sequence
from rollout.ops.batches import (
    SAMPLING_FIELDS,
    TOKEN_ON_DEVICE,
    DecodeBatch,
    DecodeResults,
    Drafting,
    NewSequences,
    TokenMasks,
)
from rollout.types import FinishReason

if TYPE_CHECKING:
    from rollout.engine.grammars import Matcher

FREE = 0


class SlotTable:
    """Scheduling runs one step ahead of results: `_positions` advances at launch, `_recorded` after.

    The running step may accept up to `_pending_drafts` tokens of a row, which its position does not count.
    """

    def __init__(self, size: int, max_length: int, page_size: int, draft_tokens: int) -> None:
        self.size = size
        self._draft_tokens = draft_tokens
        self.sequences: dict[int, Sequence] = {}
        self._page_size = page_size
        self._next_admission_id = itertools.count(FREE + 1)
        self._free_slots = list(reversed(range(size)))
        self._admission_ids = np.full(size, FREE, np.int64)
        self._positions = np.zeros(size, np.int32)
        self._pending_drafts = np.zeros(size, np.int32)
        self._end_positions = np.zeros(size, np.int32)
        self._prompt_keys = np.zeros(size, np.int32)
        self._first_tokens: dict[int, np.ndarray] = {}  # of the slots that have not run yet
        self._inputs = np.zeros(size, np.int32)
        self._sampling = np.zeros(size, SAMPLING_FIELDS)
        self._prompt_pages = np.zeros(size, np.int32)
        self._rotary_shifts = np.zeros(size, np.int32)
        self._recorded = np.zeros(size, np.int32)
        self._budgets = np.zeros(size, np.int32)
        self._tokens = np.zeros((size, max_length), np.int32)
        self._logprobs = np.zeros((size, max_length), np.float32)
        self._stop_tokens: Counter[int] = Counter()
        self._watches_text = np.zeros(size, bool)
        self._matchers: dict[int, Matcher] = {}

    def assign(self, sequence: Sequence, tokens: np.ndarray) -> int:
        """All but the last of `tokens` have been prefilled. Returns the slot."""
        slot, params = self._free_slots.pop(), sequence.params
        self._admission_ids[slot] = next(self._next_admission_id)
        self._recorded[slot] = self._pending_drafts[slot] = 0
        self._budgets[slot] = sequence.max_tokens - len(sequence.token_ids)
        self._positions[slot] = len(tokens) - 1
        self._end_positions[slot] = len(tokens) - 1 + self._budgets[slot]
        self._inputs[slot] = tokens[-1]
        self._first_tokens[slot], self._prompt_keys[slot] = tokens, sequence.prompt_key
        filters = params.top_p, params.min_p, params.top_k, params.filtered_logprobs, params.top_logprobs
        self._sampling[slot] = (sequence.key, params.temperature, *filters)
        self._prompt_pages[slot] = (len(sequence.prompt) - 1) // self._page_size
        self._rotary_shifts[slot] = sequence.images.shift if sequence.images else 0
        self._watches_text[slot] = sequence.hits_stop_text is not None
        self._stop_tokens.update(sequence.stop_tokens)
        if sequence.matcher:
            self._matchers[slot] = sequence.matcher
        self.sequences[slot], sequence.slot = sequence, slot
        return slot

    def free(self, slot: int, weight_version: int) -> Sequence:
        """The sequence, brought up to date. Tokens still on their way are dropped."""
        sequence, (tokens, logprobs) = self.sequences.pop(slot), self.recorded(slot)
        sequence.token_ids += tokens.tolist()
        sequence.logprobs += logprobs.tolist()
        sequence.weight_versions += [weight_version] * len(tokens)
        self._stop_tokens -= Counter(sequence.stop_tokens)
        self._admission_ids[slot], sequence.slot = FREE, None
        self._first_tokens.pop(slot, None)
        self._matchers.pop(slot, None)
        self._free_slots.append(slot)
        return sequence

    def recorded(self, slot: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens and log-probs that the sequence will get when it leaves."""
        return self._tokens[slot, : self._recorded[slot]], self._logprobs[slot, : self._recorded[slot]]

    def last_recorded(self, slots: np.ndarray) -> np.ndarray:
        """The position of each one's latest token that the host has seen."""
        return self._end_positions[slots] - self._budgets[slots] + self._recorded[slots]

    def runnable(self) -> np.ndarray:
        """Oldest first, which also keeps a group's rows together for the GPU's cache."""
        slots = np.flatnonzero((self._admission_ids != FREE) & (self._positions < self._end_positions))
        return slots[np.argsort(self._admission_ids[slots])]

    def kv_tokens(self, slots: np.ndarray) -> int:
        """About how many a step reads, counting each prompt once."""
        prompts = self._prompt_pages[slots] * self._page_size
        _, leaders = np.unique(self._prompt_keys[slots], return_index=True)
        return int((self._positions[slots] - prompts).sum() + prompts[leaders].sum())

    def positions(self) -> tuple[np.ndarray, np.ndarray]:
        """The occupied slots, and the least position that each may be at."""
        slots = np.flatnonzero(self._admission_ids != FREE)
        return slots, self._positions[slots]

    def reach(self, slots: np.ndarray, budget: int) -> np.ndarray:
        """The last position that each may write in a step with this budget of drafts."""
        furthest = self._positions[slots] + self._pending_drafts[slots] + self._depth(budget)
        return np.minimum(furthest, self._end_positions[slots] - 1)

    def advance(
        self,
        slots: np.ndarray,
        pages: np.ndarray,
        blocks: np.ndarray | None,
        budget: int,
        resets_draft_table: bool,
    ) -> DecodeBatch:
        batch = DecodeBatch(
            slots=slots,
            admission_ids=self._admission_ids[slots],
            tokens=self._inputs[slots],
            positions=self._positions[slots],
            pages=pages,
            prompt_pages=self._prompt_pages[slots],
            sampling=self._sampling[slots],
            drafting=self._drafting(slots, budget, resets_draft_table) if self._draft_tokens else None,
            blocks=blocks,
            has_grammars=bool(self._matchers),
            rotary_shifts=self._rotary_shifts[slots],
        )
        self._positions[slots] += 1
        self._pending_drafts[slots] += self._depth(budget)
        self._inputs[slots] = TOKEN_ON_DEVICE
        self._first_tokens.clear()
        return batch

    def holds(self, batch: DecodeBatch) -> np.ndarray:
        """For each row, whether its sequence is still in its slot."""
        return self._admission_ids[batch.slots] == batch.admission_ids

    def token_masks(self, batch: DecodeBatch) -> TokenMasks | None:
        """Every earlier step must have been recorded."""
        rows = np.flatnonzero(self.holds(batch) & self._have_grammars(batch.slots))
        # One by one, since llguidance's limits depend on the order, and tensor-parallel ranks must agree.
        bits = bytearray().join(self._matchers[slot].allowed_tokens() for slot in batch.slots[rows].tolist())
        return TokenMasks(rows, np.frombuffer(bits, np.uint8).reshape(len(rows), -1)) if bits else None

    def record(
        self, batch: DecodeBatch, results: DecodeResults
    ) -> tuple[np.ndarray, dict[int, FinishReason]]:
        """Store a step's results. Returns how many tokens each row kept, and the slots that have ended."""
        slots, current = batch.slots, self.holds(batch)
        counts, columns = results.counts * current, np.arange(results.tokens.shape[1])
        unsound = (columns < counts[:, None]) & ~np.isfinite(results.logprobs)
        for row, is_constrained in results.constrained.items():
            if counts[row] and not unsound[row, 0]:
                unsound[row, 0] = not self._follow_grammar(slots[row], results.tokens[row, 0], is_constrained)
        has_failed = unsound.any(1)
        counts = np.where(has_failed, unsound.argmax(1), counts)
        ended: dict[int, FinishReason] = dict.fromkeys(slots[has_failed].tolist(), "error")
        is_full = current & (self._recorded[slots] + counts == self._budgets[slots])
        ended.update(dict.fromkeys(slots[is_full].tolist(), "length"))

        may_stop = self._watches_text[slots, None] | np.isin(results.tokens, list(self._stop_tokens))
        for row, column in np.argwhere(may_stop & (columns < counts[:, None])).tolist():
            slot = int(slots[row])
            if column < counts[row] and self.sequences[slot].stops_at(int(results.tokens[row, column])):
                counts[row], ended[slot] = column + 1, "stop"

        rows, columns = np.nonzero(columns < counts[:, None])
        places = slots[rows], self._recorded[slots[rows]] + columns
        self._tokens[places] = results.tokens[rows, columns]
        self._logprobs[places] = results.logprobs[rows, columns]
        self._recorded[slots] += counts
        for row, likeliest in results.alternatives.items():
            if counts[row]:
                self.sequences[slots[row]].top_logprobs += likeliest[: counts[row]]
        if batch.drafting is not None:
            self._positions[slots[current]] += counts[current] - 1
            self._pending_drafts[slots[current]] -= self._depth(batch.drafting.budget)
        return counts, ended

    def _have_grammars(self, slots: np.ndarray) -> np.ndarray:
        return np.isin(slots, list(self._matchers))

    def _follow_grammar(self, slot: int, token: int, is_constrained: bool) -> bool:
        sequence = self.sequences[slot]
        goes_on = self._matchers[slot].advance(int(token))
        if goes_on and is_constrained:
            sequence.constrained_at.append(len(sequence.token_ids) + int(self._recorded[slot]))
        return goes_on

    def _depth(self, budget: int) -> int:
        return min(budget, self._draft_tokens)

    def _drafting(self, slots: np.ndarray, budget: int, resets_draft_table: bool) -> Drafting:
        new_sequences: dict[int, NewSequences] = {}
        for slot, tokens in self._first_tokens.items():  # the sequences of one prefill share one array
            group = new_sequences.setdefault(
                id(tokens), NewSequences([], tokens, int(self._prompt_keys[slot]))
            )
            group.slots.append(slot)
        ends = self._end_positions[slots]
        if self._matchers:  # with room for one token they get no drafts, which the device could not judge
            ends = np.where(self._have_grammars(slots), self._positions[slots] + 1, ends)
        return Drafting(
            budget=budget,
            verifies=budget > 0 or bool(self._pending_drafts[slots].any()),
            reach=self.reach(slots, budget),
            end_positions=ends,
            prompt_keys=self._prompt_keys[slots],
            new_sequences=list(new_sequences.values()),
            resets_draft_table=resets_draft_table,
        )
