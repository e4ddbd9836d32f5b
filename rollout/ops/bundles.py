"""Finds the rows of a decode step that share a prompt, and decides whether to read it once.

A bundle is up to `width` rows with the same leading pages. Group attention reads those pages once
for the bundle, then each row's own pages, and merges the two.
"""

from dataclasses import dataclass

import numpy as np

from rollout.ops.batches import DecodeBatch

# The cost model, per layer, fitted on an H100. Plain attention rereads a shared prompt mostly from
# the L2 cache, so a saved byte is worth much less than a byte of memory traffic.
REREAD_BYTES_PER_SECOND = 15e12
EXTRA_LAUNCH_SECONDS = 9e-6
EXTRA_SECONDS_PER_ROW = 37e-9
VERIFYING_SECONDS_PER_PROGRAM = 30e-9  # a bundle must first find its rows' tokens


@dataclass(frozen=True)
class Bundles:
    leaders: np.ndarray
    """For each bundle, one of its rows."""
    seats: np.ndarray
    """For each row, bundle * width + its place in the bundle; -1 if it is in none."""
    saved_pages: int

    def members(self, width: int) -> np.ndarray:
        """Each bundle's rows, padded with -1."""
        members = np.full(len(self.leaders) * width, -1, np.int32)
        seated = np.flatnonzero(self.seats >= 0)
        members[self.seats[seated]] = seated
        return members.reshape(-1, width)


def is_worth_grouping(saved_pages: int, page_bytes: int, rows: int, verifying_programs: int = 0) -> bool:
    saved_seconds = saved_pages * page_bytes / REREAD_BYTES_PER_SECOND
    extra_seconds = EXTRA_LAUNCH_SECONDS + rows * EXTRA_SECONDS_PER_ROW
    return saved_seconds > extra_seconds + verifying_programs * VERIFYING_SECONDS_PER_PROGRAM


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
