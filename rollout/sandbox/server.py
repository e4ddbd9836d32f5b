"""The first process inside a sandbox. It forks for each job, and confines the fork before that reads it.

It never reads a job itself, so no program finds another's text in its memory. Only the standard library and
this package can be imported here.
"""

import fcntl
import gc
import json
import os
import resource
import site
import socket
import sys
import termios

from rollout.sandbox import jobs, plain_data
from rollout.sandbox.seccomp import NUMBERS, Conditions, build_filter, install_filter

NOBODY = 65534
STARTED = b"started"
JOB = 3
"""The descriptors of a job are its three streams, this one, and perhaps `jobs.LINE`."""
THREAD_FLAGS = 0x3D0F00  # with which glibc starts a thread
CONDITIONS: Conditions = {
    # A program stays one process, so the limits of a process are its limits in total.
    "clone": (0, [THREAD_FLAGS]),
    # With other arguments, these could signal this server or change its limits.
    "prlimit64": (0, [0]),
    "ioctl": (1, [termios.FIOCLEX, termios.FIONCLEX, termios.FIONBIO]),
    "fcntl": (1, [fcntl.F_DUPFD_CLOEXEC, fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL, fcntl.F_SETFL]),
    "socketpair": (0, [socket.AF_UNIX]),  # asyncio needs one
}


def serve(control: socket.socket, resource_limits: dict[str, int]) -> None:
    """Returns only in a confined fork."""
    if os.getuid() == 0:  # whom the limit on threads would not bind
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
    os.closerange(JOB, control.fileno())  # bubblewrap leaves one of its own open
    os.closerange(control.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
    system_calls = build_filter(NUMBERS, CONDITIONS)
    site.setquit()
    sys.set_int_max_str_digits(0)
    jobs.usual_names()
    gc.freeze()  # or a fork's collector would write to, and so copy, every page that holds an object
    socket.send_fds(control, [STARTED], [os.open(".", os.O_RDONLY)])
    while descriptors := socket.recv_fds(control, 1, jobs.LINE + 1)[1]:
        if (pid := os.fork()) == 0:
            return _confine(control, descriptors, resource_limits, system_calls)
        for descriptor in descriptors:
            os.close(descriptor)
        _, status, usage = os.wait4(pid, 0)
        control.send(
            json.dumps([os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime]).encode()
        )
    sys.exit()


def _confine(
    control: socket.socket, descriptors: list[int], resource_limits: dict[str, int], system_calls: bytes
) -> None:
    os.dup2(descriptors[2], 2)  # for an error in what follows
    for name, most in resource_limits.items():
        resource.setrlimit(getattr(resource, name), (most, most))
    install_filter(system_calls)
    control.send(STARTED)
    control.close()
    for place, descriptor in enumerate(descriptors):  # they rise, so none is overwritten before its turn
        os.dup2(descriptor, place)
    os.closerange(len(descriptors), max(descriptors) + 1)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), json.loads(sys.argv[2]))
    with open(JOB, "rb") as file:
        name, arguments = plain_data.loads(file.read())
    getattr(jobs, name)(**arguments)
