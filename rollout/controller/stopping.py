"""Turns SIGINT, SIGTERM and SIGHUP into an orderly stop."""

import logging
import signal
import threading
import time
from contextlib import ExitStack
from types import TracebackType
from typing import Self

from rollout.errors import Stopped

logger = logging.getLogger(__name__)
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# `timeout` signals the process and then its group, and a launcher may pass on what the group has had.
SAME_REQUEST_S = 1.0


class StopSignals:
    """A signal stops the job at once until `defer` is called. From then on the first waits for `check`."""

    def __init__(self) -> None:
        self._received: int | None = None
        self._received_at = 0.0
        self._deferring = False
        self._restore = ExitStack()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
                    continue  # under nohup
                self._restore.callback(signal.signal, number, signal.signal(number, self._handle))
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: TracebackType | None) -> None:
        self._restore.close()
        if isinstance(error, KeyboardInterrupt):
            raise Stopped(self._received or signal.SIGINT) from None

    def defer(self) -> None:
        self._deferring = True

    def check(self) -> None:
        if self._received is not None:
            raise Stopped(self._received)

    def _handle(self, number: int, _frame: object) -> None:
        is_first = self._received is None
        if not is_first and time.monotonic() - self._received_at < SAME_REQUEST_S:
            return
        self._received, self._received_at = number, time.monotonic()
        if not (self._deferring and is_first):
            raise KeyboardInterrupt  # the one exception that Ray's waits let through
        logger.warning("Stopping after a checkpoint. Send the signal again to stop without one.")
