"""A run that is interrupted again and again ends exactly as one that never was."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from rollout.cli.main import main
from rollout.controller import launch
from tests.jobs import ROLLOUT, TIMEOUT_S, read_metrics, tiny_job


@pytest.fixture(scope="module")
def job(tiny, tmp_path_factory):
    settings = ["device=cpu", "steps=6", "checkpoint.every=3", "validation.every=2", "algorithm.kl_coef=0.01"]
    settings += ["algorithm.dynamic_sampling=true"]  # so that steps use different numbers of prompts
    data = tmp_path_factory.mktemp("data") / "sevens.jsonl"
    return [*tiny_job(tiny, data), *settings, "trainer.class_path=tests.reliability.mishaps.UnluckyTrainer"]


def attempt(folder, overrides, mishap=""):
    """The exit status and the output, once every process that the job started has gone."""
    environment = os.environ | {"MISHAP": mishap, "PYTHONPATH": str(Path(__file__).parents[2])}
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
        # Ray's two agents hold no device, and wait a minute for their dead head before they leave.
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


@pytest.fixture(scope="module")
def whole_run(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole") / "run"
    status, output = attempt(folder, job)
    assert status == 0, output
    return folder


def results(folder):
    metrics = [{key: row[key] for key in row if not key.startswith("time/")} for row in read_metrics(folder)]
    groups = {path.name: path.read_text() for path in (folder / "groups").iterdir()}
    return metrics, groups, {path.name: path.read_text() for path in (folder / "samples").iterdir()}


def checkpoints(folder):
    return sorted(path.name for path in (folder / "checkpoints").glob("step-*"))


def test_an_interrupted_run_equals_a_whole_one(job, whole_run, tmp_path):
    folder = tmp_path / "run"
    history = [
        ("SIGTERM@1", 143, "Stopped by SIGTERM", [1]),
        ("SIGINT@2", 130, "To resume, run the same command", [1, 2]),
        ("SIGKILL@5", -9, "Resuming after step 2", [1, 2, 3]),
        ("crash@4", 2, "Trainer 0 died", [1, 2, 3]),
        ("full disk@6", 2, "step-3 is intact", [1, 2, 3]),
        ("SIGKILL in a save@6", -9, "Resuming after step 3", [1, 2, 3]),
        ("", 0, "Resuming after step 3", [1, 2, 3, 6]),
    ]
    for mishap, expected_status, message, saved in history:
        status, output = attempt(folder, job, mishap)
        assert (status, checkpoints(folder)) == (expected_status, [f"step-{step}" for step in saved]), output
        assert message in output
        assert "Traceback" not in output

    assert len(list((folder / "checkpoints").iterdir())) == 4
    assert results(folder) == results(whole_run)
    for name in ("model.safetensors", "optimizer/exp_avg_sq.safetensors"):
        ours, expected = (load_file(each / "checkpoints/step-6" / name) for each in (folder, whole_run))
        torch.testing.assert_close(ours, expected, atol=0, rtol=0)


def test_dynamic_sampling_replaces_the_prompts_that_teach_nothing(whole_run):
    metrics, groups, _ = results(whole_run)
    drawn = [row["sampling/prompts"] for row in metrics[1:]]
    assert max(drawn) > 8
    for row in metrics[1:]:
        trained = json.loads(groups[str(row["step"])])
        assert len(trained) == min(8, row["sampling/prompts_with_signal"])
        assert all(set(group["rewards"]) == {0, 1} for group in trained)
    state = json.loads((whole_run / "checkpoints/step-6/run_state.json").read_text())["state"]
    assert state["prompts_used"] == sum(drawn)


@pytest.fixture
def stored(whole_run, tmp_path):
    return shutil.copytree(whole_run, tmp_path / "run")


def test_a_run_goes_on_with_more_workers_and_keeps_the_newest(job, whole_run, stored):
    shutil.rmtree(stored / "checkpoints/step-6")
    status, output = attempt(stored, [*job, "workers=2", "checkpoint.every=1", "checkpoint.keep=2"])
    assert status == 0, output
    assert checkpoints(stored) == ["step-5", "step-6"]
    for row, expected in zip(results(stored)[0], results(whole_run)[0], strict=True):
        assert row == pytest.approx(expected, rel=1e-3, abs=1e-4)


def test_a_flipped_bit_in_a_checkpoint_is_refused(job, stored):
    path = stored / "checkpoints/step-6/optimizer/exp_avg.safetensors"
    content = bytearray(path.read_bytes())
    content[-5000] ^= 1
    path.write_bytes(content)
    status, output = attempt(stored, [*job, "steps=7"])
    assert status == 2
    assert "exp_avg.safetensors is damaged: the checksum of" in output


@pytest.fixture
def refusal(job, stored, monkeypatch, capsys):
    """The message of a start that must neither start workers nor change a file."""
    monkeypatch.setattr(launch, "start_workers", lambda config: pytest.fail("the workers were started"))

    def refuse(*overrides, status=2):
        before = {path: path.read_bytes() for path in stored.rglob("*") if path.is_file()}
        assert main(["train", *job, f"output_dir={stored}", *overrides]) == status
        assert {
            path: path.read_bytes() for path in stored.rglob("*") if path.is_file()
        } == before or status == 0
        return "".join(capsys.readouterr())

    return refuse


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=1", "seed was 0 and is now 1"),
        ("trainer.learning_rate=0.5", "trainer.learning_rate was 0.003 and is now 0.5"),
        ("data.train=arithmetic", "the prompts or answers differ"),
        ("steps=5", "already at step 6"),
    ],
)
def test_a_conflicting_config_is_refused(refusal, override, message):
    assert message in refusal(override)


def test_a_finished_run_is_left_alone(refusal, stored, whole_run):
    with (stored / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "rew')
    assert "has finished" in refusal(status=0)
    assert read_metrics(stored) == read_metrics(whole_run)


@pytest.mark.parametrize("name", ["model.safetensors", "run_state.json"])
def test_a_truncated_checkpoint_is_refused(refusal, stored, name):
    os.truncate(stored / "checkpoints/step-6" / name, 20)
    message = refusal()
    assert name in message
    assert "resume from step 3" in message


@pytest.mark.parametrize("name", ["run_config.json", "checkpoints/step-6/run_state.json"])
def test_a_later_format_is_refused(refusal, stored, name):
    (stored / name).write_text(json.dumps(json.loads((stored / name).read_text()) | {"format_version": 2}))
    assert "format version 2" in refusal()


def test_two_jobs_cannot_share_a_folder(refusal, stored):
    hold = "import fcntl, sys; f = open(sys.argv[1], 'a'); fcntl.lockf(f, fcntl.LOCK_EX); print(); input()"
    with subprocess.Popen(
        [ROLLOUT[0], "-uc", hold, stored / ".lock"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        assert "Another job is running" in refusal()
        holder.communicate(b"\n")


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_model_folder_cannot_run_code(job, tiny, tmp_path):
    model, marker = shutil.copytree(tiny(tokenizer=True), tmp_path / "model"), tmp_path / "ran"
    (model / "custom_generate").mkdir()
    for name in ("code.py", "custom_generate/generate.py"):
        (model / name).write_text(f"import os; os.mkdir({str(marker)!r})")
    for name in ("pytorch_model.bin", "adapter_model.bin"):
        (model / name).write_bytes(pickle.dumps(MakesAFolder(marker)))
    pointers = {
        "config.json": {
            "auto_map": {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"},
            "transformers_weights": "adapter_model.bin",
            **dict.fromkeys(["attn_implementation", "_attn_implementation_internal"], "no_such_kernel"),
        },
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": [None, "code.Tokenizer"]}},
    }
    for name, additions in pointers.items():
        (model / name).write_text(json.dumps(json.loads((model / name).read_text()) | additions))
    status, output = attempt(tmp_path / "run", [*job, f"model.path={model}", "steps=1"])
    assert status == 0, output
    assert not marker.exists()
