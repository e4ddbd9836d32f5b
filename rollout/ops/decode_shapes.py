"""Chooses a decode step's number of tokens, and whether it uses group attention (cascade attention).

A prefix group is up to `width` rows with the same leading pages. Group attention reads those pages once
for the group, then each row's own pages, and merges the two.
"""

import bisect
from dataclasses import dataclass

import numpy as np

from rollout.ops.backend import AttentionShape, DecodeLimits, DecodeShape
from rollout.ops.batches import DecodeBatch, verifying_sizes

# The cost model, per layer, fitted on an H100. Plain attention rereads a shared prompt mostly from
# the L2 cache, so a saved byte is worth much less than a byte of memory traffic.
REREAD_BYTES_PER_SECOND = 15e12
EXTRA_LAUNCH_SECONDS = 9e-6
EXTRA_SECONDS_PER_ROW = 37e-9
VERIFYING_SECONDS_PER_PROGRAM = 30e-9  # a group must first find its rows' tokens
ROWS_PER_GROUP = 4  # a graph has room for one group per this many rows
FEWEST_ROWS = 8
# FlashInfer's share of the steps. With fewer rows the gaps between kernels count for more than their speed,
# and more rows tend to be short and to share prompts, which our kernels read faster.
FLASHINFER_ROWS = range(48, 193)
LONG_CHUNK = 1024  # a prefill of this many tokens fills an H100 with our kernel, which is then the faster
QUERIES_PER_GROUP = 64  # its rows times the query heads of one KV head


@dataclass(frozen=True)
class PrefixGroups:
    leaders: np.ndarray
    """For each group, one of its rows."""
    places: np.ndarray
    """For each row, group * width + its place in the group; -1 if it is in none."""
    saved_pages: int

    def members(self, width: int) -> np.ndarray:
        """Each group's rows, padded with -1."""
        members = np.full(len(self.leaders) * width, -1, np.int32)
        grouped = np.flatnonzero(self.places >= 0)
        members[self.places[grouped]] = grouped
        return members.reshape(-1, width)


def is_worth_grouping(saved_pages: int, page_bytes: int, rows: int, verifying_programs: int = 0) -> bool:
    saved_seconds = saved_pages * page_bytes / REREAD_BYTES_PER_SECOND
    extra_seconds = EXTRA_LAUNCH_SECONDS + rows * EXTRA_SECONDS_PER_ROW
    return saved_seconds > extra_seconds + verifying_programs * VERIFYING_SECONDS_PER_PROGRAM


def find_prefix_groups(batch: DecodeBatch, width: int, capacity: int) -> PrefixGroups:
    """The `capacity` groups that save the most. Other rows attend on their own."""
    rows = np.arange(len(batch))
    # A page holds one prefix, so rows with the same last prompt page agree on all before it.
    last_shared = batch.pages[rows, np.maximum(batch.prompt_pages - 1, 0)]
    prefix = np.where(batch.prompt_pages > 0, last_shared, -1 - rows)
    order = np.argsort(prefix, kind="stable")
    ordered = prefix[order]
    place = (rows - np.searchsorted(ordered, ordered)) % width
    group = np.cumsum(place == 0) - 1
    leaders = order[place == 0]
    saved = (np.bincount(group) - 1) * batch.prompt_pages[leaders]

    chosen = np.argsort(-saved, kind="stable")[:capacity]
    chosen = chosen[saved[chosen] > 0]
    number = np.full(len(leaders), -1)
    number[chosen] = np.arange(len(chosen))
    places = np.empty(len(batch), np.int32)
    places[order] = np.where(number[group] >= 0, number[group] * width + place, -1)
    return PrefixGroups(leaders[chosen], places, int(saved[chosen].sum()))


def group_width(shape: AttentionShape) -> int:
    return max(1, QUERIES_PER_GROUP * shape.kv_heads // shape.query_heads)


def prefix_groups_of(batch: DecodeBatch, shape: AttentionShape, rows: int) -> PrefixGroups:
    return find_prefix_groups(batch, group_width(shape), rows // ROWS_PER_GROUP)


class DecodeShapes:
    def __init__(self, shape: AttentionShape, limits: DecodeLimits) -> None:
        self._shape = shape
        self._limits = limits
        sizes = [1, 2, 4, 8, 16, 24, 32, 48, *range(64, 1024, 32), *range(1024, limits.rows, 64)]
        self.sizes = [size for size in sizes if size < limits.rows] + [limits.rows]
        self._verifying_sizes = verifying_sizes(limits.verified_tokens) if limits.draft_tokens else []
        self.all = [DecodeShape(size) for size in self.sizes]
        self.all += [DecodeShape(size, verifies=True) for size in self._verifying_sizes]
        self._may_group = limits.grouping and shape.window is None
        if self._may_group:
            self.all += [step._replace(grouped=True) for step in self.all if self.rows(step) >= FEWEST_ROWS]

    def rows(self, step: DecodeShape) -> int:
        return min(step.tokens, self._limits.rows)

    def choose(
        self, batch: DecodeBatch, given: DecodeShape | None
    ) -> tuple[DecodeShape, PrefixGroups | None]:
        if given is not None:
            return given, prefix_groups_of(batch, self._shape, self.rows(given)) if given.grouped else None
        sizes = self._verifying_sizes if batch.verifies else self.sizes
        step = DecodeShape(sizes[bisect.bisect_left(sizes, batch.most_tokens)], verifies=batch.verifies)
        groups = self._groups_if_faster(batch, self.rows(step)) if self._may_group else None
        return step._replace(grouped=groups is not None), groups

    def _groups_if_faster(self, batch: DecodeBatch, rows: int) -> PrefixGroups | None:
        page_bytes = self._shape.page_size * self._shape.bytes_per_token
        most_saved = int(batch.prompt_pages.sum())
        if rows < FEWEST_ROWS or not is_worth_grouping(most_saved, page_bytes, rows):
            return None
        groups = prefix_groups_of(batch, self._shape, rows)
        programs = len(groups.leaders) * self._shape.kv_heads if batch.verifies else 0
        return groups if is_worth_grouping(groups.saved_pages, page_bytes, rows, programs) else None
