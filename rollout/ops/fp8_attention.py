"""Decode attention over an FP8 cache. FlashInfer's spends more time widening the values than reading them."""

import numpy as np
import torch

from rollout.memory.device_memory import DeviceMemory
from rollout.ops.backend import AttentionShape, stage
from rollout.ops.kernels import spans
from rollout.ops.page_lists import PageLists, running_total

FEWEST_SPAN_TOKENS = 256
PROGRAMS_PER_MULTIPROCESSOR = 4
SPAN_FIELDS = 3  # its first token, its end, and its row


class Fp8Decode:
    def __init__(
        self,
        shape: AttentionShape,
        memory: DeviceMemory,
        max_rows: int,
        pages_per_row: int,
        multiprocessors: int,
    ) -> None:
        self._page_size = shape.page_size
        self._busy_spans = max(1, PROGRAMS_PER_MULTIPROCESSOR * multiprocessors // shape.kv_heads)
        # One buffer, so that one copy fills it: the seats, the spans, then the pages.
        self._sizes = [2 * max_rows, (max_rows + self._busy_spans) * SPAN_FIELDS]
        size = sum(self._sizes) + max_rows * pages_per_row
        self._plan = memory.discarded("FP8 attention plan", [size], torch.int32)

    def plan(self, lists: PageLists) -> None:
        """Cuts long rows until the GPU is full. That adds at most `_busy_spans` spans."""
        size, lengths = self._page_size, np.diff(lists.starts)
        longest = max(FEWEST_SPAN_TOKENS // size, -(-len(lists.pages) // self._busy_spans))
        cuts = -(-lengths // longest)
        first_spans, row = running_total(cuts), np.repeat(np.arange(len(cuts)), cuts)
        edges = (np.arange(len(row)) - first_spans[row])[:, None] + [0, 1]
        edges = (lists.starts[row, None] + edges * lengths[row, None] // cuts[row, None]) * size
        edges[first_spans[1:] - 1, 1] -= size - lists.last_page_lengths

        plan = np.concatenate([np.zeros(sum(self._sizes), np.int32), lists.pages])
        plan[: 2 * len(cuts)] = np.column_stack([first_spans[:-1], cuts]).ravel()
        plan[self._sizes[0] :][: SPAN_FIELDS * len(row)] = np.column_stack([edges, row]).ravel()
        self._plan[: len(plan)].copy_(stage(plan, self._plan.device), non_blocking=True)

    def run(self, query: torch.Tensor, kv: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The output, and the base-2 log-sum-exp."""
        seats, table, pages = self._plan.tensor_split([self._sizes[0], sum(self._sizes)])
        table = table.view(-1, SPAN_FIELDS)[: len(query) + self._busy_spans]
        results = torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)
        spans.merge(results, spans.attend(query, kv, table, pages), seats, onto_results=False)
        return results
