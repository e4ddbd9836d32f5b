"""Collects each step's metrics, times and samples for the logs, the display and the dashboards."""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from rollout.errors import RolloutError
from rollout.redaction.secret_values import mask
from rollout.tracking.dashboards import Dashboard
from rollout.tracking.health import Health
from rollout.tracking.logs import Row, RunLogs
from rollout.tracking.progress import ProgressDisplay
from rollout.tracking.report import write_report
from rollout.tracking.sample_pages import update_sample_pages

logger = logging.getLogger(__name__)
# The report grows with the run, so it waits this many times as long as it took to write.
REPORT_PAUSE_FACTOR = 200


class Tracker:
    def __init__(self, logs: RunLogs, display: ProgressDisplay, dashboards: Sequence[Dashboard] = ()) -> None:
        self._logs = logs
        self._display = display
        self._dashboards = dashboards
        self._health = Health(logs.metrics.rows().values())
        self._warned_of: set[int] = set()
        self._has_steps = False
        self._metrics: dict[str, float] = {}
        self._samples: dict[str, list[Row]] = {}
        self._phases: list[str] = []
        self._spans: list[tuple[str, float, float]] = []
        self._step_started = self._span_started = self._report_due = time.perf_counter()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """A phase inside another, such as a recovery, is counted only under its own name."""
        self._display.show_phase(name)
        self._end_span()
        self._phases.append(name)
        try:
            yield
        finally:
            self._end_span()
            self._phases.pop()

    def add(self, metrics: Mapping[str, float]) -> None:
        self._metrics.update(metrics)

    def add_samples(self, split: str, step: int, rows: list[Row]) -> None:
        """Written at once, so that they are there to look at if the step then fails."""
        if rows:
            self._samples[split] = mask(rows)
            self._logs.samples.write(split, step, self._samples[split])

    def results(self) -> dict[str, float]:
        """The step's metrics so far, apart from times."""
        return {key: value for key, value in self._metrics.items() if not key.startswith("time/")}

    def end_step(self, step: int) -> None:
        now = time.perf_counter()
        metrics = {**self._metrics, "time/step": now - self._step_started}
        # JSON has no NaN or infinity.
        row = {key: value if math.isfinite(value) else None for key, value in sorted(metrics.items())}
        self._logs.timeline.append({"step": step, "spans": self._spans})
        self._logs.metrics.append({"step": step, **row})
        self._display.show_step(step, metrics)
        self._warn({"step": step, **row})
        for dashboard in self._dashboards:
            dashboard.log(step, metrics, self._samples)
        self._metrics, self._samples, self._spans, self._step_started = {}, {}, [], now
        self._has_steps = True
        if now >= self._report_due:
            self.write_report()

    def write_report(self) -> None:
        if not self._has_steps:
            return
        started = time.perf_counter()
        try:
            update_sample_pages(self._logs, self._logs.report)
            started = time.perf_counter()  # each page is written once, so waiting would save nothing
            write_report(self._logs)
        except RolloutError as error:  # it can be rebuilt from the logs, so it is not worth a run
            logger.warning("The report was not written: %s", error)
        self._report_due = started + (time.perf_counter() - started) * REPORT_PAUSE_FACTOR

    def _warn(self, row: Row) -> None:
        """Once of each. After a resume, that is also of the earlier ones that still hold."""
        self._health.add(row)
        for number, warning in enumerate(self._health.warnings):
            if not warning.has_ended and number not in self._warned_of:
                self._warned_of.add(number)
                logger.warning("Warning: %s", warning)

    def _end_span(self) -> None:
        started, self._span_started = self._span_started, time.perf_counter()
        if self._phases:
            name, seconds = self._phases[-1], self._span_started - started
            self._metrics[f"time/{name}"] = self._metrics.get(f"time/{name}", 0.0) + seconds
            self._spans.append((name, round(started - self._step_started, 4), round(seconds, 4)))
