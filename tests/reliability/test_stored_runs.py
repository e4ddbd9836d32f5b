"""Run folders of each released format still resume. Never write the files under stored/ again.

Each run saved step 2 and logged up to step 4, so what must follow the checkpoint is on record.
"""

import json
import shutil
from pathlib import Path

import pytest

from rollout.controller.checkpoints import FORMAT_VERSION
from tests.jobs import assert_close_metrics, read_metrics, train

STORED = Path(__file__).parent / "stored"
COMMON = ["model.path=model", "data.train=rows.jsonl", "device=cpu", "steps=4", "samples.prompts=1"]
COMMON += ["prompts_per_step=3", "sampling.n=8", "trainer.learning_rate=1e-2"]
PARTIAL = ["partial.extra_prompts=3", "sampling.max_tokens=100", "sampling.stop=[a,b,c,d,e]"]
RUNS = {
    "grpo": ["sampling.max_tokens=24"],
    "ppo": ["algorithm=ppo", "lora.rank=2", *PARTIAL],
    "split": ["algorithm=ppo", "sampling.max_tokens=24"],  # saved in small files, as a large model is
}


def responses(run):
    files = sorted((run / "samples").iterdir())
    return [json.loads(line)["response"] for file in files for line in file.open()]


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_goes_on_as_it_did(tmp_path, version, name):
    stored = STORED / f"format-{version}"
    folder = shutil.copytree(stored, tmp_path.resolve() / "stored")
    config = folder / name / "run_config.json"
    config.write_text(config.read_text().replace('"/stored/', f'"{folder}/'))  # where it was made

    rows, recorded = train(folder / name, *COMMON, *RUNS[name], cwd=folder), read_metrics(stored / name)
    assert rows[:3] == recorded[:3]  # with their times, so it did not start again
    assert_close_metrics(rows[3:], recorded[3:])
    assert responses(folder / name) == responses(stored / name)
    assert (folder / name / "report.html").exists()
