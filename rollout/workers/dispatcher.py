"""Deals requests out to replicas, and keeps each working a slice at a time without waiting for another."""

import time
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import ray

from rollout.engine.scheduler.scheduler import Counters
from rollout.engine.scheduler.sequence import Drawn
from rollout.engine.slices import SliceResult, Submission, with_prompt
from rollout.errors import RolloutError
from rollout.types import Group, Sample
from rollout.workers.balance import balance
from rollout.workers.calls import POLL_SECONDS, Call
from rollout.workers.replicas import Replicas, WorkersLost
from rollout.workers.worker import Worker


@dataclass(eq=False)
class OpenRequest:
    submission: Submission
    affinity: Hashable | None
    replica: int | None = None
    batch: dict[int, Submission] = field(default_factory=dict)
    """Those that were sent with it. Rounding depends on the batch, so after a loss all are sent again."""
    drawn: list[Drawn] | None = None
    """So far, once someone has asked."""
    is_redone: bool = False

    @property
    def cost(self) -> int:
        return self.submission.params.n * self.submission.params.max_tokens


@dataclass
class _ReplicaQueue:
    """One replica's work."""

    queued: dict[int, Submission] = field(default_factory=dict)
    running: dict[int, OpenRequest] = field(default_factory=dict)
    slices: deque[dict[int, Call[SliceResult]]] = field(default_factory=deque)
    """Under way, oldest first, each with its calls by rank."""
    counters: Counters = field(default_factory=Counters)


