"""The trainer actors of a policy. They hold its only copy of the state, so losing one ends the job."""

import os
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import torch

from rollout.config import PolicyConfig
from rollout.engine.interrupts import HeldInterrupts
from rollout.errors import RolloutError, Stopped, list_some
from rollout.memory.torch_internals import use_expandable_segments
from rollout.policy.gpu_plan import AllocatorLimit, Gpu, measure_gpu
from rollout.training.failures import StepAbandoned
from rollout.training.interface import load_trainer_class
from rollout.training.rank import TrainingRank
from rollout.workers.actors import COLLECTIVE_MARGIN_S, Actor
from rollout.workers.calls import Actors, Call, Deadline, silent_ranks
from rollout.workers.placement import Bundles
from rollout.workers.ray_internals import ClusterFlag
from rollout.workers.rendezvous import Rendezvous, meeting_point

Result = TypeVar("Result")
IDLE_TIMEOUT_S = 30.0
ROOM_TIMEOUT_S = 30.0
TOKEN_PREFIX = ".storage-check-"


class TrainerActor(Actor):
    def import_trainer(self, class_path: str) -> None:
        """With what every model of transformers imports, as the engines have the device meanwhile."""
        load_trainer_class(class_path)
        import transformers.modeling_layers  # noqa: F401

    def measure_gpu(self) -> Gpu:
        return measure_gpu(self.device)

    def limit_allocator(self, limit: AllocatorLimit) -> None:
        card_bytes = torch.cuda.get_device_properties(self.device).total_memory
        torch.cuda.set_per_process_memory_fraction(limit.capacity / card_bytes, self.device)
        if limit.is_tight:  # they waste far less, but take longer to map after each generation
            use_expandable_segments()

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated() if self.device.type == "cuda" else 0

    def start(self, config: PolicyConfig, rank: int, rendezvous: Rendezvous, stop: ClusterFlag) -> list[str]:
        self.freeze_imports()
        timeout_s = config.recovery.trainer_timeout_s + COLLECTIVE_MARGIN_S
        self.join_group(rendezvous, rank, config.workers, self.device, timeout_s)
        self.rank = TrainingRank(config, self.device, stop.is_set)
        return self.rank.notes()

    def run(self, method: Callable[..., Result], arguments: tuple) -> Result:
        return method(self.rank, *arguments)

    def read_token(self, path: Path) -> str | None:
        """None unless it may also write beside it."""
        try:
            return path.read_text() if os.access(path.parent, os.W_OK) else None
        except OSError:
            return None

    def named_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self.rank.named_weights()

    def reload(self) -> None:
        """An engine that was killed takes a moment to give its memory back."""
        deadline = time.monotonic() + ROOM_TIMEOUT_S
        while True:
            try:
                return self.rank.reload()
            except torch.OutOfMemoryError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.5)


class Trainers(Actors[TrainerActor]):
    def __init__(self, config: PolicyConfig, bundles: Bundles, check_for_stop: Callable[[], None]) -> None:
        """They import their class meanwhile, and take only CUDA's own memory until `start`."""
        handles = [bundles.start_actor(TrainerActor, rank) for rank in range(config.workers)]
        deadline = Deadline(config.recovery.trainer_timeout_s, "recovery.trainer_timeout_s")
        super().__init__(handles, deadline, "Trainer")
        self.has_started = False
        self._config = config
        self._check_for_stop = check_for_stop
        self._stop = ClusterFlag(f"stop {bundles.group.id.hex()}")
        self._grace_ends: float | None = None
        self._may_be_busy = False
        # Asked before the import, which an actor would finish first.
        asked = self.ranks if bundles.device == "cuda" else ()
        self._gpus = {rank: self.begin(rank, TrainerActor.measure_gpu) for rank in asked}
        self._importing = {
            rank: self.begin(rank, TrainerActor.import_trainer, config.trainer.class_path)
            for rank in self.ranks
        }
        self._starting: dict[int, Call[list[str]]] = {}

    def smallest_gpu(self) -> Gpu:
        """As it was before either side had started."""
        return Gpu(*map(min, zip(*self.wait(self._gpus).values(), strict=True)))

    def start(self) -> list[str]:
        """Returns their notes. Called again, it waits for the same start, and fails as that did."""
        if not self._starting:
            self.wait(self._importing)
            rendezvous = meeting_point(self, self.ranks, self.deadline)
            self._starting = {
                rank: self.begin(rank, TrainerActor.start, self._config, rank, rendezvous, self._stop)
                for rank in self.ranks
            }
        notes = self.wait(self._starting)[0]
        self.has_started = True
        return notes

    def call_all(self, method: Callable[..., Result]) -> list[Result]:
        return self.call_ranks(method, [()] * len(self.handles))

    def call_ranks(self, method: Callable[..., Result], arguments: Sequence[tuple]) -> list[Result]:
        """After a stop, passes go on for their grace, so that a step which is nearly done is not lost."""
        if self._may_be_busy:
            self.require_idle()
        self._stop_after_grace()  # a step may be many calls, each too short to wait for
        self._may_be_busy = True
        try:
            with HeldInterrupts():  # a rank that alone got the call would wait for its peers for ever
                calls: dict[int, Call[Result]] = {
                    rank: Call(self.begin(rank, TrainerActor.run, method, own).reference, method.__name__)
                    for rank, own in enumerate(arguments)
                }
            results = self.wait(calls, while_waiting=self._stop_after_grace)
        except KeyboardInterrupt:
            self._stop.set()
            raise
        except StepAbandoned:
            self._check_for_stop()
            raise
        self._may_be_busy = False
        return list(results.values())

    def require_idle(self) -> None:
        """A rank whose peer failed alone is left waiting for it in a collective."""
        calls = {rank: self.begin(rank, TrainerActor.node) for rank in self.ranks}
        if silent := silent_ranks(calls, IDLE_TIMEOUT_S):
            raise RolloutError(
                f"Part of the weights is with trainer {list_some(map(str, silent))}, out of reach."
            )
        self._stop.clear()
        self._may_be_busy, self._grace_ends = False, None

    def require_shared(self, folder: Path) -> None:
        """The same path on another disk would take a rank's shards without an error, until a resume."""
        token = secrets.token_hex(8)
        path = folder / f"{TOKEN_PREFIX}{token}"  # a new name, about which no node has anything cached
        try:
            path.write_text(token)
            tokens = self.call(TrainerActor.read_token, path)
        except OSError as error:
            raise RolloutError(
                f"Cannot write to {folder}: {error.strerror}. Choose another folder."
            ) from error
        finally:
            for each in folder.glob(f"{TOKEN_PREFIX}*"):  # with any that a killed job left
                each.unlink()
        if apart := [str(rank) for rank, read in tokens.items() if read != token]:
            raise RolloutError(
                f"Trainer {list_some(apart)} does not see the files that this process writes to {folder}, or "
                "cannot write there. Put that folder on shared storage, which every node mounts at that path."
            )

    def _stop_after_grace(self) -> None:
        try:
            self._check_for_stop()
        except Stopped:
            self._grace_ends = self._grace_ends or time.monotonic() + self._config.recovery.stop_grace_s
            if time.monotonic() >= self._grace_ends:
                self._stop.set()
