"""Keeps Ctrl-C out of the engine's bookkeeping, which an exception at a random line would corrupt."""

import inspect
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Self, TypeVar

Result = TypeVar("Result")


class HeldInterrupts:
    """Within this context the program's handler of SIGINT waits for `deliver`, `allow_during` or the end."""

    def __init__(self) -> None:
        self._handler: Callable[[int, FrameType | None], Any] | None = None
        self._is_waiting = False
        self._is_allowed = False

    def __enter__(self) -> Self:
        # Only a handler written in Python can raise, and only in the main thread.
        if threading.current_thread() is threading.main_thread():
            handler = signal.getsignal(signal.SIGINT)
            if callable(handler):
                self._handler = handler
                signal.signal(signal.SIGINT, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
            self.deliver()

    def deliver(self) -> None:
        """Run the handler if a signal has come. The default one raises KeyboardInterrupt."""
        if self._is_waiting and self._handler is not None:
            self._is_waiting = False
            self._handler(signal.SIGINT, inspect.currentframe())

    def allow_during(self, action: Callable[..., Result], *arguments: Any) -> Result:
        """For slow work that the caller can recover from, wherever it stops."""
        try:
            self._is_allowed = True
            self.deliver()
            return action(*arguments)
        finally:
            self._is_allowed = False

    def _receive(self, _number: int, _frame: FrameType | None) -> None:
        self._is_waiting = True
        if self._is_allowed:
            self._is_allowed = False  # if the handler raises, a second Ctrl-C must not break the recovery
            self.deliver()
            self._is_allowed = True
