"""Deals whole groups out to workers."""

import heapq
from collections.abc import Sequence


def balance(costs: Sequence[int], workers: int) -> list[list[int]]:
    """The indices that each worker gets, in order. The costliest go first, to the least loaded."""
    shares: list[list[int]] = [[] for _ in range(workers)]
    loads = [(0, worker) for worker in range(workers)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, worker = heapq.heappop(loads)
        shares[worker].append(index)
        heapq.heappush(loads, (load + costs[index], worker))
    return [sorted(share) for share in shares]
