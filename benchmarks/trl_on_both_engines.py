"""A step of TRL's GRPOTrainer on GSM8K, on our engine or on vLLM. Run both with one interpreter.

python -m benchmarks.trl_on_both_engines rollout gsm8k/train.jsonl
python -m benchmarks.trl_on_both_engines vllm gsm8k/train.jsonl

TRL has its fastest settings: bf16 weights, Liger and no recomputing.
"""

import argparse
import json
import os
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.real_speculation import INSTRUCTION
from benchmarks.serve_against_vllm import HOST, ON_THIS_MACHINE, SAMPLES
from benchmarks.speed_map.versions import versions

MICRO_BATCH = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("engine", choices=["rollout", "vllm"])
    parser.add_argument("rows", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--steps", type=int, default=3, help="timed, after one that warms up")
    parser.add_argument("--memory", type=float, default=0.6, help="the engine's share of the GPU")
    arguments = parser.parse_args()
    os.environ.update(ON_THIS_MACHINE, MASTER_ADDR=HOST, USE_HUB_KERNELS="0")  # Liger has their place
    print(versions(), flush=True)

    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    if arguments.engine == "rollout":
        from trainer_adapters.trl import use_rollout_engine

        use_rollout_engine()

    ends: list[float] = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    def is_right(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
        return [
            float(number in reply[0]["content"][-20:])
            for reply, number in zip(completions, answer, strict=True)
        ]

    rows = [
        {
            "prompt": [{"role": "user", "content": row["question"] + INSTRUCTION}],
            "answer": row["answer"].rpartition("#### ")[2],
        }
        for row in map(json.loads, arguments.rows.read_text("utf-8-sig").splitlines())
    ]
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            max_steps=arguments.steps + 1,
            num_generations=SAMPLES,
            max_completion_length=512,
            per_device_train_batch_size=MICRO_BATCH,
            gradient_accumulation_steps=arguments.prompts * SAMPLES // MICRO_BATCH,
            learning_rate=2e-6,
            model_init_kwargs={"dtype": "bfloat16"},
            use_liger_kernel=True,
            gradient_checkpointing=False,
            use_vllm=True,
            vllm_mode="colocate",
            vllm_enable_sleep_mode=True,
            vllm_gpu_memory_utilization=arguments.memory,
            vllm_max_model_length=1024,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        GRPOTrainer(arguments.model, is_right, config, Dataset.from_list(rows), callbacks=[Clock()]).train()
    steps = [later - earlier for earlier, later in pairwise(ends)]
    print(
        f"A step on {arguments.engine}: {median(steps):.2f} s, the median of {[round(s, 2) for s in steps]}"
    )


if __name__ == "__main__":
    main()
