"""Runs one start in a process of its own, which takes its memory and any crash with it."""

import multiprocessing
import os
import pkgutil
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.speed_map.bench import Bench
from benchmarks.speed_map.cells import Start

GRACE_SECONDS = 30


class StartFailed(Exception):
    pass


def messages_of(
    start: Start, bench: Callable[[Connection], Bench], log: Path, timeout: float
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Its figures and notes, as they come."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("spawn").Process(target=_run, args=(start, bench(sender), log))
    process.start()
    sender.close()
    deadline = time.monotonic() + timeout
    try:
        while receiver.poll(max(0, deadline - time.monotonic())):
            section, content = receiver.recv()
            if section == "error":
                raise StartFailed(content)
            yield section, content
        raise StartFailed(f"It took more than --timeout={timeout:g} seconds.")
    except EOFError:
        process.join(GRACE_SECONDS)
        if process.exitcode:
            raise StartFailed(f"Its process ended with status {process.exitcode}.") from None
    finally:
        for ending in (signal.SIGINT, signal.SIGKILL):  # the first lets it end its Ray
            with suppress(ProcessLookupError):
                os.killpg(process.pid, ending)
            process.join(GRACE_SECONDS)


def _run(start: Start, bench: Bench, log: Path) -> None:
    os.setsid()  # so that the commands that it runs end with it
    os.set_inheritable(bench.results.fileno(), False)
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    try:
        pkgutil.resolve_name(f"{__package__}.{start.function}")(bench, *start.arguments)
    except Exception as error:
        traceback.print_exc()
        bench.results.send(("error", f"{type(error).__name__}: {error}"))
