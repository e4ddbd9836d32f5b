"""Group attention: a bundle of rows reads its shared prompt once per step, not once per row."""

import numpy as np
import torch

from rollout.batches import DecodeBatch
from rollout.memory.device_memory import DeviceMemory
from rollout.ops.backend import AttentionShape, stage
from rollout.ops.bundles import Bundles, split_work
from rollout.ops.decode_shapes import ROWS_PER_BUNDLE, bundle_width
from rollout.ops.kernels import spans

FEWEST_SPAN_TOKENS = 256
PROGRAMS_PER_MULTIPROCESSOR = 2


class GroupAttention:
    """The shared part of a decode step's attention."""

    def __init__(
        self,
        shape: AttentionShape,
        memory: DeviceMemory,
        max_rows: int,
        pages_per_row: int,
        multiprocessors: int,
    ) -> None:
        self._shape = shape
        self._width = bundle_width(shape)
        self._busy_spans = max(1, PROGRAMS_PER_MULTIPROCESSOR * multiprocessors // shape.kv_heads)
        # One buffer, so that one copy fills it: the seats, the spans, then the pages.
        self._sizes = [2 * max_rows, self._most_spans(max_rows) * (2 + self._width)]
        size = sum(self._sizes) + max_rows // ROWS_PER_BUNDLE * pages_per_row + 1
        self._plan = memory.discarded("group attention plan", [size], torch.int32)

    def plan(self, batch: DecodeBatch, bundles: Bundles) -> None:
        fewest_pages = FEWEST_SPAN_TOKENS // self._shape.page_size
        work = split_work(batch, bundles, self._width, self._busy_spans, fewest_pages)
        work.spans[:, :2] *= self._shape.page_size
        plan = np.concatenate([np.zeros(sum(self._sizes), np.int32), work.pages])
        plan[: work.seats.size] = work.seats.flat
        plan[self._sizes[0] : self._sizes[0] + work.spans.size] = work.spans.flat
        self._plan[: len(plan)].copy_(stage(plan, self._plan.device), non_blocking=True)

    def complete(
        self, query: torch.Tensor, kv: torch.Tensor, own: tuple[torch.Tensor, torch.Tensor]
    ) -> torch.Tensor:
        """Add the shared prompts to `own`, the output and log-sum-exp over each row's other pages."""
        seats, table, pages = self._plan.tensor_split([self._sizes[0], sum(self._sizes)])
        table = table.view(-1, 2 + self._width)[: self._most_spans(len(query))]
        spans.merge(own, spans.attend(query, kv, table, pages), seats, onto_results=True)
        return own[0]

    def _most_spans(self, rows: int) -> int:
        return rows // ROWS_PER_BUNDLE + self._busy_spans
