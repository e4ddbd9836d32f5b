"""The state that every worker must be in: asleep or awake, and with which weights."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Literal

from rollout.engine.states import DISCARDED, INCOMPLETE, require_weights_awake
from rollout.errors import RolloutError
from rollout.memory.checksums import differing
from rollout.memory.device_memory import TAGS, Tag
from rollout.workers.replicas import Replicas
from rollout.workers.weight_sources import ChecksumsByRank, WeightSource
from rollout.workers.worker import Worker

logger = logging.getLogger(__name__)


class Supervisor:
    """Bounds the restarts. A subclass also moves whatever shares the workers' devices."""

    def __init__(self, most_restarts: int, check_for_stop: Callable[[], None] = lambda: None) -> None:
        """`check_for_stop` is called during waits, and may raise."""
        self.check_for_stop = check_for_stop
        self.most_restarts = most_restarts
        self.restarts = 0

    def recovered(self) -> None:
        """The work that a lost worker held is done."""
        self.restarts = 0

    @contextmanager
    def restarting(self, cause: str) -> Iterator[None]:
        """A new engine needs most of its device to start."""
        if self.restarts >= self.most_restarts:
            raise RolloutError(
                f"Giving up after {self.restarts} restarts: {cause}. "
                "Run `rollout doctor` before you try to resume."
            )
        self.restarts += 1
        logger.warning("Restarting, as %s.", cause)
        yield

    def resending(self) -> AbstractContextManager[object]:
        """Around the sync that follows a restart. The KV is asleep meanwhile."""
        return nullcontext()


class Lifecycle:
    """A call that loses a worker can be made again once the worker has been replaced."""

    def __init__(self, replicas: Replicas, source: WeightSource, supervisor: Supervisor) -> None:
        self.asleep: set[Tag] = set()
        self.weights_fault: str | None = None
        self.version = 0
        self.sent: ChecksumsByRank = replicas.call(Worker.weight_checksums)
        self._replicas = replicas
        self._supervisor = supervisor
        self._source: WeightSource | None = source
        self._is_verified = True
        self._must_wake = self._must_resend = False

    def sleep(self, level: Literal[1, 2]) -> None:
        self._replicas.require_none_lost()
        self.asleep, self._must_wake = set(TAGS), False
        if level == 2:
            self._invalidate(DISCARDED)
        self._replicas.call(Worker.sleep, level)

    def leave_device(self) -> None:
        self.asleep, self._must_wake = set(TAGS), False
        self._invalidate(DISCARDED)
        self._replicas.leave_device()

    def wake_up(self, tags: list[Tag]) -> None:
        self._catch_up()
        self._is_verified = False
        self._replicas.call(Worker.wake_up, tags)
        self.asleep -= set(tags)

    def update(self, source: WeightSource, version: int | None) -> int:
        self.begin_update()
        return self.commit_update(source.write_to(self._replicas), version, source)

    def begin_update(self) -> None:
        require_weights_awake(self.asleep)
        self._catch_up()
        self._invalidate(INCOMPLETE)
        self._replicas.call(Worker.begin_update)

    def commit_update(self, sent: ChecksumsByRank, version: int | None, source: WeightSource | None) -> int:
        version = self.version + 1 if version is None else version
        layout = self._replicas.facts[0].layout
        sent = {rank: layout.checksums_after(self.sent[rank], sent[rank]) for rank in sent}
        self._commit(sent, version)
        if not self.asleep:
            self._verify()
        self.sent, self.version, self.weights_fault = sent, version, None
        self._source = source if self._supervisor.most_restarts else None
        return version

    def require_sound_weights(self) -> None:
        """Before they are used: every worker has them, and its checksums are the sender's."""
        if self.weights_fault is None and (self._must_resend or not self._is_verified):
            self._replicas.require_none_lost()
            if self._must_resend:
                self._resend()
            self._catch_up()
            self._verify()

    def note_restart(self) -> None:
        """Every worker is now in a level 2 sleep. Weights are sent only if no update comes first."""
        self._must_wake, self._must_resend = True, self.weights_fault is None

    def _catch_up(self) -> None:
        self._replicas.require_none_lost()
        if self._must_wake:
            self._replicas.call(Worker.wake_up, [tag for tag in TAGS if tag not in self.asleep])
            self._must_wake = False

    def _resend(self) -> None:
        assert self._source is not None
        self._must_wake = True
        self._replicas.call(Worker.sleep, 2)
        with self._supervisor.resending():
            self._replicas.call(Worker.wake_up, ["weights"])
            self._replicas.call(Worker.begin_update)
            sent = self._source.write_to(self._replicas)
        if any(differing(sent[rank], self.sent[rank]) for rank in sent):
            self._invalidate("they were lost with a worker")
            raise RolloutError(
                f"A worker was replaced, and the source of weight version {self.version} has changed since "
                "it was sent. Update the weights before you generate."
            )
        self._commit(self.sent, self.version)
        self._must_resend = False

    def _commit(self, sent: ChecksumsByRank, version: int) -> None:
        replicas, self._is_verified = self._replicas, False
        replicas.wait(
            {rank: replicas.begin(rank, Worker.commit_update, version, sent[rank]) for rank in sent}
        )

    def _verify(self) -> None:
        self._replicas.call(Worker.verify_weights)
        self._is_verified = True

    def _invalidate(self, reason: str) -> None:
        self.weights_fault, self._source, self._must_resend = reason, None, False
