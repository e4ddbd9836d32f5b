"""The output of `rollout generate`: a line for each row, in order, so that a stopped job can continue it."""

import fcntl
import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from rollout.errors import RolloutError
from rollout.models.registry import read_json
from rollout.tracking.logs import Row, replace_file


def settings_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.settings")


def stored_settings(output: Path) -> Row | None:
    """Those that the lines so far were made with. None if there are no lines."""
    if not output.exists() or (output.is_file() and output.stat().st_size == 0):
        return None
    if not output.is_file():
        raise RolloutError(f"output={output} is not a plain file. Name one, such as samples.jsonl.")
    if not settings_path(output).is_file():
        raise RolloutError(
            f"{output} exists, without the {settings_path(output).name} that rollout generate keeps "
            "beside its own files. Choose another output."
        )
    return read_json(settings_path(output))


def as_line(row: int, fields: Mapping[str, Any]) -> bytes:
    """In ASCII, so that printing the file cannot send a model's text to the terminal as commands."""
    return json.dumps({"row": row, **_without_nan(fields)}, default=str).encode() + b"\n"


def _without_nan(value: Any) -> Any:
    """JSON has no NaN or infinity, and tables do."""
    if isinstance(value, Mapping):
        return {key: _without_nan(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextmanager
def open_generations(path: Path) -> Iterator["Generations"]:
    with _explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
    with open(descriptor, "rb") as file:
        with _explained(path):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # released however this process ends
        yield Generations(path, file)


class Generations:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self.rows = 0
        """How many lines are whole."""
        self._file = file

    def begin(self, settings: Row) -> None:
        replace_file(settings_path(self.path), json.dumps(settings, indent=2) + "\n")

    def resume(self) -> None:
        """Counts the whole lines, and takes off one that was cut short."""
        size = 0
        for line in self._file:
            start, is_whole = b'{"row": %d, "origin": ' % self.rows, line.endswith(b"\n")
            if not (line.startswith(start) or start.startswith(line)) or (is_whole and not _is_json(line)):
                raise RolloutError(
                    f"{self.path}, line {self.rows + 1} is not what rollout generate wrote there. "
                    "Delete the lines from that one on, or choose another output."
                )
            if is_whole:
                self.rows += 1
                size += len(line)
            else:
                os.ftruncate(self._file.fileno(), size)

    def append(self, line: bytes) -> None:
        with _explained(self.path):
            while line:
                line = line[os.write(self._file.fileno(), line) :]
        self.rows += 1


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except BlockingIOError:
        raise RolloutError(f"Another job is writing {path}. Stop it, or choose another output.") from None
    except OSError as error:
        raise RolloutError(
            f"Cannot write {path}: {error.strerror}. Mend that, or choose another output."
        ) from error
