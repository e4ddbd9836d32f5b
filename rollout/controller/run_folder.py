"""The files of a run, and the rules for going on with one."""

import fcntl
import json
import logging
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rollout.config import TrainConfig
from rollout.controller.checkpoints import (
    FORMAT_VERSION,
    Checkpoints,
    RunState,
    require_known_format,
)
from rollout.errors import RolloutError, list_some
from rollout.models.registry import read_json
from rollout.tasks.task import Task
from rollout.tracking.logs import RunLogs, replace_file

logger = logging.getLogger(__name__)
# Where, how fast and for how long a run goes, as against what it learns from and how.
MAY_CHANGE = (
    *("steps", "workers", "tensor_parallel", "device", "sleep_level", "output_dir"),
    *("engine", "sync", "ray", "recovery", "guard", "validation", "checkpoint"),
    *("samples", "wandb", "episodes.timeout_s"),
    *(
        f"scoring.{key}"
        for key in ("workers", "async_calls", "timeout_s", "on_failure", "max_failed_fraction")
    ),
    *("trainer.micro_batch_tokens", "trainer.gradient_checkpointing", "trainer.offload"),
    *("data.train", "data.val"),  # they may move; their rows are compared by fingerprint
)


@contextmanager
def open_run_folder(config: TrainConfig, task: Task) -> Iterator["RunFolder"]:
    path = Path(config.output_dir)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = (path / ".lock").open("a")
    except OSError as error:
        raise RolloutError(f"Cannot write to {path}: {error.strerror}. Choose another output_dir.") from error
    with lock:  # released by the kernel however this process ends
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise RolloutError(
                f"Another job is running in {path}. Stop it, or choose another output_dir."
            ) from None
        except OSError as error:
            raise RolloutError(
                f"Cannot lock {path}: {error.strerror}. Put output_dir on storage with file locks."
            ) from error
        yield RunFolder(config, task)


class RunFolder:
    def __init__(self, config: TrainConfig, task: Task) -> None:
        """Changes nothing until the stored run is known to fit."""
        self.path = Path(config.output_dir)
        self.logs = RunLogs(self.path)
        self.checkpoints = Checkpoints(self.path / "checkpoints", config.checkpoint.keep)
        config_file = self.path / "run_config.json"
        settings = {
            "format_version": FORMAT_VERSION,
            **asdict(config),
            "data_fingerprint": task.fingerprint(),
        }
        code_files = {code.setting: code.digest for code in task.user_code if code.path}
        if not config_file.exists() and (
            self.logs.metrics.path.exists() or (self.path / "checkpoints").exists()
        ):
            raise RolloutError(
                f"{self.path} already holds a run, without its {config_file.name}. Choose another output_dir."
            )

        lines, stored = self.logs.metrics.rows(), {}
        if self.checkpoints.steps() or any(lines):  # step 0 alone is no progress
            stored = read_json(config_file)
            require_known_format(stored, config_file)
            self._refuse_conflicts(stored, json.loads(json.dumps(settings)))
        self.resumed: RunState | None = self.checkpoints.latest()
        step = self.resumed.step if self.resumed else -1
        if step > config.steps:
            raise RolloutError(
                f"{self.path} is already at step {step}, past steps={config.steps}. Raise steps."
            )
        if self.resumed is None and any(lines):
            logger.warning("The run in %s saved no checkpoint, so it starts again from step 0.", self.path)
        self.last_step_is_recorded = step in lines

        for setting, digest in stored.get("code_files", {}).items():
            if digest != code_files.get(setting):  # allowed, as mending it may be why the run stopped
                logger.warning("The file of %s has changed since this run last started.", setting)
        self.run_id: str = stored.get("run_id") or secrets.token_hex(6)

        self.checkpoints.remove_unfinished()
        settings |= {"code_files": code_files, "run_id": self.run_id}
        replace_file(config_file, json.dumps(settings, indent=2) + "\n")
        # Steps after the checkpoint are run again, and write their lines again.
        for log in (self.logs.metrics, self.logs.timeline, self.logs.samples):
            log.drop_after(step)

    def _refuse_conflicts(self, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
        conflicts = list(_differences(stored, wanted))
        if conflicts:
            raise RolloutError(
                f"{self.path} holds a run with other settings: {list_some(conflicts)}. "
                "Give the same ones to resume it, or choose another output_dir."
            )


def _differences(stored: Mapping[str, Any], wanted: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """A key that only one of them has belongs to another release, and is no conflict."""
    for key in sorted(stored.keys() & wanted.keys()):
        name, before, now = prefix + key, stored[key], wanted[key]
        if name in MAY_CHANGE or before == now:
            continue
        if name == "data_fingerprint":
            yield "the prompts or answers differ, or other columns that a reward may read"
        elif not prefix and isinstance(before, dict) and isinstance(now, dict):
            yield from _differences(before, now, f"{name}.")
        else:
            yield f"{name} was {before!r} and is now {now!r}"
