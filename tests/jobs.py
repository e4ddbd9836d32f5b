"""Runs the command line as a user would, on a tiny model and a small data file."""

import json
import subprocess
import sys

import pytest

ROLLOUT = [sys.executable, "-m", "rollout"]
TIMEOUT_S = 900


def run(command, timeout=TIMEOUT_S, **options):
    result = subprocess.run(
        [*map(str, command)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
        **options,
    )
    assert result.returncode == 0, result.stdout
    return result.stdout


def train(output_dir, *overrides, **options):
    run([*ROLLOUT, "train", f"output_dir={output_dir}", *overrides], **options)
    return read_metrics(output_dir)


def read_metrics(output_dir):
    return [json.loads(line) for line in (output_dir / "metrics.jsonl").read_text().splitlines()]


def assert_close_metrics(rows, expected_rows):
    """Times aside."""
    for row, expected in zip(rows, expected_rows, strict=True):
        results = {key: value for key, value in expected.items() if not key.startswith("time/")}
        found = {key: row[key] for key in results}
        assert found == pytest.approx(results, rel=1e-3, abs=1e-4), (found, results)


def write_sevens(path, rows=40):
    """In GSM8K's shape. A random model can learn that the answer is always 7."""
    lines = [json.dumps({"question": f"Q{row}?", "answer": "Always.\n#### 7"}) for row in range(rows)]
    path.write_text("\n".join(lines))
    return path


def train_on_all(path):
    """The settings that train on every row of a JSONL file. Its first row, asked otherwise, is held out."""
    row = json.loads(path.read_text().partition("\n")[0])
    key = next((key for key in ("prompt", "messages", "question") if key in row), "held_out")
    row[key] = [{"role": "user", "content": "?"}] if isinstance(row.get(key), list) else "?"
    val = path.with_name(f"held_out_of_{path.name}")
    val.write_text(json.dumps(row))
    return [f"data.train={path}", f"data.val={val}"]


def tiny_job(tiny, data_file):
    return [
        f"model.path={tiny(tokenizer=True)}",
        f"data.train={write_sevens(data_file)}",
        "sampling.max_tokens=8",
        "sampling.n=16",
        "trainer.learning_rate=3e-3",
        "engine.poison_on_wake=true",
    ]
