"""Runs each row of the table in docs/algorithms.md, and what can go wrong in such a run."""

import re
import shlex
from pathlib import Path

import pytest

from rollout import RolloutError
from tests.jobs import read_metrics, tiny_job
from tests.reliability.attempts import checkpoints
from tests.reliability.live import live_job

pytestmark = pytest.mark.thorough

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/algorithms.md").read_text()
TABLE = PAGE.split("\n## ")[0]
ROWS = dict(re.findall(r"^\| (.+?) \| `(.+?)` \|", TABLE, re.MULTILINE))


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("papers")
    settings = [*tiny_job(tiny, folder / "sevens.jsonl"), "device=cpu", "sampling.n=32"]
    with live_job(folder, settings) as job:
        yield lambda output, *own: job.run_anew([*settings, "steps=2", f"output_dir={output}", *own])


def test_the_table_has_every_preset():
    named = {name for command in ROWS.values() for name in re.findall(r"algorithm=(\w+)", command)}
    assert named | {"sft"} == {path.stem for path in (ROOT / "configs/algorithm").iterdir()}


@pytest.mark.parametrize("paper", ROWS)
def test_a_row_trains(run, tiny, tmp_path, paper):
    command = ROWS[paper].replace("TEACHER", str(tiny("llama", seed=1, tokenizer=True)))
    command = command.replace("REWARD_MODEL", str(tiny(seed=1, tokenizer=True)))
    command = command.replace("20480", "8").replace("4096", "2")
    rows = read_metrics(run(tmp_path, *shlex.split(command)))
    assert [row["step"] for row in rows] == [0, 1, 2]
    assert any(row.get("train/grad_norm", 0) > 0 for row in rows)


def test_the_pages_own_advantage_trains(run, tmp_path):
    (tmp_path / "mine.py").write_text(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])
    settings = re.search(r"rollout train (algorithm.advantage=.*)", PAGE)[1]
    row = read_metrics(run(tmp_path / "run", *settings.replace("mine.py", f"{tmp_path}/mine.py").split()))[1]
    assert row["advantage/spread"] > 0
    assert row["train/grad_norm"] > 0


def test_a_step_with_every_sample_cut_off_is_passed_over(run, tmp_path, caplog):
    settings = ["algorithm.mask_truncated=true", "sampling.max_tokens=1", "sampling.top_k=2"]
    assert "train/loss" not in read_metrics(run(tmp_path, *settings))[-1]
    assert "Step 2 learns nothing" in caplog.text


def test_dynamic_sampling_on_a_key_that_no_reward_returns_is_refused(run, tmp_path):
    with pytest.raises(RolloutError, match=r"No sample has a number for .*=gsm8k/acc"):
        run(tmp_path, "algorithm=dapo", "algorithm.dynamic_sampling_reward=gsm8k/acc")


@pytest.mark.parametrize(("kind", "values"), [("loss", "logprobs"), ("advantage", "rewards")])
def test_a_hook_that_fails_late_loses_no_step(run, tmp_path, kind, values):
    source = f"def mine(batch):\n    return batch.{values} / (batch.step - 3)\n"
    (tmp_path / "mine.py").write_text(source)
    settings = [f"algorithm.{kind}={tmp_path}/mine.py:mine", "steps=3", "trainer.lr_schedule=cosine"]
    with pytest.raises(RolloutError, match=r"\(mine.py, line 1\) returned NaN or infinity"):
        run(tmp_path / "resumed", *settings)
    assert checkpoints(tmp_path / "resumed") == ["step-2"]
    (tmp_path / "mine.py").write_text(source.replace("- 3", "- 3 or 1"))
    resumed, whole = (run(tmp_path / name, *settings) for name in ("resumed", "whole"))
    weights = "checkpoints/step-3/model.safetensors"
    assert (resumed / weights).read_bytes() == (whole / weights).read_bytes()
