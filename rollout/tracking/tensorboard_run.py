"""Writes each step's metrics as TensorBoard's events."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollout.tracking.logs import Row

logger = logging.getLogger(__name__)


class TensorboardRun:
    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter  # it needs the optional package

        self._open_writer = SummaryWriter
        self._folder = folder
        self._writer: Any = None
        self._has_failed = False

    def log(self, step: int, metrics: Mapping[str, float], samples: Mapping[str, list[Row]]) -> None:
        if self._has_failed:
            return
        try:
            # A resumed run may take some steps again. The purge hides what an earlier job wrote for them.
            self._writer = self._writer or self._open_writer(str(self._folder), purge_step=step)
            for name, value in metrics.items():
                self._writer.add_scalar(name, value, step)
            self._writer.flush()
        except OSError as error:
            self._has_failed = True
            logger.warning(
                "TensorBoard failed (%s). Training goes on, and metrics.jsonl has every step.", error
            )

    def close(self) -> None:
        if self._writer:
            with suppress(OSError):  # every step has been flushed, or its failure reported
                self._writer.close()
