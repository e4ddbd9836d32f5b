"""Reads what earlier releases stored as if it were in the present format."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from typing import Any

from rollout.controller.changes import ALGORITHM_CODE, DATA, REWARD_CODE, Change
from rollout.controller.pinned_models import MADE_FROM, MODEL_SECTIONS
from rollout.controller.record import MODELS, model_digests
from rollout.data.sources import find_files
from rollout.errors import RolloutError

TYPED_TEXT = ("sampling.stop", "data.system_prompt", "data.chat_template_options", "scoring.format_pattern")
NEW_READING = (
    "This release reads data and settings more fully than the one that stored the run. "
    "See the prompts with `rollout data FILE model.path=MODEL`."
)


def upgrade(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The record of a run, an evaluation or a file of samples. Formats 1 and 2 lack `made_from`."""
    if not stored or MADE_FROM in stored:
        return dict(stored)
    settings = dict(stored)
    code = settings.pop("code_files", {})
    models: dict[str, str] = {}
    for name in MODEL_SECTIONS:
        section = settings.get(name) or {}
        # What lies at the stored path now is all that can be known of that model.
        if os.path.isabs(section.get("path") or ""):
            with suppress(RolloutError):
                models |= model_digests(name, section["path"], section.get("load_format"))
    return settings | {MADE_FROM: {MODELS: models, REWARD_CODE: code, ALGORITHM_CODE: code}}


def upgrade_best(best: Mapping[str, Any], run: Mapping[str, Any]) -> dict[str, Any]:
    """Format 2 kept some settings under `basis`. The rest is known only from the run's own record."""
    if "basis" not in best:
        return dict(best)
    settings = dict(best["basis"])
    metric, direction = settings.pop("best")
    settings["checkpoint"] = {"best": metric, "best_is": direction}
    for section in ("classifier", "judge"):
        settings[section] = {"path": settings[section]}
    record = upgrade(settings | {"code_files": run.get(MADE_FROM, {}).get(REWARD_CODE, {})})
    return {key: best[key] for key in ("step", "metric", "value")} | {"record": record}


def with_later_keys(stored: Mapping[str, Any], config: Any) -> dict[str, Any]:
    """A key that a stored run lacks is from a later release. Its default is what that run did."""
    filled = dict(stored)
    for field in fields(config) if stored else ():
        section = getattr(config, field.name)
        if is_dataclass(section) and field.name in stored:
            if field.name != "data":  # its effects are in the fingerprint
                filled[field.name] = with_later_keys(stored[field.name], section)
        elif field.name not in stored:
            default = field.default if field.default_factory is MISSING else field.default_factory()
            if default is not MISSING:
                filled[field.name] = vars(default) if is_dataclass(default) else default
    return filled


def new_readings(changes: list[Change], stored: Mapping[str, Any], stored_in: Path) -> list[Change]:
    """Those of a first-release run's changes that the same command and files give, as they now read."""
    found = [
        change
        for change in changes
        if change.setting in TYPED_TEXT and _without_escapes(change.before) == _without_escapes(change.now)
    ]
    rows = [change for change in changes if change.setting == DATA]
    has_other_paths = any(change.is_among(("data.train", "data.val")) for change in changes)
    if rows and not has_other_paths and _last_written(stored["data"]) <= stored_in.stat().st_mtime:
        return found + rows
    return found


def _last_written(data: Mapping[str, Any]) -> float:
    """That release recorded the rows only as it read them, so the files' times must stand in for content."""
    times = [0.0]
    for source in filter(None, (data["train"], data["val"])):
        with suppress(RolloutError):  # the built-in task has no file
            times += [path.stat().st_ctime for path in find_files(source)]
    return max(times)


def _without_escapes(value: Any) -> str:
    """The same for a control character, and for the backslash and letter that stand for it."""
    text = json.dumps(value)
    for code, letter in {"u0007": "a", "u000b": "v", "u001b": "e"}.items():
        text = text.replace(code, letter)
    return text.replace("\\", "").replace('"', "")
