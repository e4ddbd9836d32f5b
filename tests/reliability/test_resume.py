"""A run that is interrupted again and again ends exactly as one that never was."""

import json
import os
import pickle
import shutil
import subprocess

import pytest

from rollout.cli.main import main
from rollout.controller import launch
from rollout.controller.checkpoints import FORMAT_VERSION
from tests.jobs import ROLLOUT, tiny_job
from tests.reliability.attempts import UNLUCKY, MakesAFolder, assert_same_files, attempt, checkpoints, results

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def job(tiny, tmp_path_factory):
    settings = ["device=cpu", "steps=6", "checkpoint.every=3", "validation.every=2", "algorithm.kl_coef=0.01"]
    settings += ["algorithm.dynamic_sampling=true"]  # so that steps use different numbers of prompts
    settings += ["trainer.learning_rate=5e-4"]  # so that the last steps still have something to learn
    data = tmp_path_factory.mktemp("data") / "sevens.jsonl"
    return [*tiny_job(tiny, data), *settings, UNLUCKY, "recovery.stop_grace_s=600"]


@pytest.fixture(scope="module")
def whole_run(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole") / "run"
    status, output = attempt(folder, job)
    assert status == 0, output
    return folder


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
    assert_same_files(folder / "checkpoints/step-6", whole_run / "checkpoints/step-6")


def test_dynamic_sampling_replaces_the_prompts_that_teach_nothing(whole_run):
    metrics, sequences, _ = results(whole_run)
    drawn = [row["sampling/prompts"] for row in metrics[1:]]
    assert max(drawn) > 8
    for row in metrics[1:]:
        advantages = [each["advantages"][0] for each in json.loads(sequences[str(row["step"])])]
        assert len(advantages) == 16 * min(8, row["sampling/prompts_with_signal"])
        groups = [advantages[first : first + 16] for first in range(0, len(advantages), 16)]
        assert all(min(group) < 0 < max(group) for group in groups)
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
    assert f"{path.name} is damaged: the checksum of" in output


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def refusal(job, stored, monkeypatch, capsys):
    """The message of a start that must neither start workers nor change a file."""
    monkeypatch.setattr(launch, "start_job", lambda *_: pytest.fail("the workers were started"))

    def refuse(*overrides):
        before = contents(stored)
        assert main(["train", *job, f"output_dir={stored}", *overrides]) == 2
        assert contents(stored) == before
        return "".join(capsys.readouterr())

    return refuse


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=1", "seed was 0 and is now 1"),
        ("trainer.learning_rate=0.5", "trainer.learning_rate was 0.0005 and is now 0.5"),
        ("data.train=arithmetic", "the prompts or answers differ"),
        ("steps=5", "already at step 6"),
    ],
)
def test_a_conflicting_config_is_refused(refusal, override, message):
    assert message in refusal(override)


@pytest.mark.parametrize("override", ["lora.rank=2", "algorithm=ppo", "model.load_format=dummy"])
def test_a_change_that_the_checkpoint_cannot_take_is_refused_even_if_allowed(refusal, override):
    assert "which its checkpoints depend on" in refusal(override, "allow_changes=true")


def test_a_finished_run_is_left_alone(job, stored, monkeypatch, capsys):
    monkeypatch.setattr(launch, "start_job", lambda *_: pytest.fail("the workers were started"))
    with (stored / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "rew')
    before = contents(stored)
    assert main(["train", *job, f"output_dir={stored}"]) == 0
    assert "has finished" in capsys.readouterr().out
    assert contents(stored) == before


@pytest.mark.parametrize("name", ["model.safetensors", "run_state.json"])
def test_a_truncated_checkpoint_is_refused(refusal, stored, name):
    os.truncate(stored / "checkpoints/step-6" / name, 20)
    message = refusal()
    assert name in message
    assert "resume from step 3" in message


@pytest.mark.parametrize("name", ["run_config.json", "checkpoints/step-6/run_state.json"])
def test_a_later_format_is_refused(refusal, stored, name):
    later = {"format_version": FORMAT_VERSION + 1}
    (stored / name).write_text(json.dumps(json.loads((stored / name).read_text()) | later))
    assert f"format version {FORMAT_VERSION + 1}" in refusal()


def test_two_jobs_cannot_share_a_folder(refusal, stored):
    hold = "import fcntl, sys; f = open(sys.argv[1], 'a'); fcntl.lockf(f, fcntl.LOCK_EX); print(); input()"
    with subprocess.Popen(
        [ROLLOUT[0], "-uc", hold, stored / ".lock"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        assert "Another job is running" in refusal()
        holder.communicate(b"\n")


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
