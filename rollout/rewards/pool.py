"""Actors for code that may hang or crash. One that does is replaced, and costs only its own job."""

import threading
from collections import deque
from collections.abc import Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollout.config import TrainConfig
from rollout.errors import RolloutError
from rollout.workers.calls import Call, Deadline, Failure, answers

MOST_DEFAULT_ACTORS = 8
GRACE_S = 1.0  # for Ray's own delays, and for an async job to report its timeout itself


@dataclass(frozen=True)
class _Job:
    content: Any
    batch_key: Hashable | None
    result: Future[Any] = field(default_factory=Future)


class ScorerPool:
    """The actor class has `start(*settings)`, and `run(contents)` with a result for each.

    An actor that gives a `Failure` as a result is replaced too, which ends whatever that job left running.
    """

    def __init__(self, config: TrainConfig, actor_class: type, *settings: Any) -> None:
        self._config = config
        self._settings = settings
        self._class: Any = ray.remote(actor_class)
        self._waiting: deque[_Job] = deque()
        self._changed = threading.Condition()
        self._ended: RolloutError | None = None
        cpus = int(ray.cluster_resources().get("CPU", 1))
        size = config.scoring.workers or min(MOST_DEFAULT_ACTORS, cpus)
        self._actors: list[Any] = [None] * size
        self._threads = [
            threading.Thread(target=self._serve, args=[place], daemon=True) for place in range(size)
        ]

    def start(self) -> Any:
        """Returns what the actors' `start` returns."""
        result = self._spawn(*range(len(self._actors)))
        for thread in self._threads:
            thread.start()
        return result

    def submit(self, content: Any, batch_key: Hashable | None = None, is_urgent: bool = False) -> Future[Any]:
        """The result may be a `Failure`. Jobs with the same key may go to an actor together."""
        job = _Job(content, batch_key)
        with self._changed:
            if self._ended:
                raise self._ended
            self._waiting.insert(0 if is_urgent else len(self._waiting), job)
            self._changed.notify()
        return job.result

    def close(self) -> None:
        self._end(RolloutError("The scorers have been stopped."))
        for actor in filter(None, self._actors):
            ray.kill(actor)
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join(10)  # a call into a Ray that has shut down would start a new one

    def _spawn(self, *places: int) -> Any:
        with self._changed:
            if self._ended:
                raise self._ended
            alive = [node for node in ray.nodes() if node["Alive"]]
            nodes = [node for node in alive if node["Resources"].get("CPU")] or alive
            for place in places:
                # No CPUs are reserved, as the workers' bundles may hold them all. Nodes are taken in
                # turn, since Ray's own spreading can put every actor on one.
                node = NodeAffinitySchedulingStrategy(nodes[place % len(nodes)]["NodeID"], soft=False)
                self._actors[place] = self._class.options(num_cpus=0, scheduling_strategy=node).remote()
        calls: dict[int, Call[Any]] = {
            place: Call(self._actors[place].start.remote(*self._settings), "start") for place in places
        }
        deadline = Deadline(self._config.recovery.start_timeout_s, "recovery.start_timeout_s")
        for _, result in answers(calls, deadline):
            if isinstance(result, Failure):
                raise RolloutError(f"A scorer {result.reason}, while it loaded the rewards.")
        return result

    def _serve(self, place: int) -> None:
        while True:
            was_idle = not self._waiting
            if not (jobs := self._take()):
                return
            try:
                # No job is to blame if the actor was lost while it had none.
                if was_idle and isinstance(self._call(place, []), Failure):
                    self._replace(place)
                self._run(place, jobs)
            except Exception as error:  # whoever waits for a result must hear of it
                problem = (
                    error if isinstance(error, RolloutError) else RolloutError(f"Scoring broke: {error}")
                )
                self._end(problem, *jobs)

    def _run(self, place: int, jobs: list[_Job]) -> None:
        results = self._call(place, jobs)
        if isinstance(results, Failure) and len(jobs) > 1:
            with self._changed:  # one by one, to find which of them it was
                self._waiting.extendleft(replace(job, batch_key=None) for job in jobs)
                self._changed.notify_all()
            return self._replace(place)
        results = [results] if isinstance(results, Failure) else results
        for job, result in zip(jobs, results, strict=True):
            job.result.set_result(result)
        if any(isinstance(result, Failure) for result in results):
            self._replace(place)

    def _call(self, place: int, jobs: list[_Job]) -> list[Any] | Failure:
        call: Call[list[Any]] = Call(self._actors[place].run.remote([job.content for job in jobs]), "run")
        deadline = Deadline(self._config.scoring.timeout_s, "scoring.timeout_s")
        [(_, results)] = answers({place: call}, deadline, grace_s=GRACE_S)
        return results

    def _replace(self, place: int) -> None:
        ray.kill(self._actors[place])
        self._spawn(place)

    def _take(self) -> list[_Job]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._ended)
            if self._ended:
                return []
            jobs = [self._waiting.popleft()]
            if (key := jobs[0].batch_key) is not None:
                others: deque[_Job] = deque()
                for job in self._waiting:
                    fits = job.batch_key == key and len(jobs) < self._config.scoring.async_calls
                    (jobs if fits else others).append(job)
                self._waiting = others
            return jobs

    def _end(self, reason: RolloutError, *taken: _Job) -> None:
        with self._changed:
            self._ended = self._ended or reason
            for job in (*taken, *self._waiting):
                if not job.result.done():
                    job.result.set_exception(self._ended)
            self._waiting.clear()
            self._changed.notify_all()
