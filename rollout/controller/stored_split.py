"""Keeps a run's split of its prompts in its folder."""

import json
from pathlib import Path

from rollout.config import EvalConfig, TrainConfig
from rollout.data.held_out import Split
from rollout.data.splits import UnstoredSplit
from rollout.errors import RolloutError
from rollout.models.registry import read_json
from rollout.tracking.logs import replace_file

SPLIT_FILE = "run_split.json"
_CONFIG_FILE = "run_config.json"
_FORMATS_WITHOUT_SPLIT = (1, 2)


def write_split(run: Path, split: Split) -> None:
    replace_file(run / SPLIT_FILE, json.dumps(vars(split), default=sorted) + "\n")


def earlier_split(config: TrainConfig, output_dir: Path, resumes: bool) -> Split | UnstoredSplit | None:
    """That of the run which is resumed, or whose held-out rows are evaluated."""
    if not isinstance(config, EvalConfig):
        return _read_split(output_dir) if resumes else None
    if config.data.val is None:
        for inside_run in (Path(config.model.path), output_dir):  # RUN/checkpoints/step-N and RUN/eval/TIME
            run = inside_run.parent.parent
            if inside_run.parent.name in ("checkpoints", "eval") and (run / _CONFIG_FILE).is_file():
                return _read_split(run)
    return None


def _read_split(run: Path) -> Split | UnstoredSplit:
    path, settings = run / SPLIT_FILE, read_json(run / _CONFIG_FILE)
    if not path.exists() and (version := settings.get("format_version")) in _FORMATS_WITHOUT_SPLIT:
        data = settings["data"]
        return UnstoredSplit(version, data["train"], data["val"], data["val_size"])
    stored = read_json(path)
    try:
        for side in ("held_out", "trained"):
            stored[side] = frozenset(stored[side])
        return Split(**stored)
    except (KeyError, TypeError) as error:
        raise RolloutError(f"{path} is damaged ({error!r}). Restore the file.") from None
