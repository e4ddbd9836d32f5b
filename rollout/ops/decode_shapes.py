"""Chooses a decode step's number of rows, and whether its rows read shared prompts in bundles."""

import bisect

from rollout.batches import DecodeBatch
from rollout.ops.backend import AttentionShape, DecodeShape
from rollout.ops.bundles import Bundles, find_bundles, is_worth_grouping

ROWS_PER_BUNDLE = 4  # a graph has room for one bundle per this many rows
FEWEST_ROWS = 8
QUERIES_PER_BUNDLE = 64  # its rows times the query heads of one KV head


def bundle_width(shape: AttentionShape) -> int:
    return max(1, QUERIES_PER_BUNDLE * shape.kv_heads // shape.query_heads)


def bundles_of(batch: DecodeBatch, shape: AttentionShape, rows: int) -> Bundles:
    return find_bundles(batch, bundle_width(shape), rows // ROWS_PER_BUNDLE)


class DecodeShapes:
    def __init__(self, shape: AttentionShape, max_rows: int, grouping: bool) -> None:
        self._shape = shape
        self._grouping = grouping
        sizes = [1, 2, 4, 8, 16, 24, 32, 48, *range(64, 1024, 32), *range(1024, max_rows, 64)]
        self.sizes = [size for size in sizes if size < max_rows] + [max_rows]
        self.all = [DecodeShape(rows) for rows in self.sizes]
        self.all += [DecodeShape(rows, True) for rows in self.sizes if grouping and rows >= FEWEST_ROWS]

    def choose(self, batch: DecodeBatch, given: DecodeShape | None) -> tuple[int, Bundles | None]:
        if given is not None:
            return given.rows, bundles_of(batch, self._shape, given.rows) if given.grouped else None
        rows = self.sizes[bisect.bisect_left(self.sizes, len(batch))]
        return rows, self._bundles_if_faster(batch, rows) if self._grouping else None

    def _bundles_if_faster(self, batch: DecodeBatch, rows: int) -> Bundles | None:
        page_bytes = self._shape.page_size * self._shape.bytes_per_token
        most_saved = int(batch.prompt_pages.sum())
        if rows < FEWEST_ROWS or not is_worth_grouping(most_saved, page_bytes, rows):
            return None
        bundles = bundles_of(batch, self._shape, rows)
        return bundles if is_worth_grouping(bundles.saved_pages, page_bytes, rows) else None
