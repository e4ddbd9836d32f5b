"""Keeps the model that did best by a validation metric."""

import json
import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rollout.config import CheckpointConfig
from rollout.controller.checkpoints import Checkpoints
from rollout.controller.migrate import upgrade_best
from rollout.controller.record import Record
from rollout.errors import RolloutError, list_some
from rollout.models.registry import read_json
from rollout.tracking.logs import free_name, replace_file

logger = logging.getLogger(__name__)
FOLDER = "best"
RECORD_FILE = "best.json"


class BestModel:
    def __init__(self, config: CheckpointConfig, checkpoints: Checkpoints, run: Record) -> None:
        self._config = config
        self._checkpoints = checkpoints
        self._run = run
        self.path = checkpoints.folder / FOLDER
        self.record: dict[str, Any] | None = None

    def take_over(self, stored_run: Mapping[str, Any]) -> None:
        """Goes on from the best of an earlier start, if its value still means the same."""
        if not (self._config.best and self.path.exists()):
            return
        best = upgrade_best(read_json(self.path / RECORD_FILE), stored_run, self._run)
        reasons = [
            str(change) for change in self._run.changes_since(best["record"]) if change.alters_validation
        ]
        best["record"] = self._run.hide(best["record"])
        replace_file(self.path / RECORD_FILE, json.dumps(best, indent=2) + "\n")
        if not reasons:
            self.record = best
            return
        moved = self.path.rename(free_name(self.path.with_name(f"{FOLDER}-earlier")))
        logger.warning(
            "The best model so far was chosen under other settings (%s), and is now in %s.",
            list_some(reasons),
            moved,
        )

    def is_beaten(self, metrics: Mapping[str, float]) -> bool:
        metric = self._config.best
        if metric is None:
            return False
        if metric not in metrics and self.record is None:
            raise RolloutError(
                f"Validation does not measure checkpoint.best={metric}. "
                f"It has {list_some(sorted(name for name in metrics if name.startswith('val/')), 40)}."
            )
        value = metrics.get(metric, math.nan)
        if self.record is None:
            return math.isfinite(value)
        return (
            value > self.record["value"]
            if self._config.best_is == "highest"
            else value < self.record["value"]
        )

    @contextmanager
    def writing(self, step: int, metrics: Mapping[str, float]) -> Iterator[Path]:
        metric = self._config.best
        assert metric is not None
        # At once, as the next validation may come before it is on disk.
        self.record = record = {
            "step": step,
            "metric": metric,
            "value": metrics[metric],
            "record": self._run.content,
        }
        with self._checkpoints.writing_model(FOLDER) as folder:
            yield folder
            (folder / RECORD_FILE).write_text(json.dumps(record, indent=2) + "\n")
