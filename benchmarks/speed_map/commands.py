"""Whole commands, from their start to their exit, on the scripted model."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

from benchmarks.speed_map.bench import SAMPLES, Bench

ROLLOUT = [sys.executable, "-m", "rollout"]
BARE_SCRIPT = """
import json, sys
from rollout import Engine, SamplingParams
model, device, rows, samples, tokens = sys.argv[1:]
chats = [json.loads(line)["messages"] for line in open(rows)]
Engine(model, device=device).generate(chats, SamplingParams(n=int(samples), max_tokens=int(tokens)))
"""


def run(command: list[Any], environment: Mapping[str, str] | None = None) -> float:
    """Returns its seconds. What it prints goes to the log, and its last line into a failure."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        started = time.perf_counter()
        try:
            status = subprocess.call([*map(str, command)], stdout=output, stderr=output, env=environment)
            seconds = time.perf_counter() - started
        finally:
            output.seek(0)
            print(text := output.read(), flush=True)
    if status:
        raise RuntimeError(f"Status {status}: {' '.join(text.strip().splitlines()[-3:])}")
    return seconds


def with_output(bench: Bench, function: Callable[[Bench, Path, str], Any], size: str) -> Any:
    """In a folder that goes with it, as checkpoints are large."""
    with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
        return function(bench, Path(folder), size)


def read_rows(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def bare_script(bench: Bench) -> None:
    scale = bench.scale
    command = [sys.executable, "-c", BARE_SCRIPT, bench.model("gsm8k"), scale.device]
    bench.measure(
        "bare-script", lambda size: run([*command, bench.rows_file(size), SAMPLES, scale.turn_tokens])
    )


def generate(bench: Bench) -> None:
    bench.measure("generate", partial(with_output, bench, _generate))


def evaluate(bench: Bench) -> None:
    bench.measure("eval", partial(with_output, bench, _evaluate))


def train(bench: Bench) -> None:
    names = ["train", "train-steps", "train-step", "train-save", "train-step-after-save"]
    bench.measure_together(names, partial(with_output, bench, _train))


def _generate(bench: Bench, output: Path, size: str) -> float:
    files = [f"data.path={bench.rows_file(size)}", f"output={output / 'samples.jsonl'}"]
    return run([*ROLLOUT, "generate", *bench.settings("gsm8k"), *files])


def _evaluate(bench: Bench, output: Path, size: str) -> float:
    settings = [f"data.val={bench.rows_file(size)}", f"validation.n={SAMPLES}", f"output_dir={output}"]
    return run([*ROLLOUT, "eval", *bench.settings("gsm8k"), *settings])


def _train(bench: Bench, output: Path, size: str) -> list[float]:
    """It validates before the first step and after the last, and saves once in between and at the end."""
    steps = bench.scale.train_steps
    saved = steps // 2 + 1
    settings = [f"data.train={bench.rows_file(size)}", f"data.val={bench.rows_file(size)}"]
    settings += [f"steps={steps}", f"prompts_per_step={bench.scale.prompts[size]}", f"output_dir={output}"]
    settings += [f"checkpoint.every={saved}", "validation.every=0", "trainer.learning_rate=1e-6"]
    whole = run([*ROLLOUT, "train", *bench.settings("gsm8k"), *settings])
    rows = read_rows(output / "metrics.jsonl")
    times = [{key: value for key, value in row.items() if key.startswith("time/")} for row in rows]
    bench.note(f"each step's times in train/{size}", times)
    step = median(row["time/step"] for row in rows[2:saved])
    after_save = fmean(row["time/step"] for row in rows[saved + 1 : steps])
    return [whole, steps * step, step, rows[saved]["time/save"], after_save]
