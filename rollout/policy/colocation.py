"""A policy's engines and trainers, which take turns on the same devices."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Literal, TypeVar

from rollout.config import PolicyConfig
from rollout.errors import RolloutError
from rollout.memory.cuda import CudaDriverError
from rollout.policy.gpu_plan import GpuPlan, PolicyUse
from rollout.policy.gpu_plan_text import shortfall_of
from rollout.policy.trainers import TrainerActor, Trainers
from rollout.training.rank import TrainingRank
from rollout.workers.lifecycle import Supervisor
from rollout.workers.placement import Bundles
from rollout.workers.rollout_workers import RolloutWorkers
from rollout.workers.worker import Worker

logger = logging.getLogger(__name__)
Result = TypeVar("Result")


def start_workers(
    config: PolicyConfig, bundles: Bundles, supervisor: Supervisor, **keywords: Any
) -> RolloutWorkers:
    return RolloutWorkers(
        config.model.path,
        workers=config.workers,
        tensor_parallel=config.tensor_parallel,
        placement_group=bundles,
        restarts=supervisor,
        engine_timeout_s=config.recovery.engine_timeout_s,
        start_timeout_s=config.recovery.start_timeout_s,
        bucket_mib=config.bucket_mib,
        transport=config.sync.transport,
        **config.engine_keywords(record_experts=config.trainer.routing_replay, **keywords),
    )


class Colocation(Supervisor):
    """Each side starts when it is first needed. A switch that was interrupted is made again by the next."""

    def __init__(
        self,
        config: PolicyConfig,
        bundles: Bundles,
        check_for_stop: Callable[[], None] = lambda: None,
        longest_sequence: int | None = None,
        wait_for: Callable[[str], None] = lambda side: None,
    ) -> None:
        """`check_for_stop` is called during long waits, and may raise `Stopped`.

        `wait_for` is told which side is starting.
        """
        super().__init__(config.recovery.restarts_per_step, check_for_stop)
        self.config = config
        self.device_type = bundles.device
        self.phase: Callable[[str], AbstractContextManager[object]] = nullcontext
        """Times a phase of the step."""
        self.notes: list[str] = []
        """What was chosen for the user."""
        self.trainers = Trainers(config, bundles, check_for_stop)
        self.workers: RolloutWorkers | None = None
        self.plan: GpuPlan | None = None
        """Of a GPU's memory, once either side has started."""
        self._longest_sequence = longest_sequence
        self._wait_for = wait_for
        self._bundles = bundles
        self._offloads = config.trainer.offload is not False
        self._turn: Literal["engines", "trainers"] | None = None
        self._trainers_are_loaded: bool | None = True
        """None while they move."""
        self._sent_revision: int | None = None
        self._is_closed = False

    def start_engines(self) -> RolloutWorkers:
        """Engine and trainer may each need most of the device to start, so they take turns from the first."""
        if self.workers is not None:
            return self.workers
        self._turn = None
        self._bundles.start_early(Worker)
        self._wait_for("engines")
        self._plan_memory()
        if self.config.lora.is_on:  # the trainers hold the base
            self._start_trainers()
            self._wait_for("engines")
        self.move_trainers(onto_device=False)
        self.workers = self._start_workers()
        self.workers.sleep(2)
        return self.workers

    def give_to_trainers(self) -> None:
        self._require_open()
        if self._turn == "trainers":
            return
        self._turn = None
        with self.phase("switch"):
            if self.workers is not None and self.workers.replicas.lost:
                # Their restarts may be used up, which must not keep the trainers from saving.
                self._sent_revision = None
                self.workers.leave_device()
            elif self.workers is not None:
                if self.config.sleep_level == 2:
                    self._sent_revision = None
                self.workers.sleep(1 if self.config.sleep_level == 1 else 2)
            self._start_trainers()
            self.move_trainers(onto_device=True)
        self._turn = "trainers"

    def engines_have(self, revision: int) -> bool:
        """Whether it is their turn, and they hold these weights."""
        return self._turn == "engines" and self._sent_revision == revision

    def give_to_engines(self, revision: int, version: int) -> RolloutWorkers:
        self._require_open()
        workers = self.start_engines()
        if self.engines_have(revision):
            if workers.is_sleeping:  # reward models have had the device
                with self.phase("switch"):
                    workers.wake_up()
            return workers
        self.give_to_trainers()
        self._turn, self.restarts = None, 0
        with self.phase("switch"):
            self.trainers.call_all(TrainingRank.release_memory)
            workers.wake_up(["weights"])
        if self._sent_revision != revision:
            self._sent_revision = None
            with self.phase("sync"):
                workers.update_weights_from(
                    self.trainers.handles, TrainerActor.named_weights, version=version
                )
        with self.phase("switch"):
            self.move_trainers(onto_device=False)
            workers.wake_up(["kv_cache"])
        with self.phase("guard"):
            workers.verify_weights()
        self._turn, self._sent_revision = "engines", revision
        return workers

    def give_to_trainers_after_failure(self) -> None:
        """Whatever state the engines are in, and although the job has been asked to stop."""
        self.trainers.require_idle()
        if self.workers is not None:
            self.workers.leave_device()
        self.move_trainers(onto_device=True)
        self._turn, self._sent_revision = "trainers", None

    def call_ranks(self, method: Callable[..., Result], arguments: Sequence[tuple]) -> list[Result]:
        self.give_to_trainers()
        return self.trainers.call_ranks(method, arguments)

    def require_shared(self, folder: Path) -> None:
        self._require_open()
        self.trainers.require_shared(folder)

    def close(self) -> None:
        self._is_closed = True
        if self.workers is not None:
            self.workers.close()

    def recovered(self) -> None:
        """Restarts are counted from one handover to the next."""

    @contextmanager
    def restarting(self, cause: str) -> Iterator[None]:
        with super().restarting(cause), self.phase("recover"), self._trainers_moved(onto_device=False):
            yield

    @contextmanager
    def resending(self) -> Iterator[None]:
        with self.phase("recover"), self._trainers_moved(onto_device=True):
            yield

    @contextmanager
    def _trainers_moved(self, onto_device: bool) -> Iterator[None]:
        were_loaded = bool(self._trainers_are_loaded)
        self.move_trainers(onto_device)
        try:
            yield
        finally:
            self.move_trainers(were_loaded)

    def move_trainers(self, onto_device: bool) -> None:
        if onto_device == self._trainers_are_loaded or not self.trainers.has_started:
            return
        self._trainers_are_loaded = None
        if onto_device:
            self.trainers.call(TrainerActor.reload)
        else:
            self.trainers.call_all(TrainingRank.offload if self._offloads else TrainingRank.stay)
        self._trainers_are_loaded = onto_device

    def _plan_memory(self, generates: bool = True, has_ipc: bool = True) -> None:
        if self.device_type != "cuda":
            return
        use = PolicyUse(self.config, generates, self._longest_sequence, has_ipc)
        plan = GpuPlan(use, self.trainers.smallest_gpu())
        if plan.is_refused:
            raise RolloutError(shortfall_of(plan))
        if not plan.fits:
            logger.warning(
                "%s\nIt is tried all the same, as the estimate may be too high.", shortfall_of(plan)
            )
        if plan.allocator_limit:
            self.trainers.call(TrainerActor.limit_allocator, plan.allocator_limit)
        self.plan, self._offloads = plan, not plan.trainer_stays

    def _start_trainers(self) -> None:
        if not self.trainers.has_started:
            self._wait_for("trainers")
            if self.plan is None:
                self._plan_memory(generates=False)
            self.notes += self.trainers.start()

    def _start_workers(self) -> RolloutWorkers:
        def start(**keywords: Any) -> RolloutWorkers:
            return start_workers(
                self.plan.config if self.plan else self.config, self._bundles, self, **keywords
            )

        adapter = self.trainers.call_all(TrainingRank.adapter)[0] if self.config.lora.is_on else None
        if adapter is None:
            return start()
        if all(bases := self.trainers.call_all(TrainingRank.shared_base)):
            with suppress(CudaDriverError):
                return start(adapter=adapter, shared_bases=bases)
            with self._trainers_moved(onto_device=True):  # as they may now have to leave
                self._plan_memory(has_ipc=False)
        obstacle = (
            self.config.obstacle_to_sharing or "the CUDA driver refuses IPC (`rollout doctor` says more)"
        )
        self.notes.append(f"Engine and trainer each hold the base model, as {obstacle}.")
        return start(adapter=adapter)

    def _require_open(self) -> None:
        if self._is_closed:
            raise RolloutError("The policy is closed. Create a new one.")
        if not self.trainers.is_connected:
            raise RolloutError("Ray has been shut down, and the policy with it. Create a new one.")
