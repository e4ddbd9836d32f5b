"""Whole training jobs on real Ray."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from safetensors.torch import load_file

from rollout import Engine, SamplingParams
from rollout.tracking.health import Health
from rollout.workers.connection import loopback_environment
from tests.jobs import ROLLOUT, assert_close_metrics, read_metrics, run, tiny_job, train
from tests.models import load_reference, logprob_errors

pytestmark = pytest.mark.thorough

ROOT = Path(__file__).parents[2]
RAY = [sys.executable, "-m", "ray.scripts.scripts"]
SHORT = [
    "device=cpu",
    "steps=3",
    "prompts_per_step=5",
    "algorithm=ppo",
    "algorithm.updates_per_step=2",
    "algorithm.epochs_per_step=2",
    "algorithm.kl_coef=0.05",
    "trainer.learning_rate=1e-4",
]
REWARD = """
import os
from pathlib import Path

import ray
from helper import gsm8k


def compute_score(solution_str, ground_truth, **_):
    Path(os.environ["SCORED_ON"], ray.get_runtime_context().get_node_id()).touch()
    return gsm8k(solution_str, ground_truth)
"""


@pytest.fixture(scope="module")
def job(tiny, tmp_path_factory):
    return tiny_job(tiny, tmp_path_factory.mktemp("data") / "sevens.jsonl")


@pytest.fixture(scope="module")
def one_worker(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_worker")
    train(folder, *job, *SHORT)
    return folder


def assert_same_run(folder, expected_folder):
    renamed = re.compile("gsm8k|train/clip_fraction")  # by the user's own reward and loss
    expected = [
        {key: row[key] for key in row if not renamed.search(key)} for row in read_metrics(expected_folder)
    ]
    assert_close_metrics(read_metrics(folder), expected)
    weights, expected_weights = (
        load_file(each / "checkpoints/step-3/model.safetensors") for each in (folder, expected_folder)
    )
    torch.testing.assert_close(weights, expected_weights, atol=2e-5, rtol=0)


def test_a_tiny_model_learns_and_its_checkpoint_loads(job, tmp_path):
    settings = ["device=cpu", "steps=20", "validation.every=8", "checkpoint.every=15", "sync.bucket_mib=0.1"]
    rows = train(tmp_path, *job, *settings, "algorithm.updates_per_step=2", "sampling.temperature=0.8")
    assert [row["step"] for row in rows] == list(range(21))
    assert [row["step"] for row in rows if "val/reward/mean" in row] == [0, 8, 16, 20]
    assert rows[-1]["val/reward/mean"] >= rows[0]["val/reward/mean"] + 0.5
    assert max(row["mismatch/logprob_abs_max"] for row in rows[1:]) < 1e-3
    assert any(row["train/clip_fraction"] > 0 for row in rows[1:])
    assert {"time/generate", "time/score", "time/train", "time/sync", "time/switch"} <= set(rows[1])
    waits = [rows[0][f"time/start/{part}"] for part in ("checks", "ray", "scorers", "engines", "trainers")]
    assert sum(waits) == pytest.approx(rows[0]["time/start"])

    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-15", "step-20"]
    checkpoint = tmp_path / "checkpoints/step-20"
    prompt = [{"role": "user", "content": "Q99?"}]
    groups = Engine(checkpoint, device="cpu").generate([prompt], SamplingParams(temperature=0, max_tokens=8))
    assert "7" in groups[0].samples[0].text
    assert logprob_errors(load_reference(checkpoint), groups).max() < 1e-3


def test_two_workers_equal_one_and_keep_to_themselves(job, one_worker, tmp_path):
    assert read_metrics(one_worker)[-1]["train/kl"] > 0
    home = tmp_path / "home"
    home.mkdir()
    # An odd number of groups in small micro-batches gives the ranks unequal work.
    settings = [
        "workers=2",
        "sleep_level=1",
        "trainer.micro_batch_tokens=100",
        "trainer.gradient_checkpointing=true",
    ]
    command = [*ROLLOUT, "train", *job, *SHORT, *settings, f"output_dir={tmp_path}/run"]
    addresses, processes = set(), set()
    with psutil.Popen(command, env=os.environ | {"HOME": str(home)}) as driver:
        while driver.poll() is None:
            with suppress(psutil.Error):
                for process in [driver, *driver.children(recursive=True)]:
                    processes.add(process)
                    connections = process.net_connections()
                    addresses |= {end.ip for each in connections for end in (each.laddr, each.raddr) if end}
            time.sleep(0.5)
    assert driver.returncode == 0
    assert_same_run(tmp_path / "run", one_worker)
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert list(home.iterdir()) == []
    _, alive = psutil.wait_procs(processes, timeout=20)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


@contextmanager
def two_nodes(environment):
    command = [sys.executable, ROOT / "tests/two_nodes.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as cluster:
        yield json.loads(cluster.stdout.readline())


def test_ray_job_submit_on_two_nodes_with_a_users_loss_equals_a_local_run(job, one_worker, tmp_path):
    environment = os.environ | loopback_environment(tmp_path)
    with two_nodes(environment) as cluster:
        project, nodes = tmp_path / "project", tmp_path / "nodes"
        project.mkdir()
        nodes.mkdir()
        (project / "reward.py").write_text(REWARD)
        (project / "helper.py").write_text("from rollout.rewards.built_in import gsm8k")
        shutil.copy(job[1].removeprefix("data.train="), project / "train.jsonl")
        shutil.copy(ROOT / "examples/own_loss.py", project)
        recipe = yaml.safe_load((ROOT / "examples/runtime_env.yaml").read_text())
        recipe["env_vars"]["SCORED_ON"] = str(nodes)
        (project / "runtime_env.yaml").write_text(yaml.safe_dump(recipe))
        submit = [*RAY, "job", "submit", f"--address=http://{cluster['dashboard']}"]
        settings = ["workers=2", "data.train=train.jsonl", "reward=reward.py", f"output_dir={tmp_path}/run"]
        command = [*submit, "--runtime-env=runtime_env.yaml", "--", *ROLLOUT, "train", *job, *SHORT]
        run([*command, *settings, "algorithm.loss=own_loss.py:clipped"], env=environment, cwd=project)
        assert "loss/clipped" in read_metrics(tmp_path / "run")[-1]
        assert_same_run(tmp_path / "run", one_worker)
        assert len(list(nodes.iterdir())) == 2

        too_many = [
            *job,
            *SHORT,
            "workers=3",
            f"ray.address='{cluster['address']}'",
            f"output_dir={tmp_path}/refused",
        ]
        refused = subprocess.run(
            [*ROLLOUT, "train", *too_many], env=environment, capture_output=True, text=True
        )
        assert refused.returncode == 2
        assert "room for 2" in refused.stderr


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_trains(job, tmp_path, source):
    project = tmp_path / "project"
    for name in ("rollout", "trainer_adapters", "configs", "docs"):
        shutil.copytree(ROOT / name, project / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        run([sys.executable, "-m", "build", "--outdir", tmp_path, project])
        [requirement] = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for arguments in (["init"], ["add", "."], ["commit", "-m", "test"]):
            run([*git, *arguments])
        requirement = f"git+{project.as_uri()}"

    # A new environment that borrows this one's dependencies, but not its link to the checkout.
    run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"])
    python = tmp_path / "venv/bin/python"
    run([sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement])
    [site_packages] = tmp_path.glob("venv/lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(str(Path(torch.__file__).parents[1]))
    shutil.rmtree(project)

    clean = {"cwd": tmp_path, "env": {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}}
    assert str(site_packages) in run([python, "-c", "import rollout; print(rollout.__file__)"], **clean)
    run([python, "-c", "from rollout.models import versions; versions.tested_ranges()['ray']"], **clean)
    run([tmp_path / "venv/bin/rollout", "train", *job, "device=cpu", "steps=1"], **clean)
    [folder] = (tmp_path / "outputs").iterdir()
    assert [row["step"] for row in read_metrics(folder)] == [0, 1]
    assert json.loads((folder / "run_config.json").read_text())["steps"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("seed", [11, 222, 3333, 44444, 555555])
def test_smollm2_learns_the_built_in_task(smollm2, tmp_path, seed):
    rows = train(tmp_path, f"model.path={smollm2}", "device=cpu", f"seed={seed}")
    assert rows[0]["val/reward/mean"] < 0.4
    assert rows[-1]["val/reward/mean"] >= 0.8
    assert Health(rows).warnings == []


@pytest.mark.slow
@pytest.mark.parametrize(("quantization", "least"), [("null", 0.75), ("int4", 0.5)])
def test_smollm2_learns_it_with_lora(smollm2, tmp_path, quantization, least):
    settings = ["lora.rank=16", f"engine.quantization={quantization}"]
    rows = train(tmp_path, f"model.path={smollm2}", "device=cpu", *settings)
    assert rows[0]["val/reward/mean"] < 0.4
    assert rows[-1]["val/reward/mean"] >= least
    assert Health(rows).warnings == []


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_smollm2_learns_it_with_ppo(smollm2, tmp_path, seed):
    rows = train(tmp_path, f"model.path={smollm2}", "device=cpu", "algorithm=ppo", f"seed={seed}")
    assert rows[-1]["val/reward/mean"] >= rows[0]["val/reward/mean"] + 0.2
    assert Health(rows).warnings == []
