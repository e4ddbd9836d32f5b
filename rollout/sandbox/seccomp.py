"""Has the kernel refuse every system call of this process but some."""

import ctypes
import errno
import os
import struct
from collections.abc import Collection, Iterable, Mapping

MACHINES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
# On each of those machines. None of these calls reaches a network or signals a process.
NUMBERS: dict[str, tuple[int, int | None]] = {
    "read": (0, 63),
    "write": (1, 64),
    "readv": (19, 65),
    "writev": (20, 66),
    "pread64": (17, 67),
    "pwrite64": (18, 68),
    "lseek": (8, 62),
    "close": (3, 57),
    "dup": (32, 23),
    "dup2": (33, None),
    "dup3": (292, 24),
    "fcntl": (72, 25),
    "ioctl": (16, 29),
    "pipe2": (293, 59),
    "socketpair": (53, 199),
    "getsockname": (51, 204),
    "sendto": (44, 206),
    "recvfrom": (45, 207),
    "poll": (7, None),
    "ppoll": (271, 73),
    "select": (23, None),
    "pselect6": (270, 72),
    "epoll_create1": (291, 20),
    "epoll_ctl": (233, 21),
    "epoll_wait": (232, None),
    "epoll_pwait": (281, 22),
    "open": (2, None),
    "openat": (257, 56),
    "stat": (4, None),
    "lstat": (6, None),
    "fstat": (5, 80),
    "newfstatat": (262, 79),
    "statx": (332, 291),
    "access": (21, None),
    "faccessat": (269, 48),
    "getdents64": (217, 61),
    "getcwd": (79, 17),
    "chdir": (80, 49),
    "readlink": (89, None),
    "readlinkat": (267, 78),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "rmdir": (84, None),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "rename": (82, None),
    "renameat": (264, 38),
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "utimensat": (280, 88),
    "ftruncate": (77, 46),
    "fsync": (74, 82),
    "fdatasync": (75, 83),
    "umask": (95, 166),
    "mmap": (9, 222),
    "mprotect": (10, 226),
    "munmap": (11, 215),
    "mremap": (25, 216),
    "brk": (12, 214),
    "madvise": (28, 233),
    "clone": (56, 220),
    "futex": (202, 98),
    "set_robust_list": (273, 99),
    "rseq": (334, 293),
    "sched_yield": (24, 124),
    "sched_getaffinity": (204, 123),
    "exit": (60, 93),
    "exit_group": (231, 94),
    "rt_sigaction": (13, 134),
    "rt_sigprocmask": (14, 135),
    "rt_sigreturn": (15, 139),
    "sigaltstack": (131, 132),
    "restart_syscall": (219, 128),
    "alarm": (37, None),
    "setitimer": (38, 103),
    "clock_gettime": (228, 113),
    "clock_getres": (229, 114),
    "gettimeofday": (96, 169),
    "clock_nanosleep": (230, 115),
    "nanosleep": (35, 101),
    "times": (100, 153),
    "getrusage": (98, 165),
    "prlimit64": (302, 261),
    "getpid": (39, 172),
    "getppid": (110, 173),
    "gettid": (186, 178),
    "getuid": (102, 174),
    "geteuid": (107, 175),
    "getgid": (104, 176),
    "getegid": (108, 177),
    "uname": (63, 160),
    "sysinfo": (99, 179),
    "getrandom": (318, 278),
}
CLONE3 = 435
# From linux/filter.h, linux/seccomp.h and linux/prctl.h.
LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
ALLOW, FAIL = 0x7FFF0000, 0x00050000
CALL_OFFSET, MACHINE_OFFSET, ARGUMENTS_OFFSET = 0, 4, 16
SET_SECCOMP, SET_NO_NEW_PRIVILEGES, FILTER_MODE = 22, 38, 2

Conditions = Mapping[str, tuple[int, Collection[int]]]
"""For some calls, the place of an argument and the values that it may have."""

_libc = ctypes.CDLL(None, use_errno=True)


def build_filter(calls: Iterable[str], conditions: Conditions) -> bytes:
    machine = os.uname().machine
    column = list(MACHINES).index(machine)
    # Each step has an operation, how far to jump if it is true and if it is false, and a value.
    allow, deny = (RETURN, 0, 0, ALLOW), (RETURN, 0, 0, FAIL | errno.EPERM)
    steps = [(LOAD, 0, 0, MACHINE_OFFSET), (JUMP_IF_EQUAL, 1, 0, MACHINES[machine]), deny]
    steps.append((LOAD, 0, 0, CALL_OFFSET))
    # A filter cannot read the flags of clone3. Told that there is no such call, glibc uses clone.
    steps += [(JUMP_IF_EQUAL, 0, 1, CLONE3), (RETURN, 0, 0, FAIL | errno.ENOSYS)]
    for call in calls:
        verdict = [allow]
        if call in conditions:
            place, values = conditions[call]
            verdict = [(LOAD, 0, 0, ARGUMENTS_OFFSET + 8 * place)]
            for value in values:
                verdict += [(JUMP_IF_EQUAL, 0, 1, value), allow]
            verdict.append(deny)
        if (number := NUMBERS[call][column]) is not None:
            steps += [(JUMP_IF_EQUAL, 0, len(verdict), number), *verdict]
    return b"".join(struct.pack("HBBI", *step) for step in [*steps, deny])


def install_filter(steps: bytes) -> None:
    """It cannot be taken off again."""
    code = ctypes.create_string_buffer(steps)
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps) // 8, ctypes.addressof(code)))
    _prctl(SET_NO_NEW_PRIVILEGES, 1, 0)
    _prctl(SET_SECCOMP, FILTER_MODE, ctypes.addressof(program))


def _prctl(option: int, first: int, second: int) -> None:
    if _libc.prctl(option, *map(ctypes.c_ulong, (first, second, 0, 0))):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
