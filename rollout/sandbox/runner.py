"""Runs a model's programs in sandboxes, and holds them to their limits."""

import os
import select
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from rollout.sandbox import plain_data
from rollout.sandbox.bubblewrap import (
    MIB,
    MOST_THREADS,
    Bubblewrap,
    Limits,
    SandboxError,
    failure,
    last_line,
    memory_file,
)
from rollout.sandbox.jobs import run_script

TICK_S = 0.02
MOST_FILES = 4096
TIME_LIMIT = "code.timeout_s"
# It ends by itself, even where the limit does not hold.
COUNT_THREADS = f"""
import contextlib, threading
threading.stack_size(2**18)
with contextlib.suppress(RuntimeError):
    for _ in range({2 * MOST_THREADS}):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
print(threading.active_count())
"""


@dataclass(frozen=True)
class Job:
    function: Callable[..., Any]
    """One of `jobs`."""
    arguments: dict[str, Any]
    stdin: str = ""


@dataclass(frozen=True)
class Result:
    status: int | None
    """None if it was stopped. A signal's number is negative."""
    stdout: str
    stderr: str
    passed_limit: str | None

    @property
    def problem(self) -> str | None:
        if self.passed_limit:
            return f"it passed {self.passed_limit}"
        return (last_line(self.stderr) or f"it ended with status {self.status}") if self.status else None


@dataclass
class _Process:
    sandbox: Bubblewrap
    pid: int
    outputs: Sequence[BinaryIO]
    status: int | None = None
    cpu_s: float = 0.0

    def is_asleep(self) -> bool:
        """Also brings `cpu_s` up to date. One that has just ended is not asleep."""
        with suppress(FileNotFoundError, ProcessLookupError):
            fields = _stat(Path(f"/proc/{self.pid}"))
            self.cpu_s = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
            states = {_stat(thread)[0] for thread in Path(f"/proc/{self.pid}/task").iterdir()}
            return states - {b"Z"} == {b"S"}
        return False


class Runner:
    """Keeps its sandboxes from job to job, as a fork costs far less than a start. For one thread."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._sandboxes: dict[int, Bubblewrap] = {}

    def require_working(self) -> None:
        """Otherwise a fault of the machine's would pass for every program's."""
        threads = self.run(Job(run_script, {"source": COUNT_THREADS}))
        if threads.problem or not 1 < int(threads.stdout) <= MOST_THREADS + 1:
            raise failure(threads.problem or "the kernel does not count its threads apart")
        imports = self.run(Job(run_script, {"source": f"import {', '.join(['os', *self._limits.packages])}"}))
        if imports.problem:
            raise SandboxError(
                f"A program cannot import code.packages={list(self._limits.packages)} in its sandbox: "
                f"{imports.problem}. Name what they import too, or raise the limit that they pass."
            )

    def run(self, job: Job, beside: Job | None = None) -> Result:
        """The job `beside` it has another sandbox. The two share a socket and the time limit."""
        try:
            with ExitStack() as files:
                if beside is None:
                    processes = [self._begin(0, job, [], files)]
                else:
                    one, other = socket.socketpair()
                    with one, other:
                        processes = [
                            self._begin(0, beside, [one.fileno()], files),
                            self._begin(1, job, [other.fileno()], files),
                        ]
                if passed_limit := self._watch(processes):
                    self.close()
                stdout, stderr = map(self._read, processes[-1].outputs)
                return Result(processes[-1].status, stdout, stderr, passed_limit)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise failure(str(error)) from error
            raise

    def close(self) -> None:
        while self._sandboxes:
            self._sandboxes.popitem()[1].close()

    def _begin(self, place: int, job: Job, line: list[int], files: ExitStack) -> _Process:
        if place in self._sandboxes and not self._sandboxes[place].is_as_new():
            self._sandboxes.pop(place).close()
        if place not in self._sandboxes:
            self._sandboxes[place] = Bubblewrap(self._limits)
        # Not pipes: programs for contests often ask for the size of their input.
        order = plain_data.dumps([job.function.__name__, job.arguments])
        contents = (job.stdin.encode(errors="replace"), b"", b"", order)
        streams = [files.enter_context(memory_file(content)) for content in contents]
        pid = self._sandboxes[place].begin([*(stream.fileno() for stream in streams), *line])
        if pid is None:
            raise failure(last_line(self._read(streams[2])) or "a program could not be confined")
        return _Process(self._sandboxes[place], pid, streams[1:3])

    def _watch(self, processes: list[_Process]) -> str | None:
        """Waits until they end, or pass a limit, which it names.

        Their time is their CPU time, and the ticks at which all of them sleep. Waiting for a core is neither.
        """
        running = {each.sandbox.control.fileno(): each for each in processes}
        endings = select.poll()
        for descriptor in running:
            endings.register(descriptor, select.POLLIN)
        slept_s = 0.0
        while running:
            events = endings.poll(TICK_S * 1000)
            for descriptor, _ in events:
                endings.unregister(descriptor)
                ended = running.pop(descriptor)
                ended.status, ended.cpu_s = ended.sandbox.wait()
            if not events:
                are_asleep = [each.is_asleep() for each in running.values()]
                slept_s += TICK_S * all(are_asleep)
            if limit := self._passed_limit(processes, slept_s):
                return limit
        if any(each.status == -signal.SIGKILL for each in processes):  # a program can send no signal
            raise SandboxError("A program was killed from outside its sandbox. Is the machine out of memory?")
        return None

    def _passed_limit(self, processes: list[_Process], slept_s: float) -> str | None:
        if slept_s + sum(each.cpu_s for each in processes) > self._limits.timeout_s:
            return f"{TIME_LIMIT}={self._limits.timeout_s:g}"
        for each in processes:
            if sum(os.fstat(file.fileno()).st_size for file in each.outputs) > self._limits.output_mib * MIB:
                return f"code.output_mib={self._limits.output_mib}"
            if each.sandbox.file_count() > MOST_FILES:
                return f"the limit of {MOST_FILES} files"
        return None

    def _read(self, file: BinaryIO) -> str:
        size = min(os.fstat(file.fileno()).st_size, self._limits.output_mib * MIB)
        return os.pread(file.fileno(), size, 0).decode(errors="replace")


def _stat(folder: Path) -> list[bytes]:
    """The fields after the name, which may have spaces."""
    return (folder / "stat").read_bytes().rpartition(b")")[2].split()
