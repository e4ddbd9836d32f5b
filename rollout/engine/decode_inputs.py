"""A decode step's inputs, with a column for each token, at fixed device addresses."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from rollout.engine.scheduler.limits import Limits
from rollout.memory.device_memory import DeviceMemory
from rollout.ops import noise
from rollout.ops.backend import INPUT_FIELDS, Runs, SamplingRows, stage, upload
from rollout.ops.batches import (
    SCRATCH_PAGE,
    TOKEN_ON_DEVICE,
    DecodeBatch,
    DecodeResults,
    DraftReport,
    NewSequences,
)
from rollout.ops.drafts import (
    CONTEXT,
    LEVELS,
    NO_SLOT,
    NO_TOKEN,
    ROW,
    ROW_FIELDS,
    SETTINGS,
    WINDOW_PAGES,
    Drafter,
    DraftState,
    width_of,
)

FLOAT_FIELDS = ("temperature", "top_p", "min_p")
ENTRIES_PER_KV_TOKEN, MOST_ENTRIES = 16, 2**22


class DecodeInputs:
    """With the buffer that the step's results leave by, in a single copy."""

    runs: Runs | None = None
    _last_tokens: torch.Tensor
    """By slot, the input of the next step."""

    def __init__(self, memory: DeviceMemory, most_tokens: int, page_size: int, report_size: int = 0) -> None:
        self._page_size = page_size
        self._width = -(-most_tokens // 4) * 4  # keeps each field 16-byte aligned
        self._table = memory.discarded("decode inputs", [len(INPUT_FIELDS), self._width], torch.int32)
        self.results = memory.discarded("decode results", [2 * self._width + report_size], torch.int32)

    def field(self, name: str, tokens: int) -> torch.Tensor:
        values = self._table[INPUT_FIELDS.index(name), :tokens]
        return values.view(torch.float32) if name in FLOAT_FIELDS else values

    def sampling(self, tokens: int) -> SamplingRows:
        return SamplingRows(*(self.field(name, tokens) for name in SamplingRows._fields))

    def draws(self, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Where the sampler writes its tokens and their log-probs."""
        return self.results[:tokens], self.results[self._width :][:tokens].view(torch.float32)

    def places_of(self, rows: torch.Tensor) -> torch.Tensor:
        """Where each row's first token is among the step's."""
        return rows

    def replace_draws(
        self, places: torch.Tensor, slots: torch.Tensor, tokens: torch.Tensor, logprobs: torch.Tensor
    ) -> None:
        """After a step, for rows that drew one token."""
        for results, values in zip(self.draws(self._width), (tokens, logprobs), strict=True):
            results[places] = values
        self._last_tokens[slots] = tokens

    def _draws_at(self, results: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return results[places], results[self._width + places].view(np.float32)


class PlainInputs(DecodeInputs):
    """One token for each row. The host knows all but the tokens of the step that is running."""

    def __init__(self, memory: DeviceMemory, max_rows: int, page_size: int) -> None:
        super().__init__(memory, max_rows, page_size)
        self._spare_slot = max_rows
        self._last_tokens = memory.discarded("last tokens", [max_rows + 1], torch.int32)

    def write(self, batch: DecodeBatch) -> None:
        rows = len(batch)
        key_low, key_high = noise.step_keys(batch.sampling["key"], batch.positions)
        columns = {
            "tokens": batch.tokens,
            "slots": batch.slots,
            "owners": np.arange(rows),
            "positions": batch.positions,
            "write_pages": batch.pages[np.arange(rows), batch.positions // self._page_size],
            "key_low": key_low,
            "key_high": key_high,
        }
        # Padding rows decode token 0 greedily, into the scratch page and the spare slot.
        table = np.zeros(self._table.shape, np.int32)
        table[INPUT_FIELDS.index("slots")] = self._spare_slot
        table[INPUT_FIELDS.index("write_pages")] = SCRATCH_PAGE
        for index, name in enumerate(INPUT_FIELDS):
            table[index, :rows] = columns[name] if name in columns else batch.sampling[name].view(np.int32)
        self._table.copy_(stage(table, self._table.device), non_blocking=True)

    @contextmanager
    def step(self, tokens: int) -> Iterator[torch.Tensor]:
        """The device's work before and after the model. Yields the token ids."""
        given, slots = self.field("tokens", tokens), self.field("slots", tokens)
        yield torch.where(given == TOKEN_ON_DEVICE, self._last_tokens.index_select(0, slots), given)
        self._last_tokens[slots] = self.draws(tokens)[0]

    def read(self, batch: DecodeBatch, results: np.ndarray) -> DecodeResults:
        places = np.arange(len(batch))[:, None]
        return DecodeResults(*self._draws_at(results, places), places, np.ones(len(batch), np.int32))


class DraftedInputs(DecodeInputs):
    """Under speculation, the device drafts, lays out and accepts the tokens without the host."""

    runs: Runs

    def __init__(self, drafter: Drafter, memory: DeviceMemory, limits: Limits) -> None:
        rows = limits.max_batch_size
        self._report_sizes = [LEVELS, 3 * rows, 2 * rows]
        super().__init__(memory, limits.verified_tokens, limits.page_size, sum(self._report_sizes))
        self._drafter = drafter
        self._draft_tokens = limits.draft_tokens
        entries = min(
            MOST_ENTRIES, 1 << (ENTRIES_PER_KV_TOKEN * limits.pages * limits.page_size).bit_length()
        )
        self._state = DraftState(
            memory.discarded("draft table", [entries], torch.int64),
            memory.discarded("recent tokens", [rows, CONTEXT], torch.int32),
            memory.discarded("sample positions", [rows], torch.int32),
        )
        self._last_tokens = self._state.recent[:, -1]
        self._rows = memory.discarded("decode rows", [rows, len(ROW_FIELDS)], torch.int32)
        self._offers, runs, outcomes = self.results[2 * self._width :].split(self._report_sizes)
        self.runs = Runs(runs.view(rows, 3), self.field("owners", self._width))
        self._outcomes = outcomes.view(rows, 2)

    def write(self, batch: DecodeBatch) -> None:
        drafting = batch.drafting
        assert drafting is not None
        if drafting.resets_draft_table:
            self._state.table.zero_()
        if drafting.new_sequences:
            self._add_sequences(drafting.new_sequences)

        records = np.zeros(len(self._rows), ROW)
        records["slot"], records["budget"] = NO_SLOT, drafting.budget
        own = records[: len(batch)]
        own["slot"], own["end_position"] = batch.slots, drafting.end_positions
        own["prompt_key"], own["first_page"] = drafting.prompt_keys, batch.positions // self._page_size
        for number in range(WINDOW_PAGES):
            columns = np.minimum(own["first_page"] + number, batch.pages.shape[1] - 1)
            own[f"page_{number}"] = batch.pages[np.arange(len(batch)), columns]
        own["key_low"], own["key_high"] = batch.sampling["key"].copy().view(np.int32).reshape(-1, 2).T
        for name in SETTINGS:
            own[name] = batch.sampling[name].view(np.int32)
        table = records.view(np.int32).reshape(self._rows.shape)
        self._rows.copy_(stage(table, self._rows.device), non_blocking=True)

    @contextmanager
    def step(self, tokens: int) -> Iterator[torch.Tensor]:
        """The device's work before and after the model. Yields the token ids."""
        drafter, state = self._drafter, self._state
        rows, runs, outcomes = (each[:tokens] for each in (self._rows, self.runs.table, self._outcomes))
        self._table.zero_()  # padding decodes token 0 greedily, into the scratch page
        drafts = drafter.propose(state, rows, self._draft_tokens, runs)
        drafter.allot(drafts, rows, runs, self._offers)
        drafter.lay_out(drafts, rows, runs, self._page_size, self._table)
        yield self.field("tokens", tokens)
        text = drafter.accept(state, drafts, rows, runs, self.draws(tokens)[0], outcomes)
        drafter.learn(state.table, text, rows[:, ROW_FIELDS.index("prompt_key")])

    def accepted_drafts(self, tokens: int) -> torch.Tensor:
        """For each row, after `step`. A right draft that the step did not run is left out."""
        return self._outcomes[:tokens, 0].minimum(self.runs.table[:tokens, 1] - 1).clamp_(min=0)

    def read(self, batch: DecodeBatch, results: np.ndarray) -> DecodeResults:
        offers, runs, outcomes = np.split(results[2 * self._width :], np.cumsum(self._report_sizes[:-1]))
        firsts, counts, _ = runs.reshape(-1, 3)[: len(batch)].T
        right, levels = outcomes.reshape(-1, 2)[: len(batch)].T
        kept = np.minimum(right + 1, counts)
        places = np.minimum(firsts[:, None] + np.arange(max(1, kept.max())), self._width - 1)
        report = DraftReport(counts - 1, int(right.sum()), levels.sum() / (LEVELS - 1), offers)
        return DecodeResults(*self._draws_at(results, places), places, kept, report)

    def places_of(self, rows: torch.Tensor) -> torch.Tensor:
        return self.runs.table[rows, 0].long()

    def _add_sequences(self, groups: list[NewSequences]) -> None:
        """Adds each group's text to the draft table once, and sets each slot's last tokens and position."""
        width, device = width_of(self._draft_tokens), self._rows.device
        lines, starts = [], []
        for group in groups:
            length = len(group.tokens)
            text = np.pad(group.tokens, (CONTEXT, -length % width), constant_values=NO_TOKEN)
            lines.append(sliding_window_view(text, CONTEXT + width)[::width])
            starts += [[slot, length - 1, *text[length : length + CONTEXT].tolist()] for slot in group.slots]
        keys = np.repeat([group.prompt_key for group in groups], [len(part) for part in lines])
        self._drafter.learn(
            self._state.table, upload(np.concatenate(lines), device), upload(keys.astype(np.int32), device)
        )
        table = upload(np.array(starts, np.int32), device)
        self._state.positions[table[:, 0]] = table[:, 1]
        self._state.recent[table[:, 0]] = table[:, 2:]