class Dispatcher:
    def __init__(self, replicas: Replicas) -> None:
        self.open: dict[int, OpenRequest] = {}
        self.ended: dict[int, Group] = {}
        self.routes: dict[Hashable, int] = {}
        """The replica that has the KV of each affinity."""
        self._replicas = replicas
        self._queues = [_ReplicaQueue() for _ in replicas.members]
        self._retired: list[Counters] = []
        self._aborted: set[int] = set()
        self._has_unrouted = False

    @property
    def counters(self) -> Counters:
        parts = [*self._retired, *(queue.counters for queue in self._queues)]
        return Counters(**{name: sum(vars(part)[name] for part in parts) for name in vars(Counters())})

    def add(self, submission: Submission, affinity: Hashable | None = None) -> None:
        self.open[submission.request_id] = OpenRequest(submission, affinity)
        self._has_unrouted = True

    def abort(self, request_id: int) -> None:
        if request_id in self.open:
            self._aborted.add(request_id)

    def withdraw(self, request_ids: Iterable[int]) -> None:
        """For requests whose caller has gone. It waits for nothing."""
        withdrawn = set(request_ids)
        for replica, queue in enumerate(self._queues):
            if running := withdrawn & queue.running.keys():
                for rank in self._replicas.members[replica]:
                    self._replicas.begin(rank, Worker.discard, running)
        for request_id in withdrawn:
            self.ended.pop(request_id, None)
            if request_id in self.open:
                self._close(request_id).batch.pop(request_id, None)

    def progress(self, request_id: int, reported: Sequence[int]) -> list[Drawn]:
        request = self.open[request_id]
        request.drawn = request.drawn or [Drawn([], [], [], None)] * len(reported)
        return [drawn.after(count) for drawn, count in zip(request.drawn, reported, strict=True)]

    def finish_aborts(self) -> None:
        for replica, queue in enumerate(self._queues):
            if (aborted := self._aborted & queue.running.keys()) and not self._replicas.is_lost(replica):
                with suppress(WorkersLost):
                    ranks = self._replicas.members[replica]
                    queue.slices.append(
                        {rank: self._replicas.begin(rank, Worker.abort, aborted) for rank in ranks}
                    )
                    while queue.slices:
                        self._collect(replica)
        for request_id in sorted(self._aborted):  # no live worker has these
            self._end_undrawn(request_id)

    def advance(self, run_ahead: bool) -> None:
        """Until a slice ends. After a loss, the other replicas first finish what they have begun."""
        self._route()
        for replica, queue in enumerate(self._queues):
            # A slice reports new tokens from where the last one left off, so it cannot be sent before that.
            depth = 2 if run_ahead and not any(request.drawn for request in queue.running.values()) else 1
            for _ in range(depth - len(queue.slices)):
                self._launch(replica)
        busy = {
            replica: queue.slices[0].values() for replica, queue in enumerate(self._queues) if queue.slices
        }
        if not busy:
            return self._replicas.require_none_lost()
        references = [call.reference for calls in busy.values() for call in calls]
        due: list[int] = []
        while not due:
            ray.wait(references, timeout=POLL_SECONDS, fetch_local=False)
            self._replicas.while_waiting()
            done = set(ray.wait(references, num_returns=len(references), timeout=0, fetch_local=False)[0])
            overdue = time.monotonic() - self._replicas.deadline.seconds
            due = [
                replica
                for replica, calls in busy.items()
                if any(call.reference in done or call.started < overdue for call in calls)
            ]
        for replica in due:
            with suppress(WorkersLost):
                self._collect(replica)

    def requeue_lost(self) -> None:
        for replica, queue in enumerate(self._queues):
            if not self._replicas.is_lost(replica):
                continue
            for request_id, request in list(queue.running.items()):
                # Drawn again, it might not begin with the tokens that its caller has already been given.
                if any(drawn.token_ids for drawn in request.drawn or ()):
                    self._end_undrawn(request_id)
            redone: dict[int, Submission] = {}
            for batch in {id(request.batch): request.batch for request in queue.running.values()}.values():
                redone |= batch
            for request in queue.running.values():
                request.is_redone = True
            self._retired.append(queue.counters)
            self._queues[replica] = _ReplicaQueue(queued=dict(sorted((redone | queue.queued).items())))

    def _route(self) -> None:
        """Equal prompts go to one replica, which prefills them once, and so do those of one affinity."""
        if not self._has_unrouted:
            return
        self._has_unrouted = False
        routes, loads = dict(self.routes), [0] * len(self._queues)
        new: defaultdict[Hashable, list[OpenRequest]] = defaultdict(list)
        for request in self.open.values():
            key = request.submission.prompt.key() if request.affinity is None else request.affinity
            if request.replica is None:
                new[key].append(request)
            else:
                routes[key] = request.replica
                loads[request.replica] += request.cost
        unrouted = [key for key in new if key not in routes]
        costs = [
            len(new[key][0].submission.prompt.token_ids) + sum(request.cost for request in new[key])
            for key in unrouted
        ]
        for replica, indices in enumerate(balance(costs, loads)):
            routes |= {unrouted[index]: replica for index in indices}
        placed = [(request, routes[key]) for key, requests in new.items() for request in requests]
        for request, replica in sorted(placed, key=lambda pair: pair[0].submission.request_id):
            request.replica = replica
            self._queues[replica].queued[request.submission.request_id] = request.submission
            if request.affinity is not None:
                self.routes[request.affinity] = replica

    def _launch(self, replica: int) -> None:
        queue = self._queues[replica]
        batch = {} if self._replicas.lost else queue.queued
        if self._replicas.is_lost(replica) or not (batch or queue.running):
            return
        if batch:
            queue.queued = {}
        for request_id in batch.keys() & self.open.keys():
            queue.running[request_id] = self.open[request_id]
            queue.running[request_id].batch = batch
        watched = {
            request_id: [len(drawn.token_ids) for drawn in request.drawn]
            for request_id, request in queue.running.items()
            if request.drawn
        }
        submissions, ranks = list(batch.values()), self._replicas.members[replica]
        queue.slices.append(
            {rank: self._replicas.begin(rank, Worker.run_slice, submissions, watched) for rank in ranks}
        )

    def _collect(self, replica: int) -> None:
        queue, leader = self._queues[replica], self._replicas.members[replica][0]
        try:
            result = self._replicas.wait(queue.slices[0])[leader]
        except (WorkersLost, RolloutError) as error:
            queue.slices.clear()
            if isinstance(error, RolloutError):  # what the slice had ended is gone with it
                self._replicas.failed(leader, f"refused a slice: {error}")
            raise
        queue.slices.popleft()
        queue.counters = result.counters
        for calls in queue.slices:  # their deadlines run from now
            calls |= {rank: replace(call, started=time.monotonic()) for rank, call in calls.items()}
        for request_id, group in result.ended.items():
            if request_id in queue.running:
                request = self._close(request_id)
                self.ended[request_id] = _as_answer(group, request.submission)
                if any(sample.finish_reason == "abort" for sample in group.samples):
                    del request.batch[request_id]
        for request_id, gains in result.gains.items():
            if (watched := queue.running.get(request_id)) and watched.drawn:
                watched.drawn = [drawn.then(gain) for drawn, gain in zip(watched.drawn, gains, strict=True)]

    def _end_undrawn(self, request_id: int) -> None:
        request = self._close(request_id)
        request.batch.pop(request_id, None)
        submission = request.submission
        samples = submission.begun or [Sample([], [], [], "", "abort") for _ in range(submission.params.n)]
        self.ended[request_id] = _as_answer(Group([], samples), submission)

    def _close(self, request_id: int) -> OpenRequest:
        request = self.open.pop(request_id)
        self._aborted.discard(request_id)
        if request.replica is not None:
            self._queues[request.replica].queued.pop(request_id, None)
            self._queues[request.replica].running.pop(request_id, None)
        return request


def _as_answer(group: Group, submission: Submission) -> Group:
    return with_prompt(group, submission.prompt.token_ids.tolist(), submission.prompt.images)
