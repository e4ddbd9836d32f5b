import tomllib
from pathlib import Path

import pytest
import torch

from rollout import Engine
from rollout.cli.main import main
from rollout.doctor import installation, sharing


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


def test_each_failure_has_a_remedy_and_the_rest_still_run(monkeypatch, capsys):
    monkeypatch.setitem(installation.PACKAGES, "ray", ("ray", ">=999"))
    monkeypatch.setattr(sharing, "COUNT", 2000)  # the other process still sums 1000
    wake_up = Engine.wake_up
    monkeypatch.setattr(Engine, "wake_up", lambda self: (wake_up(self), self._runner._rotary_table.fill_(1)))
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


@pytest.mark.parametrize(("name", "versions"), installation.PACKAGES.values())
def test_the_versions_are_the_projects(name, versions):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert name + versions in [each.replace("[default]", "") for each in project["dependencies"]]
