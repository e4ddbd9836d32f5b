"""`--multirun`: checks every run of a sweep, then does them one after another."""

import json
import logging
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from rollout.cli.sweep_values import Combination
from rollout.config import EvalConfig, TrainConfig
from rollout.controller.evaluation import evaluate
from rollout.controller.launch import prepare, train
from rollout.controller.migrate import upgrade
from rollout.controller.pinned_models import COMMITS, MADE_FROM, PinnedModels
from rollout.controller.record import Record
from rollout.controller.run_folder import StoredRun, locked_folder
from rollout.controller.stopping import SIGNALS, StopSignals
from rollout.errors import RolloutError, Stopped, list_some
from rollout.models.registry import read_json
from rollout.redaction.secret_values import mask
from rollout.tracking.comparison import SWEEP_FILE, write_comparison
from rollout.tracking.logs import CONFIG_FILE, EVAL_CONFIG_FILE, RunLogs, replace_file
from rollout.tracking.terminal import printable

logger = logging.getLogger(__name__)
# The rows are compared by content, and the engine's length follows from them.
NO_PART_OF_A_RESULT = ("output_dir", "samples", "data.train", "data.val", "engine.max_model_len")


@dataclass
class Run:
    label: str
    config: TrainConfig
    outcome: str = "not reached"
    error: str | None = None
    outdated_by: str | None = None
    """What has changed in the files that its evaluation was made from."""

    @property
    def logs(self) -> RunLogs:
        return RunLogs(Path(self.config.output_dir))


def sweep(combinations: Sequence[Combination], configs: Sequence[TrainConfig]) -> None:
    folder, runs = _place(combinations, configs)
    _say(f"Checking {len(runs)} runs")
    models = _recall_models(folder, runs)
    for combination, run in zip(combinations, runs, strict=True):
        with combination.named_in_errors():
            run.config = models.pin(run.config)
            _check(run)

    named_own_folders = len({config.output_dir for config in configs}) > 1
    resume = "run the same command" + ("" if named_own_folders else f" with output_dir={folder}")
    with locked_folder(folder):
        try:
            _do_all(folder, runs, models)
        except Stopped as stop:
            stop.__notes__ = [*_notes(stop), f"To resume the sweep, {resume}"]
            raise
        finally:
            _summarise(folder, runs, models)
    if failed := [run.label for run in runs if run.outcome == "failed"]:
        raise RolloutError(
            f"{len(failed)} of {len(runs)} runs failed: {list_some(failed)}. To try those again, {resume}"
        )


def _place(combinations: Sequence[Combination], configs: Sequence[TrainConfig]) -> tuple[Path, list[Run]]:
    """Each run gets a folder inside output_dir, unless output_dir already differs for each."""
    folders = [Path(config.output_dir).expanduser().resolve() for config in configs]
    common = Path(os.path.commonpath(folders))
    if (common / CONFIG_FILE).exists() or (common / EVAL_CONFIG_FILE).exists():
        raise RolloutError(f"{common} holds a single run. Give the sweep another output_dir.")
    if (common / "report.html").exists() and not (common / SWEEP_FILE).exists():
        raise RolloutError(
            f"The sweep would replace {common}/report.html. Move it, or choose another output_dir."
        )
    if len(set(folders)) < len(folders) or common in folders:
        folders = [
            path / combination.folder_name for path, combination in zip(folders, combinations, strict=True)
        ]
    return common, [
        Run(combination.label, replace(config, output_dir=str(path)))
        for combination, config, path in zip(combinations, configs, folders, strict=True)
    ]


def _recall_models(folder: Path, runs: Sequence[Run]) -> PinnedModels:
    """Runs can be compared only if they share their commits, however late the sweep is resumed."""
    models = PinnedModels()
    if (folder / SWEEP_FILE).exists() and any(run.logs.metrics.rows() for run in runs):
        models.recall(read_json(folder / SWEEP_FILE))
    for run in runs:
        models.recall(StoredRun(run.logs.folder, run.config, models.names).record)
    return models


