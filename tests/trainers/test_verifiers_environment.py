"""A whole verifiers environment through `rollout train`. Use `scripts/test verifiers`."""

import os
from pathlib import Path

from tests.agents.agent_runs import save_model_with_template
from tests.jobs import train
from tests.reward_models import saved_samples


def test_it_trains_by_name_with_its_own_harness_and_rewards(tmp_path):
    paths = os.pathsep.join(
        filter(None, [str(Path(__file__).with_name("tasksets")), os.getenv("PYTHONPATH")])
    )
    _, step = train(
        tmp_path / "run",
        f"model.path={save_model_with_template(tmp_path / 'model')}",
        "data.train=verifiers:say-one:limit=6:bonus=0.25",
        "data.val=verifiers:say-one:limit=1:bonus=0.25",
        "episodes.options.agent.runtime.type=subprocess",
        *("device=cpu", "steps=1", "prompts_per_step=2", "scoring.on_failure=stop"),
        *("sampling.n=4", "sampling.max_tokens=1"),
        env=os.environ | {"PYTHONPATH": paths, "HOME": str(tmp_path)},  # its runtime works under ~/.cache
    )
    samples = saved_samples(tmp_path / "run")
    assert all(row["reward"] == 2 * row["response"].isascii() + 0.25 for row in samples)
    assert step["episode/calls_mean"] == 2
    assert step["train/grad_norm"] > 0
    assert step["mismatch/logprob_abs_max"] < 1e-4
