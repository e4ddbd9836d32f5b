"""What the controller needs from a trainer. `trainer.class_path` names the class."""

import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch

from rollout.config import TrainConfig
from rollout.errors import RolloutError
from rollout.types import Sample


@dataclass(frozen=True)
class ScoredGroup:
    prompt_ids: list[int]
    samples: list[Sample]
    """A token whose weight version is `OBSERVED` came from a tool, and must stay out of the loss."""
    rewards: list[float]
    weight_version: int = 0
    """The trainer's. With partial rollouts, some tokens are older."""
    minibatch: int | None = None
    """Which of the step's `algorithm.updates_per_step` it belongs to, on any number of workers."""
    origin: str = ""
    """The file and row of its prompt, for messages."""

    @property
    def token_count(self) -> int:
        return sum(len(self.prompt_ids) + len(sample.token_ids) for sample in self.samples)


class StepAbandoned(RolloutError):
    """A trainer gave up its step, as the job was asked to stop."""


class Trainer(Protocol):
    """One rank. torch.distributed is ready before it is built, and every rank gets every call.

    It may also have `watch_for_stop(should_stop)`. Once that function returns true on any rank, `train`
    may undo its step and raise `StepAbandoned` on all of them.
    """

    def __init__(self, config: TrainConfig, device: torch.device) -> None: ...

    def train(self, groups: list[ScoredGroup]) -> dict[str, float]:
        """Learn from this rank's share of a step, and return metrics over all ranks.

        Before any update it must pass the batch's log-prob gap to `rollout.guard.LogprobGap`.
        If it raises, the last step is saved provided that the weights are still that step's.
        """

    def named_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Every parameter, whole, under its Hugging Face name, in the same order on each rank."""

    def offload(self) -> None:
        """Leave the device to the engine."""

    def reload(self) -> None: ...

    def save(self, folder: Path) -> None:
        """Write a Hugging Face model, and whatever else `load` needs, into an existing folder."""

    def load(self, folder: Path) -> None:
        """Return to exactly the state that `save` wrote."""


def load_trainer_class(class_path: str) -> type[Trainer]:
    try:
        return pkgutil.resolve_name(class_path)
    except (ImportError, AttributeError, ValueError) as error:
        raise RolloutError(f"trainer.class_path {class_path!r} cannot be imported: {error}.") from error
