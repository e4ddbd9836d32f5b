"""A decode step's inputs, with a column for each token, at fixed device addresses."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from rollout.memory.device_memory import DeviceMemory
from rollout.ops import noise
from rollout.ops.backend import INPUT_FIELDS, Runs, SamplingRows, stage
from rollout.ops.batches import SCRATCH_PAGE, TOKEN_ON_DEVICE, DecodeBatch, DecodeResults

FLOAT_FIELDS = ("temperature", "top_p", "min_p")


class DecodeInputs:
    """With the buffer that the step's results leave by, in a single copy."""

    runs: Runs | None = None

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
