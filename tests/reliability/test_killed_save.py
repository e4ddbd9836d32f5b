"""A real job on two workers is killed while one of them is still writing a checkpoint."""

import pytest

from tests.jobs import read_metrics, tiny_job
from tests.reliability.attempts import assert_same_files, attempt, checkpoints

pytestmark = pytest.mark.slow


def results(folder):
    return [{key: row[key] for key in row if not key.startswith("time/")} for row in read_metrics(folder)]


def test_it_resumes_from_the_checkpoint_before_and_ends_as_an_undisturbed_run(tiny, tmp_path):
    job = [*tiny_job(tiny, tmp_path / "sevens.jsonl"), "device=cpu", "workers=2", "algorithm=ppo"]
    job += ["steps=9", "checkpoint.every=3", "checkpoint.keep=1"]
    job += ["trainer.class_path=tests.reliability.slow_disk.NativeTrainer"]
    folder, whole_run = tmp_path / "run", tmp_path / "whole"
    status, output = attempt(folder, job, "SIGKILL in a background save")
    assert (status, checkpoints(folder)) == (-9, ["step-3"]), output
    assert list(folder.glob("checkpoints/.unfinished-*"))
    assert read_metrics(folder)[-1]["step"] == 7
    for run in (folder, whole_run):
        status, output = attempt(run, job)
        assert status == 0, output
        assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-9"]
    assert results(folder) == results(whole_run)
    assert_same_files(folder / "checkpoints/step-9", whole_run / "checkpoints/step-9")