def _check(run: Run) -> None:
    """All that a single run checks before its workers start, and that its folder holds no other run."""
    config, task = prepare(run.config)
    is_eval, logs = isinstance(config, EvalConfig), run.logs
    steps = logs.metrics.rows()
    if not (steps if is_eval else any(steps)):  # in training, step 0 alone is no progress
        return
    record = Record.of_job(config, task)
    if not is_eval:
        StoredRun(logs.folder, config).allowed_changes(record, 0, config.allow_changes)
        return
    changes = record.changes_since(upgrade(read_json(logs.folder / EVAL_CONFIG_FILE), config))
    changes = [change for change in changes if not change.is_among(NO_PART_OF_A_RESULT)]
    if differences := [str(change) for change in changes if not change.is_of_content]:
        raise RolloutError(
            f"{logs.folder} holds results for other settings: {list_some(differences)}. "
            "Choose another output_dir."
        )
    run.outdated_by = list_some(map(str, changes))


def _do_all(folder: Path, runs: Sequence[Run], models: PinnedModels) -> None:
    working_dir = os.getcwd()
    with StopSignals(), _noting_signals() as stop_if_signalled:
        for number, run in enumerate(runs, start=1):
            stop_if_signalled()
            os.chdir(working_dir)  # Ray unpacks a job's anew for each node, and nodes may share a disk
            _say(f"\nRun {number} of {len(runs)}: {run.label}")
            run.outcome = "unfinished"
            _write_account(folder, runs, models)
            _do(run)


def _do(run: Run) -> None:
    """A failure ends only this run."""
    try:
        if run.outdated_by:
            kept = run.logs.keep_after(-1, EVAL_CONFIG_FILE)
            run.logs.metrics.path.unlink()
            run.logs.timeline.drop_after(-1)
            _say(f"It is evaluated again, as {run.outdated_by}. The earlier results are in {kept}")
        if not isinstance(run.config, EvalConfig):
            train(run.config)
        elif run.logs.metrics.rows():
            _say(f"Its results are already in {run.logs.folder}")
        else:
            evaluate(run.config)
        run.outcome = "finished"
    except Stopped:
        raise
    except Exception as error:
        error.__notes__ = _notes(error)
        is_refusal = isinstance(error, RolloutError)
        run.outcome, run.error = "failed", str(error) if is_refusal else repr(error)
        account = "\n".join([f"error: {error}", *error.__notes__]) if is_refusal else traceback.format_exc()
        print(printable(account), file=sys.stderr, flush=True)


def _notes(error: Exception) -> list[str]:
    """Without a single run's advice, which names its own folder as output_dir."""
    return [note.partition(" To resume, ")[0] for note in getattr(error, "__notes__", [])]


@contextmanager
def _noting_signals() -> Iterator[Callable[[], None]]:
    """A run that is signalled after its last step ends as usual, and the next must not start."""
    reader, writer = socket.socketpair()

    def stop_if_signalled() -> None:
        with suppress(BlockingIOError):
            for number in reader.recv(2**16):
                if number in SIGNALS:
                    raise Stopped(number)

    with reader, writer:
        reader.setblocking(False)
        writer.setblocking(False)
        before = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        try:
            yield stop_if_signalled
        finally:
            signal.set_wakeup_fd(before)


def _write_account(folder: Path, runs: Sequence[Run], models: PinnedModels) -> None:
    account = [
        {
            "folder": str(run.logs.folder.relative_to(folder)),
            "label": run.label,
            "outcome": run.outcome,
            "error": mask(run.error),
        }
        for run in runs
    ]
    replace_file(
        folder / SWEEP_FILE,
        json.dumps({"runs": account, MADE_FROM: {COMMITS: models.names}}, indent=2) + "\n",
    )


def _summarise(folder: Path, runs: Sequence[Run], models: PinnedModels) -> None:
    _say("")
    for run in runs:
        cause = f": {run.error.splitlines()[0]}" if run.error else ""
        _say(f"{run.outcome:<13}{run.label}{cause}")
    try:
        _write_account(folder, runs, models)
        _say(f"The runs are compared in {write_comparison([folder], folder / 'report.html')}")
    except RolloutError as error:  # it must not hide how the sweep ended
        logger.warning("The report was not written: %s", error)


def _say(text: str) -> None:
    print(printable(text), flush=True)
