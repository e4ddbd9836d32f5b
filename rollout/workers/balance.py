"""Deals whole groups out to workers."""

import heapq
from collections.abc import Sequence


def balance(costs: Sequence[int], loads: Sequence[int]) -> list[list[int]]:
    """The indices that each worker gets, in order. The costliest go first, to the least loaded."""
    batches: list[list[int]] = [[] for _ in loads]
    heap = sorted((load, worker) for worker, load in enumerate(loads))
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, worker = heapq.heappop(heap)
        batches[worker].append(index)
        heapq.heappush(heap, (load + costs[index], worker))
    return [sorted(batch) for batch in batches]
