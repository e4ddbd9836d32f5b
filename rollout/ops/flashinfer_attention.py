"""Paged attention on FlashInfer, with the state of its wrappers moved into engine buffers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import flashinfer
import numpy as np
import torch

from rollout.memory.device_memory import DeviceMemory
from rollout.ops import flashinfer_internals as internals
from rollout.ops.backend import Attend, AttentionShape, DecodeLimits, DecodeShape, Runs, stage
from rollout.ops.batches import SCRATCH_PAGE, DecodeBatch, PrefillBatch, PrefillChunk
from rollout.ops.card import card_of
from rollout.ops.decode_shapes import FLASHINFER_ROWS, LONG_CHUNK, PrefixGroups
from rollout.ops.page_lists import PageLists, compress, running_total
from rollout.ops.triton_attention import TritonAttention

PLAN_BYTES = 2 * 2**20


class FlashInferAttention(TritonAttention):
    """For full layers with plain scoring. Steps that our kernels run faster are left to them."""

    def __init__(self, shape: AttentionShape, memory: DeviceMemory, limits: DecodeLimits) -> None:
        super().__init__(shape, memory, limits)
        max_rows, pages_per_row = limits.rows, limits.pages_per_row
        self._device = memory.device
        self._card = card_of(memory.device)
        self._dimensions = shape.query_heads, shape.kv_heads, shape.head_dim, shape.page_size
        self._dtypes = {"q_data_type": shape.dtype, "kv_data_type": shape.kv_dtype}
        self._planned = torch.cuda.Event()
        heads_per_kv = shape.query_heads // shape.kv_heads
        # FlashInfer splits KV until there are two blocks per multiprocessor, each with 128 fp32 rows.
        partial_bytes = heads_per_kv * 2 * self._card.multiprocessors * 128 * (shape.head_dim + 1) * 4
        self._workspace = memory.discarded("attention workspace", [partial_bytes + 2**24], torch.uint8)

        # What a plan leaves on the device. Wrappers of every size share it, as one runs at a time.
        self._schedule = memory.discarded("attention plan", [PLAN_BYTES], torch.uint8)
        sizes = [max_rows + 1, max_rows, max_rows * pages_per_row]
        lists = memory.discarded("attention page lists", [sum(sizes)], torch.int32)
        self._starts, self._last_page_lengths, self._pages = lists.split(sizes)
        self._ramp = memory.rebuilt(
            "query index ramp", [max_rows + 1], torch.int32, lambda ramp: torch.arange(len(ramp), out=ramp)
        )
        self._prefill = flashinfer.BatchPrefillWithPagedKVCacheWrapper(self._workspace, backend="fa2")
        self._prefill.reset_workspace_buffer(self._workspace, self._schedule)
        # Ours is faster over an FP8 cache, and at head size 64.
        suits_decode = not shape.in_fp8 and shape.head_dim > 64
        sizes = [rows for rows in self._shapes.sizes if suits_decode and rows in FLASHINFER_ROWS]
        self._decode = {rows: self._decode_wrapper(rows) for rows in sizes}
        # Shared by the process, and held here so that the audit sees it.
        self._library_cache = internals.process_cache()
        memory.resident(self._flashinfers_own_tensors)

    def load_kernels(self) -> None:
        """The first plan compiles them, unless FlashInfer has them cached. Decode uses the same ones."""
        chunk = PrefillChunk(np.zeros(1, np.int32), 0, np.full(1, SCRATCH_PAGE, np.int32))
        self.plan_prefill(PrefillBatch([chunk], []))

    def plan_prefill(self, batch: PrefillBatch) -> Attend:
        chunks = batch.chunks
        if self._card.is_hopper and max(len(chunk.tokens) for chunk in chunks) >= LONG_CHUNK:
            return super().plan_prefill(batch)
        lists = PageLists(
            running_total([len(chunk.pages) for chunk in chunks]),
            np.concatenate([chunk.pages for chunk in chunks]),
            np.array([(chunk.end - 1) % self._shape.page_size + 1 for chunk in chunks], np.int32),
        )
        with self._planning():
            self._prefill.plan(
                stage(running_total([len(chunk.tokens) for chunk in chunks]), self._device),
                *self._staged(lists),
                *self._dimensions,
                causal=True,
                **self._dtypes,
            )
        return lambda query, kv, *_: self._prefill.run(query, kv.unbind())

    def _plan_step(
        self, batch: DecodeBatch, shape: DecodeShape, groups: PrefixGroups | None, runs: Runs | None
    ) -> Attend:
        wrapper = self._decode.get(shape.tokens)
        if wrapper is None or shape.grouped or shape.verifies:
            return super()._plan_step(batch, shape, groups, runs)
        lengths = batch.positions + 1
        lists = compress(batch.pages, np.zeros_like(lengths), lengths, self._shape.page_size, shape.tokens)
        with self._planning():
            wrapper.plan(*self._staged(lists), *self._dimensions, **self._dtypes)
        return lambda query, kv, *_: wrapper.run(query, kv.unbind())

    @contextmanager
    def _planning(self) -> Iterator[None]:
        # A wrapper stages its plan in one pinned buffer, which the last plan's copy may still be reading.
        self._planned.synchronize()
        yield
        self._planned.record()

    def _flashinfers_own_tensors(self) -> list[object]:
        tensors: list[object] = [*internals.alibi_slopes(self._library_cache)]
        for wrapper in self._decode.values():
            tensors += internals.decode_scratch(wrapper)
        return tensors + internals.prefill_scratch(self._prefill)

    def _staged(self, lists: PageLists) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        # Given page ids on the host, plan() would copy them with a wait for the running step.
        pages = self._pages[: len(lists.pages)].copy_(stage(lists.pages, self._device), non_blocking=True)
        return stage(lists.starts, self._device), pages, stage(lists.last_page_lengths, self._device)

    def _decode_wrapper(self, rows: int) -> Any:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            self._workspace,
            use_cuda_graph=True,
            use_tensor_cores=True,
            paged_kv_indptr_buffer=self._starts[: rows + 1],
            paged_kv_indices_buffer=self._pages,
            paged_kv_last_page_len_buffer=self._last_page_lengths[:rows],
            backend="fa2",
        )
        wrapper.reset_workspace_buffer(self._workspace, self._schedule)
        internals.replace_query_ramp(wrapper, self._ramp[: rows + 1])
        return wrapper
