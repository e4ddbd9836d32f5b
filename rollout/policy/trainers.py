"""The trainer actors of a run. They hold its only copy of the state, so losing one ends the job."""

import os
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch

from rollout.config import TrainConfig
from rollout.episodes.trajectory import Share
from rollout.errors import RolloutError, Stopped, list_some
from rollout.training.interface import StepAbandoned, load_trainer_class, train_share
from rollout.user_code import UserCode
from rollout.weights.files import find_model
from rollout.workers.actors import COLLECTIVE_MARGIN_S, Actor
from rollout.workers.calls import Actors, Deadline, silent_ranks
from rollout.workers.placement import Bundles
from rollout.workers.ray_internals import ClusterFlag
from rollout.workers.rendezvous import Rendezvous, meeting_point

IDLE_TIMEOUT_S = 30.0
ROOM_TIMEOUT_S = 30.0
TOKEN_PREFIX = ".storage-check-"


class TrainerActor(Actor):
    def import_trainer(self, class_path: str) -> None:
        self._trainer_class = load_trainer_class(class_path)

    def card_bytes(self) -> int | None:
        is_gpu = self.device.type == "cuda"
        return torch.cuda.get_device_properties(self.device).total_memory if is_gpu else None

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated() if self.device.type == "cuda" else 0

    def start(self, config: TrainConfig, rank: int, rendezvous: Rendezvous, stop: ClusterFlag) -> None:
        timeout_s = config.recovery.trainer_timeout_s + COLLECTIVE_MARGIN_S
        self.join_group(rendezvous, rank, config.workers, self.device, timeout_s)
        # A user's trainer may hand model.path to from_pretrained, which takes no NAME@COMMIT.
        folder = find_model(config.model.path, weights=config.model.load_format != "dummy")
        config = replace(config, model=replace(config.model, path=str(folder)))
        self.trainer = self._trainer_class(config, self.device)
        if hasattr(self.trainer, "watch_for_stop"):
            self.trainer.watch_for_stop(stop.is_set)

    def notes(self) -> list[str]:
        return self.trainer.notes() if hasattr(self.trainer, "notes") else []

    def use_loss(self, code: UserCode) -> None:
        if hasattr(self.trainer, "use_loss"):
            self.trainer.use_loss(code)

    def read_token(self, path: Path) -> str | None:
        """None unless it may also write beside it."""
        try:
            return path.read_text() if os.access(path.parent, os.W_OK) else None
        except OSError:
            return None

    def train(self, share: Share) -> dict[str, float]:
        return train_share(self.trainer, share)

    def measure_teacher_kl(self, share: Share) -> float:
        return self.trainer.measure_teacher_kl(share)  # type: ignore[attr-defined]

    def named_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self.trainer.named_weights()

    def offload(self) -> None:
        self.trainer.offload()

    def reload(self) -> None:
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

    def save_weights(self, folder: Path) -> None:
        self.trainer.save_weights(folder)  # type: ignore[attr-defined]

    def load(self, folder: Path) -> None:
        self.trainer.load(folder)


class Trainers(Actors[TrainerActor]):
    def __init__(self, config: TrainConfig, bundles: Bundles) -> None:
        """They import their class meanwhile, and take no memory of the device until `start`."""
        handles = [bundles.start_actor(TrainerActor, rank) for rank in range(config.workers)]
        deadline = Deadline(config.recovery.trainer_timeout_s, "recovery.trainer_timeout_s")
        super().__init__(handles, deadline, "Trainer")
        self._config = config
        self._stop = ClusterFlag(f"stop {bundles.group.id.hex()}")
        # Asked before the import, which an actor would finish first.
        asked = self.ranks if config.trainer.offload is None else ()
        self._card_sizes = {rank: self.begin(rank, TrainerActor.card_bytes) for rank in asked}
        self._importing = {
            rank: self.begin(rank, TrainerActor.import_trainer, config.trainer.class_path)
            for rank in self.ranks
        }

    def smallest_card_bytes(self) -> int | None:
        """None on a CPU, or if `trainer.offload` leaves nothing to choose."""
        return min(filter(None, self.wait(self._card_sizes).values()), default=None)

    def start(self, config: TrainConfig) -> None:
        """`config` has what could be settled only once the engines had started."""
        self._config = config
        self.wait(self._importing)
        self.require_shared(Path(self._config.output_dir))
        rendezvous = meeting_point(self, self.ranks, self.deadline)
        self.wait(
            {
                rank: self.begin(rank, TrainerActor.start, self._config, rank, rendezvous, self._stop)
                for rank in self.ranks
            }
        )

    def use_loss(self, code: UserCode) -> None:
        self.call(TrainerActor.use_loss, code)

    def measure_teacher_kl(self, shares: list[Share]) -> float:
        calls = {
            rank: self.begin(rank, TrainerActor.measure_teacher_kl, share)
            for rank, share in enumerate(shares)
        }
        return self.wait(calls)[0]

    def save_weights(self, folder: Path) -> None:
        self.call(TrainerActor.save_weights, folder)

    def require_shared(self, folder: Path) -> None:
        """The same path on another disk would take a rank's shards without an error, until a resume."""
        token = secrets.token_hex(8)
        path = folder / f"{TOKEN_PREFIX}{token}"  # a new name, about which no node has anything cached
        try:
            path.write_text(token)
            tokens = self.call(TrainerActor.read_token, path)
        except OSError as error:
            raise RolloutError(
                f"Cannot write to {folder}: {error.strerror}. Choose another output_dir."
            ) from error
        finally:
            for each in folder.glob(f"{TOKEN_PREFIX}*"):  # with any that a killed job left
                each.unlink()
        if apart := [str(rank) for rank, read in tokens.items() if read != token]:
            raise RolloutError(
                f"Trainer {list_some(apart)} does not see the files that this process writes to {folder}, or "
                "cannot write there. Put output_dir on shared storage, which every node mounts at that path."
            )

    def train(self, shares: list[Share], check_for_stop: Callable[[], None]) -> dict[str, float]:
        """A step that ends within its grace after a stop is returned like any other."""
        calls = {rank: self.begin(rank, TrainerActor.train, share) for rank, share in enumerate(shares)}
        try:
            return self.wait(calls, while_waiting=check_for_stop)[0]
        except Stopped as stop:
            grace_ends = time.monotonic() + self._config.recovery.stop_grace_s

            def stop_after_grace() -> None:
                if time.monotonic() >= grace_ends:
                    self._stop.set()

            try:
                return self.wait(calls, while_waiting=stop_after_grace)[0]
            except StepAbandoned:
                raise stop from None
            finally:
                self._stop.clear()

    def require_idle(self) -> None:
        """A rank whose peer failed alone is left waiting for it in a collective."""
        calls = {rank: self.begin(rank, TrainerActor.node) for rank in self.ranks}
        if silent := silent_ranks(calls, IDLE_TIMEOUT_S):
            raise RolloutError(
                f"Part of the weights is with trainer {list_some(map(str, silent))}, out of reach."
            )
