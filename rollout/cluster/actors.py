"""The two processes of a worker. Each is built in a method, so that errors reach the driver whole."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import torch
from huggingface_hub.utils import disable_progress_bars

from rollout.cluster.ray_internals import ClusterFlag
from rollout.cluster.rendezvous import GroupMember, Rendezvous
from rollout.config import TrainConfig
from rollout.engine.engine import Engine
from rollout.engine.inspection import layout_of
from rollout.engine.sizing import choose_device
from rollout.engine.turns import Ended, Turn, TurnRunner, slice_of_steps
from rollout.memory.device_memory import Tag
from rollout.trainer import ScoredGroup, load_trainer_class
from rollout.types import Group, SamplingParams
from rollout.weights.layout import Layout, SentChecksums
from rollout.weights.transport import BucketHandle, Piece, WeightReceiver, WeightSender

SLICE_SECONDS = 1.0
# A collective outlasts the controller's deadline by this much, since the controller can name the setting.
COLLECTIVE_MARGIN_S = 60.0
ROOM_TIMEOUT_S = 30.0


class Actor(GroupMember):
    def __init__(self, device: str, threads: int) -> None:
        self._device_type = device
        torch.set_num_threads(threads)  # the pair takes turns, so each may use all of the bundle's CPUs
        disable_progress_bars()

    @property
    def device(self) -> torch.device:
        return choose_device(self._device_type)

    def apply(self, function: Callable[[Any], Any]) -> Any:
        return function(self)

    def identity(self) -> str:
        """Equal for two actors that can share a bucket."""
        if self._device_type == "cuda":
            return f"GPU {torch.cuda.get_device_properties(self.device).uuid}"
        return f"node {self.node()}"


class EngineActor(Actor):
    def __init__(self, device: str, threads: int) -> None:
        super().__init__(device, threads)
        self._requests: dict[int, int] = {}
        """The place in the share of each request that has not ended."""

    def start_asleep(self, config: TrainConfig, rank: int, rendezvous: Rendezvous | None) -> Layout:
        if not hasattr(self, "engine"):  # asked again when a neighbour was lost while starting
            size, group = config.tensor_parallel, None
            if rendezvous:
                longest_wait_s = max(config.recovery.start_timeout_s, config.recovery.engine_timeout_s)
                timeout_s = longest_wait_s + COLLECTIVE_MARGIN_S
                group = self.join_group(rendezvous, rank % size, size, self.device, timeout_s)
            keywords = config.engine_keywords(device=self.device, tensor_parallel_group=group)
            self.engine = Engine(config.model.path, **keywords)
            self._has_peers, self._turns = size > 1, TurnRunner(self.engine)
        self.engine.sleep(2)
        return layout_of(self.engine)

    def begin_generation(self, prompts: list[list[int]], params: list[SamplingParams]) -> None:
        self._start_afresh()
        numbered: Counter[tuple[int | None, ...]] = Counter()
        for place, (prompt, each) in enumerate(zip(prompts, params, strict=True)):
            key = each.seed, *prompt
            self._requests[self.engine.submit(prompt, each, first_sample=numbered[key])] = place
            numbered[key] += each.n

    def continue_generation(self) -> tuple[dict[int, Group], bool]:
        """Work for a slice of time. Returns the groups that ended in it, and whether work is left."""
        ended: dict[int, Group] = {}
        for groups in slice_of_steps(self.engine) if self._has_peers else self._timed_steps():
            ended |= {self._requests.pop(key): each for key, each in groups.items() if key in self._requests}
        return ended, self.engine.has_requests

    def _timed_steps(self) -> Iterator[dict[int, Group]]:
        deadline = time.monotonic() + SLICE_SECONDS
        while self.engine.has_requests:
            yield self.engine.step()
            if time.monotonic() > deadline:
                break

    def begin_turns(self) -> None:
        self._start_afresh()

    def run_slice(self, turns: list[Turn]) -> Ended:
        return self._turns.run_slice(turns)

    def pause_turns(self) -> Ended:
        return self._turns.pause()

    def _start_afresh(self) -> None:
        for request in self._requests:  # of a generation that the controller gave up
            self.engine.abort(request)
        self._requests = {}
        self._turns.pause()
        # Cached and recomputed KV differ in rounding, and a redone or resumed step must not.
        self.engine.reset_prefix_cache()

    def sleep(self, level: Literal[1, 2]) -> None:
        self.engine.sleep(level)

    def wake_up(self, tags: list[Tag]) -> None:
        self.engine.wake_up(tags)

    def open_buckets(self, handle: BucketHandle) -> None:
        self._receiver = WeightReceiver(handle, self.device)

    def begin_update(self) -> None:
        self._update = self.engine.begin_update()

    def drain_bucket(self, pieces: list[Piece]) -> None:
        self._receiver.drain(pieces, self._update)

    def commit_update(self, version: int) -> None:
        self._update.commit(version)

    def weight_checksums(self) -> dict[str, int]:
        return self.engine.weight_checksums()


class TrainerActor(Actor):
    def import_trainer(self, class_path: str) -> None:
        self._trainer_class = load_trainer_class(class_path)

    def start(self, config: TrainConfig, rank: int, rendezvous: Rendezvous, stop: ClusterFlag) -> None:
        timeout_s = config.recovery.trainer_timeout_s + COLLECTIVE_MARGIN_S
        self.join_group(rendezvous, rank, config.workers, self.device, timeout_s)
        self.trainer = self._trainer_class(config, self.device)
        if hasattr(self.trainer, "watch_for_stop"):
            self.trainer.watch_for_stop(stop.is_set)

    def can_write(self, folder: Path) -> bool:
        return os.access(folder, os.W_OK)

    def can_read(self, folder: Path) -> bool:
        return os.access(folder, os.R_OK)

    def train(self, groups: list[ScoredGroup]) -> dict[str, float]:
        return self.trainer.train(groups)

    def offload(self) -> None:
        self.trainer.offload()

    def reload(self) -> None:
        self.trainer.reload()

    def reload_when_there_is_room(self) -> None:
        """An engine that was killed takes a moment to give its memory back."""
        deadline = time.monotonic() + ROOM_TIMEOUT_S
        while True:
            try:
                return self.trainer.reload()
            except torch.OutOfMemoryError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.5)

    def save(self, folder: Path) -> None:
        self.trainer.save(folder)

    def load(self, folder: Path) -> None:
        self.trainer.load(folder)

    def create_buckets(self, size: int, on_host: bool, layout: Layout) -> BucketHandle:
        """`layout` is that of the engine they lead to, and of any that replaces it."""
        self._layout = layout
        self._sender = WeightSender(size, torch.device("cpu") if on_host else self.device)
        return self._sender.handle

    def begin_sync(self) -> list[Piece]:
        """Also fills the first bucket."""
        # Taken from the trainer's own tensors, so that a fault in the transport shows too.
        self._checksums = SentChecksums(self._layout)
        tensors = self._checksums.passing(self.trainer.named_weights())
        self._buckets: Iterator[list[Piece]] = self._sender.fill(tensors, self._layout.dtype)
        return self.fill_bucket()

    def fill_bucket(self) -> list[Piece]:
        """Empty once everything has been sent."""
        return next(self._buckets, [])

    def sent_checksums(self) -> dict[str, int]:
        return self._checksums.result()

    def present_checksums(self) -> dict[str, int]:
        """What `sent_checksums` would be after a sync now."""
        checksums = SentChecksums(self._layout)
        for _ in checksums.passing(self.trainer.named_weights()):
            pass
        return checksums.result()
