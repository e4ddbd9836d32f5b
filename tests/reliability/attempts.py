"""Runs `rollout train` in a process group of its own, under a trainer that meets mishaps."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

from tests.jobs import ROLLOUT, TIMEOUT_S, read_metrics

UNLUCKY = "trainer.class_path=tests.reliability.mishaps.UnluckyTrainer"


class MakesAFolder:
    """When it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def attempt(folder, overrides, mishap=""):
    """The exit status and the output, once every process that the job started has gone."""
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"MISHAP": mishap, "PYTHONPATH": os.pathsep.join(paths)}
    command, log = [*ROLLOUT, "train", *overrides, f"output_dir={folder}"], folder.with_suffix(".log")
    processes, deadline = set(), time.monotonic() + TIMEOUT_S
    with log.open("w") as file:
        driver = psutil.Popen(
            command, env=environment, stdout=file, stderr=subprocess.STDOUT, start_new_session=True
        )
    while driver.poll() is None:
        assert time.monotonic() < deadline
        with suppress(psutil.Error):
            processes.update(driver.children(recursive=True))
        time.sleep(0.2)
    if driver.returncode == -signal.SIGKILL:
        # Ray's agent holds no device, and waits a minute for its dead head before it leaves.
        for process in processes:
            with suppress(psutil.Error):
                if process.name().endswith("Agent"):
                    process.kill()
    deadline = time.monotonic() + 20
    while alive := [each for each in processes if is_alive(each)]:
        assert time.monotonic() < deadline, alive
        time.sleep(0.2)
    return driver.returncode, log.read_text()


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def results(folder):
    metrics = [{key: row[key] for key in row if not key.startswith("time/")} for row in read_metrics(folder)]
    sequences = {path.name: path.read_text() for path in (folder / "sequences").iterdir()}
    return metrics, sequences, {path.name: path.read_text() for path in (folder / "samples").iterdir()}


def checkpoints(folder):
    return sorted(path.name for path in (folder / "checkpoints").glob("step-*"))


def assert_same_files(checkpoint, expected_checkpoint):
    names = [path.relative_to(expected_checkpoint) for path in expected_checkpoint.rglob("*.safetensors")]
    assert {name.parts[0] for name in names} >= {"model.safetensors", "optimizer"}
    for name in names:
        ours, expected = (load_file(each / name) for each in (checkpoint, expected_checkpoint))
        torch.testing.assert_close(ours, expected, atol=0, rtol=0)
