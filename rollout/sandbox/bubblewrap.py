"""Starts `server` under bubblewrap, with no network, and none of the user's files or environment."""

import json
import math
import os
import shutil
import signal
import site
import socket
import struct
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import BinaryIO

from rollout.errors import RolloutError
from rollout.sandbox.server import NOBODY, STARTED

MIB = 2**20
MOST_THREADS = 32
MOST_OPEN_FILES = 64
ANSWER_TIMEOUT_S = 120
FOLDER, PACKAGES = "/sandbox", "/packages"
REMEDY = (
    "It needs Linux 5.14 and bubblewrap 0.7 or later (apt install bubblewrap, or conda-forge's), and user "
    "namespaces. In Docker, add --security-opt seccomp=unconfined --security-opt apparmor=unconfined. "
    "See docs/code.md."
)


class SandboxError(RolloutError):
    """The sandbox failed, which says nothing about the program."""


@dataclass(frozen=True)
class Limits:
    """The `code` settings."""

    timeout_s: float
    memory_mib: int
    disk_mib: int
    output_mib: int
    packages: tuple[str, ...]


def memory_file(content: bytes = b"") -> BinaryIO:
    file = open(os.memfd_create("sandbox"), "w+b")  # noqa: SIM115
    file.write(content)
    file.seek(0)
    return file


class Bubblewrap:
    """Runs one job at a time. It ends with the thread that made it."""

    def __init__(self, limits: Limits) -> None:
        self._resources = ExitStack()
        with self._resources:
            self._log = self._resources.enter_context(memory_file())
            self.control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            self._resources.enter_context(self.control)
            self.control.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            self.control.settimeout(ANSWER_TIMEOUT_S)
            with theirs:
                self._launch(limits, theirs.fileno())
            _, folders = self._receive(socket.SCM_RIGHTS)
            [self._folder] = struct.unpack("i", folders)
            self._resources.callback(os.close, self._folder)
            self._folder_changed = os.fstat(self._folder).st_ctime_ns
            self._resources = self._resources.pop_all()

    def begin(self, descriptors: Sequence[int]) -> int | None:
        """The id of the job's process once that is confined, or None if it could not be."""
        socket.send_fds(self.control, [b"."], descriptors)
        message, credentials = self._receive(socket.SCM_CREDENTIALS)
        return struct.unpack("iII", credentials)[0] if message == STARTED else None

    def wait(self) -> tuple[int, float]:
        """The job's exit status and CPU seconds."""
        status, seconds = json.loads(self._receive(socket.SCM_CREDENTIALS)[0])
        return status, seconds

    def file_count(self) -> int:
        usage = os.fstatvfs(self._folder)
        return usage.f_files - usage.f_ffree - 1

    def is_as_new(self) -> bool:
        """A job can leave nothing behind but in its folder."""
        is_untouched = os.fstat(self._folder).st_ctime_ns == self._folder_changed and not self.file_count()
        return is_untouched and self._process.poll() is None

    def close(self) -> None:
        """Returns once all its processes have ended."""
        self._resources.close()

    def _launch(self, limits: Limits, control: int) -> None:
        if not (program := shutil.which("bwrap")):
            raise SandboxError(f"There is no sandbox for a model's code, as bwrap is not on PATH. {REMEDY}")
        command = [program, *_isolation(), *_mounts(limits)]
        with ExitStack() as pipes:
            report, reporting, blocked, unblock = (
                pipes.enter_context(open(end, mode))
                for _ in range(2)
                for end, mode in zip(os.pipe(), ("rb", "wb"), strict=True)
            )
            shared = [control, reporting.fileno()]
            command += ["--info-fd", str(reporting.fileno())]
            if os.getuid() == 0:  # bubblewrap maps only one user, and the server needs a second to become
                shared.append(blocked.fileno())
                command += ["--userns-block-fd", str(blocked.fileno())]
                command += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
            command += [os.path.realpath(sys.executable), "-S", "-B", "-P", "-m", "rollout.sandbox.server"]
            command += [str(control), json.dumps(_resource_limits(limits))]
            # Its streams are files, as a job's are, since Python looks at their kind only as it starts.
            self._process = subprocess.Popen(
                command, stdin=self._log, stdout=self._log, stderr=self._log, pass_fds=shared, env={}
            )
            self._resources.callback(self._process.wait)
            self._resources.callback(self._process.kill)
            reporting.close()
            if not (text := report.read()):
                raise self._failure()
            first_pid = json.loads(text)["child-pid"]
            self._resources.callback(self._end, first_pid)
            if os.getuid() == 0:
                for name in ("uid_map", "gid_map"):
                    Path(f"/proc/{first_pid}/{name}").write_text(f"0 0 1\n{NOBODY} {NOBODY} 1\n")
            unblock.close()

    def _end(self, first_pid: int) -> None:
        """The kernel ends all the others with the first process of their namespace."""
        if self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(first_pid, signal.SIGKILL)
            self._process.wait()

    def _receive(self, kind: int) -> tuple[bytes, bytes]:
        """A message, and what the kernel sends of this kind with it."""
        message, extras, _, _ = self.control.recvmsg(256, 256)
        if not message:
            raise self._failure()
        return message, next(data for _, found, data in extras if found == kind)

    def _failure(self) -> SandboxError:
        self._log.seek(0)
        return failure(last_line(self._log.read().decode(errors="replace")) or "it ended")


