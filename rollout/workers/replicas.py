"""The worker actors. A replica is those that share one copy of the model, and is replaced whole."""

import logging
from collections.abc import Callable, Sequence

import ray

from rollout.workers.actors import COLLECTIVE_MARGIN_S
from rollout.workers.calls import Actors, Deadline, silent_ranks
from rollout.workers.engine_spec import EngineSpec
from rollout.workers.placement import Placement
from rollout.workers.processes import ActorProcess, process_of, wait_for_ends
from rollout.workers.rendezvous import meeting_point
from rollout.workers.worker import Worker, WorkerFacts

logger = logging.getLogger(__name__)
LEAVE_TIMEOUT_S, END_TIMEOUT_S = 5.0, 30.0


class WorkersLost(Exception):
    """`Replicas.replace_lost` must come next."""


class Replicas(Actors[Worker]):
    def __init__(
        self,
        spec: EngineSpec,
        placement: Placement,
        *,
        workers: int,
        tensor_parallel: int,
        deadline: Deadline,
        start_deadline: Deadline,
    ) -> None:
        super().__init__((placement.start_actor(Worker, rank) for rank in range(workers)), deadline, "Engine")
        self.members = [range(first, first + tensor_parallel) for first in self.ranks[::tensor_parallel]]
        """The ranks of each replica."""
        self.device_type = placement.device
        self.start_deadline = start_deadline
        self.facts: dict[int, WorkerFacts] = {}
        self.lost: dict[int, str] = {}
        self.check_for_stop: Callable[[], None] = lambda: None
        self._spec = spec
        self._placement = placement
        self._processes: dict[int, ActorProcess] = {}

    @property
    def cause(self) -> str:
        return "; ".join(f"engine {rank} {reason}" for rank, reason in sorted(self.lost.items()))

    def is_lost(self, replica: int) -> bool:
        return self.members[replica][0] in self.lost

    def require_none_lost(self) -> None:
        if self.lost:
            raise WorkersLost(self.cause)

    def while_waiting(self) -> None:
        self.check_for_stop()

    def failed(self, rank: int, reason: str) -> WorkersLost:
        replica = self.members[rank // len(self.members[0])]
        self.lost = dict.fromkeys(replica, "lost a rank that it works with") | self.lost | {rank: reason}
        return WorkersLost(self.cause)

    def start(self) -> None:
        self._start(self.members, self._spec)

    def leave_device(self, timeout_s: float = LEAVE_TIMEOUT_S) -> None:
        """Whatever state they are in: one that does not go to sleep in time is killed."""
        calls = {rank: self.begin(rank, Worker.sleep, 2) for rank in self.ranks if rank not in self.lost}
        for rank in silent_ranks(calls, timeout_s):
            self.failed(rank, "did not go to sleep")
        for rank in self.lost:
            ray.kill(self.handles[rank])
        killed = {rank: self._processes.pop(rank) for rank in self.lost if rank in self._processes}
        for rank in wait_for_ends(killed, END_TIMEOUT_S):
            logger.warning("Engine %d was killed, but may still hold its memory: %s.", rank, killed[rank])

    def replace_lost(self) -> None:
        """After `leave_device`. Ends with every engine in a level 2 sleep; until then the lost stay lost."""
        ranks = sorted(self.lost)
        for rank in ranks:
            self.handles[rank] = self._placement.start_actor(Worker, rank)
        spec = self._spec.for_replacement()
        self._start([replica for replica in self.members if replica[0] in ranks], spec)
        self.wait({rank: self.begin(rank, Worker.sleep, 2) for rank in ranks})
        self.lost = {}

    def _start(self, replicas: Sequence[range], spec: EngineSpec) -> None:
        timeout_s = max(self.deadline.seconds, self.start_deadline.seconds) + COLLECTIVE_MARGIN_S
        size, joining = len(self.members[0]), {}
        for replica in replicas if size > 1 else ():
            rendezvous = meeting_point(self, replica, self.start_deadline)
            for rank in replica:
                joining[rank] = self.begin(
                    rank, Worker.join_replica, rendezvous, rank % size, size, timeout_s
                )
        self.wait(joining, self.start_deadline)
        ranks = [rank for replica in replicas for rank in replica]
        locating = {rank: self.begin(rank, process_of) for rank in ranks}
        self._processes |= self.wait(locating, self.start_deadline)
        starting = {rank: self.begin(rank, Worker.start, spec, rank, has_peers=size > 1) for rank in ranks}
        self.facts |= self.wait(starting, self.start_deadline)
