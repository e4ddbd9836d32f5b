"""Runs the commands of docs/experiment.md, on the real SmolLM2."""

import json
import os
import re
import runpy
import sys
from pathlib import Path
from statistics import fmean

import pytest
from transformers import AutoTokenizer

from tests.jobs import read_metrics, run
from tests.models import load_reference

pytestmark = pytest.mark.thorough

PAGE = Path(__file__).parents[2] / "docs/experiment.md"


def test_the_page_ends_with_a_model_that_reproduces_the_logged_reward(smollm2, tmp_path):
    script = "\n".join(re.findall(r"```sh\n(.*?)```", PAGE.read_text(), re.DOTALL))
    script = script.replace("rollout train", f"rollout train device=cpu model.path={smollm2}")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    output = run(["bash", "-euc", script], cwd=tmp_path, env=environment)
    assert '{"prompt": "What is the capital of France?", "answer": "Paris"}' in output
    assert "{'role': 'assistant', 'content': " in output

    checkpoint, functions = tmp_path / "run/checkpoints/step-2", runpy.run_path(tmp_path / "reward.py")
    model, tokenizer = load_reference(checkpoint), AutoTokenizer.from_pretrained(checkpoint)
    assert not model.model.norm.weight.equal(load_reference(smollm2).model.norm.weight)
    rewards = []
    for row in map(json.loads, (tmp_path / "run/samples/val-000002.jsonl").read_text().splitlines()):
        chat = [{"role": "user", "content": row["prompt"]}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=10)[0, inputs["input_ids"].shape[1] :]
        text = tokenizer.decode(ids, skip_special_tokens=True)
        assert text == row["response"]
        rewards.append(
            functions["correct"](None, text, row["answer"], {}) + 0.5 * functions["brief"]([text])[0]
        )
    assert read_metrics(tmp_path / "run")[-1]["val/reward/mean"] == pytest.approx(fmean(rewards))
    assert len(rewards) == 2
