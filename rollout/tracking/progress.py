"""A line per step, under a live bar when the output is a terminal."""

import re
import time
from collections.abc import Iterable, Mapping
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
    "train/loss": "loss {:.4f}",
    "reward/mean": "reward {:.3f}",
    "reward/failures": "{:.0f} not scored",
    "train/teacher_kl": "teacher KL {:.4f}",
    "response/length_mean": "length {:.1f}",
    "mismatch/logprob_abs_mean": "mismatch {:.1e}",
    "time/step": "{:.1f} s",
    "val/loss": "held-out loss {:.4f}",
    "val/reward/mean": "held-out reward {:.3f}",
    "val/teacher_kl": "held-out teacher KL {:.4f}",
}


def pass_names(keys: Iterable[str]) -> list[str]:
    """Such as pass@1 and pass@2, by K."""
    ks = {int(found[1]) for key in keys if (found := re.fullmatch(r"val/pass@(\d+)", key))}
    return [f"pass@{k}" for k in sorted(ks)]


def set_names(keys: Iterable[str], split: str) -> list[str]:
    found = (re.fullmatch(rf"{split}/([^/]+)/(?:response/errors|loss)", key) for key in keys)
    return list(dict.fromkeys(match[1] for match in found if match))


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

    def show_wait(self, part: str) -> None:
        self.show_phase(f"Waiting for {part}")
        if self._bar.disable:
            self.say(f"Waiting for {part}")

    def show_count(self, done: int, unit: str) -> None:
        """For a job whose steps are too many for a line each."""
        self._bar.update(self._task, description=unit, completed=done)
        if self._bar.disable and (now := time.monotonic()) >= self._count_due:
            self._count_due = now + SECONDS_BETWEEN_COUNTS
            self.say(f"{done}/{self._steps} {unit}")

    def show_step(self, step: int, metrics: Mapping[str, float]) -> None:
        shown = {key: value for key, value in metrics.items() if value or key != "reward/failures"}
        if "response/errors" in metrics:  # the step drew samples, and a policy's loss says little
            shown.pop("train/loss", None)
        forms = SHOWN | {f"val/{name}": f"{name} {{:.3f}}" for name in pass_names(metrics)[1:][-1:]}
        for name in set_names(metrics, "val"):
            forms[f"val/{name}/reward/mean"] = f"{name} {{:.3f}}"
            forms[f"val/{name}/loss"] = f"{name} loss {{:.4f}}"
        parts = [form.format(shown[key]) for key, form in forms.items() if key in shown]
        self.say("  ".join([f"step {step:>{len(str(self._steps))}}/{self._steps}", *parts]))
        self._bar.update(self._task, completed=step)
