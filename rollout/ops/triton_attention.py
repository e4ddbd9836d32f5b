"""Paged attention on our own kernels, which need no CUDA toolkit.

Decode cuts each row's keys into spans, enough to keep the GPU full. With group attention, a group of rows
also has spans of its shared prompt, which is then read once per step and not once per row.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from rollout.memory.device_memory import DeviceMemory
from rollout.ops.backend import (
    PLAIN_SCORING,
    Attend,
    AttentionShape,
    DecodeLimits,
    DecodeShape,
    Runs,
    stage,
    upload,
)
from rollout.ops.batches import DecodeBatch, PrefillBatch
from rollout.ops.card import card_of
from rollout.ops.decode_shapes import ROWS_PER_GROUP, DecodeShapes, PrefixGroups, group_width
from rollout.ops.kernels import causal, decode
from rollout.ops.page_lists import compress, running_total

KEY_STEP = 64  # a span's length is a multiple of this, so that only a row's last block is part-filled
FEWEST_OWN_KEYS, FEWEST_SHARED_KEYS = 128, 256
OWN_PROGRAMS, SHARED_PROGRAMS = 6, 2  # per multiprocessor, to keep it busy


class Cuts(NamedTuple):
    """Runs of keys, cut into spans."""

    counts: np.ndarray
    """For each run. The rest have an entry for each span, the longest first, to end sooner."""
    runs: np.ndarray
    numbers: np.ndarray
    starts: np.ndarray
    ends: np.ndarray


def cut_keys(
    starts: np.ndarray, known_ends: np.ndarray, ends: np.ndarray, busy: int, fewest: int, step: int = KEY_STEP
) -> Cuts:
    """Adds at most `busy` spans. Each starts before its run's known end, so that every query sees a key."""
    lengths = known_ends - starts
    longest = max(fewest, -(-int(lengths.sum()) // (busy * step)) * step)
    # A short rest joins the span before it: a program of its own would cost more than its keys.
    counts = np.maximum(1, -(-(lengths - longest // 8) // longest))
    runs = np.repeat(np.arange(len(counts)), counts)
    numbers = np.arange(len(runs)) - running_total(counts)[runs]
    firsts = starts[runs] + numbers * longest
    lasts = np.where(numbers + 1 == counts[runs], ends[runs], firsts + longest)
    order = np.argsort((firsts - lasts) // KEY_STEP, kind="stable")
    return Cuts(counts, runs[order], numbers[order], firsts[order], lasts[order])


def send_plan(buffer: torch.Tensor, tables: Sequence[np.ndarray], pages: np.ndarray) -> list[torch.Tensor]:
    """In one copy. The page lists come last, so where each table starts depends only on the step's shape."""
    plan = np.concatenate([*(table.ravel() for table in tables), pages])
    buffer[: len(plan)].copy_(stage(plan, buffer.device), non_blocking=True)
    *flat, pages_on_device = buffer.tensor_split(np.cumsum([table.size for table in tables]).tolist())
    return [*(part.view(table.shape) for part, table in zip(flat, tables, strict=True)), pages_on_device]


def plan_causal_prefill(
    batch: PrefillBatch, device: torch.device, exact: bool, window: int | None = None
) -> Attend:
    chunks = batch.chunks
    first_rows = running_total([len(chunk.tokens) for chunk in chunks])
    first_pages = running_total([len(chunk.pages) for chunk in chunks])
    runs = [
        causal.Run(first_rows[number], len(chunk.tokens), chunk.start, first_pages[number])
        for number, chunk in enumerate(chunks)
    ]
    tiles = upload(causal.query_tiles(runs), device)
    pages = upload(np.concatenate([chunk.pages for chunk in chunks]), device)
    return lambda query, kv, scoring=PLAIN_SCORING: causal.attend(
        query, kv, tiles, pages, exact=exact, window=window, scoring=scoring
    )[0]


class TritonAttention:
    def __init__(self, shape: AttentionShape, memory: DeviceMemory, limits: DecodeLimits) -> None:
        self._shape = shape
        self._width = group_width(shape)
        self._depth = 1 + limits.draft_tokens
        self._shapes = DecodeShapes(shape, limits)
        self.graph_shapes = self._shapes.all
        self._busy_own, self._busy_shared = (
            max(1, programs * card_of(memory.device).multiprocessors // shape.kv_heads)
            for programs in (OWN_PROGRAMS, SHARED_PROGRAMS)
        )
        size = sum(table.size for table in self._empty_tables(max(self.graph_shapes)))
        self._plan = memory.discarded(
            "attention spans", [size + limits.rows * limits.pages_per_row], torch.int32
        )

    def plan_prefill(self, batch: PrefillBatch) -> Attend:
        return plan_causal_prefill(batch, self._plan.device, exact=False, window=self._shape.window)

    def plan_decode(
        self, batch: DecodeBatch, shape: DecodeShape | None = None, runs: Runs | None = None
    ) -> tuple[DecodeShape, Attend]:
        shape, groups = self._shapes.choose(batch, shape)
        return shape, self._plan_step(batch, shape, groups, runs if shape.verifies else None)

    def _plan_step(
        self, batch: DecodeBatch, shape: DecodeShape, groups: PrefixGroups | None, runs: Runs | None
    ) -> Attend:
        tables = self._empty_tables(shape)
        pages = self._fill(batch, groups, *tables)
        part_ranges, own, shared, pages_on_device = send_plan(self._plan, tables, pages)
        shared_parts = len(part_ranges) + self._busy_shared * min(len(part_ranges), self._width)
        return partial(
            decode.attend,
            pages=pages_on_device,
            tables=[shared, own] if shape.grouped else [own],
            part_ranges=part_ranges,
            runs=runs,
            window=self._shape.window,
            depth=self._depth if shape.verifies else 1,
            most_parts=len(own) + shape.grouped * shared_parts,
        )

    def _empty_tables(self, shape: DecodeShape) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows' ranges of parts, their own spans, and the groups' spans."""
        rows = self._shapes.rows(shape)
        shared_spans = rows // ROWS_PER_GROUP + self._busy_shared if shape.grouped else 0
        return (
            np.zeros((rows, 2), np.int32),
            np.zeros((rows + self._busy_own, decode.SPAN_FIELDS + 1), np.int32),
            np.zeros((shared_spans, decode.SPAN_FIELDS + self._width), np.int32),
        )

    def _fill(
        self,
        batch: DecodeBatch,
        groups: PrefixGroups | None,
        part_ranges: np.ndarray,
        own_spans: np.ndarray,
        shared_spans: np.ndarray,
    ) -> np.ndarray:
        """Returns the page lists. A group's prompt is listed only for its leader."""
        size, ends = self._shape.page_size, batch.reach + 1
        shared_pages = batch.prompt_pages * (groups is not None and groups.places >= 0)
        starts = shared_pages * size
        if self._shape.window is not None:  # such layers have no groups
            starts = np.maximum(batch.positions + 1 - self._shape.window, 0)
        unlisted = starts // size
        if groups is not None:
            unlisted[groups.leaders] = 0
        lists = compress(batch.pages, unlisted, ends, size, len(batch))
        first_pages = lists.starts[:-1] - unlisted

        own = cut_keys(starts, batch.positions + 1, ends, self._busy_own, FEWEST_OWN_KEYS)
        columns = first_pages[own.runs], own.starts, own.ends, own.numbers, own.runs
        own_spans[: len(own.runs)] = np.column_stack(columns)
        part_counts = own.counts
        if groups is not None and len(groups.leaders):
            lengths = shared_pages[groups.leaders] * size
            shared = cut_keys(np.zeros_like(lengths), lengths, lengths, self._busy_shared, FEWEST_SHARED_KEYS)
            leaders, members = groups.leaders[shared.runs], groups.members(self._width)[shared.runs]
            columns = first_pages[leaders], shared.starts, shared.ends, shared.numbers, members
            shared_spans[: len(leaders)] = np.column_stack(columns)
            # A row's shared parts come first.
            shared_counts = np.where(groups.places >= 0, shared.counts[groups.places // self._width], 0)
            own_spans[: len(own.runs), 3] += shared_counts[own.runs]
            part_counts = part_counts + shared_counts
        part_ranges[: len(batch)] = np.column_stack([running_total(part_counts)[:-1], part_counts])
        return lists.pages
