"""Paged attention on FlashInfer, with the state of its wrappers moved into engine buffers."""

import bisect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import flashinfer
import numpy as np
import torch

from rollout.batches import DecodeBatch, PrefillBatch
from rollout.memory.device_memory import DeviceMemory
from rollout.ops.backend import Attend, AttentionShape, DecodeShape, stage
from rollout.ops.bundles import Bundles, find_bundles, is_worth_grouping
from rollout.ops.kernels.merge import merge_shared
from rollout.ops.page_lists import PageLists, compress, running_total

PLAN_BYTES = 2 * 2**20
ROWS_PER_BUNDLE = 4  # a graph has room for one bundle per this many rows
FEWEST_GROUPED_ROWS = 8


def graph_sizes(max_rows: int) -> list[int]:
    sizes = [1, 2, 4, 8, 16, 24, 32, 48, *range(64, 256, 32), *range(256, max_rows, 64)]
    return [size for size in sizes if size < max_rows] + [max_rows]


class PlanBuffers:
    """What a plan leaves on the device. Wrappers of every size share one set, as one runs at a time."""

    def __init__(self, memory: DeviceMemory, name: str, rows: int, pages_per_row: int) -> None:
        self.schedule = memory.discarded(f"{name} plan", [PLAN_BYTES], torch.uint8)
        sizes = [rows + 1, rows + 1, rows, rows * pages_per_row]
        lists = memory.discarded(f"{name} page lists", [sum(sizes)], torch.int32)
        self.query_starts, self.starts, self.last_page_lengths, self.pages = lists.split(sizes)

    def arguments(self, lists: PageLists) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        device = self.pages.device
        # Given page ids on the host, plan() would copy them with a wait for the running step.
        pages = self.pages[: len(lists.pages)].copy_(stage(lists.pages, device), non_blocking=True)
        return stage(lists.starts, device), pages, stage(lists.last_page_lengths, device)


