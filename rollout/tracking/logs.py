"""The files that record a run: a line per step of metrics and of times, and a file per step of samples."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rollout.errors import RolloutError, list_some

CONFIG_FILE, EVAL_CONFIG_FILE = "run_config.json", "eval_config.json"
SPLITS = ("train", "val")
Row = dict[str, Any]
LARGEST = 1e300  # the span of larger values could overflow


class RunLogs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.metrics = StepLog(folder / "metrics.jsonl")
        self.timeline = StepLog(folder / "timeline.jsonl")
        self.samples = SampleFiles(folder / "samples")
        self.report = folder / "report.html"

    def require_room(self, steps: range, is_new: bool) -> None:
        """Refuses a folder in which the job would replace or delete a file that it did not write."""
        taken = [path for path in (self.timeline.path, self.report) if is_new and path.exists()]
        for split in SPLITS:
            for step, path in self.samples.named_like_ours(split).items():
                is_from_a_job = _holds_samples(path, split, step)
                if (is_new and is_from_a_job) or (step in steps and not is_from_a_job):
                    taken.append(path)
        if taken:
            raise RolloutError(
                f"This job did not write {list_some(map(str, taken))}, and would write files of the same "
                "names. Move yours, or choose another output_dir."
            )

    @contextmanager
    def reading(self) -> Iterator[None]:
        """For code that takes the rows to have the fields that a job writes."""
        try:
            yield
        except (LookupError, TypeError, ValueError, OSError) as error:
            raise RolloutError(f"A log in {self.folder} is damaged or unreadable: {error!r}.") from error

    def keep_after(self, step: int, *other_files: str) -> Path:
        """Copies the logs into a new folder, and moves the samples of later steps there."""
        kept = RunLogs(free_name(self.folder / "earlier"))
        others = [self.folder / name for name in other_files]
        try:
            (kept.folder / "samples").mkdir(parents=True)
            for path in filter(Path.exists, [self.metrics.path, self.timeline.path, self.report, *others]):
                shutil.copy2(path, kept.folder)
            for path in self.samples.after(step):
                shutil.move(path, kept.folder / "samples")
        except OSError as error:
            raise RolloutError(f"Cannot keep the earlier results in {kept.folder}: {error}.") from error
        return kept.folder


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
        replace_file(self.path(split, step), _as_lines({"step": step, "split": split} | row for row in rows))

    def read(self, split: str, step: int) -> list[Row]:
        return list(_read_lines(self.path(split, step)))

    def steps(self, split: str) -> list[int]:
        files = self.named_like_ours(split)
        return sorted(step for step, path in files.items() if _holds_samples(path, split, step))

    def named_like_ours(self, split: str) -> dict[int, Path]:
        matches = (re.fullmatch(rf"{split}-(\d+)\.jsonl", path.name) for path in self._folder.glob("*"))
        paths = {int(match[1]): self.path(split, int(match[1])) for match in matches if match}
        return {step: path for step, path in paths.items() if path.exists()}

    def after(self, step: int) -> list[Path]:
        return [self.path(split, each) for split in SPLITS for each in self.steps(split) if each > step]

    def drop_after(self, step: int) -> None:
        for path in self.after(step):
            path.unlink()

    def path(self, split: str, step: int) -> Path:
        return self._folder / f"{split}-{step:06}.jsonl"


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < LARGEST


def _holds_samples(path: Path, split: str, step: int) -> bool:
    """Whether it starts as the file that a job writes under that name."""
    start = json.dumps({"step": step, "split": split}).removesuffix("}").encode()
    try:
        with path.open("rb") as file:
            return file.read(len(start)) == start
    except OSError:
        return False


def free_name(path: Path) -> Path:
    """PATH-N, with a number past those of its kind, so that their order is that of their making."""
    matches = (re.fullmatch(rf"{re.escape(path.name)}-(\d+)", each.name) for each in path.parent.iterdir())
    number = max((int(match[1]) for match in matches if match), default=0) + 1
    return path.with_name(f"{path.name}-{number}")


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
