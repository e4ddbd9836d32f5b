"""Collects each step's metrics and times, and writes them to metrics.jsonl and the display."""

import json
import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from rollout.errors import RolloutError
from rollout.tracking.progress import ProgressDisplay


class Tracker:
    def __init__(self, metrics_file: Path, display: ProgressDisplay) -> None:
        self._metrics_file = metrics_file
        self._display = display
        self._metrics: dict[str, float] = {}
        self._step_started = time.perf_counter()
        self._inner_seconds = 0.0

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """A phase inside another, such as a recovery, is counted only under its own name."""
        self._display.show_phase(name)
        started = time.perf_counter()
        outer, self._inner_seconds = self._inner_seconds, 0.0
        try:
            yield
        finally:
            seconds, key = time.perf_counter() - started, f"time/{name}"
            self._metrics[key] = self._metrics.get(key, 0.0) + seconds - self._inner_seconds
            self._inner_seconds = outer + seconds

    def add(self, metrics: Mapping[str, float]) -> None:
        self._metrics.update(metrics)

    def results(self) -> dict[str, float]:
        """The step's metrics so far, apart from times."""
        return {key: value for key, value in self._metrics.items() if not key.startswith("time/")}

    def end_step(self, step: int) -> None:
        now = time.perf_counter()
        metrics = {**self._metrics, "time/step": now - self._step_started}
        self._metrics, self._step_started = {}, now
        # JSON has no NaN or infinity.
        row = {key: value if math.isfinite(value) else None for key, value in sorted(metrics.items())}
        try:
            with self._metrics_file.open("a") as file:
                file.write(json.dumps({"step": step, **row}) + "\n")
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise RolloutError(
                f"Cannot write {self._metrics_file}: {error.strerror}. Mend that, then start the job again."
            ) from error
        self._display.show_step(step, metrics)
