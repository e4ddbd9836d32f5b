"""The best model is kept through failures, resumes and changes of settings."""

import math
from dataclasses import asdict

import pytest

from rollout import RolloutError
from rollout.config import CheckpointConfig
from rollout.controller.best_model import BestModel
from rollout.controller.checkpoints import REPLACED, Checkpoints
from rollout.controller.record import Record

METRIC = "val/reward/mean"


def reopen(folder, best_is="highest", **settings):
    checkpoints = Checkpoints(folder, keep=1)
    checkpoints.remove_unfinished()
    config = CheckpointConfig(every=0, keep=1, best=METRIC, best_is=best_is)
    defaults = {"validation": {"n": 1, "every": 5}, "reward": ["gsm8k"], "checkpoint": asdict(config)}
    best = BestModel(config, checkpoints, Record(defaults | settings, {}))
    best.take_over({})
    return best


def offer(best, *values):
    for step, value in enumerate(values):
        if best.is_beaten({METRIC: value}):
            with best.writing(step, {METRIC: value}) as folder:
                (folder / "weights").write_text(str(value))
    return float((best.path / "weights").read_text())


def test_only_a_better_model_replaces_it_across_a_resume(tmp_path):
    assert offer(reopen(tmp_path), math.nan, 0.2, 0.7, 0.6, math.nan) == 0.7
    assert offer(reopen(tmp_path, validation={"n": 1, "every": 9}), 0.65) == 0.7
    assert offer(reopen(tmp_path), 0.8) == 0.8
    assert [path.name for path in tmp_path.iterdir()] == ["best"]


def test_one_chosen_under_other_settings_is_set_aside(tmp_path, caplog):
    offer(reopen(tmp_path), 0.7)
    assert offer(reopen(tmp_path, reward=["other"]), 0.1) == 0.1
    assert offer(reopen(tmp_path, "lowest", reward=["other"]), 0.5, 0.3, 0.4) == 0.3
    assert [(tmp_path / f"best-earlier-{number}/weights").read_text() for number in (1, 2)] == ["0.7", "0.1"]
    assert "chosen under other settings" in caplog.text


@pytest.mark.parametrize(("taken", "free"), [([2], 3), ([1, 3], 4), ([10, "notes"], 11)])
def test_it_is_set_aside_under_a_free_name(tmp_path, taken, free):
    for number in taken:
        (tmp_path / f"best-earlier-{number}/weights").mkdir(parents=True)
    offer(reopen(tmp_path), 0.7)
    reopen(tmp_path, reward=["other"])
    assert (tmp_path / f"best-earlier-{free}/weights").read_text() == "0.7"


def test_a_file_that_the_user_put_in_it_outlasts_a_better_model(tmp_path):
    best = reopen(tmp_path)
    offer(best, 0.1)
    (best.path / "model.gguf").write_text("mine")
    assert offer(best, 0.2) == 0.2
    assert (tmp_path / "kept-from-best-1/model.gguf").read_text() == "mine"


def test_a_failed_or_killed_replacement_keeps_the_earlier_one(tmp_path):
    best = reopen(tmp_path)
    offer(best, 0.7)
    with pytest.raises(RolloutError, match="best was not saved: No space"), best.writing(5, {METRIC: 0.9}):
        raise OSError("No space")
    assert offer(best, 0.1) == 0.7
    best.path.rename(tmp_path / f"{REPLACED}best")
    assert offer(reopen(tmp_path), 0.1) == 0.7


def test_a_metric_that_is_not_measured_is_refused_at_the_first_validation(tmp_path):
    with pytest.raises(RolloutError, match=r"does not measure.*It has val/pass@1\."):
        reopen(tmp_path).is_beaten({"val/pass@1": 0.5, "train/loss": 0})
