"""Grades HumanEval's reference solutions, whole and with a line broken, and times that.

pip install --no-deps human-eval
python benchmarks/code_reward.py --workers 2
"""

import argparse
import gzip
import json
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from importlib.resources import files
from typing import Any

import psutil

from rollout.config.rewards import CodeConfig
from rollout.data.examples import Example
from rollout.rewards.code import grade_program
from rollout.rewards.code_tests import tests_of
from rollout.sandbox.runner import Runner

Sample = tuple[dict[str, Any], str]
SUM = {"inputs": [f"{n} 1\n" for n in range(10)], "outputs": [f"{n + 1}\n" for n in range(10)]}


def with_a_line_broken(body: str) -> str:
    """Its last `return` gives None, so the program still compiles and runs."""
    last = list(re.finditer(r"(?m)^ +return\b", body))[-1]
    return f"{body[: last.end()]} None if True else{body[last.end() :]}"


def grade(samples: list[Sample]) -> tuple[list[float | None], float]:
    """The rewards, and the CPU seconds of this process with its sandboxes, but for any that were stopped."""
    with closing(Runner(CodeConfig().limits())) as runner:
        values = [
            grade_program(runner, reply, tests_of(Example(row["prompt"], None, "", row))).value
            for row, reply in samples
        ]
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return values, sum(sum(process.cpu_times()[:4]) for process in processes)


def measure(name: str, samples: list[Sample], workers: int) -> None:
    started = time.monotonic()
    with ProcessPoolExecutor(workers) as pool:
        parts = list(pool.map(grade, [samples[first::workers] for first in range(workers)]))
    seconds = time.monotonic() - started
    cpu_s = sum(cpu_s for _, cpu_s in parts)
    earned = sum(value == 1 for values, _ in parts for value in values)
    zeros = sum(value == 0 for values, _ in parts for value in values)
    print(
        f"{name}: {earned} earn 1 and {zeros} earn 0, of {len(samples)}. "
        f"{len(samples) / seconds:.1f} programs a second, {1000 * cpu_s / len(samples):.1f} ms of CPU each"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    workers = parser.parse_args().workers
    packed = (files("human_eval") / "data" / "HumanEval.jsonl.gz").read_bytes()
    rows = [json.loads(line) for line in gzip.decompress(packed).splitlines()]
    replies: dict[str, Callable[[dict[str, Any]], str]] = {
        "Bodies": lambda row: row["canonical_solution"],
        "Whole functions": lambda row: f"```python\n{row['prompt']}{row['canonical_solution']}\n```",
        "A line broken": lambda row: with_a_line_broken(row["canonical_solution"]),
    }
    for name, reply in replies.items():
        measure(name, [(row, reply(row)) for row in rows], workers)
    script = {"prompt": "Add.", "input_output": json.dumps(SUM)}, "print(sum(map(int, input().split())))"
    measure("A script with 10 inputs", [script] * 40, workers)


if __name__ == "__main__":
    main()
