"""A decode step's inputs, at fixed device addresses and filled by a single copy."""

import numpy as np
import torch

from rollout.batches import SCRATCH_PAGE, DecodeBatch
from rollout.memory.device_memory import DeviceMemory
from rollout.ops import noise
from rollout.ops.backend import SamplingRows, stage

FIELDS = ("tokens", "slots", "positions", "write_pages", *SamplingRows._fields)
FLOAT_FIELDS = ("temperature", "top_p", "min_p")


class DecodeInputs:
    def __init__(self, memory: DeviceMemory, max_rows: int, page_size: int) -> None:
        self._page_size = page_size
        self._spare_slot = max_rows
        width = -(-max_rows // 4) * 4  # keeps each field 16-byte aligned
        self._table = memory.discarded("decode inputs", [len(FIELDS), width], torch.int32)

    def write(self, batch: DecodeBatch) -> None:
        rows = len(batch)
        key_low, key_high = noise.step_keys(batch.sampling["key"], batch.positions)
        columns = {
            "tokens": batch.tokens,
            "slots": batch.slots,
            "positions": batch.positions,
            "write_pages": batch.pages[np.arange(rows), batch.positions // self._page_size],
            "key_low": key_low,
            "key_high": key_high,
        }
        # Padding rows decode token 0 greedily, into the scratch page and the spare slot.
        table = np.zeros(self._table.shape, np.int32)
        table[FIELDS.index("slots")] = self._spare_slot
        table[FIELDS.index("write_pages")] = SCRATCH_PAGE
        for index, name in enumerate(FIELDS):
            table[index, :rows] = columns[name] if name in columns else batch.sampling[name].view(np.int32)
        self._table.copy_(stage(table, self._table.device), non_blocking=True)

    def field(self, name: str, rows: int) -> torch.Tensor:
        values = self._table[FIELDS.index(name), :rows]
        return values.view(torch.float32) if name in FLOAT_FIELDS else values

    def sampling(self, rows: int) -> SamplingRows:
        return SamplingRows(*(self.field(name, rows) for name in SamplingRows._fields))
