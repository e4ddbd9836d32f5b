"""Ends the programs that a user's code starts. It imports only the standard library, and runs as a script.

A program can leave its process group and its parent, and clear its environment. But it keeps its resource
limits, and Linux ignores that on the resident set. So a random value of that limit marks them.
"""

import fcntl
import os
import resource
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from random import SystemRandom


def new_mark() -> int:
    _, most = resource.getrlimit(resource.RLIMIT_RSS)
    most = 2**62 if most == resource.RLIM_INFINITY else most
    return SystemRandom().randrange(most // 2, most)


def take_mark(mark: int) -> None:
    """Every process that this one starts from now on inherits it."""
    resource.setrlimit(resource.RLIMIT_RSS, (mark, resource.getrlimit(resource.RLIMIT_RSS)[1]))


def end_programs(leader: int, mark: int) -> None:
    """The process group of `leader`, and all that have the mark but this process."""
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)
    ended = {os.getpid()}
    while found := _marked(mark) - ended:  # again, as they may have been starting others
        for pid in found:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        ended |= found


def end_programs_with_this_process() -> None:
    """However it ends. A watcher waits for a lock, which no fork inherits and only that end frees."""
    with tempfile.TemporaryFile() as file:
        lock = os.dup(file.fileno())
    fcntl.lockf(lock, fcntl.LOCK_EX)
    mark = new_mark()
    subprocess.run(
        [sys.executable, "-I", "-S", __file__, str(lock), str(os.getpid()), str(mark)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=[lock],
        start_new_session=True,
        check=True,
    )
    take_mark(mark)


def _marked(mark: int) -> set[int]:
    found = set()
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(ProcessLookupError, PermissionError):
            if resource.prlimit(pid, resource.RLIMIT_RSS)[0] == mark:
                found.add(pid)
    return found


if __name__ == "__main__" and os.fork() == 0:  # an orphan, since Ray kills an actor's children with it
    fcntl.lockf(int(sys.argv[1]), fcntl.LOCK_EX)
    end_programs(int(sys.argv[2]), int(sys.argv[3]))
