"""The files of a run, and the rules for going on with one."""

import fcntl
import json
import logging
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from rollout.config import EvalConfig, TrainConfig
from rollout.controller import migrate
from rollout.controller.best_model import BestModel
from rollout.controller.changes import SHAPE_SAMPLES, Change, require_allowed
from rollout.controller.checkpoints import (
    FORMAT_VERSION,
    Checkpoints,
    RunState,
    require_known_format,
)
from rollout.controller.record import Record
from rollout.controller.task import Task, TaskReader
from rollout.errors import RolloutError
from rollout.models.registry import read_json
from rollout.tracking.logs import CONFIG_FILE, RunLogs, replace_file

logger = logging.getLogger(__name__)
SPLIT_FILE = "run_split.json"


class StoredRun:
    """The run that a folder holds, in the present format."""

    def __init__(self, path: Path, config: TrainConfig, commits: Mapping[str, str] | None = None) -> None:
        """`commits` is `PinnedModels.names`."""
        self.path = path
        self._with_lora = config.lora.is_on
        self.record: dict[str, Any] = {}
        """Empty if there is no run to go on with, and step 0 alone is no progress."""
        steps = Checkpoints(path / "checkpoints", keep=None).steps()
        if (path / CONFIG_FILE).exists() and (steps or any(RunLogs(path).metrics.rows())):
            self.record = _read_record(path, config, commits)

    @property
    def started(self) -> datetime:
        """The time that chat templates are given. Some print it, and a run's prompts must stay the same."""
        try:
            return datetime.fromisoformat(self.record["started"]) if self.record else datetime.now()
        except (TypeError, ValueError) as error:
            raise RolloutError(f"{self.path / CONFIG_FILE} is damaged ({error}). Restore the file.") from None

    def task_reader(self, config: TrainConfig) -> TaskReader:
        """Keeps the held-out rows of the run that is resumed or evaluated."""
        if not isinstance(config, EvalConfig):
            return migrate.task_reader(self.record, self.path / SPLIT_FILE) if self.record else TaskReader()
        if config.data.val is None:
            # RUN/checkpoints/step-N and RUN/eval/TIME
            for inside in map(Path, filter(None, (config.lora.path, config.model.path, str(self.path)))):
                run = inside.parent.parent
                if inside.parent.name in ("checkpoints", "eval") and (run / CONFIG_FILE).is_file():
                    return migrate.task_reader(_read_record(run), run / SPLIT_FILE)
        return TaskReader()

    def allowed_changes(
        self, record: Record, step: int, allow_changes: bool
    ) -> tuple[list[Change], list[Change]]:
        """All since it last started, and those of them that are only a new reading."""
        changes = record.changes_since(self.record, after_step=step)
        reread = migrate.new_readings(changes, self.record, self.path / CONFIG_FILE)
        asked = [change for change in changes if change not in reread]
        require_allowed(asked, self.path, allow_changes, self._with_lora)
        return changes, reread


def _read_record(
    run: Path, config: TrainConfig | None = None, commits: Mapping[str, str] | None = None
) -> dict[str, Any]:
    file = run / CONFIG_FILE
    stored = read_json(file)
    require_known_format(stored, file)
    return migrate.upgrade_run(migrate.upgrade(stored, config, commits), file)


@contextmanager
def open_run_folder(
    config: TrainConfig, task: Task, commits: Mapping[str, str] | None = None
) -> Iterator["RunFolder"]:
    with locked_folder(Path(config.output_dir)):
        yield RunFolder(config, task, commits)


@contextmanager
def locked_folder(path: Path) -> Iterator[None]:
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
        yield


