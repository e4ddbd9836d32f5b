"""The files that record a run: a line per step of metrics and of times, and a file per step of samples."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rollout.errors import RolloutError

SPLITS = ("train", "val")
Row = dict[str, Any]


class RunLogs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.metrics = StepLog(folder / "metrics.jsonl")
        self.timeline = StepLog(folder / "timeline.jsonl")
        self.samples = SampleFiles(folder / "samples")


class StepLog:
    def __init__(self, path: Path) -> None:
        self.path = path

    def rows(self) -> dict[int, Row]:
        """By step. A last line without its end was cut short by a crash, and does not count."""
        if not self.path.exists():
            return {}
        *whole, _torn = self.path.read_text(errors="replace").split("\n")
        rows = {}
        for number, line in enumerate(whole, start=1):
            try:
                row = json.loads(line)
                rows[int(row["step"])] = row
            except (ValueError, KeyError, TypeError):
                if line.strip():
                    raise RolloutError(
                        f"{self.path}, line {number} is damaged. Mend or delete that line."
                    ) from None
        return rows

    def append(self, row: Row) -> None:
        try:
            _write(self.path, "a", _as_lines([row]))
        except OSError as error:
            raise RolloutError(
                f"Cannot write {self.path}: {error.strerror}. Mend that, then start the job again."
            ) from error

    def drop_after(self, step: int) -> None:
        replace_file(self.path, _as_lines(row for each, row in self.rows().items() if each <= step))


class SampleFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def write(self, split: str, step: int, rows: Iterable[Row]) -> None:
        replace_file(self._path(split, step), _as_lines(rows))

    def read(self, split: str, step: int) -> list[Row]:
        return list(_read_lines(self._path(split, step)))

    def steps(self, split: str) -> list[int]:
        matches = (re.fullmatch(rf"{split}-(\d+)\.jsonl", path.name) for path in self._folder.glob("*"))
        return sorted(int(match[1]) for match in matches if match)

    def drop_after(self, step: int) -> None:
        for split in SPLITS:
            for each in self.steps(split):
                if each > step:
                    self._path(split, each).unlink()

    def _path(self, split: str, step: int) -> Path:
        return self._folder / f"{split}-{step:06}.jsonl"


def replace_file(path: Path, text: str) -> None:
    """A reader sees the old content or the new, and never a part."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.new")
    try:
        path.parent.mkdir(exist_ok=True)
        _write(draft, "w", text)
        draft.replace(path)
    except OSError as error:
        if draft.exists():
            draft.unlink()
        raise RolloutError(
            f"Cannot write {path}: {error.strerror}. Free some space, or choose another output_dir."
        ) from error


def _write(path: Path, mode: str, text: str) -> None:
    with path.open(mode, encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def _as_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    """In ASCII, so that printing a file cannot send a model's text to the terminal as commands."""
    return "".join(json.dumps(row, default=str) + "\n" for row in rows)


def _read_lines(path: Path) -> Iterator[Row]:
    for number, line in enumerate(path.read_bytes().splitlines(), start=1):
        try:
            if line.strip():
                yield dict(json.loads(line))
        except (ValueError, TypeError):
            raise RolloutError(f"{path}, line {number} is damaged. Mend or delete that line.") from None
