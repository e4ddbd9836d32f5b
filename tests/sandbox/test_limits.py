"""Each program here ends by itself, and touches only what its test has made."""

import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing

import psutil
import pytest

from rollout import RolloutError
from rollout.config.rewards import CodeConfig
from rollout.sandbox.bubblewrap import SandboxError
from rollout.sandbox.jobs import run_script
from rollout.sandbox.runner import Job, Runner

SCRIPT = {"inputs": [""], "outputs": ["7"]}
FUNCTION = {"test_list": ["assert seven() == 7"]}
RIGHT = "\ndef seven(): return 7\nprint(7)"
SLOW = ("loop", "sleep")
# Each would go on to the right answer.
EXCESSES = {
    "loop": ("import time\nwhile time.process_time() < 3: pass", "code.timeout_s"),
    "sleep": ("import time\ntime.sleep(20)", "code.timeout_s"),
    "fork": ("import os\nfor _ in range(3): os.fork() or os._exit(0)", "PermissionError"),
    "program": ("import subprocess, sys\nsubprocess.run([sys.executable, '-V'])", "PermissionError"),
    "threads": (
        "import threading, time\nthreading.stack_size(2**18)\n"
        "for _ in range(50): threading.Thread(target=time.sleep, args=[9], daemon=True).start()",
        "can't start new thread",
    ),
    "memory": ("held = bytearray(300 * 2**20)", "MemoryError"),
    "shared memory": ("import mmap\nheld = mmap.mmap(-1, 300 * 2**20)", "Cannot allocate memory"),
    "file in memory": ("import os\nos.memfd_create('held')", "PermissionError"),
    "disk": ("for n in range(8): open(str(n), 'wb').write(bytes(2**20))", "No space left"),
    "empty files": ("for n in range(5000): open(str(n), 'w').close()", "4096 files"),
    "output": ("print(' ' * 2**21)", "code.output_mib"),
    "signal": ("import os\nos.kill(os.getppid(), 0)", "PermissionError"),
}


@pytest.fixture
def runner():
    with closing(Runner(CodeConfig(timeout_s=1, packages=[]).limits())) as runner:
        yield runner


def script(source):
    return Job(run_script, {"source": source})


@pytest.mark.parametrize("row", [SCRIPT, FUNCTION], ids=["script", "function"])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.thorough] * (name in SLOW)) for name in EXCESSES]
)
def test_a_program_that_passes_a_limit_earns_0_and_the_next_is_unharmed(grade, name, row):
    excess, outcome = EXCESSES[name]
    verdict = grade(excess + RIGHT, row)
    assert (verdict.value, verdict.failure) == (0, None)
    assert outcome in verdict.details["outcome"]
    assert verdict.details["timed_out"] == (outcome == "code.timeout_s")
    assert grade("import os\nassert not os.listdir()" + RIGHT, row).value == 1


@pytest.mark.parametrize("row", [SCRIPT, FUNCTION], ids=["script", "function"])
def test_a_program_reaches_no_file_server_or_variable_of_the_users(grade, row, tmp_path, monkeypatch):
    monkeypatch.setenv("MADE_BY_THE_TEST", "1")
    (secret := tmp_path / "secret").write_text("7")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        reaches = [
            f"open({str(secret)!r}).read()",
            f"open({str(tmp_path / 'left')!r}, 'w').close()",
            f"import socket; socket.create_connection({server.getsockname()}, 5).close()",
            "import os; os.environ['MADE_BY_THE_TEST']",
            "import pytest",
        ]
        # A program that leaves a file has the next one get a new sandbox, which could see the variable.
        assert grade("open('file', 'w').close()" + RIGHT, row).value == 1
        assert [grade(reach + RIGHT, row).value for reach in reaches] == [0] * len(reaches)
        assert list(tmp_path.iterdir()) == [secret]
        with pytest.raises(BlockingIOError):
            server.accept()
        subprocess.run(
            [sys.executable, "-S", "-c", "\n".join(reaches[:-1])], check=True
        )  # they do work outside
        server.accept()[0].close()


def test_nothing_but_its_folder_is_writable(runner):
    places = "'/', '/dev', '/packages/rollout/sandbox', os.path.dirname(os.__file__), '.'"
    source = f"import os\nprint([os.access(place, os.W_OK) for place in ({places})])"
    assert runner.run(script(source)).stdout == "[False, False, False, False, True]\n"


