"""Times the report and the warnings of a long run, on made-up logs: python benchmarks/long_report.py FOLDER

FOLDER must be new, and takes about 1.5 GB. Open its report.html to see how a browser copes.
"""

import json
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path

from rollout.tracking.health import READ, WITH_SIGNAL, Health
from rollout.tracking.logs import Row, RunLogs
from rollout.tracking.report import write_report

STEPS, PROMPTS, SAMPLES = 2_000, 64, 8
WORDS = ["so", "the", "total", "is", "48", "+", "24", "=", "72", "clips", "altogether.\n", "half", "of"]


def text(words: int) -> str:
    return " ".join(random.choices(WORDS, k=words))


def metrics(step: int) -> Row:
    names = [
        *READ,
        "reward/right/mean",
        "reward/format/mean",
        *(f"train/other_{index}" for index in range(25)),
    ]
    values = {name: random.gauss(0.4, 0.05) for name in names}
    return {"step": step, **values, "sampling/prompts": PROMPTS, WITH_SIGNAL: random.randint(30, 50)}


def samples() -> list[Row]:
    rows = []
    for line in range(1, PROMPTS + 1):
        prompt = text(40)
        shared = {"origin": f"rows.jsonl, line {line}", "prompt": prompt, "answer": "72", "failure": None}
        shared |= {"tokens": 250, "finish_reason": "stop", "columns": {"question": prompt, "level": 3}}
        for right in random.choices([0.0, 1.0], k=SAMPLES):
            scores = {
                "reward": right + 1,
                "rewards": {"right": right, "format": 1.0},
                "advantage": right - 0.5,
            }
            rows.append(shared | scores | {"response": text(180)})
    return rows


def write_logs(logs: RunLogs) -> None:
    logs.metrics.path.write_text("".join(json.dumps(metrics(step)) + "\n" for step in range(1, STEPS + 1)))
    logs.samples.write("train", 1, samples())
    first = logs.samples.path("train", 1).read_text()
    for step in range(2, STEPS + 1):
        logs.samples.path("train", step).write_text(first.replace('{"step": 1,', f'{{"step": {step},'))


def measure(label: str, action: Callable[[], object]) -> None:
    started, cpu = time.perf_counter(), time.process_time()
    action()
    print(f"{label}: {time.process_time() - cpu:.2f} s of CPU, {time.perf_counter() - started:.2f} s in all")


if __name__ == "__main__":
    logs = RunLogs(Path(sys.argv[1]))
    logs.folder.mkdir()
    write_logs(logs)
    measure(f"The report and all {STEPS} pages of samples", lambda: write_report(logs))
    measure("The report again", lambda: write_report(logs))
    print(f"report.html has {logs.report.stat().st_size / 1e6:.2f} MB")
    rows = list(map(metrics, range(100_000)))
    measure("The warnings of 100,000 steps", lambda: Health(rows))
