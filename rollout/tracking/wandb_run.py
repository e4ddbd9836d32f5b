"""Logs to W&B from a thread of its own, so that neither an outage nor a slow network reaches training."""

import logging
import queue
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rollout.config import TrainConfig
from rollout.redaction.secret_values import hidden_options, hide, mask
from rollout.tracking.logs import Row
from rollout.tracking.terminal import as_text, printable

logger = logging.getLogger(__name__)
TABLE_COLUMNS = ["split", "origin", "prompt", "answer", "response", "reward", "failure", "dataset"]
TABLE_ROWS = 16  # of each split at each step
MOST_WAITING_STEPS = 10_000
FINISH_TIMEOUT_S = 60


@contextmanager
def open_wandb(config: TrainConfig, run_id: str) -> Iterator["WandbRun | None"]:
    if config.wandb.project is None:
        yield None
        return
    run, exit_code = WandbRun(config, run_id), 1
    try:
        yield run
        exit_code = 0
    finally:
        run.finish(exit_code)


class WandbRun:
    def __init__(self, config: TrainConfig, run_id: str) -> None:
        self._config = config
        self._id = run_id
        self._steps: queue.SimpleQueue[tuple[dict[str, float], list[list[Any]]] | None] = queue.SimpleQueue()
        self._exit_code = 0
        self._has_warned = False
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def log(self, step: int, metrics: Mapping[str, float], samples: Mapping[str, list[Row]]) -> None:
        if self._steps.qsize() >= MOST_WAITING_STEPS:
            return self._warn("it has stopped taking steps")
        table = [
            [_cell(column, row.get(column)) for column in TABLE_COLUMNS]
            for rows in samples.values()
            for row in rows[:TABLE_ROWS]
        ]
        self._steps.put(({"step": step, **metrics}, table))

    def finish(self, exit_code: int) -> None:
        self._exit_code = exit_code
        self._steps.put(None)
        self._thread.join(FINISH_TIMEOUT_S)
        if self._thread.is_alive():
            self._warn(f"it did not finish in {FINISH_TIMEOUT_S} s")

    def _work(self) -> None:
        run = self._try(self._start)
        while (waiting := self._steps.get()) is not None:
            if run is not None:
                self._try(self._send, run, *waiting)
        if run is not None:
            self._try(run.finish, self._exit_code)

    def _start(self) -> Any:
        import wandb

        chosen, folder = self._config.wandb, Path(self._config.output_dir)
        settings = asdict(self._config)
        options: dict[str, Any] = {
            "id": self._id,
            "resume": "allow",
            "project": chosen.project,
            "entity": chosen.entity,
            "name": chosen.name or folder.name,
            "dir": folder,
            "config": hide(settings, hidden_options(settings)),
            "settings": {
                "console": "off",  # it would wrap the progress bar's output
                "quiet": True,
                "x_disable_meta": mask(sys.argv) != sys.argv,  # the shell has put a key in the command
            },
        }
        sync = f"`wandb sync {folder / 'wandb/offline-run-*'}`"
        try:
            if _lacks_login(chosen.mode):
                logger.warning(
                    "W&B has no API key, so it logs offline. Run `wandb login`, then send the run with %s.",
                    sync,
                )
                run = wandb.init(mode="offline", **options)
            else:
                run = wandb.init(mode=chosen.mode, **options)  # type: ignore[arg-type]
        except (wandb.errors.CommError, wandb.errors.UsageError) as error:
            logger.warning(
                "W&B did not start (%s), so it logs offline. Send that later with %s.", error, sync
            )
            run = wandb.init(mode="offline", **options)
        # W&B's own step cannot go back, and ours does when a run resumes from a checkpoint.
        run.define_metric("*", step_metric="step")
        return run

    def _send(self, run: Any, metrics: dict[str, float], table: list[list[Any]]) -> None:
        import wandb

        run.log(metrics | ({"samples": wandb.Table(columns=[*TABLE_COLUMNS], data=table)} if table else {}))

    def _try(self, action: Any, *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except Exception as error:
            return self._warn(f"{type(error).__name__}: {error}")

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            logger.warning("W&B failed (%s). Training goes on, and metrics.jsonl has every step.", cause)
        self._has_warned = True


def _lacks_login(mode: Any) -> bool:
    """Asked first, since `wandb.init` would prompt for a key where nobody looks, and wait for ever."""
    import wandb

    # Without a mode of ours, the environment or `wandb offline` may have chosen one.
    settings = wandb.setup(wandb.Settings(mode=mode) if mode else None).settings
    return settings.mode in ("online", "shared") and not wandb.login(prompt=False, verify=False)


def _cell(column: str, value: Any) -> Any:
    """A column must keep one type."""
    return value if column == "reward" or value is None else printable(as_text(value))