def test_a_program_holds_only_its_own_streams(runner):
    source = "import os\nprint([n for n in range(64) if os.path.exists(n)])"
    assert runner.run(script(source)).stdout == "[0, 1, 2]\n"


def test_what_honest_programs_use_works(grade):
    source = """
import asyncio, concurrent.futures, shutil, sqlite3, tempfile, numpy
with tempfile.TemporaryDirectory() as folder:
    numpy.save(folder + "/seven.npy", numpy.array(7))
    shutil.copy(folder + "/seven.npy", "copy.npy")
asyncio.run(asyncio.sleep(0.01))
with concurrent.futures.ThreadPoolExecutor(8) as pool:
    print(*set(pool.map(lambda _: int(numpy.load("copy.npy")), range(8))))
"""
    assert grade(source, SCRIPT).details["outcome"] == "passed"


def test_a_changed_folder_is_not_handed_on(runner):
    assert not runner.run(script("import os; os.mkdir('left'); os.chmod('left', 0)")).problem
    assert runner.run(script("import os; print(os.listdir())")).stdout == "[]\n"


def test_no_process_outlives_a_stopped_program_or_the_runner(runner):
    before = set(psutil.Process().children(recursive=True))
    runner.run(script("pass"))
    started = set(psutil.Process().children(recursive=True)) - before
    assert runner.run(script("import time; time.sleep(20)")).passed_limit
    assert started and not any(process.is_running() for process in started)
    runner.run(script("pass"))
    runner.close()
    assert set(psutil.Process().children(recursive=True)) == before


def sleeping_program(parent, others=()):
    """The fork that runs a job: under bubblewrap's two processes and the server."""
    while True:
        for process in set(parent.children(recursive=True)) - set(others):
            if parent in process.parents()[3:4]:
                return process
        time.sleep(0.02)


def test_a_program_ends_with_a_job_that_is_killed():
    source = """
from rollout.sandbox.runner import *
Runner(Limits(60, 256, 1, 1, ())).run(Job(run_script, {"source": "import time; time.sleep(30)"}))
"""
    with psutil.Popen([sys.executable, "-c", source]) as job:
        program = sleeping_program(job)
        job.kill()
    program.wait(10)


def test_a_kill_from_outside_is_a_failure_and_not_the_programs():
    others = psutil.Process().children(recursive=True)
    killer = threading.Thread(
        target=lambda: time.sleep(0.5) or sleeping_program(psutil.Process(), others).kill()
    )
    with closing(Runner(CodeConfig(packages=[]).limits())) as runner:
        killer.start()
        with pytest.raises(SandboxError):
            runner.run(script("import time; time.sleep(8)"))
        assert runner.run(script("print(7)")).stdout == "7\n"


@pytest.mark.thorough
def test_waiting_for_a_core_does_not_count():
    work = (
        "import time\nbegan = time.time()\nwhile time.process_time() < 0.2: pass\nprint(time.time() - began)"
    )
    loop = [sys.executable, "-S", "-c", "import time\nwhile time.process_time() < 0.4: pass"]
    others = psutil.Process().children(recursive=True)
    with closing(Runner(CodeConfig(timeout_s=0.4, packages=[]).limits())) as runner:
        runner.run(script("pass"))
        # In sessions of their own, as the sandbox is, since Linux may share a core out by session.
        loops = [subprocess.Popen(loop, start_new_session=True) for _ in range(5)]
        for process in set(psutil.Process().children(recursive=True)) - set(others):
            process.cpu_affinity([min(os.sched_getaffinity(0))])
        result = runner.run(script(work))
    for process in loops:
        process.kill()
        process.wait()
    assert result.problem is None
    assert float(result.stdout) > 0.4


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (None, "bwrap is not on PATH"),
        ("#!/bin/sh\necho 'bwrap: No permissions' >&2; exit 1", "No permissions"),
    ],
)
def test_without_a_working_sandbox_it_refuses_with_the_remedy(runner, tmp_path, monkeypatch, program, cause):
    monkeypatch.setenv("PATH", str(tmp_path))
    if program:
        (tmp_path / "bwrap").write_text(program)
        (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(RolloutError, match=f"{cause}.*apt install bubblewrap"):
        runner.require_working()


@pytest.mark.parametrize(
    ("name", "cause"), [("absent", "not an installed package"), ("jinja2", "markupsafe")]
)
def test_a_package_that_programs_could_not_import_is_refused(name, cause):
    with (
        closing(Runner(CodeConfig(packages=[name]).limits())) as runner,
        pytest.raises(RolloutError, match=cause),
    ):
        runner.require_working()
