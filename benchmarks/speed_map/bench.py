"""What every measurement is given: the sizes, the folders, and a way to hand in its figures."""

import json
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

SIZES = ("small", "large")
SAMPLES = 8  # of each prompt, as in the recording
TOOL_TURNS = 3


@dataclass(frozen=True)
class Scale:
    device: str
    prompts: dict[str, int]
    turn_tokens: int
    """Of each reply of the scripted model."""
    repeats: int
    train_steps: int


REAL = Scale("cuda", {"small": 2, "large": 64}, turn_tokens=160, repeats=3, train_steps=20)
TINY = Scale("cpu", {"small": 2, "large": 4}, turn_tokens=8, repeats=1, train_steps=5)


@dataclass(frozen=True)
class Bench:
    scale: Scale
    folder: Path
    interpreters: dict[str, str | None]
    wanted: frozenset[str]
    """Figures, as NAME/SIZE."""
    results: Connection

    @property
    def is_tiny(self) -> bool:
        return self.scale.device == TINY.device

    def model(self, name: str) -> Path:
        return self.folder / "models" / name

    def rows_file(self, size: str) -> Path:
        return self.folder / f"{size}.jsonl"

    def chats(self, size: str) -> list[Any]:
        return [json.loads(line)["messages"] for line in self.rows_file(size).read_text().splitlines()]

    def settings(self, model: str) -> list[str]:
        """The command line's, for one of the scripted models."""
        return [
            f"model.path={self.model(model)}",
            f"device={self.scale.device}",
            f"sampling.n={SAMPLES}",
            f"sampling.max_tokens={self.scale.turn_tokens}",
        ]

    def wants(self, *names: str) -> bool:
        return any(f"{name}/{size}" in self.wanted for name in names for size in SIZES)

    def measure(self, name: str, seconds_at: Callable[[str], float]) -> None:
        self.measure_together([name], lambda size: [seconds_at(size)])

    def measure_together(self, names: list[str], seconds_at: Callable[[str], list[float]]) -> None:
        """At each size that is wanted. A failure is handed in, and ends nothing."""
        for size in SIZES:
            keys = [f"{name}/{size}" for name in names]
            if self.wanted.isdisjoint(keys):
                continue
            try:
                figures = [{"seconds": seconds} for seconds in seconds_at(size)]
            except Exception as error:
                traceback.print_exc()
                figures = [{"problem": f"failed: {type(error).__name__}: {error}"}] * len(keys)
            self.results.send(("figures", dict(zip(keys, figures, strict=True))))

    def warm_median(self, seconds: Callable[[], float]) -> float:
        seconds()
        return median(seconds() for _ in range(self.scale.repeats))

    def note(self, key: str, value: Any) -> None:
        self.results.send(("notes", {key: value}))
