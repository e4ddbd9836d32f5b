"""Keeps each replica working on turns, a slice at a time, without one waiting for another."""

import time
from collections.abc import Mapping
from typing import Any

import ray

from rollout.cluster.engines import Engines
from rollout.engine.turns import Ended, Turn

POLL_SECONDS = 0.02


class Streams:
    """After `EnginesLost`, the turns under way are lost too, and a new one is needed."""

    def __init__(self, engines: Engines) -> None:
        self.count = len(engines.replicas)
        self._engines = engines
        self._queued: list[list[Turn]] = [[] for _ in range(self.count)]
        self._running = [0] * self.count
        self._slices: dict[int, tuple[dict[int, Any], float]] = {}
        engines.call("begin_turns")

    def exchange(self, turns: Mapping[int, list[Turn]]) -> Ended:
        """Add turns, by replica, and return those that end within a moment."""
        for replica, queued in enumerate(self._queued):
            queued += turns.get(replica, [])
            if replica not in self._slices and (queued or self._running[replica]):
                ranks = self._engines.replicas[replica]
                calls = {rank: self._engines.actors[rank].run_slice.remote(queued) for rank in ranks}
                self._slices[replica] = calls, time.monotonic()
                self._running[replica] += len(queued)
                self._queued[replica] = []
        every = [call for calls, _ in self._slices.values() for call in calls.values()]
        ray.wait(every, timeout=POLL_SECONDS)
        done = set(ray.wait(every, num_returns=len(every), timeout=0)[0]) if every else set()
        overdue = time.monotonic() - self._engines.timeout_s
        due = [
            replica
            for replica, (calls, started) in self._slices.items()
            if started < overdue or done & set(calls.values())
        ]
        return [each for replica in due for each in self._collect(replica)]

    def pause(self) -> Ended:
        ended = [each for replica in list(self._slices) for each in self._collect(replica)]
        paused = self._engines.call("pause_turns")
        return ended + [each for ranks in self._engines.replicas for each in paused[ranks[0]]]

    def _collect(self, replica: int) -> Ended:
        calls, started = self._slices.pop(replica)
        ended: Ended = self._engines.collect("run_slice", calls, time.monotonic() - started)[min(calls)]
        self._running[replica] -= len(ended)
        return ended
