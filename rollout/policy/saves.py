"""The folder of `Policy.save`. A save replaces only what an earlier one wrote, and only once it is whole."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollout.errors import RolloutError, list_some
from rollout.models.registry import read_json
from rollout.weights.file_names import ADAPTER_CONFIG

MANIFEST = "policy.json"


@contextmanager
def saving(folder: Path, version: int) -> Iterator[Path]:
    """Yields an empty folder to write into."""
    earlier = _manifest(folder)[1]
    _refuse_to_overwrite(folder, {"config.json", ADAPTER_CONFIG} - earlier)  # before the work
    try:
        folder.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix=".unfinished-", dir=folder))
        shutil.copymode(folder, staging)  # weight files take their permissions from their folder
    except OSError as error:
        raise RolloutError(f"Cannot write to {folder}: {error.strerror}.") from error
    try:
        yield staging
        names = {path.name for path in staging.iterdir()}
        _refuse_to_overwrite(folder, names - earlier)
        (staging / MANIFEST).write_text(json.dumps({"version": version, "files": sorted(names)}) + "\n")
        for path in staging.rglob("*") if earlier else ():
            flush_to_disk(path)
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    replaced = staging / ".replaced"
    replaced.mkdir()
    for path in list(folder.iterdir()):
        if path.name in earlier:
            path.rename(replaced / path.name)
    for name in (*names, MANIFEST):
        (staging / name).rename(folder / name)
    shutil.rmtree(staging)


def saved_version(folder: Path) -> int:
    return _manifest(folder)[0]


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _manifest(folder: Path) -> tuple[int, set[str]]:
    if not (folder / MANIFEST).is_file():
        return 0, set()
    content = read_json(folder / MANIFEST)
    try:
        return int(content["version"]), set(content["files"])
    except (KeyError, TypeError, ValueError) as error:
        raise RolloutError(f"{folder / MANIFEST} is damaged ({error!r}). Restore the file.") from None


def _refuse_to_overwrite(folder: Path, names: set[str]) -> None:
    if taken := sorted(name for name in names if os.path.lexists(folder / name)):
        raise RolloutError(
            f"{folder} holds {list_some(taken)}, which no earlier save wrote. Choose another folder."
        )
