"""However a run ends, its last finished step is saved, and doing as the message says resumes it.

Failures of the engines are in test_live_workers.py.
"""

import json
import os
import shutil
from datetime import datetime

import pytest

from rollout import RolloutError
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.controller.checkpoints import RunState
from rollout.controller.launch import prepare
from rollout.controller.run_folder import RunFolder
from tests.jobs import read_metrics, tiny_job
from tests.reliability.attempts import UNLUCKY, assert_same_files, attempt, checkpoints, results

pytestmark = pytest.mark.thorough

REWARD = """
def reward(completions, trainer_state, **_):
    rewards = [float("7" in completion) for completion in completions]
    if trainer_state.global_step == 3:
        rewards[0] = WORST
    return rewards
"""


@pytest.fixture(scope="module")
def job(tiny, tmp_path_factory):
    return [*tiny_job(tiny, tmp_path_factory.mktemp("data") / "sevens.jsonl"), "device=cpu"]


def test_a_signal_to_the_process_or_its_group_saves_the_last_finished_step(job, tmp_path):
    job = [*job, UNLUCKY, "algorithm=ppo", "steps=5", "recovery.stop_grace_s=0"]
    job += ["trainer.micro_batch_tokens=200"]
    folder, whole_run = tmp_path / "run", tmp_path / "whole"
    history = [
        "SIGTERM in generation@2",
        "SIGTERM to the group in generation@3",
        "SIGTERM in a long step@4",  # after its first update
        "SIGTERM to the group in a long step@5",
    ]
    for finished, mishap in enumerate(history, start=1):
        status, output = attempt(folder, job, mishap)
        assert (status, checkpoints(folder)[-1]) == (143, f"step-{finished}"), output
        assert output.splitlines()[-3:] == [
            "Stopping after a checkpoint. Send the signal again to stop without one.",
            "Stopped by SIGTERM.",
            f"Step {finished} is saved in {folder}/checkpoints/step-{finished}. "
            f"To resume, run the same command with output_dir={folder}",
        ]
    for run in (folder, whole_run):
        status, output = attempt(run, job)
        assert status == 0, output
    assert results(folder) == results(whole_run)
    assert_same_files(folder / "checkpoints/step-5", whole_run / "checkpoints/step-5")


def test_a_loss_that_is_not_finite_names_its_cause_and_the_advice_works(job, tmp_path):
    reward, folder = tmp_path / "reward.py", tmp_path / "run"
    job = [*job, "algorithm=dr_grpo", "steps=5", f"reward={reward}:reward", "scoring.workers=1"]
    job += ["scoring.completions=text"]
    reward.write_text(REWARD.replace("WORST", "-1e21"))
    status, output = attempt(folder, job)
    assert (status, checkpoints(folder)) == (2, ["step-3"]), output
    assert "The cause is a reward of -1e+21, for " in output
    assert "sevens.jsonl, line" in output
    assert "learning_rate" not in output

    reward.write_text(REWARD.replace("WORST", "-1"))
    status, output = attempt(folder, [*job, "trainer.learning_rate=1e38", "allow_changes=true"])
    assert (status, checkpoints(folder)) == (2, ["step-3"]), output
    assert "so the step was undone. Lower trainer.learning_rate." in output
    assert "allow_changes=true" in output

    changes = ["trainer.learning_rate=1e-3", "model.dtype=bfloat16", "sampling.max_tokens=12"]
    status, output = attempt(folder, [*job, *changes, "data.val_size=4", "allow_changes=true"])
    assert status == 0, output
    assert "From step 4 on, trainer.learning_rate was 1e+38 and is now 0.001." in output
    rows = read_metrics(folder)
    assert [row["step"] for row in rows] == list(range(6))
    assert rows[3]["response/length_mean"] <= 8 < rows[4]["response/length_mean"]
    logged = json.loads((folder / "run_config.json").read_text())["changes"]
    assert {"after_step": 3, "setting": "model.dtype", "before": "auto", "now": "bfloat16"} in logged
    assert [each["now"] for each in logged if each["setting"] == "trainer.learning_rate"] == [1e38, 1e-3]


def open_folder(settings):
    config, task = prepare(load_config("train", TrainConfig, settings))
    return RunFolder(config, task), task


def save_step(folder, step):
    with folder.checkpoints.writing(RunState(step, 0, 0, {})):
        pass


@pytest.mark.parametrize("recorded", [True, False])
def test_a_template_that_prints_the_date_gives_the_same_prompts_on_a_later_day(
    job, tiny, tmp_path, monkeypatch, recorded
):
    class Earlier(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime(2024, 7, 26, 23, 59)

    model = shutil.copytree(tiny(tokenizer=True), tmp_path / "model")
    template = model / "chat_template.jinja"
    template.write_text("{{ strftime_now('%d %b %Y') }}" + template.read_text())
    settings = [*job, f"model.path={model}", f"output_dir={tmp_path}"]
    with monkeypatch.context() as patch:
        for module in ("rollout.controller.run_folder", "transformers.utils.chat_template_utils"):
            patch.setattr(f"{module}.datetime", Earlier)
        save_step(open_folder(settings)[0], 1)
    if not recorded:
        config_file = tmp_path / "run_config.json"
        content = json.loads(config_file.read_text())
        del content["started"], content["changes"]
        config_file.write_text(json.dumps(content))
        os.utime(config_file, (Earlier.now().timestamp(),) * 2)
    for _ in range(2):
        folder, task = open_folder(settings)
        assert folder.resumed.step == 1
        assert task.chat.codec.decode(task.train[0].prompt_ids).startswith("26 Jul 2024")


def test_unfinished_groups_are_dropped_only_where_their_settings_have_changed(job, tmp_path, caplog):
    settings = [*job, "partial.extra_prompts=2", f"output_dir={tmp_path}"]
    save_step(open_folder(settings)[0], 1)
    settings += ["trainer.learning_rate=1e-3"]
    with pytest.raises(RolloutError, match="add allow_changes=true"):
        open_folder(settings)
    assert open_folder([*settings, "allow_changes=true"])[0].open_groups_still_fit
    settings += ["sampling.max_tokens=4"]
    assert not open_folder([*settings, "allow_changes=true"])[0].open_groups_still_fit
    assert "are dropped" in caplog.text
    folder, _ = open_folder(settings)  # started again before it had saved
    assert not folder.open_groups_still_fit
    save_step(folder, 2)
    assert open_folder(settings)[0].open_groups_still_fit
