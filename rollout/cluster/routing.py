"""Deals whole groups out to workers."""

import heapq
from collections.abc import Sequence
from dataclasses import replace

from rollout.trainer import ScoredGroup


def balance(costs: Sequence[int], workers: int) -> list[list[int]]:
    """The indices that each worker gets, in order. The costliest go first, to the least loaded."""
    shares: list[list[int]] = [[] for _ in range(workers)]
    loads = [(0, worker) for worker in range(workers)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, worker = heapq.heappop(loads)
        shares[worker].append(index)
        heapq.heappush(loads, (load + costs[index], worker))
    return [sorted(share) for share in shares]


def training_shares(groups: Sequence[ScoredGroup], updates: int, workers: int) -> list[list[ScoredGroup]]:
    """The minibatches are fixed first, so that they do not depend on the number of workers."""
    shares: list[list[int]] = [[] for _ in range(workers)]
    for minibatch in range(updates):
        members = range(minibatch, len(groups), updates)
        parts = balance([groups[index].token_count for index in members], workers)
        # A small minibatch leaves the last parts empty. They go to the workers that already have most.
        for share, part in zip(sorted(shares, key=len), parts, strict=True):
            share.extend(members[place] for place in part)
    return [
        [replace(groups[index], minibatch=index % updates) for index in sorted(share)] for share in shares
    ]
