"""The process that loads a user's tools, environment or agent, and forks a child for each use of them.

A child can hang, crash or hold state without touching any other. It must not import torch.
"""

import gc
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

from rollout.episodes.access import finish_importing_sdks
from rollout.episodes.child import Child
from rollout.episodes.outline import load_agent, outline_of
from rollout.episodes.processes import GRACE_S, CallFailed, CallLost, HostSettings, no_answer, shut_down
from rollout.errors import RolloutError
from rollout.redaction.secret_values import masked_output
from rollout.user_code import describe
from rollout.workers.programs import end_programs, end_programs_with_this_process, new_mark, take_mark

HUNG_UP = signal.SIGUSR1


class Interrupted(KeyboardInterrupt):
    """Of this kind so that asyncio, and a user's `except Exception`, let it through."""


class Server:
    """Answers the driver's requests in a child, and closes its instance however they end."""

    def __init__(self, child: Child, driver: Connection, timeout_s: float) -> None:
        self._child = child
        self._driver = driver
        self._timeout_s = timeout_s
        self._request: str | None = None
        self._is_abandoned = False

    def serve(self) -> None:
        signal.signal(HUNG_UP, self._on_hang_up)
        _reseed()
        try:
            while True:
                self._child.loop.run_until_readable(self._driver.fileno())
                request = self._driver.recv()
                if self._is_abandoned:
                    break
                self._driver.send(self._answer(*request))
        finally:
            _, failure = self._answer("close", (), self._timeout_s)
            if failure:  # the driver no longer listens
                print(f"An abandoned episode's close {failure}", file=sys.stderr, flush=True)

    def _answer(
        self, request: str, arguments: tuple[Any, ...], timeout_s: float
    ) -> tuple[Any, CallFailed | None]:
        signal.signal(signal.SIGALRM, self._interrupt)  # each time, as a user's code may have taken it over
        signal.setitimer(signal.ITIMER_REAL, timeout_s)
        try:
            try:
                self._request = request
                return getattr(self._child, request)(*arguments), None
            finally:
                self._request = None
        except Interrupted:
            return None, CallLost(no_answer(timeout_s))
        except CallFailed as failure:
            return None, failure
        except BaseException as error:
            return None, CallFailed(f"raised {describe(error)}")
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            with suppress(OSError):  # the job's terminal may have gone
                sys.stdout.flush()

    def _interrupt(self, *_: object) -> None:
        if self._request:
            self._request = None
            raise Interrupted

    def _on_hang_up(self, *_: object) -> None:
        self._is_abandoned = True
        if self._request != "close":
            self._interrupt()


def _fork(work: Callable[[], None]) -> int:
    """Into a process group of its own."""
    if (pid := os.fork()) == 0:
        try:
            os.setpgid(0, 0)
            work()
        finally:
            os._exit(0)
    with suppress(OSError):  # here too, so that the group exists whichever runs first
        os.setpgid(pid, pid)
    return pid


def _watch(serve: Callable[[], None], driver: Connection, lifeline: int, closing_s: float) -> None:
    """Ends a child, with all the programs that it started, once it, its driver or the host is done.

    The child cannot do so itself, as it may have crashed or be stuck. It has `closing_s` for its `close`.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    take_mark(mark := new_mark())
    pid = _fork(serve)

    def await_hang_up() -> None:
        lines = select.poll()
        for descriptor in (driver.fileno(), lifeline):
            lines.register(descriptor, select.POLLRDHUP)
        lines.poll()
        shut_down(driver, socket.SHUT_RDWR)  # an idle child sees this, and a busy one the signal
        with suppress(ProcessLookupError):
            os.kill(pid, HUNG_UP)
        time.sleep(closing_s)
        end_programs(pid, mark)

    threading.Thread(target=await_hang_up, daemon=True).start()
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)  # unreaped, its id cannot pass to a stranger
    end_programs(pid, mark)
    os.waitpid(pid, 0)


def _reseed() -> None:
    """Or every child would draw the same. Python does it for `random`."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def main(driver: Connection) -> None:
    settings: HostSettings = driver.recv()
    end_programs_with_this_process()
    with masked_output(settings.keys):
        _host(driver, settings)


def _host(driver: Connection, settings: HostSettings) -> None:
    try:
        if settings.is_agent:
            loaded, outline = load_agent(settings.codes[0], settings.options)
            finish_importing_sdks()
        else:
            loaded = {code.name: code.load() for code in settings.codes}
            outline = outline_of(loaded, settings.is_environment)
    except RolloutError as error:
        return driver.send((None, CallFailed(str(error))))
    child = Child(loaded, outline, settings.options, settings.most_characters)
    closing_s = settings.timeout_s + GRACE_S if outline.class_name else GRACE_S if outline.agent else 0.0
    driver.send((outline, None))
    sys.stdout.flush()  # or every child would print it again
    gc.freeze()  # or a child's collector would write to, and so copy, every page that holds an object
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # watchers need no waiting for
    lifeline, held_by_host = os.pipe()  # hangs up however the host ends
    all_ended, held_by_watchers = os.pipe()

    def serve() -> None:
        os.close(held_by_watchers)
        Server(child, line, settings.timeout_s).serve()

    def start_watcher() -> None:
        driver.close()
        os.close(held_by_host)
        _watch(serve, line, lifeline, closing_s)

    with suppress(EOFError, ConnectionError):
        while True:
            with Connection(recv_handle(driver)) as line:
                _fork(start_watcher)
    os.close(held_by_host)
    os.close(held_by_watchers)
    os.read(all_ended, 1)  # a `close` may need a server that the user's file started as it loaded


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        main(Connection(int(sys.argv[1])))
    os.killpg(os.getpid(), signal.SIGKILL)  # the driver has gone, and nothing may outlive it
