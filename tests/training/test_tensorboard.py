"""TensorBoard's events, read back with the real package."""

import math

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from rollout import RolloutError
from rollout.cli.settings import load_config
from rollout.config import TrainConfig, running
from rollout.tracking.dashboards import open_dashboards
from tests.jobs import read_metrics, tiny_job
from tests.training.local_run import local_run


def read_scalars(run):
    """As TensorBoard's server does."""
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    return {
        name: [(event.step, make_ndarray(event.tensor_proto).item()) for event in events.Tensors(name)]
        for name in events.Tags()["tensors"]
    }


@pytest.mark.thorough
def test_each_step_is_there_once_though_a_resume_takes_some_again(tiny, tmp_path):
    run = tmp_path / "run"
    job = [*tiny_job(tiny, tmp_path / "rows.jsonl"), f"output_dir={run}", "sampling.n=2", "steps=4"]
    job += ["tensorboard.enabled=true", "checkpoint.every=0"]
    with local_run(job) as controller:
        controller.begin()
        for step in (1, 2, 3):
            controller.take_step()
            assert read_scalars(run)["time/step"][-1][0] == step
            if step == 1:
                controller.save()
    with local_run(job) as controller:
        controller.run()
    rows = read_metrics(run)
    assert read_scalars(run) == {
        name: [(row["step"], pytest.approx(row[name], rel=1e-6)) for row in rows if name in row]
        for name in {name for row in rows for name in row} - {"step"}
    }


def dashboards_in(folder):
    return open_dashboards(
        load_config("train", TrainConfig, ["tensorboard.enabled=true", f"output_dir={folder}"]), ""
    )


@pytest.mark.thorough
def test_any_name_and_value_is_taken(tmp_path):
    with dashboards_in(tmp_path) as [board]:
        board.log(0, {"val/pass@1": 1, "loss/my own: é": math.inf}, {})
    assert read_scalars(tmp_path) == {"val/pass@1": [(0, 1)], "loss/my own: é": [(0, math.inf)]}


@pytest.mark.thorough
def test_a_folder_that_cannot_be_written_gives_one_warning(tmp_path, caplog):
    (tmp_path / "tensorboard").write_text("mine")
    with dashboards_in(tmp_path) as [board]:
        for step in range(3):
            board.log(step, {"reward/mean": 1.0}, {})
    assert caplog.text.count("Training goes on") == 1
    assert (tmp_path / "tensorboard").read_text() == "mine"


def test_without_the_package_the_settings_are_refused(monkeypatch):
    monkeypatch.setattr(running, "installed_version", lambda package: None)
    load_config("train", TrainConfig, [])
    with pytest.raises(RolloutError, match="pip install 'tensorboard>="):
        load_config("train", TrainConfig, ["tensorboard.enabled=true"])
