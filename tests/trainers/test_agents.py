"""Real agent frameworks through `rollout train`. Use `scripts/test agents`."""

import json
from pathlib import Path

from tests.agents.agent_runs import save_tool_user
from tests.jobs import train
from tests.reward_models import saved_samples

# The sequence of each call. A hand-off changes the tools, and so forks.
SHAPES = {
    "openai_agents": (0, 1, 1),
    "openai_agents_streamed": (0, 1, 1),
    "anthropic_sdk": (0, 0),
    "langgraph": (0, 0),
}


def test_unmodified_agents_train_with_the_gap_of_a_plain_sample(tmp_path):
    rows = [json.dumps({"framework": name, "prompt": name}) for name in SHAPES]
    (tmp_path / "train.jsonl").write_text("\n".join(rows))
    (tmp_path / "val.jsonl").write_text(json.dumps({"framework": "langgraph", "prompt": "held out"}))
    _, first, second = train(
        tmp_path / "run",
        f"model.path={save_tool_user(tmp_path / 'model')}",
        f"episodes.agent={Path(__file__).with_name('framework_agents.py')}:run",
        *(f"data.{split}={tmp_path / split}.jsonl" for split in ("train", "val")),
        *(
            "device=cpu",
            "steps=2",
            "prompts_per_step=4",
            "partial.extra_prompts=1",
            "engine.poison_on_wake=true",
        ),
        *("sampling.n=3", "sampling.temperature=0.5", "sampling.max_tokens=80", "scoring.on_failure=stop"),
    )
    samples = [row for row in saved_samples(tmp_path / "run") if row["split"] == "train"]
    assert {row["response"] for row in samples} == {"1", "2"}
    shapes = {
        (int(row["origin"].rpartition(" ")[2]), tuple(call["sequence"] for call in row["calls"]))
        for row in samples
    }
    assert shapes == set(enumerate(SHAPES.values(), 1))
    for row in (first, second):
        assert row["train/grad_norm"] > 0
        assert row["mismatch/logprob_abs_max"] < 1e-4
