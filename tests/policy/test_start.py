"""A job's processes start side by side, and a start that is cut short leaves none."""

import os
import signal
import subprocess
import time
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import ray
import torch

from rollout.tracking.progress import ProgressDisplay
from rollout.tracking.startup import Startup
from rollout.workers.calls import Actors, Deadline
from rollout.workers.placement import reserve
from rollout.workers.worker import Worker
from tests.jobs import ROLLOUT, tiny_job
from tests.reliability.attempts import attempt, is_alive


def test_each_wait_is_shown_and_counted(capsys, monkeypatch):
    clock = SimpleNamespace(perf_counter=iter([0, 1, 3, 7, 15]).__next__)
    monkeypatch.setattr("rollout.tracking.startup.time", clock)
    startup, display = Startup(), ProgressDisplay(1)
    startup.show_wait = display.show_wait
    for part in ("Ray", "reward models", "reward models", "Ray"):
        startup.wait_for(part)
    assert startup.end(display.say) == {
        "time/start": 15,
        "time/start/checks": 1,
        "time/start/ray": 10,
        "time/start/reward_models": 4,
    }
    assert capsys.readouterr().out.splitlines() == [
        "Waiting for Ray",
        "Waiting for reward models",
        "Waiting for Ray",
        "Started in 15.0 s: checks 1.0, Ray 10.0, reward models 4.0",
    ]


@pytest.mark.thorough
def test_an_early_actor_starts_unasked_is_given_out_once_and_has_our_home(one_ray, tmp_path):
    class Marker:
        def __init__(self, device, threads):
            (tmp_path / str(os.getpid())).touch()

        def whereabouts(self):
            return str(os.getpid()), Path.home()

    with closing(reserve(1, 1, "cpu")) as bundles:
        bundles.start_early(Marker)
        bundles.start_early(Marker)
        deadline = time.monotonic() + 300
        while not (early := os.listdir(tmp_path)):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        actors = [bundles.start_actor(Marker, 0) for _ in range(2)]
        (first, home), (second, _) = ray.get([actor.whereabouts.remote() for actor in actors])
    assert [first] == early
    assert set(os.listdir(tmp_path)) == {first, second} != {first}
    assert home == Path.home()  # where Triton and FlashInfer keep their kernels, though Ray has another


@pytest.mark.gpu
def test_an_early_engine_leaves_its_gpu_alone(one_ray):
    with closing(reserve(1, 1, "cuda")) as bundles:
        bundles.start_early(Worker)
        engines = Actors([bundles.start_actor(Worker, 0)], Deadline(300, ""), "Engine")
        assert engines.call(lambda _: torch.cuda.is_initialized()) == {0: False}


@pytest.mark.slow
@pytest.mark.parametrize(("part", "seconds"), [("Ray", 0.5), ("engines", 0.5), ("trainers", 0)])
def test_ctrl_c_during_the_start_leaves_no_process(tiny, tmp_path, part, seconds):
    command = [*ROLLOUT, "train", *tiny_job(tiny, tmp_path / "rows.jsonl"), f"output_dir={tmp_path}/run"]
    with psutil.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    ) as driver:
        assert f"Waiting for {part}\n" in driver.stdout
        time.sleep(seconds)
        processes = set(driver.children(recursive=True))
        os.killpg(driver.pid, signal.SIGINT)
        while driver.poll() is None:
            with suppress(psutil.Error):
                processes.update(driver.children(recursive=True))
            time.sleep(0.1)
        output = driver.stdout.read()
    assert (driver.returncode, output.splitlines()[-1]) == (130, "Stopped by SIGINT."), output
    assert "Started in" not in output
    psutil.wait_procs(processes, timeout=20)
    assert not list(filter(is_alive, processes))


@pytest.mark.slow
def test_a_reward_that_cannot_load_is_named_while_the_others_import(tiny, tmp_path):
    reward = tmp_path / "reward.py"
    reward.write_text("import absent_module\n\ndef reward(completions): ...\n")
    job = [*tiny_job(tiny, tmp_path / "rows.jsonl"), f"reward={reward}:reward"]
    status, output = attempt(tmp_path / "run", job)
    assert status == 2, output
    assert "absent_module" in output.partition("Waiting for scorers\nerror: ")[2], output
