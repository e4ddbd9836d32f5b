"""Finds the rows of a decode step that share a prompt, and decides whether to read it once.

A bundle is up to `width` rows with the same leading pages. Group attention reads those pages once
for the bundle, then each row's own pages, and merges the two.
"""

from dataclasses import dataclass

import numpy as np

from rollout.batches import DecodeBatch
from rollout.ops.page_lists import running_total

# The cost model, per layer, fitted on an H100. Plain attention rereads a shared prompt mostly from
# the L2 cache, so a saved byte is worth much less than a byte of memory traffic.
REREAD_BYTES_PER_SECOND = 15e12
EXTRA_LAUNCH_SECONDS = 9e-6
EXTRA_SECONDS_PER_ROW = 37e-9


@dataclass(frozen=True)
class Bundles:
    leaders: np.ndarray
    """For each bundle, one of its rows."""
    seats: np.ndarray
    """For each row, bundle * width + its place in the bundle; -1 if it is in none."""
    saved_pages: int


@dataclass(frozen=True)
class SharedWork:
    """A span is a run of one bundle's shared pages: the work of one GPU program for each KV head."""

    pages: np.ndarray
    spans: np.ndarray
    """For each span: where it starts and ends in `pages`, then its bundle's rows, padded with -1."""
    seats: np.ndarray
    """For each row: its first span * width + its place in the bundle, and its number of spans."""


def is_worth_grouping(saved_pages: int, page_bytes: int, rows: int) -> bool:
    saved_seconds = saved_pages * page_bytes / REREAD_BYTES_PER_SECOND
    return saved_seconds > EXTRA_LAUNCH_SECONDS + rows * EXTRA_SECONDS_PER_ROW


def find_bundles(batch: DecodeBatch, width: int, capacity: int) -> Bundles:
    """The `capacity` bundles that save the most. Other rows attend on their own."""
    rows = np.arange(len(batch))
    # A page holds one prefix, so rows with the same last prompt page agree on all before it.
    last_shared = batch.pages[rows, np.maximum(batch.prompt_pages - 1, 0)]
    prefix = np.where(batch.prompt_pages > 0, last_shared, -1 - rows)
    order = np.argsort(prefix, kind="stable")
    ordered = prefix[order]
    place = (rows - np.searchsorted(ordered, ordered)) % width
    bundle = np.cumsum(place == 0) - 1
    leaders = order[place == 0]
    saved = (np.bincount(bundle) - 1) * batch.prompt_pages[leaders]

    chosen = np.argsort(-saved, kind="stable")[:capacity]
    chosen = chosen[saved[chosen] > 0]
    number = np.full(len(leaders), -1)
    number[chosen] = np.arange(len(chosen))
    seats = np.empty(len(batch), np.int32)
    seats[order] = np.where(number[bundle] >= 0, number[bundle] * width + place, -1)
    return Bundles(leaders[chosen], seats, int(saved[chosen].sum()))


def split_work(
    batch: DecodeBatch, bundles: Bundles, width: int, busy_spans: int, fewest_pages: int
) -> SharedWork:
    """Cut long prompts, until about `busy_spans` keep the GPU full. That adds at most as many spans."""
    lengths = batch.prompt_pages[bundles.leaders]
    table = batch.pages[bundles.leaders]
    pages = table[np.arange(table.shape[1]) < lengths[:, None]]
    cuts = np.minimum(lengths * busy_spans // max(1, len(pages)), lengths // fewest_pages).clip(min=1)
    first_spans = running_total(cuts)
    bundle = np.repeat(np.arange(len(cuts)), cuts)
    edges = (np.arange(len(bundle)) - first_spans[bundle])[:, None] + [0, 1]
    edges = running_total(lengths)[bundle, None] + edges * lengths[bundle, None] // cuts[bundle, None]

    seated = np.flatnonzero(bundles.seats >= 0)
    of_row, place = np.divmod(bundles.seats[seated], width)
    members = np.full((len(cuts), width), -1)
    members[of_row, place] = seated
    seats = np.zeros((len(batch), 2), np.int32)
    seats[seated, 0], seats[seated, 1] = first_spans[of_row] * width + place, cuts[of_row]
    return SharedWork(pages, np.concatenate([edges, members[bundle]], axis=1), seats)
