"""A line per step, under a live bar when the output is a terminal."""

import time
from collections.abc import Mapping
from typing import Self

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from rollout.tracking.terminal import printable

SECONDS_BETWEEN_COUNTS = 10  # without a terminal
SHOWN = {
    "reward/mean": "reward {:.3f}",
    "reward/failures": "{:.0f} not scored",
    "response/length_mean": "length {:.1f}",
    "mismatch/logprob_abs_mean": "mismatch {:.1e}",
    "time/step": "{:.1f} s",
    "val/reward/mean": "held-out reward {:.3f}",
}


class ProgressDisplay:
    def __init__(self, steps: int, quiet: bool = False) -> None:
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=quiet)
        columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()
        self._bar = Progress(
            TextColumn("{task.description:<10}"),
            *columns,
            console=self._console,
            transient=True,
            refresh_per_second=2,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("start", total=steps)
        self._steps = steps
        self._count_due = 0.0

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def say(self, message: str) -> None:
        self._console.print(printable(message))

    def show_phase(self, phase: str) -> None:
        self._bar.update(self._task, description=phase)

    def show_count(self, done: int, unit: str) -> None:
        """For a job whose steps are too many for a line each."""
        self._bar.update(self._task, description=unit, completed=done)
        if self._bar.disable and (now := time.monotonic()) >= self._count_due:
            self._count_due = now + SECONDS_BETWEEN_COUNTS
            self.say(f"{done}/{self._steps} {unit}")

    def show_step(self, step: int, metrics: Mapping[str, float]) -> None:
        shown = {key: value for key, value in metrics.items() if value or key != "reward/failures"}
        parts = [form.format(shown[key]) for key, form in SHOWN.items() if key in shown]
        self.say("  ".join([f"step {step:>{len(str(self._steps))}}/{self._steps}", *parts]))
        self._bar.update(self._task, completed=step)
