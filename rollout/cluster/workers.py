"""All the engine and trainer actors of a run, driven as one."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from rollout.cluster.engines import Engines, EnginesLost
from rollout.cluster.placement import Placement, reserve
from rollout.cluster.routing import training_shares
from rollout.cluster.trainers import Trainers
from rollout.config import TrainConfig
from rollout.errors import RolloutError
from rollout.guard import require_same_weights
from rollout.memory.cuda import CudaDriverError
from rollout.memory.device_memory import Tag
from rollout.trainer import ScoredGroup
from rollout.weights.layout import Layout

logger = logging.getLogger(__name__)


@contextmanager
def start_workers(
    config: TrainConfig, check_for_stop: Callable[[], None] = lambda: None
) -> Iterator["Workers"]:
    """Needs a Ray connection. Yields with the engines asleep and the trainers on the device.

    `check_for_stop` is called during long waits, and may raise `Stopped`.
    """
    placement = reserve(config)
    try:
        try:
            workers = Workers(config, placement, check_for_stop)
        except EnginesLost as lost:
            raise RolloutError(f"The workers did not start: {lost}. Run `rollout doctor`.") from None
        yield workers
    finally:
        placement.release()


class Workers:
    def __init__(
        self, config: TrainConfig, placement: Placement, check_for_stop: Callable[[], None] = lambda: None
    ) -> None:
        self.device = placement.device
        self.engines = Engines(config, placement, check_for_stop)
        self.trainers = Trainers(config, placement)
        self._config = config
        self._check_for_stop = check_for_stop
        self._is_mid_step = False
        self._ranks = range(config.workers)
        self._unstarted = set(self._ranks)
        self._layouts: dict[int, Layout] = {}
        self._sent_checksums: list[dict[str, int]] = []
        if not self.trainers.call_each("can_write", [(Path(config.output_dir),)])[0]:
            raise RolloutError(
                f"The first trainer cannot write to {config.output_dir}. Put output_dir on shared storage."
            )
        # Each needs most of the device to start, so they take turns from the first.
        self.require_colocation(self._ranks)
        importing = self.trainers.begin("import_trainer", [(config.trainer.class_path,)] * config.workers)
        self._start_engines(config)
        importing()
        self.trainers.start()
        self.share_buckets()

    def share_buckets(self) -> None:
        try:
            self._share_buckets(on_host=self._config.sync.transport == "shared_memory")
        except CudaDriverError as error:
            logger.warning(
                "CUDA IPC is not available: %s Weights go through shared memory, which is slower.", error
            )
            self._share_buckets(on_host=True)

    def train(self, groups: Sequence[ScoredGroup]) -> dict[str, float]:
        shares = training_shares(groups, self._config.algorithm.updates_per_step, self._config.workers)
        self._is_mid_step = True
        metrics = self.trainers.train(shares, self._check_for_stop)
        self._is_mid_step = False
        return metrics

    def sync_weights(self, version: int) -> None:
        """Each trainer feeds the engine beside it, in lockstep, since gathering a tensor takes all ranks."""
        everyone = [()] * self._config.workers
        filling = self.trainers.begin("begin_sync", everyone)
        self.engines.call("begin_update")
        while any(buckets := filling()):
            filling = self.trainers.begin("fill_bucket", everyone)  # the other one, meanwhile
            self.engines.call_each("drain_bucket", {rank: (buckets[rank],) for rank in self._ranks})
        checksums = self.trainers.begin("sent_checksums", everyone)
        self.engines.call("commit_update", version)
        self._sent_checksums = checksums()

    def verify_weights(self) -> None:
        for rank, held in self.engines.call("weight_checksums").items():
            require_same_weights(rank, self._sent_checksums[rank], held)

    def sleep(self) -> None:
        self.engines.call("sleep", self._config.sleep_level)

    def wake_up(self, tag: Tag) -> None:
        self.engines.call("wake_up", [tag])

    def offload_trainers(self) -> None:
        self.trainers.call("offload")

    def reload_trainers(self) -> None:
        self.trainers.call("reload")

    def save(self, folder: Path) -> None:
        self.trainers.call("save", folder)

    def ready_to_save_after_failure(self) -> None:
        """Ends with the trainers on the device, holding the last finished step. Else it says why not."""
        self.trainers.require_idle()
        self.engines.leave_device()
        self.trainers.call("reload_when_there_is_room")
        if self._is_mid_step and self.trainers.call("present_checksums") != self._sent_checksums:
            raise RolloutError("The trainer had begun to update its weights, and did not undo that.")

    def load(self, folder: Path) -> None:
        if not all(self.trainers.call("can_read", folder)):
            raise RolloutError(f"Not every trainer can read {folder}. Put output_dir on shared storage.")
        self.trainers.call("load", folder)

    def replace_lost_engines(self) -> None:
        """Ends with every engine asleep and the trainers on the device. It may lose engines itself."""
        self._unstarted.update(self.engines.respawn_lost())
        survivors = [rank for rank in self._ranks if rank not in self._unstarted]
        self.engines.call_each("sleep", dict.fromkeys(survivors, (self._config.sleep_level,)))
        self.require_colocation(sorted(self._unstarted))
        self.offload_trainers()
        # The weights come from the trainer before anything is generated, so reading files would be wasted.
        self._start_engines(replace(self._config, model=replace(self._config.model, load_format="dummy")))
        self._open_buckets()
        self.reload_trainers()

    def require_colocation(self, ranks: Sequence[int]) -> None:
        trainer_places = self.trainers.call("identity")
        for rank, place in self.engines.call_each(
            "identity", dict.fromkeys(ranks, ()), starting=True
        ).items():
            if place != trainer_places[rank]:
                raise RolloutError(
                    f"Ray put an engine on {place} and its trainer on {trainer_places[rank]}. "
                    "Let Ray set CUDA_VISIBLE_DEVICES for its actors."
                )

    def _start_engines(self, config: TrainConfig) -> None:
        self._layouts |= self.engines.start_asleep(config, self._unstarted)
        self._unstarted.clear()

    def _share_buckets(self, on_host: bool) -> None:
        size = int(self._config.sync.bucket_mib * 2**20)
        self._buckets = self.trainers.call_each(
            "create_buckets", [(size, on_host, self._layouts[rank]) for rank in self._ranks]
        )
        self._open_buckets()

    def _open_buckets(self) -> None:
        self.engines.call_each("open_buckets", {rank: (self._buckets[rank],) for rank in self._ranks})
