"""The driver's side of `host`: a process for each tool call, and one for each episode's instance or agent."""

import os
import resource
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any

from rollout.episodes.outline import Outline
from rollout.errors import RolloutError
from rollout.user_code import UserCode

GRACE_S = 2.0  # for code that has taken the timer's signal over, or never returns to the interpreter


class CallFailed(Exception):
    """The message completes a sentence whose subject is the code that was called."""


class BrokenContract(CallFailed):
    """It has the wrong signature, or returned the wrong thing."""


class CallLost(CallFailed):
    """It hung or crashed, so the state that it left is unknown."""


@dataclass(frozen=True)
class HostSettings:
    codes: list[UserCode]
    is_environment: bool
    options: dict[str, Any]
    most_characters: int
    timeout_s: float
    keys: dict[str, str]
    """To be masked in what the code prints."""
    is_agent: bool = False


class Process:
    def __init__(self, line: Connection) -> None:
        self._line = line

    def ask(self, timeout_s: float, method: str, *arguments: Any) -> Any:
        return _exchange(self._line, (method, arguments, timeout_s), timeout_s)

    def run(self, seconds_left: Callable[[], float], method: str, *arguments: Any) -> Any:
        """For a call whose deadline moves. Raises TimeoutError once no time is left."""
        with suppress(EOFError, ConnectionError):
            self._line.send((method, arguments, 0))  # with no timer in the child
            while not self._line.poll(max(0, seconds := seconds_left())):
                if seconds <= 0:
                    raise TimeoutError
            return _answer(self._line)
        raise CallLost("ended its process")

    def close(self) -> None:
        self._line.close()


class Host:
    def __init__(
        self, settings: HostSettings, start_timeout_s: float, environment: dict[str, str] | None = None
    ) -> None:
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):  # each live process takes one
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._timeout_s = settings.timeout_s
        self._lock = threading.Lock()
        self._line, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "rollout.episodes.host", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=environment,
            )
        try:
            self.outline: Outline = _exchange(
                self._line, settings, start_timeout_s, "recovery.start_timeout_s"
            )
        except BaseException as error:
            self._kill()
            if isinstance(error, CallFailed):
                names = ", ".join(code.setting for code in settings.codes)
                raise RolloutError(f"Loading {names}: {error}") from None
            raise

    def fork(self) -> Process:
        try:
            ours, theirs = Pipe()
            with theirs, self._lock:
                send_handle(self._line, theirs.fileno(), self._process.pid)
        except OSError as error:
            raise RolloutError(
                f"No process could be started for a tool, an environment or an agent: {error}. "
                "Lower episodes.max_open or prompts_per_step, or allow more processes and open files."
            ) from error
        return Process(ours)

    def close(self) -> None:
        """Waits for the instances that are still open to close."""
        try:
            shut_down(self._line, socket.SHUT_WR)
            with suppress(OSError):
                self._line.poll(self._timeout_s + 2 * GRACE_S)
        finally:
            self._kill()

    def _kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._line.close()


def shut_down(line: Connection, how: int) -> None:
    """Unlike closing it, this reaches the other end while another thread or process holds the line."""
    with suppress(OSError), socket.socket(fileno=os.dup(line.fileno())) as duplicate:
        duplicate.shutdown(how)


def no_answer(timeout_s: float, setting: str = "episodes.timeout_s") -> str:
    return f"gave no answer in {timeout_s:g} s ({setting})"


def _exchange(line: Connection, request: Any, timeout_s: float, setting: str = "episodes.timeout_s") -> Any:
    with suppress(EOFError, OSError):
        line.send(request)
        if not line.poll(timeout_s + GRACE_S):
            shut_down(line, socket.SHUT_RDWR)  # or a late answer would be taken for the next request's
            raise CallLost(no_answer(timeout_s, setting))
        return _answer(line)
    raise CallLost("ended its process")


def _answer(line: Connection) -> Any:
    result, failure = line.recv()
    if failure:
        raise failure
    return result
