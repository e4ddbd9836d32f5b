"""Runs a scorer that may evaluate a model's text, in a fork that the kernel lets do nothing but compute."""

import importlib
import os
import resource
import signal
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from rollout.errors import RolloutError
from rollout.sandbox.seccomp import MACHINES, build_filter, install_filter

MOST_SECONDS = 10
MOST_NEW_BYTES = 2**30
SYSTEM_CALLS = (
    *("write", "mmap", "mprotect", "munmap", "brk", "mremap"),
    *("futex", "clock_gettime", "exit_group", "getrandom"),
)


def run_confined(score: Callable[[], float], packages: Collection[str]) -> float | None:
    """None if it raises, crashes or passes a limit. It may import modules of `packages`, and Python's own."""
    while True:
        is_confined, _, report = _report_of_fork(score, packages).partition("\n")
        if is_confined != "confined":
            raise RolloutError(
                f"A reply cannot be scored safely here, as that needs seccomp on Linux for "
                f"{' or '.join(MACHINES)}: {is_confined}"
            )
        kind, _, value = report.partition(" ")
        # The fork can open no file, so this process imports for it. The reply may have written the report.
        with suppress(ImportError, ValueError):
            if kind == "score":
                return float(value)
            if kind == "import" and value not in sys.modules and _may_import(value, packages):
                importlib.import_module(value)
                continue
        return None


def _may_import(name: str, packages: Collection[str]) -> bool:
    """Not `__main__` or `antigravity`, which act when they are imported."""
    if name in sys.stdlib_module_names:
        return name != "antigravity"
    return name.partition(".")[0] in (*packages, "encodings") and "__" not in name


def _report_of_fork(score: Callable[[], float], packages: Collection[str]) -> str:
    ours, theirs = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            _score_and_report(score, packages, theirs)
        finally:
            os._exit(1)
    os.close(theirs)
    try:
        with open(ours, "rb") as pipe:
            return pipe.read(1024).decode(errors="replace")
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _score_and_report(score: Callable[[], float], packages: Collection[str], pipe: int) -> None:
    def report(text: str) -> NoReturn:
        os.write(pipe, text.encode())
        os._exit(0)

    class ImportRequests:
        def find_spec(self, name: str, *_: object, **__: object) -> None:
            if _may_import(name, packages):
                report(f"import {name}")

    try:
        _confine(pipe)
    except (OSError, ValueError) as error:
        report(repr(error))
    os.write(pipe, b"confined\n")
    sys.stdout = sys.stderr = None  # a scorer's print then does nothing
    sys.meta_path[:] = [ImportRequests()]
    report(f"score {float(score())!r}")


def _confine(pipe: int) -> None:
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    _, most_bytes = resource.getrlimit(resource.RLIMIT_AS)
    if most_bytes == resource.RLIM_INFINITY or most_bytes > size + MOST_NEW_BYTES:
        resource.setrlimit(resource.RLIMIT_AS, (size + MOST_NEW_BYTES, most_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(MOST_SECONDS)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {pipe}:
        with suppress(OSError):  # that of the listing is closed already
            os.close(descriptor)
    install_filter(build_filter(SYSTEM_CALLS, {}))