def failure(cause: str) -> SandboxError:
    return SandboxError(f"The sandbox for a model's code does not work: {cause.rstrip('.')}. {REMEDY}")


def last_line(text: str) -> str:
    return text.rstrip().rpartition("\n")[2][:400]


def _isolation() -> list[str]:
    options = ["--unshare-all", "--unshare-user", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    environment = {
        "HOME": FOLDER,
        "TMPDIR": FOLDER,
        "PYTHONHOME": os.path.realpath(sys.base_prefix),
        "PYTHONPATH": PACKAGES,
        "PYTHONHASHSEED": "0",  # so that a program gives the same result each time
        "PYTHONUTF8": "1",
        # Each further arena or thread would take address space.
        "MALLOC_ARENA_MAX": "1",
        "OMP_NUM_THREADS": "1",
    }
    for name, value in environment.items():
        options += ["--setenv", name, value]
    return [*options, "--hostname", "sandbox"]


def _mounts(limits: Limits) -> list[str]:
    """The folder, the interpreter and libraries. Installed packages may hold data, so only some are shown."""
    options = ["--size", str(limits.disk_mib * MIB), "--perms", "1777", "--tmpfs", FOLDER, "--chdir", FOLDER]

    def show(source: str, place: str) -> None:
        # The folders that a mount makes for itself are closed to other users.
        options.extend(["--dir", os.path.dirname(place), "--ro-bind", source, place])

    prefix = os.path.realpath(sys.base_prefix)
    libraries = {os.path.join(root, name) for root in ("/", "/usr", prefix) for name in ("lib", "lib64")}
    for path in sorted({*libraries, "/etc/ld.so.cache", os.path.realpath(sys.executable)}):
        if os.path.islink(path):
            options += ["--symlink", os.readlink(path), path]
        elif os.path.exists(path):
            show(path, path)
    for path in filter(os.path.isdir, site.getsitepackages([prefix])):
        options += ["--tmpfs", path, "--remount-ro", path]
    for package in _package_paths(limits.packages):
        show(str(package), f"{PACKAGES}/{package.name}")
    show(str(Path(__file__).parent), f"{PACKAGES}/rollout/sandbox")
    options += ["--dir", "/dev"]
    for device in ("/dev/null", "/dev/zero", "/dev/urandom"):
        options += ["--dev-bind", device, device]
    return [*options, "--remount-ro", "/"]


def _package_paths(packages: Sequence[str]) -> list[Path]:
    paths = []
    for name in packages:
        if not ((spec := find_spec(name)) and spec.origin and spec.has_location):
            raise SandboxError(f"code.packages has {name}, which is not an installed package.")
        path = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
        paths += [path, *path.parent.glob(f"{name}.libs")]  # where a wheel keeps its shared libraries
    return paths


def _resource_limits(limits: Limits) -> dict[str, int]:
    return {
        "RLIMIT_AS": limits.memory_mib * MIB,
        "RLIMIT_NPROC": MOST_THREADS + 2,  # with the server and bubblewrap's own
        "RLIMIT_NOFILE": MOST_OPEN_FILES,
        "RLIMIT_CORE": 0,
        # These two hold even while the process that watches the job gets no core.
        "RLIMIT_CPU": math.ceil(limits.timeout_s) + 1,
        "RLIMIT_FSIZE": max(limits.disk_mib, limits.output_mib) * MIB + 1,
    }
