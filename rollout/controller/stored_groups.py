"""The unfinished groups of partial rollouts, in a checkpoint."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from rollout.controller.open_groups import OpenGroups, TrajectoryGroup
from rollout.controller.task import Problem
from rollout.episodes.trajectory import PROGRESS, lists_of, tokens_of
from rollout.errors import RolloutError
from rollout.redaction.secret_values import mask
from rollout.types import SamplingParams

FILE_NAME = "open_groups.json"
EXPERTS_FILE = "open_groups_experts.safetensors"  # only with routing replay


def write_groups(checkpoint: Path, groups: Mapping[int, TrajectoryGroup]) -> None:
    """The prompts are left out, since a group's number gives its prompt."""
    rows = [
        {
            "number": number,
            "seed": group.params.seed,
            "first_version": group.first_version,
            "attempts": [
                lists_of(trajectory.tokens) | {name: getattr(trajectory, name) for name in PROGRESS}
                for trajectory in group.trajectories
            ],
        }
        for number, group in groups.items()
    ]
    (checkpoint / FILE_NAME).write_text(json.dumps(mask(rows)))
    experts = {
        f"{number}/{index}": trajectory.experts
        for number, group in groups.items()
        for index, trajectory in enumerate(group.trajectories)
        if trajectory.experts is not None
    }
    if experts:
        save_file(experts, checkpoint / EXPERTS_FILE)


def read_groups(
    checkpoint: Path, groups: OpenGroups, problem_of: Callable[[int], Problem], params: SamplingParams
) -> None:
    experts = _read_experts(checkpoint / EXPERTS_FILE)
    try:
        for row in json.loads((checkpoint / FILE_NAME).read_bytes()):
            number = row["number"]
            groups.add(number, problem_of(number), replace(params, seed=row["seed"]), row["first_version"])
            group = groups.groups[number]
            group.trajectories = [
                replace(
                    fresh,
                    tokens=tokens_of(stored),
                    experts=experts.get(f"{number}/{index}"),
                    **{name: stored[name] for name in PROGRESS},
                )
                for index, (fresh, stored) in enumerate(zip(group.trajectories, row["attempts"], strict=True))
            ]
    except (OSError, ValueError, KeyError, TypeError, OverflowError) as error:
        raise RolloutError(
            f"{checkpoint / FILE_NAME} is damaged ({error!r}). Restore it, or move its checkpoint away."
        ) from error


def _read_experts(path: Path) -> dict[str, np.ndarray]:
    try:
        return load_file(path) if path.exists() else {}
    except (OSError, SafetensorError) as error:
        raise RolloutError(
            f"{path} is damaged ({error}). Restore it, or move its checkpoint away."
        ) from error
