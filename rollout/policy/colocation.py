"""A run's workers and trainers, which take turns on the same devices."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from rollout.config import TrainConfig
from rollout.episodes.trajectory import Share
from rollout.errors import RolloutError
from rollout.policy.residency import Residency
from rollout.policy.trainers import TrainerActor, Trainers
from rollout.rewards.reward_models import RewardModels
from rollout.workers.inspection import replicas_of, were_last_sent
from rollout.workers.lifecycle import Supervisor
from rollout.workers.placement import Bundles, reserve
from rollout.workers.rollout_workers import RolloutWorkers


def reserve_for(config: TrainConfig) -> Bundles:
    bundles = reserve(config.workers, config.tensor_parallel, config.device, config.ray)
    if config.has_reward_models:  # a classifier and a judge may join the engine and the trainer
        return replace(bundles, actor_cpus=bundles.actor_cpus / 2, actor_gpus=bundles.actor_gpus / 2)
    return bundles


def start_workers(config: TrainConfig, bundles: Bundles, supervisor: Supervisor) -> RolloutWorkers:
    return RolloutWorkers(
        config.model.path,
        workers=config.workers,
        tensor_parallel=config.tensor_parallel,
        placement_group=bundles,
        restarts=supervisor,
        engine_timeout_s=config.recovery.engine_timeout_s,
        start_timeout_s=config.recovery.start_timeout_s,
        bucket_mib=config.sync.bucket_mib,
        transport=config.sync.transport,
        **config.engine_keywords(record_experts=config.trainer.routing_replay),
    )


@contextmanager
def colocate(
    config: TrainConfig, check_for_stop: Callable[[], None] = lambda: None
) -> Iterator["Colocation"]:
    """Needs a Ray connection. Yields with the engines asleep and the trainers on the device.

    `check_for_stop` is called during long waits, and may raise `Stopped`.
    """
    with closing(reserve_for(config)) as bundles:
        colocation = Colocation(config, bundles, check_for_stop)
        with closing(colocation.reward_models), colocation.workers:
            colocation.start_trainers()
            yield colocation


class Colocation(Supervisor):
    def __init__(
        self, config: TrainConfig, bundles: Bundles, check_for_stop: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__(config.recovery.restarts_per_step, check_for_stop)
        self.phase: Callable[[str], AbstractContextManager[object]] = nullcontext
        """Times a phase of the step."""
        self._sleep_level = config.sleep_level
        self._trainers_have_device = self._is_mid_step = False
        self.notes: list[str] = []
        """What was chosen for the user."""
        if config.has_reward_models and config.trainer.offload is None:
            # Room beside the policy's engine does not show that there is room beside a reward model.
            config = replace(config, trainer=replace(config.trainer, offload=True))
        self.trainers = Trainers(config, bundles)
        self._config, self._residency = config, None
        if card_bytes := self.trainers.smallest_card_bytes():
            self._residency = Residency(config)
            self._config = self._residency.make_room(card_bytes)
        if self._config is not config:
            share = self._config.engine.gpu_memory_utilization
            self.notes.append(
                f"The engine takes at most {share:.0%} of the GPU, to leave room for the trainer."
            )
        self.reward_models = RewardModels(config, bundles, check_for_stop)
        self.workers = start_workers(self._config, bundles, self)

    def start_trainers(self) -> None:
        """Engine and trainer may each need most of the device to start, so they take turns from the first."""
        config = self._config
        if self._residency:
            offload = min(self.trainers.call(TrainerActor.free_bytes).values()) < self._residency.needed_bytes
            config = replace(config, trainer=replace(config.trainer, offload=offload))
            verb = "leaves" if offload else "stays on"
            self.notes.append(f"The trainer {verb} the GPU while the engine generates (see trainer.offload).")
        self.workers.sleep(2)
        self.trainers.start(config)
        self.notes += self.trainers.call(TrainerActor.notes)[0]
        self._trainers_have_device = True

    def hand_over_to_engines(self, version: int) -> None:
        with self.phase("switch"):
            self.workers.wake_up(["weights"])
        with self.phase("sync"):
            self.sync_weights(version)
        with self.phase("switch"):
            self.move_trainers(onto_device=False)
            self.workers.wake_up(["kv_cache"])
        with self.phase("guard"):
            self.workers.verify_weights()

    def hand_over_to_trainers(self) -> None:
        with self.phase("switch"):
            self.workers.sleep(1 if self._sleep_level == 1 else 2)
            self.move_trainers(onto_device=True)

    def sync_weights(self, version: int) -> None:
        self.workers.update_weights_from(self.trainers.handles, TrainerActor.named_weights, version=version)

    def move_trainers(self, onto_device: bool) -> None:
        if onto_device != self._trainers_have_device:
            self.trainers.call(TrainerActor.reload if onto_device else TrainerActor.offload)
            self._trainers_have_device = onto_device

    def train(self, shares: list[Share]) -> dict[str, float]:
        self._is_mid_step = True
        metrics = self.trainers.train(shares, self.check_for_stop)
        self._is_mid_step = False
        return metrics

    def save(self, folder: Path) -> None:
        self.trainers.call(TrainerActor.save, folder)

    def load(self, folder: Path) -> None:
        self.trainers.call(TrainerActor.load, folder)

    def ready_to_save_after_failure(self) -> None:
        """Ends with the trainers on the device, holding the last finished step. Else it says why not."""
        self.trainers.require_idle()
        replicas_of(self.workers).leave_device()
        self.move_trainers(onto_device=True)
        handles = self.trainers.handles
        if self._is_mid_step and not were_last_sent(self.workers, handles, TrainerActor.named_weights):
            raise RolloutError("The trainer had begun to update its weights, and did not undo that.")

    def recovered(self) -> None:
        """Restarts are counted by the step."""

    def end_step(self) -> None:
        self.restarts = 0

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
        had_device = self._trainers_have_device
        self.move_trainers(onto_device)
        try:
            yield
        finally:
            self.move_trainers(had_device)
