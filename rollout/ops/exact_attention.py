"""Exact mode's attention, whose result for a token depends on its own sequence alone."""

from functools import partial

import numpy as np
import torch

from rollout.memory.device_memory import DeviceMemory
from rollout.ops.backend import Attend, AttentionShape, DecodeLimits, DecodeShape, Runs
from rollout.ops.batches import DecodeBatch, PrefillBatch
from rollout.ops.card import card_of
from rollout.ops.decode_shapes import ROWS_PER_GROUP, DecodeShapes, group_width
from rollout.ops.kernels import exact_decode
from rollout.ops.kernels.softmax_block import KEYS, SPLIT_KEYS
from rollout.ops.page_lists import compress
from rollout.ops.triton_attention import OWN_PROGRAMS, cut_keys, plan_causal_prefill, send_plan

FEW_TOKENS = 64


class ExactAttention:
    def __init__(self, shape: AttentionShape, memory: DeviceMemory, limits: DecodeLimits) -> None:
        self._page_size = shape.page_size
        self._width = group_width(shape)
        self._most_keys = limits.pages_per_row * shape.page_size
        self._depth = 1 + limits.draft_tokens
        self._shapes = DecodeShapes(shape, limits)
        self.graph_shapes = self._shapes.all
        self._busy = max(1, OWN_PROGRAMS * card_of(memory.device).multiprocessors // shape.kv_heads)
        size = max(sum(table.size for table in self._empty_tables(step)) for step in self.graph_shapes)
        size += limits.rows * limits.pages_per_row
        self._plan = memory.discarded("attention plan", [size], torch.int32)

    def plan_prefill(self, batch: PrefillBatch) -> Attend:
        return plan_causal_prefill(batch, self._plan.device, exact=True)

    def plan_decode(
        self, batch: DecodeBatch, shape: DecodeShape | None = None, runs: Runs | None = None
    ) -> tuple[DecodeShape, Attend]:
        shape, groups = self._shapes.choose(batch, shape)
        row_spans, prefix_spans, split_spans = tables = self._empty_tables(shape)
        ends = batch.reach + 1
        lists = compress(batch.pages, np.zeros_like(ends), ends, self._page_size, len(batch))
        first_pages, shared = lists.starts[:-1], np.zeros_like(ends)
        if groups is not None:
            # A group reads its leader's pages, for as many whole blocks of keys as the prompt has.
            shared = batch.prompt_pages * self._page_size // KEYS.value * KEYS.value * (groups.places >= 0)
            leaders, members = groups.leaders, groups.members(self._width)
            spans = first_pages[leaders], np.zeros_like(leaders), shared[leaders], members
            prefix_spans[: len(leaders)] = np.column_stack(spans)
        own = np.column_stack([first_pages, shared, ends, np.arange(len(batch))])
        if len(split_spans):
            split = SPLIT_KEYS.value
            cuts = cut_keys(shared, batch.positions + 1, ends, self._busy, fewest=split, step=split)
            spans = first_pages[cuts.runs], cuts.starts, cuts.ends, cuts.runs
            split_spans[: len(cuts.runs)] = np.column_stack(spans)
            row_spans[: len(batch)] = own
        else:
            longest_first = np.argsort((shared - ends) // KEYS.value, kind="stable")
            row_spans[: len(batch)] = own[longest_first]

        own_on_device, prefixes_on_device, splits_on_device, pages = send_plan(
            self._plan, tables, lists.pages
        )
        return shape, partial(
            exact_decode.attend,
            pages=pages,
            row_spans=own_on_device,
            prefix_spans=prefixes_on_device,
            split_spans=splits_on_device,
            runs=runs if shape.verifies else None,
            depth=self._depth if shape.verifies else 1,
            most_keys=self._most_keys,
        )

    def _empty_tables(self, shape: DecodeShape) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The spans of the rows, of their groups, and of their splits."""
        rows = self._shapes.rows(shape)
        groups = rows // ROWS_PER_GROUP if shape.grouped else 0
        splits = rows + self._busy if shape.tokens <= FEW_TOKENS and not shape.grouped else 0
        return (
            np.zeros((rows, exact_decode.SPAN_FIELDS + 1), np.int32),
            np.zeros((groups, exact_decode.SPAN_FIELDS + self._width), np.int32),
            np.zeros((splits, exact_decode.SPAN_FIELDS + 1), np.int32),
        )
