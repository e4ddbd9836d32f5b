"""Reaches inside `RolloutWorkers`, for the rest of this project."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rollout.weights.update import NamedTensors
from rollout.workers.replicas import Replicas
from rollout.workers.rollout_workers import RolloutWorkers
from rollout.workers.weight_links import Receipt, WeightLink
from rollout.workers.weight_sources import TrainerWeights


def open_links(workers: RolloutWorkers) -> list[WeightLink]:
    """For trainers that send when they choose. Each uses the link of its rank; `commit_links` follows."""
    workers._dropping_kv(workers._lifecycle.begin_update)
    return [workers._links.to(rank) for rank in workers._replicas.ranks]


def commit_links(workers: RolloutWorkers, receipts: Mapping[int, Receipt], version: int | None) -> int:
    """Such weights cannot be sent again, so the workers must have been made with `restarts=0`."""
    return workers._dropping_kv(
        lambda: workers._lifecycle.commit_update(workers._links.checksums_in(receipts), version, None)
    )


def replicas_of(workers: RolloutWorkers) -> Replicas:
    return workers._replicas


def were_last_sent(
    workers: RolloutWorkers, trainers: Sequence[Any], named_weights: Callable[[Any], NamedTensors]
) -> bool:
    """Whether the trainers' weights are still those of the last update."""
    source = TrainerWeights(trainers, named_weights, workers._links)
    return source.present_checksums(workers._replicas) == workers._lifecycle.sent
