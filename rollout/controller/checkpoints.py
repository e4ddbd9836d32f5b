"""A run's checkpoints. Each is written under another name, and gets its own only once it is on disk."""

import json
import logging
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rollout.controller.pinned_models import MADE_FROM
from rollout.errors import RolloutError, list_some
from rollout.models.registry import read_json
from rollout.policy.saves import flush_to_disk
from rollout.tracking.logs import free_name

logger = logging.getLogger(__name__)
FORMAT_VERSION = 3
STATE_FILE = "run_state.json"
UNFINISHED = ".unfinished-"
REPLACED = ".replaced-"


class NotSaved(RolloutError):
    def __init__(self, message: str, step: int) -> None:
        super().__init__(message)
        self.step = step


@dataclass(frozen=True)
class RunState:
    """With the config, this fixes all that follows: prompts and noise are functions of seed and step."""

    step: int
    seed: int
    prompts_used: int
    metrics: dict[str, float]
    """What the step had measured when it was saved. Its line in metrics.jsonl is written later."""


def require_known_format(content: Mapping[str, Any], path: Path) -> None:
    version = content.get("format_version")
    if version not in range(1, FORMAT_VERSION + 1):
        raise RolloutError(
            f"{path} has format version {version!r}, and this release reads 1 to {FORMAT_VERSION}. "
            "Upgrade rollout, or choose another output_dir."
        )


class Checkpoints:
    def __init__(self, folder: Path, keep: int | None, made_from: Mapping[str, Any] | None = None) -> None:
        self.folder = folder
        self._keep = keep
        self._made_from = made_from or {}

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-([1-9][0-9]*)", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    def latest(self) -> RunState | None:
        """A damaged one is refused, not passed over: going back further is the user's choice."""
        steps = self.steps()
        if not steps:
            return None
        folder = self.path(steps[-1])
        fallback = f"resume from step {steps[-2]}" if len(steps) > 1 else "start from the beginning"
        remedy = f"Restore it, or move {folder} away to {fallback}."
        try:
            content = read_json(folder / STATE_FILE)
        except RolloutError as error:
            raise RolloutError(f"Cannot read {folder / STATE_FILE}: {error.__cause__}. {remedy}") from None
        require_known_format(content, folder / STATE_FILE)
        try:
            state, found = RunState(**content["state"]), _file_sizes(folder)
            damaged = [name for name, size in content["files"].items() if found.get(name) != size]
        except (KeyError, TypeError, AttributeError):
            raise RolloutError(f"{folder / STATE_FILE} is damaged. {remedy}") from None
        if damaged or state.step != steps[-1]:
            raise RolloutError(
                f"{folder} is damaged: {list_some(damaged) or 'its name'} has changed or gone. {remedy}"
            )
        return state

    @contextmanager
    def writing(self, state: RunState, removes_oldest: bool = False) -> Iterator[Path]:
        try:
            with self._appearing_whole(self.path(state.step)) as partial:
                yield partial
                content = {
                    "format_version": FORMAT_VERSION,
                    "state": asdict(state),
                    MADE_FROM: self._made_from,
                    "files": _file_sizes(partial),
                }
                (partial / STATE_FILE).write_text(json.dumps(content, indent=2) + "\n")
        except (OSError, RolloutError) as error:
            steps = self.steps()
            kept = f"{self.path(steps[-1])} is intact" if steps else "There is no earlier one"
            raise NotSaved(
                f"The checkpoint of step {state.step} was not saved: {str(error).rstrip('.')}. {kept}.",
                state.step,
            ) from error
        if removes_oldest:
            self.remove_oldest()

    @contextmanager
    def writing_model(self, name: str) -> Iterator[Path]:
        """For one that holds only the weights. It replaces any of the same name."""
        try:
            with self._appearing_whole(self.folder / name) as partial:
                yield partial
        except (OSError, RolloutError) as error:
            raise RolloutError(f"{self.folder / name} was not saved: {str(error).rstrip('.')}.") from error

    @contextmanager
    def _appearing_whole(self, destination: Path) -> Iterator[Path]:
        self.folder.mkdir(exist_ok=True)
        # A name of its own, as a killed job's trainer may still be writing to an older one.
        partial = Path(tempfile.mkdtemp(prefix=UNFINISHED, dir=self.folder))
        try:
            partial.chmod(self.folder.stat().st_mode)
            yield partial
            for path in (*partial.rglob("*"), partial):
                flush_to_disk(path)
            if destination.exists():
                _move_out_others(destination, _file_sizes(partial))
                destination.rename(self.folder / f"{REPLACED}{destination.name}")
            partial.rename(destination)
            flush_to_disk(self.folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
            self._settle_replaced()

    def _settle_replaced(self) -> None:
        """One whose successor never arrived gets its name back."""
        for path in self.folder.glob(f"{REPLACED}*"):
            original = self.folder / path.name.removeprefix(REPLACED)
            if original.exists():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.rename(original)

    def remove_oldest(self) -> None:
        for step in self.steps()[: -self._keep] if self._keep else ():
            try:
                written = [STATE_FILE, *read_json(self.path(step) / STATE_FILE)["files"]]
            except (RolloutError, KeyError, TypeError):  # nothing says that this run wrote it
                continue
            if not self.path(step).is_symlink():
                _move_out_others(self.path(step), written)
                unnamed = self.path(step).rename(self.folder / f"{UNFINISHED}removing-{step}")
                shutil.rmtree(unnamed, ignore_errors=True)  # so there is never half of a checkpoint

    def remove_unfinished(self) -> None:
        """Only while none is being written."""
        self._settle_replaced()
        for path in self.folder.glob(f"{UNFINISHED}*"):
            shutil.rmtree(path, ignore_errors=True)


def _move_out_others(checkpoint: Path, written: Collection[str]) -> None:
    """A user may have put files in it, such as an evaluation or a converted model."""
    if others := _file_sizes(checkpoint).keys() - written:
        kept = free_name(checkpoint.with_name(f"kept-from-{checkpoint.name}"))
        for name in others:
            (kept / name).parent.mkdir(parents=True, exist_ok=True)
            (checkpoint / name).rename(kept / name)
        logger.warning("%s held files that this run did not write. They are now in %s.", checkpoint, kept)


def _file_sizes(folder: Path) -> dict[str, int]:
    return {
        str(path.relative_to(folder)): path.stat().st_size
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }
