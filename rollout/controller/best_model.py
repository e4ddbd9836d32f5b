"""Keeps the model that did best by a validation metric."""

import json
import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rollout.config import CheckpointConfig
from rollout.controller.changes import DATA, is_unchanged
from rollout.controller.checkpoints import Checkpoints
from rollout.errors import RolloutError, list_some
from rollout.models.registry import read_json

logger = logging.getLogger(__name__)
FOLDER = "best"
RECORD_FILE = "best.json"
# Values that were measured under other such settings cannot be compared.
BASIS = (DATA, "model", "teacher", "sampling", "reward", "reward_weights", "reward_options")


class BestModel:
    def __init__(
        self, config: CheckpointConfig, checkpoints: Checkpoints, settings: Mapping[str, Any]
    ) -> None:
        """`settings` are the run's, as they are stored."""
        self._config = config
        self._checkpoints = checkpoints
        self._basis = {key: settings.get(key) for key in BASIS} | {"best": [config.best, config.best_is]}
        for section in ("classifier", "judge"):
            self._basis[section] = settings.get(section, {}).get("path")
        self._basis["validation"] = settings["validation"] | {"every": None}
        self.path = checkpoints.folder / FOLDER
        self.record: dict[str, Any] | None = None
        if config.best and self.path.exists():
            self._take_over(read_json(self.path / RECORD_FILE))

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
        record = {"step": step, "metric": metric, "value": metrics[metric], "basis": self._basis}
        with self._checkpoints.writing_model(FOLDER) as folder:
            yield folder
            (folder / RECORD_FILE).write_text(json.dumps(record, indent=2) + "\n")
        self.record = record

    def _take_over(self, record: dict[str, Any]) -> None:
        if is_unchanged(record.get("basis"), self._basis):
            self.record = record
            return
        earlier = len(list(self.path.parent.glob(f"{FOLDER}-earlier-*")))
        moved = self.path.rename(self.path.with_name(f"{FOLDER}-earlier-{earlier + 1}"))
        logger.warning("The best model so far was chosen under other settings, and is now in %s.", moved)
