"""What the controller needs from a trainer. `trainer.class_path` names the class."""

import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch

from rollout.config import AlgorithmConfig, TrainConfig
from rollout.controller.planning import with_advantages
from rollout.episodes.trajectory import Score, Share, Trajectory
from rollout.errors import RolloutError
from rollout.models.description import chosen_share_of
from rollout.models.registry import native_obstacle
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

    Its `config.model.path` is a folder on its own node, which for a hub model holds the run's commit.

    It may also have `watch_for_stop(should_stop)`. Once that function returns true on any rank, `train`
    may undo its step and raise `StepAbandoned` on all of them. For checkpoints that hold only the model,
    it needs `save_weights(folder)`. The sentences that its `notes()` returns are shown at the start.
    """

    def __init__(self, config: TrainConfig, device: torch.device) -> None: ...

    def train(self, groups: list[ScoredGroup]) -> dict[str, float]:
        """Learn from this rank's share of a step, and return metrics over all ranks.

        Before any update it must pass the batch's log-prob gap to `rollout.training.guard.LogprobGap`.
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


def train_share(trainer: Any, share: Share) -> dict[str, float]:
    if "train" not in getattr(trainer, "__dict__", {}) and takes_shares(type(trainer)):
        return trainer.train_share(share)
    return trainer.train(groups_of(share))


def takes_shares(trainer_class: type) -> bool:
    """The built-in trainer takes a share as it is, unless a subclass has put its own `train` in the way."""
    for scope in trainer_class.__mro__:
        if {"train", "train_share"} & vars(scope).keys():
            return "train_share" in vars(scope)
    return False


def groups_of(share: Share) -> list[ScoredGroup]:
    groups: dict[int, ScoredGroup] = {}
    for number, minibatch in enumerate(share.minibatches):
        for trajectory in minibatch:
            if trajectory.group not in groups:
                prompt_ids, version = trajectory.prompt_ids.tolist(), share.weight_version
                groups[trajectory.group] = ScoredGroup(prompt_ids, [], [], version, number, trajectory.origin)
            if trajectory.prompt_ids.tolist() != groups[trajectory.group].prompt_ids:
                raise RolloutError(
                    f"{trajectory.origin}: reset gave its samples different first observations, and your "
                    "trainer's groups have one prompt each. Draw the observation from the row."
                )
            groups[trajectory.group].samples.append(trajectory.as_sample())
            groups[trajectory.group].rewards.append(trajectory.reward)
    return [groups[place] for place in sorted(groups)]


def share_of(groups: list[ScoredGroup], config: AlgorithmConfig) -> Share:
    """Groups that have not been assigned to an update are dealt out in turn."""
    version = max((group.weight_version for group in groups), default=0)
    scored = [
        [
            Trajectory.of_sample(group.prompt_ids, sample, origin=group.origin, score=Score(reward, {}))
            for sample, reward in zip(group.samples, group.rewards, strict=True)
        ]
        for group in groups
    ]
    judged, _ = with_advantages(scored, config, step=version + 1)
    minibatches: list[list[Trajectory]] = [[] for _ in range(config.updates_per_step)]
    for place, group in enumerate(groups):
        minibatches[place % len(minibatches) if group.minibatch is None else group.minibatch] += judged[place]
    return Share(minibatches, version)


def require_replayable_routing(model_config: Any, implementation: str) -> None:
    kind = model_config.model_type
    if implementation == "transformers" or native_obstacle(model_config):
        raise RolloutError(
            f"trainer.routing_replay needs the engine's own layers to record the experts, and this "
            f"{kind} model would run on transformers'. Set trainer.routing_replay=false."
        )
    if not chosen_share_of(model_config):
        raise RolloutError(
            f"trainer.routing_replay is for a mixture of experts, and this {kind} model has no experts. "
            "Set trainer.routing_replay=false."
        )


def load_trainer_class(class_path: str) -> type[Trainer]:
    try:
        return pkgutil.resolve_name(class_path)
    except (ImportError, AttributeError, ValueError) as error:
        raise RolloutError(f"trainer.class_path {class_path!r} cannot be imported: {error}.") from error
