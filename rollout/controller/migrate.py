"""Reads what earlier releases stored as if it were in the present format."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollout.config.learning import BUILT_IN_TRAINER, RELEASED_TRAINER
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
# What a run did before each of these keys existed. They are no defaults, and must never change.
LATER_KEYS: dict[str, Any] = {
    "exact": False,
    "reward_options": {},
    "engine": {"speculation": "auto", "implementation": "auto"},
    "episodes": {"options": {}, "max_open": 512},
    "algorithm": {
        "loss": "clipped",
        "options": {},
        "entropy_coef": 0.0,
        "keep_reference": False,
        "teacher_coef": 0.0,
        "importance": "token_truncate",
        "importance_floor": 0.0,
        "dynamic_sampling_reward": None,
        "overlong_buffer": 0,
        "overlong_penalty": 1.0,
        "mask_truncated": False,
    },
    "trainer": {
        "memory_gib": None,
        "warmup_steps": 0,
        "lr_schedule": "constant",
        "min_lr_ratio": 0.0,
        "betas": [0.9, 0.999],
        "eps": 1e-8,
        "routing_replay": False,
    },
    "validation": {
        "n": 1,
        "temperature": None,
        "top_p": None,
        "max_tokens": None,
        "pass_rewards": [],
        "pass_threshold": 1.0,
    },
    "checkpoint": {"weights_every": 0, "best": None, "best_is": "highest"},
    "recovery": {"stop_grace_s": 10},
    "teacher": {"path": None, "load_format": "safetensors"},
    "classifier": {
        "path": None,
        "dtype": "auto",
        "input": "auto",
        "label": None,
        "output": "auto",
        "max_model_len": None,
        "overlong": "fail",
        "batch_tokens": 8192,
    },
    "judge": {
        "path": None,
        "dtype": "auto",
        "template": None,
        "score_pattern": r"(?i)\bscore\**:[\s*]*(-?\d+(?:\.\d+)?)",
        "scale": [0.0, 10.0],
        "choices": [],
        "max_tokens": 512,
        "temperature": 0.0,
        "thinking": None,
        "max_model_len": None,
        "tensor_parallel": 1,
    },
}


def upgrade(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The record of a run, an evaluation or a file of samples. Formats 1 and 2 lack `made_from`."""
    settings = dict(stored)
    if settings.get("trainer", {}).get("class_path") == RELEASED_TRAINER:
        settings["trainer"] = settings["trainer"] | {"class_path": BUILT_IN_TRAINER}
    if not stored or MADE_FROM in stored:
        return settings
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
        return {**best, "record": upgrade(best["record"])}
    settings = dict(best["basis"])
    metric, direction = settings.pop("best")
    settings["checkpoint"] = {"best": metric, "best_is": direction}
    for section in ("classifier", "judge"):
        settings[section] = {"path": settings[section]}
    record = upgrade(settings | {"code_files": run.get(MADE_FROM, {}).get(REWARD_CODE, {})})
    return {key: best[key] for key in ("step", "metric", "value")} | {"record": record}


def with_later_keys(stored: Mapping[str, Any]) -> dict[str, Any]:
    filled = dict(stored)
    for name, value in LATER_KEYS.items() if stored else ():
        filled[name] = value | stored.get(name, {}) if isinstance(value, dict) else stored.get(name, value)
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
