"""Chooses a decode step's number of tokens, and whether its rows read shared prompts in bundles."""

import bisect

from rollout.ops.backend import AttentionShape, DecodeLimits, DecodeShape
from rollout.ops.batches import DecodeBatch, verifying_sizes
from rollout.ops.bundles import Bundles, find_bundles, is_worth_grouping

ROWS_PER_BUNDLE = 4  # a graph has room for one bundle per this many rows
FEWEST_ROWS = 8
# FlashInfer's share of the steps. With fewer rows the gaps between kernels count for more than their speed,
# and more rows tend to be short and to share prompts, which our kernels read faster.
FLASHINFER_ROWS = range(48, 193)
LONG_CHUNK = 1024  # a prefill of this many tokens fills an H100 with our kernel, which is then the faster
QUERIES_PER_BUNDLE = 64  # its rows times the query heads of one KV head


def bundle_width(shape: AttentionShape) -> int:
    return max(1, QUERIES_PER_BUNDLE * shape.kv_heads // shape.query_heads)


def bundles_of(batch: DecodeBatch, shape: AttentionShape, rows: int) -> Bundles:
    return find_bundles(batch, bundle_width(shape), rows // ROWS_PER_BUNDLE)


class DecodeShapes:
    def __init__(self, shape: AttentionShape, limits: DecodeLimits) -> None:
        self._shape = shape
        self._limits = limits
        sizes = [1, 2, 4, 8, 16, 24, 32, 48, *range(64, 1024, 32), *range(1024, limits.rows, 64)]
        self.sizes = [size for size in sizes if size < limits.rows] + [limits.rows]
        self._verifying_sizes = verifying_sizes(limits.verified_tokens) if limits.draft_tokens else []
        self.all = [DecodeShape(size) for size in self.sizes]
        self.all += [DecodeShape(size, verifies=True) for size in self._verifying_sizes]
        self._groups = limits.grouping and shape.window is None
        if self._groups:
            self.all += [step._replace(grouped=True) for step in self.all if self.rows(step) >= FEWEST_ROWS]

    def rows(self, step: DecodeShape) -> int:
        return min(step.tokens, self._limits.rows)

    def choose(self, batch: DecodeBatch, given: DecodeShape | None) -> tuple[DecodeShape, Bundles | None]:
        if given is not None:
            return given, bundles_of(batch, self._shape, self.rows(given)) if given.grouped else None
        sizes = self._verifying_sizes if batch.verifies else self.sizes
        step = DecodeShape(sizes[bisect.bisect_left(sizes, batch.most_tokens)], verifies=batch.verifies)
        bundles = self._bundles_if_faster(batch, self.rows(step)) if self._groups else None
        return step._replace(grouped=bundles is not None), bundles

    def _bundles_if_faster(self, batch: DecodeBatch, rows: int) -> Bundles | None:
        page_bytes = self._shape.page_size * self._shape.bytes_per_token
        most_saved = int(batch.prompt_pages.sum())
        if rows < FEWEST_ROWS or not is_worth_grouping(most_saved, page_bytes, rows):
            return None
        bundles = bundles_of(batch, self._shape, rows)
        programs = len(bundles.leaders) * self._shape.kv_heads if batch.verifies else 0
        return bundles if is_worth_grouping(bundles.saved_pages, page_bytes, rows, programs) else None
