"""Reaches inside `RolloutWorkers`, for the rest of this project."""

from collections.abc import Callable, Sequence
from typing import Any

from rollout.weights.update import NamedTensors
from rollout.workers.replicas import Replicas
from rollout.workers.rollout_workers import RolloutWorkers
from rollout.workers.weight_sources import TrainerWeights


def replicas_of(workers: RolloutWorkers) -> Replicas:
    return workers.replicas


def were_last_sent(
    workers: RolloutWorkers, trainers: Sequence[Any], named_weights: Callable[[Any], NamedTensors]
) -> bool:
    """Whether the trainers' weights are still those of the last update."""
    source = TrainerWeights(trainers, named_weights, workers._links)
    return source.present_checksums(workers.replicas) == workers._lifecycle.sent
