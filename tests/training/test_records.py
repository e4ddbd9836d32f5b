"""A result knows what it was made from, and a run owns only what it wrote."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest

from rollout import RolloutError
from rollout.cli.main import main
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.controller.checkpoints import RunState
from rollout.controller.launch import prepare
from rollout.controller.run_folder import RunFolder
from rollout.redaction import secret_values
from rollout.weights import digests
from tests.jobs import write_sevens

STORED = Path(__file__).parents[1] / "reliability/stored"
METRIC = "val/reward/mean"
REWARD = "from helpers.marks import mark\n\ndef compute_score(**_):\n    return mark()\n"
JOB = ["model.path=model", "data.train=rows.jsonl", "data.val=val.jsonl", "output_dir=run", "steps=4"]
JOB += ["reward=reward.py", f"checkpoint.best={METRIC}", "sampling.max_tokens=8"]


@pytest.fixture(autouse=True)
def project(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(secret_values, "_options", [])
    monkeypatch.setattr(secret_values, "_variable_of", {})
    shutil.copytree(tiny(tokenizer=True), "model")
    write_sevens(Path("rows.jsonl"), 4)
    write("val.jsonl", '{"question": "Held out?", "answer": 7}')
    write("reward.py", REWARD)
    write("helpers/marks.py", "from . import scale\nmark = lambda: scale.TOP")
    write("helpers/scale.py", "TOP = 1")
    Path("run").mkdir()


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def contents(folder="run"):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def reopen(*settings, job=JOB):
    return RunFolder(*prepare(load_config("train", TrainConfig, [*job, *settings])))


def train_to(last, *settings):
    """Leaves what a run would that saves every step."""
    run = reopen(*settings)
    with run.best.writing(0, {METRIC: 0.5}):
        pass
    for step in range(last + 1):
        run.logs.samples.write("val", step, [{"response": "7"}])
        run.logs.metrics.append({"step": step, "time/save": 1})
        if step:
            with run.checkpoints.writing(RunState(step, 0, 0, {})) as folder:
                (folder / "weights").touch()
    return run


def refusal(*settings, job=JOB):
    before = contents()
    with pytest.raises(RolloutError) as caught:
        reopen(*settings, job=job)
    assert contents() == before
    return str(caught.value)


def flip_a_bit(path):
    """And leaves its size and time of modification as they were."""
    status, content = os.stat(path), bytearray(Path(path).read_bytes())
    content[len(content) * 2 // 3] ^= 1
    Path(path).write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_other_weights_under_the_same_path_are_refused():
    train_to(1, "algorithm.kl_coef=0.1")
    flip_a_bit("model/model.safetensors")
    assert "model.path holds other weights" in refusal("algorithm.kl_coef=0.1", "allow_changes=true")


def test_another_teacher_or_config_under_the_same_path_must_be_allowed():
    shutil.copytree("model", "teacher")
    job = [*JOB, "algorithm=distillation", "teacher.path=teacher"]
    train_to(1, *job)
    flip_a_bit("teacher/model.safetensors")
    write("model/generation_config.json", '{"eos_token_id": 5}')
    message = refusal(job=job)
    assert "teacher.path holds other weights" in message and "model.path holds other configs" in message
    assert reopen("allow_changes=true", job=job).best.record is None


def test_the_same_model_rows_and_code_resume_from_other_paths(caplog):
    train_to(1)
    Path("moved").mkdir()
    for name in ("model", "reward.py", "helpers", "rows.jsonl", "val.jsonl"):
        shutil.move(name, "moved")
    run = reopen(
        "model.path=moved/model",
        "reward=moved/reward.py:compute_score",
        "data.train=moved/rows.jsonl",
        "data.val=moved/val.jsonl",
    )
    assert (run.resumed.step, run.best.record["value"], caplog.text) == (1, 0.5, "")


def test_a_large_file_is_read_again_only_when_it_has_been_written(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(digests, "SMALLEST_CACHED_BYTES", 0)
    monkeypatch.setattr(digests, "SETTLED_AFTER_S", 0)
    first = digests.weights_digest(Path("model"))
    with monkeypatch.context() as patch:
        patch.setattr("hashlib.file_digest", lambda *_: pytest.fail("it was read again"))
        assert digests.weights_digest(Path("model")) == first
    time.sleep(0.02)  # past a tick of the file system's clock
    flip_a_bit("model/model.safetensors")
    assert digests.weights_digest(Path("model")) != first


@pytest.mark.parametrize("reward", ["reward.py", "reward:compute_score"])
@pytest.mark.parametrize("mended", ["reward.py", "helpers/scale.py"])
def test_the_best_is_chosen_again_under_a_mended_reward(reward, mended, monkeypatch, tmp_path, caplog):
    monkeypatch.syspath_prepend(tmp_path)
    train_to(1, f"reward={reward}")
    write(mended, Path(mended).read_text() + "\nTOP = 2")
    run = reopen(f"reward={reward}")
    assert (run.resumed.step, run.best.record) == (1, None)
    assert json.loads(Path("run/checkpoints/best-earlier-1/best.json").read_text())["value"] == 0.5
    assert ":compute_score has changed" in caplog.text


def test_the_best_outlasts_other_training_rows_but_not_other_held_out_ones():
    train_to(1)
    write_sevens(Path("rows.jsonl"), 6)
    assert "prompts or answers differ" in refusal()
    assert reopen("allow_changes=true", "trainer.learning_rate=0.1").best.record["value"] == 0.5
    write("val.jsonl", '{"question": "Held out?", "answer": 8}')
    assert reopen("allow_changes=true").best.record is None


def stored_run(version):
    """Its command. The run was made under /stored, where nothing is now."""
    for name, source in {"model": "format-1/model", "run": f"format-{version}/grpo"}.items():
        shutil.rmtree(name)
        shutil.copytree(STORED / source, name)
    shutil.copy(STORED / "format-1/rows.jsonl", ".")
    job = ["model.path=model", "data.train=rows.jsonl", "output_dir=run", "steps=4", "prompts_per_step=3"]
    return [*job, "sampling.n=8", "trainer.learning_rate=1e-2", "sampling.max_tokens=24"]


def edit_stored(change):
    settings = json.loads(Path("run/run_config.json").read_text())
    settings["model"]["path"] = str(Path("model").resolve())
    change(settings)
    write("run/run_config.json", json.dumps(settings))
    return settings


def test_the_releases_name_for_the_built_in_trainer_still_means_it():
    write("shown.yaml", "trainer: {class_path: trainer_adapters.native.trainer.NativeTrainer}")
    assert load_config("train", TrainConfig, JOB, Path("shown.yaml")) == load_config(
        "train", TrainConfig, JOB
    )


@pytest.mark.parametrize("rows", ["other.jsonl", "rows.jsonl"])
def test_a_first_release_run_refuses_other_rows(rows):
    job = [*stored_run(1), f"data.train={rows}"]
    write_sevens(Path("other.jsonl"), 12)
    edit_stored(lambda _: None)
    time.sleep(0.02)
    if rows == "rows.jsonl":
        write_sevens(Path(rows), 12)
    assert "prompts or answers differ" in refusal(job=job)
    assert reopen("allow_changes=true", job=job).resumed.step == 2


@pytest.mark.thorough
@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_format_takes_a_moved_model_by_content_or_on_the_users_word(version):
    job = stored_run(version)
    assert "model.path was '/stored/model'" in refusal(job=job)
    shutil.copytree("run", "second")
    assert reopen("allow_changes=true", "output_dir=second", job=job).resumed.step == 2
    edit_stored(lambda _: None)
    shutil.copytree("model", "copy")
    flip_a_bit("copy/model.safetensors")
    assert "other weights" in refusal("model.path=copy", "allow_changes=true", job=job)
    flip_a_bit("copy/model.safetensors")
    assert reopen("model.path=copy", job=job).resumed.step == 2


@pytest.mark.thorough
def test_a_key_that_format_2_wrote_down_is_taken_out_and_its_best_is_kept(monkeypatch, caplog):
    job = [*stored_run(2), f"checkpoint.best={METRIC}"]
    options = {"token": "old-key", "rate": "0.5"}
    change = {"after_step": 1, "setting": "reward_options", "before": {"token": "older-key"}, "now": options}
    stored = edit_stored(lambda settings: settings.update(reward_options=options, changes=[change]))
    names = ("data_fingerprint", "model", "sampling", "reward", "reward_weights", "reward_options")
    basis = {name: stored[name] for name in names} | {"teacher": {"path": None}, "best": [METRIC, "highest"]}
    basis |= {"classifier": None, "judge": None, "validation": {"every": None}}
    best = {"step": 2, "metric": METRIC, "value": 0.5, "basis": basis}
    write("run/checkpoints/best/best.json", json.dumps(best))
    job += ["reward_options.token=${oc.env:TOKEN}", "reward_options.rate=${oc.env:RATE}"]
    monkeypatch.setenv("TOKEN", "new-key")
    monkeypatch.setenv("RATE", "0.7")
    assert "reward_options.rate gets another value" in refusal(job=job)
    monkeypatch.setenv("RATE", "0.5")
    assert reopen(job=job).best.record["value"] == 0.5
    everything = b"".join(contents().values()).decode(errors="replace") + caplog.text
    assert not any(key in everything for key in ("old-key", "older-key", "new-key"))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("settings", "variable"),
    [
        (["reward_options.token=${oc.env:TOKEN}"], "TOKEN"),
        (["reward_options.judge.apiKey=${oc.env:OPENAI}"], "OPENAI"),
        (["reward_options.headers=[a,'Bearer ${oc.env:API_KEY_PROD}']"], "API_KEY_PROD"),
        (["reward_options.a=${oc.env:DB_PASS}", "reward_options.b='x ${reward_options.a}'"], "DB_PASS"),
        (["reward_options.a=${oc.decode:${oc.env:PIN}}"], "PIN"),
        (["wandb.project=${oc.env:MY_SECRET}"], "MY_SECRET"),
    ],
)
def test_a_key_is_never_stored_or_shown_and_may_be_renewed(settings, variable, monkeypatch, capsys, caplog):
    keys = ["73920481", "10586624"] if variable == "PIN" else ["sk-7392x0481", "sk-1058y6624"]
    monkeypatch.setenv(variable, keys[0])
    train_to(1, *settings)
    monkeypatch.setenv(variable, keys[1])
    assert reopen(*settings).best.record["value"] == 0.5
    reopen(*settings, "reward_options.more=1", "allow_changes=true")
    assert main(["train", *JOB, *settings, "--show-config"]) == 0
    write("shown.yaml", shown := capsys.readouterr().out)
    assert load_config("train", TrainConfig, [], Path("shown.yaml")) == load_config(
        "train", TrainConfig, [*JOB, *settings]
    )
    everything = b"".join(contents().values()).decode() + shown + caplog.text
    assert "reward_options was" in caplog.text and not any(key in everything for key in keys)
    assert json.loads(Path("run/run_config.json").read_text())["made_from"]["environment"] == {}


@pytest.mark.thorough
@pytest.mark.parametrize(
    "setting",
    [
        "trainer.learning_rate=${oc.env:RATE}",
        "reward_options.rate=${oc.env:RATE}",
        "reward_options.max_tokens=${oc.decode:${oc.env:RATE}}",
        "reward_options.url='judge/${oc.env:RATE}?key=${oc.env:TOKEN}'",
    ],
)
def test_another_value_from_the_environment_is_noticed(setting, monkeypatch):
    monkeypatch.setenv("RATE", "0.03125")
    monkeypatch.setenv("TOKEN", "first-key")
    train_to(1, setting)
    monkeypatch.setenv("TOKEN", "second-key")
    assert reopen(setting).best.record["value"] == 0.5
    monkeypatch.setenv("RATE", "0.0625")
    message = refusal(setting)
    assert setting.partition("=")[0] in message
    is_shown = "0.03125" in message + Path("run/run_config.json").read_text()
    assert is_shown == setting.startswith("trainer.")


@pytest.mark.thorough
def test_the_digest_of_a_value_is_salted_and_too_short_to_confirm_a_guess(monkeypatch):
    monkeypatch.setenv("WORD", "cat")
    stored = []
    for _ in range(2):
        reopen("reward_options.word=${oc.env:WORD}")
        stored += json.loads(Path("run/run_config.json").read_text())["made_from"]["environment"].values()
    (salt, digest), (other_salt, other_digest) = (each.split(":") for each in stored)
    assert salt != other_salt and digest != other_digest and len(digest) == 6


def test_a_message_is_masked_however_it_spells_a_key(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "ab/1+cd\\ef==\n")
    monkeypatch.setenv("ANSWER_KEY", "solution")
    texts = ["ab/1+cd\\ef==", "ab%2F1%2Bcd%5Cef%3D%3D%0A", "ab/1+cd\\\\ef==\\n"]
    assert secret_values.mask([*texts, "solution"]) == ["${oc.env:SERVICE_TOKEN}"] * 3 + ["solution"]


def test_a_users_files_among_the_samples_are_left_alone():
    for name in ("train-1.jsonl", "val-20240101.jsonl", "train-000009.jsonl", "notes.txt"):
        write(f"run/samples/{name}", '{"question": "Mine"}\n')
    mine = contents()
    train_to(2)
    shutil.rmtree("run/checkpoints/step-2")
    reopen()
    assert mine.items() <= contents().items()
    assert "train-000009.jsonl" in refusal("steps=9")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("samples/train-000001.jsonl", '{"question": "Mine"}'),
        ("samples/val-000900.jsonl", '{"step": 900, "split": "val", "response": "From another run"}'),
        ("report.html", "Mine"),
        ("timeline.jsonl", '{"step": 3}\n'),
    ],
)
def test_a_new_run_replaces_no_file(name, text):
    write(f"run/{name}", text)
    assert f"did not write {Path('run', name).resolve()}" in refusal()


def test_old_checkpoints_go_without_what_the_user_put_in_them():
    checkpoints = train_to(4, "checkpoint.keep=1").checkpoints
    write("run/checkpoints/step-1/eval/metrics.jsonl", "mine")
    Path("run/checkpoints/step-2/run_state.json").unlink()
    checkpoints.remove_oldest()
    assert checkpoints.steps() == [2, 4]
    assert contents("run/checkpoints/kept-from-step-1-1") == {
        "run/checkpoints/kept-from-step-1-1/eval/metrics.jsonl": b"mine"
    }


def test_a_finished_run_keeps_its_results_without_its_checkpoints(capsys, caplog):
    train_to(4)
    shutil.move("run/checkpoints", "elsewhere")
    write("helpers/scale.py", "TOP = 2")
    before = contents()
    assert main(["train", *JOB]) == 0
    assert "has finished, though" in capsys.readouterr().out
    assert "Since this run finished, the code of reward.py" in caplog.text
    assert (
        contents().items() - before.items() == {("run/.lock", b"")} and before.items() <= contents().items()
    )
    assert "step-4 has gone" in refusal("steps=5")


@pytest.mark.parametrize(("last", "moved"), [(4, [4]), (2, [1, 2])])
def test_saved_steps_that_are_run_again_keep_their_logs(last, moved):
    train_to(last)
    before = contents()
    for step in moved:
        shutil.rmtree(f"run/checkpoints/step-{step}")
    assert last not in reopen().logs.metrics.rows()
    for name in ("metrics.jsonl", f"samples/val-{last:06}.jsonl"):
        assert Path("run/earlier-1", name).read_bytes() == before[f"run/{name}"]
