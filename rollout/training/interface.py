"""What a `Policy` needs from a trainer. `trainer.class_path` names the class."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

import torch

from rollout.config import PolicyConfig
from rollout.errors import RolloutError
from rollout.training.batch_loss import BatchLoss
from rollout.training.sequences import TokenSequence


class Trainer(ABC):
    """One rank of the policy. torch.distributed is ready before it is built, and every rank gets every call.

    A rank's sequences all have targets and may be none. Log-probs are taken at a sequence's `temperature`,
    or at `config.sampling.temperature` where that is None.
    """

    supports_exact = False
    supports_routing_replay = False
    """Whether it sends each token to the sequence's `experts`."""
    supports_images = False
    """Whether it shows the model each sequence's `images`."""
    supports_filters = False
    """Whether its loss gets log-probs over the tokens that a sequence's `filters` keep, if it has any.

    Those always include the target. The unfiltered log-probs are then the loss's fourth argument.
    """

    @abstractmethod
    def __init__(self, config: PolicyConfig, device: torch.device) -> None:
        """`config.model.path` is a folder on this node, which for a hub model holds the run's commit."""

    @abstractmethod
    def logprobs(self, sequences: list[TokenSequence]) -> list[torch.Tensor]:
        """For each sequence, those of its targets. It is called without gradients."""

    @abstractmethod
    def forward_backward(self, sequences: list[TokenSequence], loss: BatchLoss) -> None:
        """Give each sequence to `loss` once, in any micro-batches, and add up the terms' gradients.

        They are summed over the ranks, not averaged. Where gradients are off, make no backward pass.
        """

    @abstractmethod
    def optim_step(self, learning_rate: float, gradient_scale: float) -> dict[str, float] | None:
        """Multiply the gradients by `gradient_scale`, step, and return metrics with `grad_norm`.

        None asks for the passes to be made again, as after an overflow at some loss scale.
        """

    @abstractmethod
    def zero_grad(self) -> None:
        """It is called after each step, after a pass that failed, and before the engine gets the device."""

    @abstractmethod
    def named_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Every parameter, whole, under its Hugging Face name, in the same order on each rank."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write a Hugging Face model, and whatever else `load` needs, into an existing folder."""

    @abstractmethod
    def load(self, folder: Path) -> None:
        """Return to exactly the state that `save` wrote."""

    def save_weights(self, folder: Path) -> None:
        """For checkpoints that need only the model."""
        self.save(folder)

    def offload(self) -> None:  # noqa: B027
        """Leave the device to the engine."""

    def reload(self) -> None:  # noqa: B027
        """Come back after `offload`."""

    def commit(self) -> None:  # noqa: B027
        """From now on, the present state is the one that `rollback` returns to."""

    def rollback(self) -> None:
        """Undo each `optim_step` and `load` since the last `commit`."""
        raise RolloutError("The trainer had begun to update its weights, and has no rollback() to undo that.")

    def notes(self) -> list[str]:
        """Sentences to show at the start."""
        return []


def load_trainer_class(class_path: str) -> type[Trainer]:
    try:
        found = pkgutil.resolve_name(class_path)
    except (ImportError, AttributeError, ValueError) as error:
        raise RolloutError(f"trainer.class_path {class_path!r} cannot be imported: {error}.") from error
    if not (isinstance(found, type) and issubclass(found, Trainer)):
        raise RolloutError(f"trainer.class_path {class_path!r} must name a subclass of rollout.Trainer.")
    if missing := sorted(found.__abstractmethods__):
        raise RolloutError(f"trainer.class_path {class_path!r} lacks the methods {', '.join(missing)}.")
    return found
