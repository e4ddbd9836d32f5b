"""Waits for a killed actor's process. Ray calls it dead at once, but gives a frozen one 5 s to end."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


class ActorProcess(NamedTuple):
    node: str
    pid: int


def process_of(_actor: object) -> ActorProcess:
    return ActorProcess(ray.get_runtime_context().get_node_id(), os.getpid())


def wait_for_ends(processes: Mapping[int, ActorProcess], timeout_s: float) -> list[int]:
    """Returns the ranks that were not seen to end. Those whose node is gone have ended."""
    watches = {
        _watch.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote(pid): rank
        for rank, (node, pid) in processes.items()
    }
    _, unfinished = ray.wait(list(watches), num_returns=len(watches), timeout=timeout_s)
    for watch in unfinished:
        ray.cancel(watch)
    return [watches[watch] for watch in unfinished]


@ray.remote(num_cpus=0, max_retries=0)
def _watch(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        psutil.Process(pid).wait()
