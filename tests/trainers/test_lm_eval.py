"""The real lm_eval against `rollout serve`, and against its own `hf` model. Use `scripts/test lm_eval`.

ROLLOUT_TEST_GSM8K may name GSM8K's test.jsonl. Otherwise a few rows in its shape stand in.
"""

import json
import os
import sys

import httpx
import pytest
import yaml

from tests.agents.servers import command
from tests.jobs import run

ROWS = [
    {
        "question": f"A shelf has {a} books, and {b} more are added. How many are there?",
        "answer": f"{a} + {b} = {a + b}\n#### {a + b}",
    }
    for a, b in [(3, 4), (12, 30), (25, 8), (100, 1)]
]
TASKS = {
    "generated": {
        "output_type": "generate_until",
        "num_fewshot": 1,
        "doc_to_target": "{{answer}}",
        "generation_kwargs": {"until": ["Question:", "<|im_end|>"], "do_sample": False, "max_gen_toks": 48},
        "metric_list": [{"metric": "exact_match"}],
    },
    "scored": {
        "output_type": "multiple_choice",
        "doc_to_choice": "{{ ['The', answer] }}",
        "doc_to_target": 1,
        "metric_list": [{"metric": "acc"}],
    },
}


def evaluate(folder, name, model, arguments):
    options = ["--include_path", folder, "--tasks", ",".join(TASKS), "--limit", 8, "--batch_size", 4]
    options += ["--device", "cpu", "--log_samples", "--output_path", folder / name]
    quiet = {"HF_DATASETS_CACHE": str(folder / "cache"), "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    run(
        [sys.executable, "-m", "lm_eval", "--model", model, "--model_args", arguments, *options],
        env=os.environ | quiet,
    )
    return {
        task: [json.loads(line)["filtered_resps"] for line in path.read_text().splitlines()]
        for task in TASKS
        for path in (folder / name).rglob(f"samples_{task}_*")
    }


def test_it_agrees_with_transformers_before_and_after_a_sleep(smollm2, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    data = {"data_files": {"test": os.environ.get("ROLLOUT_TEST_GSM8K", f"{tmp_path}/rows.jsonl")}}
    shared = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "fewshot_split": "test"}
    for name, task in TASKS.items():
        text = {"task": name, "doc_to_text": "Question: {{question}}\nAnswer:"}
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(shared | text | task))

    expected = evaluate(tmp_path, "hf", "hf", f"pretrained={smollm2},dtype=float32")
    assert any(text.strip() for [text] in expected["generated"])
    with command(f"model.path={smollm2}", "engine.poison_on_wake=true", "engine.kv_cache_tokens=8192") as url:
        for name in ("before", "after"):
            found = evaluate(
                tmp_path, name, "local-completions", f"model={smollm2},base_url={url}/v1/completions"
            )
            assert found["generated"] == expected["generated"]
            for ours, theirs in zip(found["scored"], expected["scored"], strict=True):
                assert [float(each[0]) for each in ours] == pytest.approx(
                    [float(each[0]) for each in theirs], abs=2e-3
                )
                assert [each[1] for each in ours] == [each[1] for each in theirs]
            for path in ("sleep", "wake_up"):
                httpx.post(f"{url}/{path}", trust_env=False, timeout=60).raise_for_status()