class FlashInferAttention:
    def __init__(
        self, shape: AttentionShape, memory: DeviceMemory, max_rows: int, pages_per_row: int, grouping: bool
    ) -> None:
        self._shape = shape
        self._device = memory.device
        self._dimensions = shape.query_heads, shape.kv_heads, shape.head_dim, shape.page_size
        self._planned = torch.cuda.Event()
        self._sizes = graph_sizes(max_rows)
        heads_per_kv = shape.query_heads // shape.kv_heads
        # FlashInfer splits KV until there are two blocks per multiprocessor, each with 128 fp32 rows.
        self._most_blocks = 2 * torch.cuda.get_device_properties(self._device).multi_processor_count
        partial_bytes = heads_per_kv * self._most_blocks * 128 * (shape.head_dim + 1) * 4
        self._workspace = memory.discarded("attention workspace", [partial_bytes + 2**24], torch.uint8)

        self._own = PlanBuffers(memory, "attention", max_rows, pages_per_row)
        self._ramp = memory.rebuilt(
            "query index ramp", [max_rows + 1], torch.int32, lambda ramp: torch.arange(len(ramp), out=ramp)
        )
        self._prefill = flashinfer.BatchPrefillWithPagedKVCacheWrapper(self._workspace, backend="fa2")
        self._prefill.reset_workspace_buffer(self._workspace, self._own.schedule)
        self._decode = {rows: self._decode_wrapper(rows) for rows in self._sizes}

        self._width = max(1, min(16, 64 // heads_per_kv))  # a bundle's queries fit one 64-row tile
        most_bundles = max(1, max_rows // ROWS_PER_BUNDLE)
        self._shared = PlanBuffers(memory, "shared prompt", most_bundles, pages_per_row)
        self._seats = memory.discarded("bundle seats", [max_rows], torch.int32)
        self._seated_rows = memory.discarded("bundle rows", [most_bundles * self._width], torch.int32)
        grouped_sizes = [rows for rows in self._sizes if grouping and rows >= FEWEST_GROUPED_ROWS]
        self._bundled = {rows: self._bundle_wrapper(rows // ROWS_PER_BUNDLE) for rows in grouped_sizes}
        self.graph_shapes = [DecodeShape(rows) for rows in self._decode]
        self.graph_shapes += [DecodeShape(rows, grouped=True) for rows in self._bundled]

    def plan_prefill(self, batch: PrefillBatch) -> Attend:
        chunks = batch.chunks
        lists = PageLists(
            running_total([len(chunk.pages) for chunk in chunks]),
            np.concatenate([chunk.pages for chunk in chunks]),
            np.array([(chunk.end - 1) % self._shape.page_size + 1 for chunk in chunks], np.int32),
        )
        with self._planning():
            self._prefill.plan(
                stage(running_total([len(chunk.tokens) for chunk in chunks]), self._device),
                *self._own.arguments(lists),
                *self._dimensions,
                causal=True,
                q_data_type=self._shape.dtype,
            )
        return lambda query, kv: self._prefill.run(query, kv.unbind())

    def plan_decode(self, batch: DecodeBatch, shape: DecodeShape | None = None) -> tuple[DecodeShape, Attend]:
        rows = shape.rows if shape else self._sizes[bisect.bisect_left(self._sizes, len(batch))]
        if shape is None:
            bundles = self._bundles_worth_using(batch, rows)
        else:
            bundles = find_bundles(batch, self._width, rows // ROWS_PER_BUNDLE) if shape.grouped else None
        skipped = batch.prompt_pages * (bundles is not None and bundles.seats >= 0)
        lists = compress(batch.pages, skipped, batch.positions + 1, self._shape.page_size, rows)
        with self._planning():
            wrapper = self._decode[rows]
            wrapper.plan(*self._own.arguments(lists), *self._dimensions, q_data_type=self._shape.dtype)
            if bundles is None:
                return DecodeShape(rows), lambda query, kv: wrapper.run(query, kv.unbind())
            self._plan_bundles(batch, bundles, rows)
            return DecodeShape(rows, grouped=True), partial(self._attend_grouped, rows)

    @contextmanager
    def _planning(self) -> Iterator[None]:
        # A wrapper stages its plan in one pinned buffer, which the last plan's copy may still be reading.
        self._planned.synchronize()
        yield
        self._planned.record()

    def _bundles_worth_using(self, batch: DecodeBatch, rows: int) -> Bundles | None:
        page_bytes = self._shape.page_size * self._shape.bytes_per_token
        most_saved = int(batch.prompt_pages.sum())
        if rows not in self._bundled or not is_worth_grouping(most_saved, page_bytes, rows):
            return None
        bundles = find_bundles(batch, self._width, rows // ROWS_PER_BUNDLE)
        return bundles if is_worth_grouping(bundles.saved_pages, page_bytes, rows) else None

    def _plan_bundles(self, batch: DecodeBatch, bundles: Bundles, rows: int) -> None:
        count, page_size = rows // ROWS_PER_BUNDLE, self._shape.page_size
        lengths = batch.prompt_pages[bundles.leaders] * page_size
        lists = compress(batch.pages[bundles.leaders], np.zeros_like(lengths), lengths, page_size, count)
        seats = np.full(rows, -1, np.int32)
        seats[: len(batch)] = bundles.seats
        seated_rows = np.zeros(count * self._width, np.int32)
        seated_rows[seats[seats >= 0]] = np.flatnonzero(seats >= 0)
        self._seats[:rows].copy_(stage(seats, self._device), non_blocking=True)
        self._seated_rows[: len(seated_rows)].copy_(stage(seated_rows, self._device), non_blocking=True)
        self._bundled[rows].plan(
            stage(np.arange(count + 1, dtype=np.int32) * self._width, self._device),
            *self._shared.arguments(lists),
            *self._dimensions,
            causal=False,
            q_data_type=self._shape.dtype,
            uniform_q_len=self._width,
            # With this many bundles FlashInfer never splits KV, yet would still launch its merge.
            disable_split_kv=count * self._shape.kv_heads > self._most_blocks,
        )

    def _attend_grouped(self, rows: int, query: torch.Tensor, kv: torch.Tensor) -> torch.Tensor:
        seated = query.index_select(0, self._seated_rows[: rows // ROWS_PER_BUNDLE * self._width])
        shared = self._bundled[rows].run(seated, kv.unbind(), return_lse=True)
        own = self._decode[rows].run(query, kv.unbind(), return_lse=True)
        return merge_shared(own, shared, self._seats)

    def _decode_wrapper(self, rows: int) -> Any:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            self._workspace,
            use_cuda_graph=True,
            use_tensor_cores=True,
            paged_kv_indptr_buffer=self._own.starts[: rows + 1],
            paged_kv_indices_buffer=self._own.pages,
            paged_kv_last_page_len_buffer=self._own.last_page_lengths[:rows],
            backend="fa2",
        )
        wrapper.reset_workspace_buffer(self._workspace, self._own.schedule)
        # The wrapper fills its own ramp once and no plan rewrites it, so it needs a wake policy.
        wrapper._qo_indptr_buf = self._ramp[: rows + 1]
        return wrapper

    def _bundle_wrapper(self, bundles: int) -> Any:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            self._workspace,
            use_cuda_graph=True,
            qo_indptr_buf=self._shared.query_starts[: bundles + 1],
            paged_kv_indptr_buf=self._shared.starts[: bundles + 1],
            paged_kv_indices_buf=self._shared.pages,
            paged_kv_last_page_len_buf=self._shared.last_page_lengths[:bundles],
            backend="fa2",
        )
        wrapper.reset_workspace_buffer(self._workspace, self._shared.schedule)
        return wrapper
