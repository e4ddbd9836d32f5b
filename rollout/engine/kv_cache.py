"""The cache on the device, and each layer's view of it during a step."""

from dataclasses import replace

import numpy as np
import torch

from rollout.engine.cache_layout import CacheLayout
from rollout.engine.decode_inputs import DecodeInputs
from rollout.engine.scheduler.limits import Limits
from rollout.images.layout import Span
from rollout.memory.device_memory import DeviceMemory
from rollout.models.interface import LayerCache, Step
from rollout.ops.backend import Attend, DecodeShape, Recur, Runs, stage, upload
from rollout.ops.batches import SCRATCH_PAGE, DecodeBatch, PrefillBatch
from rollout.ops.drafts import WINDOW_PAGES
from rollout.ops.recurrent import RecurrentState, Verification
from rollout.ops.reference import ReferenceAttention
from rollout.ops.selection import Backend

BYTES_PER_COPY = 2**27  # bounds the temporary that copying pages needs


class KvCache:
    def __init__(self, layout: CacheLayout, limits: Limits, memory: DeviceMemory, backend: Backend) -> None:
        self._layout, self._ops, self._attentions = layout, backend.ops, backend.attentions
        self._device, self._page_size = memory.device, limits.page_size
        shape, layers = layout.shape, len(layout.kinds[0].layers)
        page = shape.page_size, shape.kv_heads, shape.head_dim
        self._states = None
        # Each of `_by_kind` is [pages, layers, 2, *page].
        if limits.blocks is None:
            kv = memory.discarded("KV cache", [layers, 2, limits.pages + 1, *page], shape.kv_dtype)
            self._by_kind = [kv.movedim(2, 0)]
            return
        # A page's layers lie together here, so that a block is one run of bytes, whatever it holds.
        size = [limits.blocks.count + 1, limits.blocks.pages_each * layers, 2, *page]
        blocks = memory.discarded("KV cache", size, shape.kv_dtype)
        self._blocks = blocks.flatten(1).view(torch.uint8)
        self._by_kind = [blocks.view(-1, layers, 2, *page)]
        self._by_kind += [blocks[:, : len(kind.layers)] for kind in layout.kinds[1:]]
        if layout.recurrent:
            self._states = RecurrentState(layout.recurrent, self._blocks, backend.ops)
        # For each row, the number of its first page that a step may write, and the blocks from there on.
        self._row_blocks = memory.discarded(
            "decode blocks", [limits.max_batch_size, 1 + WINDOW_PAGES], torch.int32
        )

    def prefill_step(self, batch: PrefillBatch, spans: list[Span]) -> Step:
        batches = [batch]
        if len(self._attentions) > 1:
            chunks = [replace(chunk, pages=chunk.window_pages) for chunk in batch.chunks]  # type: ignore[arg-type]
            batches.append(replace(batch, chunks=chunks))
        positions = [np.arange(chunk.start, chunk.end, dtype=np.int32) for chunk in batch.chunks]
        write_pages, attends = [], []
        for attention, shape, of_kind in zip(self._attentions, self._layout.shapes, batches, strict=True):
            pages = [
                chunk.pages[run // self._page_size]
                for chunk, run in zip(of_kind.chunks, positions, strict=True)
            ]
            write_pages.append(upload(np.concatenate(pages), self._device))
            attends.append(attention.plan_prefill(of_kind))
            if spans:
                attends[-1] = ReferenceAttention(shape, self._device).plan_spans(of_kind, spans, attends[-1])
        recur = self._states.plan_prefill(batch) if self._states else None
        caches = self._caches(write_pages, attends)
        return Step(self._ops, upload(np.concatenate(positions), self._device), caches, recur)

    def copy(self, batch: PrefillBatch) -> None:
        _copy_rows(self._by_kind[0], batch.page_copies)
        if batch.block_copies:
            _copy_rows(self._blocks, batch.block_copies)

    def plan_decode(
        self, batch: DecodeBatch, shape: DecodeShape | None, runs: Runs | None
    ) -> tuple[DecodeShape, list[Attend]]:
        shape, attend = self._attentions[0].plan_decode(batch, shape, runs)
        attends = [attend]
        if self._layout.pages_per_block:
            assert batch.blocks is not None
            self._send_blocks(batch.blocks, batch.positions // self._page_size)
            for attention in self._attentions[1:]:
                sliding = replace(batch, pages=batch.blocks)
                attends.append(attention.plan_decode(sliding, shape._replace(grouped=False), runs)[1])
        return shape, attends

    def decode_step(self, inputs: DecodeInputs, shape: DecodeShape, attends: list[Attend]) -> Step:
        """Reads only fixed buffers, once the device has filled in `inputs`."""
        tokens = shape.tokens
        positions, pages = inputs.field("positions", tokens), inputs.field("write_pages", tokens)
        write_pages = [pages]
        recur: Recur | None = None
        if self._states and inputs.runs and shape.verifies:
            recur = Verification(self._states, self._row_blocks[:tokens, 1], inputs.runs.table[:tokens])
        elif self._layout.pages_per_block:
            rows = self._row_blocks[inputs.field("owners", tokens)]
            columns = (positions // self._page_size - rows[:, 0]).clamp_(0, WINDOW_PAGES - 1)
            blocks = rows[:, 1:].gather(1, columns[:, None].long())[:, 0]
            blocks.masked_fill_(pages == SCRATCH_PAGE, SCRATCH_PAGE)  # for padding
            if self._states:
                recur = self._states.plan_decode(blocks, positions)
            else:
                write_pages.append(blocks)
        return Step(self._ops, positions, self._caches(write_pages, attends), recur)

    def _send_blocks(self, blocks: np.ndarray, first_pages: np.ndarray) -> None:
        """A row's only block, its state, stands in every column."""
        columns = np.minimum(first_pages[:, None] + np.arange(WINDOW_PAGES), blocks.shape[1] - 1)
        table = np.column_stack([first_pages, np.take_along_axis(blocks, columns, axis=1)]).astype(np.int32)
        self._row_blocks[: len(table)].copy_(stage(table, self._device), non_blocking=True)

    def _caches(self, write_pages: list[torch.Tensor], attends: list[Attend]) -> list[LayerCache]:
        caches = {}
        for kind, kv, pages, attend in zip(
            self._layout.kinds, self._by_kind, write_pages, attends, strict=True
        ):
            for layer, own in zip(kind.layers, kv.movedim(0, 2), strict=True):
                caches[layer] = LayerCache(own, pages, attend)
        return [caches[layer] for layer in range(len(caches))]


def _copy_rows(rows: torch.Tensor, copies: list[tuple[int, int]]) -> None:
    at_once = max(1, BYTES_PER_COPY // rows[0].nbytes)
    for first in range(0, len(copies), at_once):
        sources, destinations = upload(np.array(copies[first : first + at_once]), rows.device).T
        rows[destinations] = rows[sources]
