"""What may be asked of an engine in which state. `Engine` and `RolloutWorkers` refuse in the same words."""

from collections.abc import Collection, Iterable
from typing import Any

from rollout.errors import RolloutError, require_choice
from rollout.memory.device_memory import TAGS, Tag

DISCARDED = "a level 2 sleep discarded them"
INCOMPLETE = "an update was left incomplete"


def require_ready(asleep: Collection[Tag], weights_fault: str | None) -> None:
    missing = []
    if asleep:
        missing.append(f"it is asleep, so call wake_up(tags={sorted(asleep)})")
    if weights_fault:
        missing.append(f"it has no valid weights, as {weights_fault}, so call update_weights()")
    if missing:
        raise RolloutError(f"The engine cannot generate: {'; and '.join(missing)}.")


def require_weights_awake(asleep: Collection[Tag]) -> None:
    if "weights" in asleep:
        raise RolloutError("The weights are asleep. Call wake_up(tags=['weights']) first.")


def require_sleep_level(level: object) -> None:
    require_choice("The sleep level", level, (1, 2))


def wake_tags(tags: Iterable[Tag] | None) -> list[Tag]:
    if tags is None:
        tags = TAGS
    is_list = isinstance(tags, Iterable) and not isinstance(tags, str)
    chosen: list[Any] = list(tags) if is_list else [tags]
    for tag in chosen:
        require_choice("Each wake tag", tag, TAGS)
    return chosen
