"""Run by the other trainers' interpreters: the script for TRL, and the reward for all three."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any


def compute_score(solution_str: str, **_: Any) -> float:
    """veRL's name. It differs between samples, so that there is a gradient."""
    return float(len(solution_str) % 2)


def parity(completions: list[Any], **_: Any) -> list[float]:
    with open(os.environ["REWARD_TIMES"], "a") as file:
        print(time.perf_counter(), file=file)
    return [compute_score(str(completion)) for completion in completions]


def train_with_trl(model: str, rows_file: str, settings: str) -> None:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    from trainer_adapters.trl import use_rollout_engine

    use_rollout_engine()
    rows = [{"prompt": json.loads(line)["messages"]} for line in Path(rows_file).read_text().splitlines()]
    config = GRPOConfig(**json.loads(settings), model_init_kwargs={"dtype": "float32"})
    GRPOTrainer(model, parity, config, Dataset.from_list(rows)).train()


if __name__ == "__main__":
    train_with_trl(*sys.argv[1:])
elif "swift" in sys.modules:
    from swift.rewards import ORM, orms

    orms["parity"] = type("Parity", (ORM,), {"__call__": staticmethod(parity)})
