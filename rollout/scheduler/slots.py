"""The running sequences, as columns of arrays, so that a decode step needs no loop over them."""

import itertools
from collections import Counter

import numpy as np

from rollout.batches import SAMPLING_FIELDS, TOKEN_ON_DEVICE, DecodeBatch
from rollout.scheduler.sequence import Sequence
from rollout.types import Alternatives, FinishReason

VACANT = 0


class SlotTable:
    """Scheduling runs one step ahead of results: `positions` advances at launch, `_recorded` after."""

    def __init__(self, size: int, max_length: int, page_size: int) -> None:
        self.size = size
        self.sequences: dict[int, Sequence] = {}
        self._page_size = page_size
        self._new_ticket = itertools.count(VACANT + 1)
        self._vacant = list(reversed(range(size)))
        self._tickets = np.full(size, VACANT, np.int64)
        self._positions = np.zeros(size, np.int32)
        self._end_positions = np.zeros(size, np.int32)
        self._inputs = np.zeros(size, np.int32)
        self._sampling = np.zeros(size, SAMPLING_FIELDS)
        self._pages = np.zeros((size, -(-max_length // page_size)), np.int32)
        self._page_counts = np.zeros(size, np.int32)
        self._prompt_pages = np.zeros(size, np.int32)
        self._recorded = np.zeros(size, np.int32)
        self._budgets = np.zeros(size, np.int32)
        self._tokens = np.zeros((size, max_length), np.int32)
        self._logprobs = np.zeros((size, max_length), np.float32)
        self._stop_tokens: Counter[int] = Counter()
        self._watches_text = np.zeros(size, bool)

    @property
    def next_vacant(self) -> int:
        return self._vacant[-1]

    def seat(self, sequence: Sequence, tokens: np.ndarray, pages: np.ndarray) -> int:
        """`pages` holds the KV of all but the last of `tokens`. Returns the slot."""
        slot, params = self._vacant.pop(), sequence.params
        self._tickets[slot] = next(self._new_ticket)
        self._recorded[slot] = 0
        self._budgets[slot] = sequence.max_tokens - len(sequence.token_ids)
        self._positions[slot] = len(tokens) - 1
        self._end_positions[slot] = len(tokens) - 1 + self._budgets[slot]
        self._inputs[slot] = tokens[-1]
        filters = params.top_p, params.min_p, params.top_k, params.filtered_logprobs, params.top_logprobs
        self._sampling[slot] = (sequence.key, params.temperature, *filters)
        self._pages[slot, : len(pages)] = pages
        self._page_counts[slot] = len(pages)
        self._prompt_pages[slot] = (len(sequence.prompt) - 1) // self._page_size
        self._watches_text[slot] = sequence.hits_stop_text is not None
        self._stop_tokens.update(sequence.stop_tokens)
        self.sequences[slot], sequence.slot = sequence, slot
        return slot

    def vacate(self, slot: int, weight_version: int) -> tuple[Sequence, np.ndarray]:
        """The sequence, brought up to date, and its pages. A token still on its way is dropped."""
        sequence, (tokens, logprobs) = self.sequences.pop(slot), self.recorded(slot)
        sequence.token_ids += tokens.tolist()
        sequence.logprobs += logprobs.tolist()
        sequence.weight_versions += [weight_version] * len(tokens)
        self._stop_tokens -= Counter(sequence.stop_tokens)
        self._tickets[slot], sequence.slot = VACANT, None
        self._vacant.append(slot)
        return sequence, self._pages[slot, : self._page_counts[slot]].copy()

    def recorded(self, slot: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens and log-probs that the sequence will get when it leaves."""
        return self._tokens[slot, : self._recorded[slot]], self._logprobs[slot, : self._recorded[slot]]

    def runnable(self) -> np.ndarray:
        """Oldest first, which also keeps a group's rows together for the GPU's cache."""
        slots = np.flatnonzero((self._tickets != VACANT) & (self._positions < self._end_positions))
        return slots[np.argsort(self._tickets[slots])]

    def needing_a_page(self, slots: np.ndarray) -> np.ndarray:
        return slots[self._positions[slots] >= self._page_counts[slots] * self._page_size]

    def append_pages(self, slots: np.ndarray, pages: np.ndarray) -> None:
        self._pages[slots, self._page_counts[slots]] = pages
        self._page_counts[slots] += 1

    def advance(self, slots: np.ndarray) -> DecodeBatch:
        batch = DecodeBatch(
            slots=slots,
            tickets=self._tickets[slots],
            tokens=self._inputs[slots],
            positions=self._positions[slots],
            pages=self._pages[slots, : self._page_counts[slots].max()],
            prompt_pages=self._prompt_pages[slots],
            sampling=self._sampling[slots],
        )
        self._positions[slots] += 1
        self._inputs[slots] = TOKEN_ON_DEVICE
        return batch

    def record(
        self,
        batch: DecodeBatch,
        tokens: np.ndarray,
        logprobs: np.ndarray,
        alternatives: dict[int, Alternatives],
    ) -> dict[int, FinishReason]:
        """Store a step's results, and say which slots have ended."""
        current = self._tickets[batch.slots] == batch.tickets
        sound = np.isfinite(logprobs)
        ended: dict[int, FinishReason] = dict.fromkeys(batch.slots[current & ~sound].tolist(), "error")
        kept = current & sound
        for row, likeliest in alternatives.items():
            if kept[row]:
                self.sequences[batch.slots[row]].top_logprobs.append(likeliest)
        slots, tokens = batch.slots[kept], tokens[kept]
        columns = self._recorded[slots]
        self._tokens[slots, columns] = tokens
        self._logprobs[slots, columns] = logprobs[kept]
        self._recorded[slots] += 1

        ended.update(dict.fromkeys(slots[columns + 1 == self._budgets[slots]].tolist(), "length"))
        may_stop = self._watches_text[slots] | np.isin(tokens, list(self._stop_tokens))
        for slot, token in zip(slots[may_stop].tolist(), tokens[may_stop].tolist(), strict=True):
            sequence = self.sequences[slot]
            if token in sequence.stop_tokens or (sequence.hits_stop_text and sequence.hits_stop_text(token)):
                ended[slot] = "stop"
        return ended