class RunFolder:
    def __init__(self, config: TrainConfig, task: Task, commits: Mapping[str, str] | None = None) -> None:
        """Changes nothing until the stored run is known to fit. `commits` is `PinnedModels.names`."""
        self.path = Path(config.output_dir)
        self.logs = RunLogs(self.path)
        config_file = self.path / CONFIG_FILE
        if not config_file.exists() and (
            self.logs.metrics.path.exists() or (self.path / "checkpoints").exists()
        ):
            raise RolloutError(
                f"{self.path} already holds a run, without its {config_file.name}. Choose another output_dir."
            )

        record = Record.of_job(config, task, commits)
        self.checkpoints = Checkpoints(self.path / "checkpoints", config.checkpoint.keep, record.made_from)
        self.best = BestModel(config.checkpoint, self.checkpoints, record)

        run = StoredRun(self.path, config, commits)  # now that no other job can write to it
        lines, stored = self.logs.metrics.rows(), run.record
        self.resumed: RunState | None = self.checkpoints.latest()
        step = self.resumed.step if self.resumed else -1
        changes, reread = run.allowed_changes(record, max(step, 0), config.allow_changes)
        had_finished = bool(stored) and stored["steps"] in lines
        if had_finished and self.resumed is None:
            step = stored["steps"]
            if config.steps > step:
                raise RolloutError(
                    f"The run in {self.path} finished at step {step}, and {self.checkpoints.path(step)} has "
                    "gone. Put it back to go on, or choose another output_dir."
                )
        if step > config.steps:
            raise RolloutError(
                f"{self.path} is already at step {step}, past steps={config.steps}. "
                f"Raise {config.length_key}."
            )
        self.last_step_is_recorded = step in lines
        self.is_finished = step == config.steps and self.last_step_is_recorded
        self.run_id: str = stored.get("run_id") or secrets.token_hex(6)
        self._changes = [_hidden(Change(**change), record) for change in stored.get("changes", [])] + changes
        if self.is_finished:  # so its record goes on saying what it was made from
            for change in changes:
                if not change.is_free(config.lora.is_on):
                    logger.warning("Since this run finished, %s. Its results are from before that.", change)
            return

        self.logs.require_room(range(step, config.steps + 1), is_new=not config_file.exists())
        if self.resumed is None and any(lines):
            logger.warning("The run in %s saved no checkpoint, so it starts again from step 0.", self.path)
        for change in changes:
            if change in reread:
                logger.warning("From step %d on, %s. %s", change.after_step + 1, change, migrate.NEW_READING)
            elif change.setting == "steps" and config.trainer.rate_falls:
                logger.warning("%s, so the learning rate goes on as in a run of that length.", change)
            elif not change.is_free(config.lora.is_on):
                logger.warning("From step %d on, %s.", change.after_step + 1, change)
        if self.resumed and stored["partial"]["extra_prompts"] and not self.open_groups_still_fit:
            logger.warning(
                "The unfinished groups of step %d were begun with other settings, and are dropped.", step
            )

        self.checkpoints.remove_unfinished()
        self.best.take_over(stored)
        settings = {"format_version": FORMAT_VERSION} | record.content
        settings |= {
            "run_id": self.run_id,
            migrate.BEGAN: stored.get(migrate.BEGAN),
            "started": task.started.isoformat(),
            "changes": [asdict(change) for change in self._changes],
        }
        # A step that was saved is a result, even if its checkpoint has since been moved away or never came.
        if any(each > max(step, 0) and (had_finished or "time/save" in lines[each]) for each in lines):
            kept = self.logs.keep_after(step)
            logger.warning("Steps whose save had begun are run again. Their logs are kept in %s.", kept)
        replace_file(self.path / SPLIT_FILE, task.split.as_json())
        replace_file(config_file, json.dumps(settings, indent=2) + "\n")
        # Steps after the checkpoint are run again, and write their lines again.
        for log in (self.logs.metrics, self.logs.timeline, self.logs.samples):
            log.drop_after(step)

    @property
    def open_groups_still_fit(self) -> bool:
        """Whether the checkpoint's unfinished samples were begun under the present settings."""
        assert self.resumed is not None
        return not any(
            change.after_step >= self.resumed.step and change.is_among(SHAPE_SAMPLES)
            for change in self._changes
        )

    def metrics_that_still_hold(self, step: int) -> dict[str, float]:
        """A logged step's, unless validation has come to mean something else since."""
        if any(change.after_step >= step and change.alters_validation for change in self._changes):
            return {}
        return {name: value for name, value in self.logs.metrics.rows()[step].items() if value is not None}

    def how_to_resume(self, after_failure: bool) -> str:
        steps = self.checkpoints.steps()
        if not steps:
            return "No step has been saved, so the same command starts from the beginning."
        advice = (
            f"Step {steps[-1]} is saved in {self.checkpoints.path(steps[-1])}. "
            f"To resume, run the same command with output_dir={self.path}"
        )
        return f"{advice} (and allow_changes=true, if you change a setting)" if after_failure else advice


def _hidden(change: Change, record: Record) -> Change:
    before, now = (record.hide(value, change.setting) for value in (change.before, change.now))
    return replace(change, before=before, now=now)
