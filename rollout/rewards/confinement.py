"""Runs a scorer that may evaluate a model's text, in a fork that the kernel lets do nothing but compute."""

import ctypes
import importlib
import os
import platform
import resource
import signal
import struct
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from rollout.errors import RolloutError

MOST_SECONDS = 10
MOST_NEW_BYTES = 2**30
# By machine: the kernel's number for it, and those of write, mmap, mprotect, munmap, brk, mremap, futex,
# clock_gettime, exit_group and getrandom. Every other system call fails.
SYSTEM_CALLS = {
    "x86_64": (0xC000003E, (1, 9, 10, 11, 12, 25, 202, 228, 231, 318)),
    "aarch64": (0xC00000B7, (64, 222, 226, 215, 214, 216, 98, 113, 94, 278)),
}
# From linux/filter.h, linux/seccomp.h and linux/prctl.h.
LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
ALLOW, DENY = 0x7FFF0000, 0x00050001
CALL_OFFSET, MACHINE_OFFSET = 0, 4
SET_SECCOMP, SET_NO_NEW_PRIVILEGES, FILTER_MODE = 22, 38, 2


def run_confined(score: Callable[[], float], packages: Collection[str]) -> float | None:
    """None if it raises, crashes or passes a limit. It may import modules of `packages`, and Python's own."""
    while True:
        is_confined, _, report = _report_of_fork(score, packages).partition("\n")
        if is_confined != "confined":
            raise RolloutError(
                f"A reply cannot be scored safely here, as that needs seccomp on Linux for "
                f"{' or '.join(SYSTEM_CALLS)}: {is_confined}"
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
    except (OSError, KeyError, ValueError) as error:
        report(repr(error))
    os.write(pipe, b"confined\n")
    sys.stdout = sys.stderr = None  # a scorer's print then does nothing
    sys.meta_path[:] = [ImportRequests()]
    report(f"score {float(score())!r}")


def _confine(pipe: int) -> None:
    machine, allowed = SYSTEM_CALLS[platform.machine()]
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

    # Each has an operation, how far to jump if it is true and if it is false, and a value.
    steps = [(LOAD, 0, 0, MACHINE_OFFSET), (JUMP_IF_EQUAL, 1, 0, machine), (RETURN, 0, 0, DENY)]
    steps.append((LOAD, 0, 0, CALL_OFFSET))
    for call in allowed:
        steps += [(JUMP_IF_EQUAL, 0, 1, call), (RETURN, 0, 0, ALLOW)]
    steps.append((RETURN, 0, 0, DENY))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))
    _prctl(SET_NO_NEW_PRIVILEGES, 1, 0)
    _prctl(SET_SECCOMP, FILTER_MODE, ctypes.addressof(program))


def _prctl(option: int, first: int, second: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, *map(ctypes.c_ulong, (first, second, 0, 0))):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
