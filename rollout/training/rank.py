"""All that one rank trains or consults: the policy, and any critic, reference and teacher."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from rollout.config import PolicyConfig
from rollout.errors import RolloutError
from rollout.memory.shared import MemoryHandle
from rollout.models.adapter import AdapterSpec
from rollout.training.batch_loss import BatchLoss, LossSpec, PassResult, end_to_end
from rollout.training.building import with_model
from rollout.training.failures import WRITE_ADVICE, failing_together
from rollout.training.file_writer import Digests, FileWriter
from rollout.training.filters import require_filter_support, with_filters
from rollout.training.interface import load_trainer_class
from rollout.training.memory_plan import bytes_of, room_for_passes, update_bytes
from rollout.training.networks import load_frozen_model
from rollout.training.ranks import Ranks
from rollout.training.runner import Runner
from rollout.training.sequences import TokenSequence
from rollout.training.sharded_state import new_writer
from rollout.training.trainer import CriticTrainer, NativeTrainer, NetworkTrainer

Role = Literal["policy", "critic", "reference", "teacher"]


class TrainingRank:
    """Only the policy may be a user's class, which thus gets every algorithm. Every rank gets every call."""

    def __init__(
        self, config: PolicyConfig, device: torch.device, should_stop: Callable[[], bool] = lambda: False
    ) -> None:
        # A user's trainer may hand model.path to from_pretrained, which takes no NAME@COMMIT.
        self._config = config = with_model(config, config.model.path, config.model.load_format)
        self._device = device
        self._ranks = Ranks(device)
        self.models: dict[Role, Any] = {}
        if config.teacher.path:  # first, so that it has left the device before the policy comes
            teacher = load_frozen_model(config, device, config.teacher.path, config.teacher.load_format)
            self.models["teacher"] = Runner(teacher, config, device)
            self.models["teacher"].offload()
        self.models["policy"] = self.policy = load_trainer_class(config.trainer.class_path)(config, device)
        network = self.policy.network if isinstance(self.policy, NativeTrainer) else None
        self._adapter, self._base = (network.adapter, network.base) if network else (None, None)
        if config.algorithm.has_reference and (config.reference.path or not self._adapter):
            reference = load_frozen_model(config, device, config.reference.path)
            self.models["reference"] = Runner(reference, config, device)
        if config.algorithm.has_critic:
            self.models["critic"] = CriticTrainer(config, device, self._base)
        self._built_in = [model for model in self.models.values() if isinstance(model, Runner)]
        self._resident = [model for role, model in self.models.items() if role != "teacher"]
        self._trained = [self.models[role] for role in ("policy", "critic") if role in self.models]
        self._built_in_trainers = [model for model in self._trained if isinstance(model, NetworkTrainer)]
        self._changed: set[Any] = set()
        self._revision = 0
        self._writers: dict[Path, FileWriter] = {}
        """Of the saves that have begun, by folder."""
        for ranks in (self._ranks, *(model.ranks for model in self._built_in)):
            ranks.should_stop = should_stop
        self._plan_memory()  # it refuses a limit that is too low
        self.release_memory()

    def notes(self) -> list[str]:
        teacher = self.models.get("teacher")
        of_teacher = [f"The teacher runs on {teacher.network.layers_description}"] if teacher else []
        return self.policy.notes() + of_teacher

    def adapter(self) -> AdapterSpec | None:
        """What the engine runs unmerged, if `named_weights` gives only that."""
        return self._adapter.spec if self._adapter else None

    def shared_base(self) -> MemoryHandle | None:
        return self._base.handle if self._base else None

    @torch.no_grad()
    def logprobs(self, sequences: list[TokenSequence], role: Role) -> np.ndarray:
        with self._computing():
            if role == "teacher":
                parts = self._teachers_logprobs(sequences)
            elif role in self.models:
                parts = self.models[role].logprobs(sequences)
            else:
                assert isinstance(self.policy, NativeTrainer) and self._adapter
                with self._adapter.as_at_start():
                    parts = self.policy.score(sequences, as_policy=False)
        if [tuple(part.shape) for part in parts] != [(each.target_count,) for each in sequences]:
            raise RolloutError("The trainer's logprobs must give each sequence one value for each target.")
        return end_to_end(parts)

    def forward_backward(
        self,
        sequences: list[TokenSequence],
        scales: Sequence[float],
        role: Role,
        spec: LossSpec,
        learns: bool,
    ) -> PassResult:
        corrects = spec.is_policy_loss and self._config.algorithm.correct_filters
        sequences = with_filters(sequences, self._config.sampling.params().filters if corrects else None)
        if corrects and not self.policy.supports_filters:
            with failing_together():
                if any(each.filters for each in sequences):
                    require_filter_support(type(self.policy))
        with self._computing(), torch.set_grad_enabled(learns):
            loss = BatchLoss(sequences, scales, spec, self._config.algorithm, self._device)
            self.models[role].forward_backward(sequences, loss)
        return loss.result()

    def optim_step(self, role: Role, learning_rate: float, gradient_scale: float) -> dict[str, float] | None:
        model = self.models[role]
        self._changed.add(model)
        with _explaining_lack_of_memory():
            metrics = model.optim_step(learning_rate, gradient_scale)
        model.zero_grad()
        return metrics

    def zero_grad(self) -> None:
        for model in self._trained:
            model.zero_grad()

    def settle(self, revision: int) -> None:
        """Keeps the changes since the last call if the driver has counted them, and else undoes them."""
        self.zero_grad()
        for model in self._changed:
            model.commit() if revision > self._revision else model.rollback()
        self._changed, self._revision = set(), revision

    def named_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self.policy.named_weights()

    def save(self, folder: Path, weights_only: bool) -> None:
        if weights_only:
            return self.policy.save_weights(folder)
        self.policy.save(folder)
        if critic := self.models.get("critic"):
            with critic.blocking_writer() as writer:
                critic.write(writer, folder / "critic")

    def begin_save(self, folder: Path, weights_only: bool) -> None:
        """Only for the built-in trainer. The files are written while later calls run."""
        assert isinstance(self.policy, NativeTrainer)
        critic = None if weights_only else self.models.get("critic")
        writer = new_writer()
        try:
            for trainer in filter(None, (self.policy, critic)):
                trainer.lend_state(writer)
            self.policy.write(writer, folder, weights_only)
            if critic:
                critic.write(writer, folder / "critic")
        except BaseException:
            writer.wait()
            raise
        self._writers[folder] = writer

    def is_saving(self, folder: Path) -> bool:
        """Like `finish_save`, it needs neither the device nor the other ranks."""
        return self._writers[folder].is_writing

    def finish_save(self, folder: Path) -> Digests:
        try:
            return self._writers.pop(folder).finish()
        except OSError as error:
            raise RolloutError(f"{error}. {WRITE_ADVICE}") from None

    def saves_in_background(self) -> bool:
        """A user's class may have its own `save`, even if it derives from ours."""
        return type(self.policy) is NativeTrainer

    def load(self, folder: Path) -> None:
        self._changed |= set(self._trained)
        self.policy.load(folder)
        if critic := self.models.get("critic"):
            critic.load(folder / "critic")

    def release_memory(self) -> None:
        """The engine is another process, and cannot reclaim what this one's allocator holds."""
        self.zero_grad()
        for model in self._built_in:
            model.network.forget_copies()
        self._has_plan = False
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def stay(self) -> None:
        """In place of `offload`. The copy for a rollback then overlaps with generation."""
        self.release_memory()
        for trainer in self._built_in_trainers:
            trainer.back_up()

    def offload(self) -> None:
        for model in self._resident:
            model.offload()
        self.release_memory()

    def reload(self) -> None:
        for model in self._resident:
            model.reload()

    @contextmanager
    def _computing(self) -> Iterator[None]:
        self._ranks.check_for_stop()
        for trainer in self._built_in_trainers:
            trainer.make_room_for_passes()
        if not self._has_plan:
            self._plan_memory()
        with _explaining_lack_of_memory():
            yield

    def _plan_memory(self) -> None:
        trainers = self._built_in_trainers
        gradients = [bytes_of(trainer.optimizer.parameters.values()) for trainer in trainers]
        coming = update_bytes(gradients, any(trainer.network.keeps_copies for trainer in trainers))
        held = sum(model.state_bytes for model in self._resident if isinstance(model, Runner))
        room = room_for_passes(self._config.trainer, self._device, held, coming)
        for model in self._built_in:
            model.room = room
        self._has_plan = True

    def _teachers_logprobs(self, sequences: list[TokenSequence]) -> list[torch.Tensor]:
        """The teacher is on the device only meanwhile."""
        teacher = self.models["teacher"]
        try:
            teacher.reload()
            parts = teacher.logprobs(sequences)
        finally:
            teacher.offload()
        with failing_together():
            if not np.isfinite(end_to_end(parts)).all():
                raise RolloutError(
                    "The teacher's log-probs are not finite. Check the weights in teacher.path, "
                    "and if model.dtype is float16, set it to bfloat16."
                )
        return parts


@contextmanager
def _explaining_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise RolloutError(
            f"The trainer ran out of GPU memory ({str(error).partition(' GPU ')[0].rstrip('.')}). "
            "Lower trainer.micro_batch_tokens or trainer.memory_gib, or set "
            "trainer.gradient_checkpointing=true."
        ) from None
