"""The unfinished groups of partial rollouts, in a checkpoint."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from rollout.controller.open_groups import EpisodeGroup, OpenGroups
from rollout.data.prompts import Problem
from rollout.episodes.episode import Episode
from rollout.errors import RolloutError
from rollout.images.marks import images_in
from rollout.redaction.secret_values import mask
from rollout.types import SamplingParams

FILE_NAME = "open_groups.json"
EXPERTS_FILE = "open_groups_experts.safetensors"  # only with routing replay
TOKEN_COLUMNS = {"token_ids": np.int32, "logprobs": np.float32, "weight_versions": np.int64}
# With the token columns, these are all that a checkpoint needs of an episode that is under way.
PROGRESS = (
    "max_tokens",
    "turn_start",
    "text",
    "messages",
    "awaits_response",
    "environment_reward",
    "tool_errors",
    "ending",
    "failure",
)


def as_resumed(group: EpisodeGroup, version: int) -> EpisodeGroup:
    """One whose episodes have a state, or were shown images, starts again, with the weights of this version.

    Its ended episodes do too. To keep them, and draw only the slow ones again, would favour quick ones.
    """
    if not any(
        episode.has_instance or episode.is_agent or images_in(episode.messages) for episode in group.episodes
    ):
        return group
    fresh = [Episode(max_tokens=group.params.max_tokens)] * len(group.episodes)
    return replace(group, first_version=version, episodes=fresh)


def write_groups(checkpoint: Path, groups: Mapping[int, EpisodeGroup]) -> None:
    """The prompts are left out, since a group's number gives its prompt."""
    episodes = {number: list(map(_without_keys, group.episodes)) for number, group in groups.items()}
    rows = [
        {
            "number": number,
            "seed": group.params.seed,
            "first_version": group.first_version,
            "attempts": [
                {name: getattr(episode, name) for name in (*TOKEN_COLUMNS, *PROGRESS)}
                for episode in episodes[number]
            ],
        }
        for number, group in groups.items()
    ]
    (checkpoint / FILE_NAME).write_text(json.dumps(rows))
    experts = {
        f"{number}/{index}": episode.experts
        for number in groups
        for index, episode in enumerate(episodes[number])
        if episode.experts is not None
    }
    if experts:
        save_file(experts, checkpoint / EXPERTS_FILE)


def _without_keys(episode: Episode) -> Episode:
    """Token ids would spell a key that is masked in the text, so such an episode is stored as not begun."""
    texts = [episode.text, episode.messages, episode.failure]
    return episode if mask(texts) == texts else Episode(max_tokens=episode.max_tokens)


def read_groups(
    checkpoint: Path, groups: OpenGroups, problem_of: Callable[[int], Problem], params: SamplingParams
) -> None:
    experts = _read_experts(checkpoint / EXPERTS_FILE)
    try:
        for row in json.loads((checkpoint / FILE_NAME).read_bytes()):
            number = row["number"]
            groups.add(number, problem_of(number), replace(params, seed=row["seed"]), row["first_version"])
            group = groups.groups[number]
            group.episodes = [
                _restored(fresh, stored, experts.get(f"{number}/{index}"))
                for index, (fresh, stored) in enumerate(zip(group.episodes, row["attempts"], strict=True))
            ]
    except (OSError, ValueError, KeyError, TypeError, OverflowError) as error:
        raise RolloutError(
            f"{checkpoint / FILE_NAME} is damaged ({error!r}). Restore it, or move its checkpoint away."
        ) from error


def _restored(fresh: Episode, stored: Mapping[str, Any], experts: np.ndarray | None) -> Episode:
    columns = {name: np.fromiter(stored[name], dtype).tolist() for name, dtype in TOKEN_COLUMNS.items()}
    if len({len(column) for column in columns.values()}) > 1:
        raise ValueError(f"the lengths of {', '.join(columns)} differ")
    return replace(fresh, experts=experts, **columns, **{name: stored[name] for name in PROGRESS})


def _read_experts(path: Path) -> dict[str, np.ndarray]:
    try:
        return load_file(path) if path.exists() else {}
    except (OSError, SafetensorError) as error:
        raise RolloutError(
            f"{path} is damaged ({error}). Restore it, or move its checkpoint away."
        ) from error
