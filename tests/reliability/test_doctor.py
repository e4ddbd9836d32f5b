import time

import pytest
import torch
import torch.distributed as dist

from rollout import Engine
from rollout.cli.main import main
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.doctor import installation, sharing, workers
from rollout.memory.device_memory import DeviceMemory
from rollout.models import versions
from rollout.workers.calls import Deadline


def test_a_sound_machine_passes(device, capsys):
    status = main(["doctor", "--device", device])
    lines = capsys.readouterr().out.splitlines()
    assert status == 0, lines
    passed = {line[9:32].strip() for line in lines if line.startswith("ok")}
    assert {"torch", "flashinfer-python", "sleep cycle", "wake policies"} <= passed
    assert (
        {"driver", "nvcc", "CUDA IPC", "group attention", "sampling"}
        if device == "cuda"
        else {"shared memory"}
    ) <= passed


@pytest.mark.thorough
def test_each_failure_has_a_remedy_and_the_rest_still_run(monkeypatch, capsys):
    monkeypatch.setitem(versions.tested_ranges(), "ray", ">=999")
    monkeypatch.setattr(sharing, "COUNT", 2000)  # the other process still sums 1000
    wake_up = Engine.wake_up
    monkeypatch.setattr(
        Engine, "wake_up", lambda self: (wake_up(self), self._runner._model.blocks[0].rotary_table.fill_(1))
    )
    assert main(["doctor", "--device", "cpu"]) == 2
    captured = capsys.readouterr()
    assert "failed: ray, shared memory, sleep cycle." in captured.err
    assert all(remedy in captured.out for remedy in ("pip install 'ray>=999'", "Mount /proc", "Do not train"))


def test_missing_compilers_are_named(monkeypatch, tmp_path):
    for name in ("PATH", "CUDA_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    findings = list(installation.check_compilers(torch.device("cuda")))
    assert [(each.name, each.status) for each in findings] == [
        (name, "FAILED") for name in ("nvcc", "c++", "ninja")
    ]
    assert all("Install" in each.remedy for each in findings)


@pytest.mark.thorough
def test_real_workers_pass(device, capsys):
    size = 2 if device == "cpu" else 1
    status = main(["doctor", "--device", device, f"workers={size}", f"tensor_parallel={size}"])
    lines = capsys.readouterr().out.splitlines()
    assert status == 0, lines
    passed = {line[9:32].strip(): line[32:] for line in lines if line.startswith("ok")}
    assert {"workers start", *workers.CHECKS} <= passed.keys()
    expected = "gloo, group of 2, without a graph" if device == "cpu" else "nccl, group of 1, in a CUDA graph"
    assert passed["collectives"].startswith(expected)


@pytest.mark.thorough
def test_wrong_sums_and_a_hung_rank_are_reported_by_the_deadline(monkeypatch):
    def lose_the_backup(actor):
        DeviceMemory.back_up = lambda self, names: None

    def hang(actor):
        if dist.get_rank() == 1:
            actor.engine.begin_update = lambda: time.sleep(3600)

    def plant(fault):
        def check(policy, config):
            replicas = policy.colocation.workers.replicas
            replicas.call(fault)
            replicas.deadline = Deadline(3 if fault is hang else 600, "--deadline")
            return True, "", ""

        return check

    checks = workers.CHECKS
    planned = {"a": plant(lose_the_backup), "collectives": checks["collectives"], "b": plant(hang)}
    monkeypatch.setattr(workers, "CHECKS", planned | {"sharded update": checks["sharded update"]})
    config = load_config("train", TrainConfig, ["device=cpu", "workers=2", "tensor_parallel=2"])
    failed = {each.name: each.detail for each in workers.check_workers(config) if each.status == "FAILED"}
    assert failed.keys() == {"collectives", "sharded update"}
    assert (
        failed["collectives"] == "wrong values on rank 0 after a level 1 sleep, rank 1 after a level 1 sleep"
    )
    assert "engine 1 gave no answer in 3 s" in failed["sharded update"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["workers=3", "tensor_parallel=2"], "must be a multiple"),
        (["model.path=gpt2"], "must be one of workers, tensor_parallel"),
        (["workers=2", "--deadline=0"], "--deadline must be"),
    ],
)
def test_bad_settings_are_refused_before_any_check(capsys, words, message):
    assert main(["doctor", *words]) == 2
    captured = capsys.readouterr()
    assert message in captured.err
    assert not captured.out
