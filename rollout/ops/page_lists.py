"""Page tables in the compressed form that FlashInfer reads."""

from typing import NamedTuple

import numpy as np

from rollout.ops.batches import SCRATCH_PAGE


class PageLists(NamedTuple):
    starts: np.ndarray
    pages: np.ndarray
    last_page_lengths: np.ndarray


def running_total(counts: np.ndarray | list[int]) -> np.ndarray:
    starts = np.zeros(len(counts) + 1, np.int32)
    np.cumsum(counts, out=starts[1:])
    return starts


def compress(
    table: np.ndarray, skipped: np.ndarray, lengths: np.ndarray, page_size: int, rows: int
) -> PageLists:
    """Each row's pages after the `skipped` first, up to its length in tokens.

    Padding brings the count to `rows`; a padding row reads one token of the scratch page.
    """
    ends = -(-lengths // page_size)
    columns = np.arange(table.shape[1], dtype=np.int32)
    pages = table[(columns >= skipped[:, None]) & (columns < ends[:, None])]
    ones = np.ones(rows - len(table), np.int32)
    return PageLists(
        running_total(np.concatenate([ends - skipped, ones])),
        np.concatenate([pages, ones * SCRATCH_PAGE]),
        np.concatenate([(lengths - 1) % page_size + 1, ones]).astype(np.int32),
    )
