"""A program for a user's code to start, and the check that it does not live on."""

import time
from contextlib import suppress

import psutil


def lingering(pid_file):
    """A shell command, whose child lingers in a session of its own and with an empty environment."""
    return f"env -i setsid sleep 60 & echo $! > {pid_file}; sleep 0.1"


def assert_ends(pid_file):
    deadline = time.monotonic() + 20
    with suppress(psutil.NoSuchProcess):
        while psutil.Process(int(pid_file.read_text())).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline, f"the program of {pid_file.name} is still running"
            time.sleep(0.05)
