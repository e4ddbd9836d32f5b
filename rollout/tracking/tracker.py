"""Collects each step's metrics and times, and writes them to metrics.jsonl and the display."""

import json
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from rollout.tracking.progress import ProgressDisplay


class Tracker:
    def __init__(self, metrics_file: Path, display: ProgressDisplay) -> None:
        self._metrics_file = metrics_file
        self._display = display
        self._metrics: dict[str, float] = {}
        self._step_started = time.perf_counter()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._display.show_phase(name)
        started = time.perf_counter()
        yield
        key = f"time/{name}"
        self._metrics[key] = self._metrics.get(key, 0.0) + time.perf_counter() - started

    def add(self, metrics: Mapping[str, float]) -> None:
        self._metrics.update(metrics)

    def end_step(self, step: int) -> None:
        now = time.perf_counter()
        metrics = {**self._metrics, "time/step": now - self._step_started}
        self._metrics, self._step_started = {}, now
        # JSON has no NaN or infinity.
        row = {key: value if math.isfinite(value) else None for key, value in sorted(metrics.items())}
        with self._metrics_file.open("a") as file:
            file.write(json.dumps({"step": step, **row}) + "\n")
        self._display.show_step(step, metrics)
