"""All the engine and trainer actors of a run, driven as one."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError

from rollout.cluster.actors import EngineActor, TrainerActor
from rollout.cluster.connection import ray_connection
from rollout.cluster.placement import Placement, reserve
from rollout.cluster.routing import balance
from rollout.config import TrainConfig
from rollout.errors import RolloutError
from rollout.memory.cuda import CudaDriverError
from rollout.memory.device_memory import Tag
from rollout.trainer import ScoredGroup
from rollout.types import Group, SamplingParams

logger = logging.getLogger(__name__)


@contextmanager
def start_workers(config: TrainConfig) -> Iterator["Workers"]:
    """Yields with the engines asleep and the trainers on the device."""
    with ray_connection(config.ray.address, config.workers):
        placement = reserve(config)
        try:
            yield Workers(config, placement)
        finally:
            placement.release()


class Workers:
    def __init__(self, config: TrainConfig, placement: Placement) -> None:
        self.device = placement.device
        self.engines = [placement.start_actor(EngineActor, rank) for rank in range(config.workers)]
        self.trainers = [placement.start_actor(TrainerActor, rank) for rank in range(config.workers)]
        self._sleep_level = config.sleep_level
        self._require_colocation(Path(config.output_dir))

        # Each needs most of the device to start, so they take turns from the first.
        _call(self.engines, "start", config)
        self.sleep()
        on_one_node = len(set(_call(self.trainers, "node"))) == 1
        [rendezvous] = _call(self.trainers[:1], "host_rendezvous", config.workers, on_one_node)
        _gather(
            [trainer.start.remote(config, rank, rendezvous) for rank, trainer in enumerate(self.trainers)]
        )

        size = int(config.sync.bucket_mib * 2**20)
        try:
            self._share_buckets(size, on_host=config.sync.transport == "shared_memory")
        except CudaDriverError as error:
            logger.warning(
                "CUDA IPC is not available (%s) Weights go through shared memory, which is slower.", error
            )
            self._share_buckets(size, on_host=True)

    def generate(self, prompts: Sequence[list[int]], params: Sequence[SamplingParams]) -> list[Group]:
        costs = [len(prompt) + each.n * each.max_tokens for prompt, each in zip(prompts, params, strict=True)]
        shares = balance(costs, len(self.engines))
        calls = [
            engine.generate.remote([prompts[index] for index in share], [params[index] for index in share])
            for engine, share in zip(self.engines, shares, strict=True)
        ]
        groups: dict[int, Group] = {}
        for share, results in zip(shares, _gather(calls), strict=True):
            groups.update(zip(share, results, strict=True))
        return [groups[index] for index in range(len(prompts))]

    def train(self, groups: Sequence[ScoredGroup]) -> dict[str, float]:
        shares = balance([group.token_count for group in groups], len(self.trainers))
        calls = [
            trainer.train.remote([groups[index] for index in share])
            for trainer, share in zip(self.trainers, shares, strict=True)
        ]
        return _gather(calls)[0]

    def sync_weights(self) -> int:
        """Each trainer feeds the engine beside it, in lockstep, since gathering a tensor takes all ranks."""
        _gather(
            [each.begin_update.remote() for each in self.engines]
            + [each.begin_sync.remote() for each in self.trainers]
        )
        while any(buckets := _call(self.trainers, "fill_bucket")):
            _gather(
                [
                    engine.drain_bucket.remote(pieces)
                    for engine, pieces in zip(self.engines, buckets, strict=True)
                ]
            )
        return _call(self.engines, "commit_update")[0]

    def sleep(self) -> None:
        _call(self.engines, "sleep", self._sleep_level)

    def wake_up(self, tag: Tag) -> None:
        _call(self.engines, "wake_up", [tag])

    def offload_trainers(self) -> None:
        _call(self.trainers, "offload")

    def reload_trainers(self) -> None:
        _call(self.trainers, "reload")

    def save(self, folder: Path) -> None:
        _call(self.trainers, "save", folder)

    def _require_colocation(self, output_dir: Path) -> None:
        places = _call(self.engines + self.trainers, "identity")
        for engine, trainer in zip(places, places[len(self.engines) :], strict=False):
            if engine != trainer:
                raise RolloutError(
                    f"Ray put an engine on {engine} and its trainer on {trainer}. "
                    "Let Ray set CUDA_VISIBLE_DEVICES for its actors."
                )
        if not all(_call(self.trainers[:1], "sees_folder", output_dir)):
            raise RolloutError(
                f"The first trainer cannot write to {output_dir}. Put output_dir on shared storage."
            )

    def _share_buckets(self, size: int, on_host: bool) -> None:
        handles = _call(self.trainers, "create_bucket", size, on_host)
        _gather(
            [engine.open_bucket.remote(handle) for engine, handle in zip(self.engines, handles, strict=True)]
        )


def _call(actors: Sequence[Any], method: str, *arguments: Any) -> list[Any]:
    return _gather([getattr(actor, method).remote(*arguments) for actor in actors])


def _gather(calls: list[Any]) -> list[Any]:
    """Raises at the first failure: the other ranks may be waiting for the failed one for ever."""
    results, waiting = {}, calls
    try:
        while waiting:
            [done], waiting = ray.wait(waiting)
            results[done] = ray.get(done)
    except RayTaskError as error:
        if isinstance(error.cause, RolloutError):
            raise error.cause from None
        raise
    except RayActorError as error:
        raise RolloutError(f"A worker process died. {error}") from error
    return [results[call] for call in calls]
