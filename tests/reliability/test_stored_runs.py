"""Run folders of each released format still resume. Never write the files under stored/ again.

Each run saved step 2 and logged up to step 4, so what must follow the checkpoint is on record.
All use the model and rows of format-1. Two workers saved those of format-2, and one resumes them here.
That of format-3 has its own reward and held-out rows.
"""

import json
import shutil
import sys
from pathlib import Path

import pytest

from rollout.controller.checkpoints import FORMAT_VERSION, Checkpoints
from tests.jobs import assert_close_metrics, read_metrics, run

pytestmark = pytest.mark.thorough

STORED = Path(__file__).parent / "stored"
COMMON = ["model.path=model", "data.train=rows.jsonl", "device=cpu", "steps=4", "samples.prompts=1"]
COMMON += ["prompts_per_step=3", "sampling.n=8", "trainer.learning_rate=1e-2"]
PARTIAL = ["partial.extra_prompts=3", "sampling.max_tokens=100", "sampling.stop=[a,b,c,d,e]"]
OPTIONS = ["reward_options.scale=${oc.env:SCALE}", "reward_options.token=${oc.env:TOKEN}"]
RUNS = {
    "grpo": ["sampling.max_tokens=24"],
    "ppo": ["algorithm=ppo", "lora.rank=2", *PARTIAL],
    "split": ["algorithm=ppo", "sampling.max_tokens=24"],  # saved in small files, as a large model is
    "own": ["sampling.max_tokens=24", "data.val=val.jsonl", "reward=reward.py", *OPTIONS],
}
STORED_RUNS = [(1, "grpo"), (1, "ppo"), (1, "split"), (2, "grpo"), (2, "ppo"), (3, "own")]
# The random model's replies were paid for their last number, and today's gsm8k pays no gibberish.
AS_GRADED = r"""
import re, sys
from rollout.cli.main import main
from rollout.rewards.built_in import AGAINST_ANSWER

AGAINST_ANSWER["gsm8k"] = lambda reply, *_: float(re.findall(r"-?[0-9]+", reply)[-1:] == ["7"])
sys.exit(main())
"""


def responses(folder):
    files = sorted((folder / "samples").iterdir())
    return [json.loads(line)["response"] for file in files for line in file.open()]


def test_every_format_has_stored_runs():
    assert {version for version, _ in STORED_RUNS} == set(range(1, FORMAT_VERSION + 1))


@pytest.mark.parametrize(("version", "name"), STORED_RUNS)
def test_a_stored_run_goes_on_as_it_did(tmp_path, monkeypatch, version, name):
    monkeypatch.setenv("SCALE", "2")
    monkeypatch.setenv("TOKEN", "a renewed key")
    stored, folder = STORED / f"format-{version}", tmp_path.resolve()
    shutil.copytree(stored / name, folder / name)
    shutil.copytree(STORED / "format-1/model", folder / "model")
    for file in ("format-1/rows.jsonl", "format-3/val.jsonl", "format-3/reward.py"):
        shutil.copy(STORED / file, folder)
    config = folder / name / "run_config.json"
    config.write_text(config.read_text().replace('"/stored/', f'"{folder}/'))  # where it was made

    run([sys.executable, "-c", AS_GRADED, "train", f"output_dir={name}", *COMMON, *RUNS[name]], cwd=folder)
    rows, recorded = read_metrics(folder / name), read_metrics(stored / name)
    assert rows[:3] == recorded[:3]  # with their times, so it did not start again
    assert_close_metrics(rows[3:], recorded[3:])
    assert responses(folder / name) == responses(stored / name)
    assert (folder / name / "report.html").exists()

    checkpoints = Checkpoints(folder / name / "checkpoints", keep=None)
    states = [json.loads((checkpoints.path(step) / "run_state.json").read_text()) for step in (2, 4)]
    assert [state["format_version"] for state in states] == [version, FORMAT_VERSION]
    assert checkpoints.latest().step == 4
