"""The gap between the engine's and the trainer's log-probs, and a step's time, with and without replay.

The model has Qwen3-30B-A3B's layers, but only a few, with transformers' random weights.
"""

import argparse
import gc
import json
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from rollout import Engine, SamplingParams, TokenSequence
from rollout.bench.workloads import draw_workload
from rollout.cli.settings import load_config
from rollout.config import CONFIG_FOLDER, TrainConfig
from rollout.policy.in_process import InProcess
from rollout.policy.learner import Learner

PARAMS = SamplingParams(n=8, max_tokens=256, ignore_eos=True, seed=0)
ADVANTAGES = [1.0] + [-1 / (PARAMS.n - 1)] * (PARAMS.n - 1)


def measure(folder: str, replay: bool, prompts: int) -> None:
    settings = [f"model.path={folder}", "model.load_format=dummy", f"trainer.routing_replay={replay}"]
    config = load_config(
        "train", TrainConfig, [*settings, "trainer.learning_rate=1e-9", "guard.logprob_gap=1.0"]
    )
    with Engine(folder, load_format="dummy", max_model_len=512, record_experts=replay) as engine:
        ranks = InProcess(config, engine.device)
        learner = Learner(config, ranks)
        workload = draw_workload("math", 1000).prompts[:prompts]
        for version in range(3):  # the last is timed, once kernels are compiled and memory is cached
            engine.update_weights(ranks.rank.named_weights())
            started = time.perf_counter()
            groups = engine.generate(workload, replace(PARAMS, seed=version))
            generated = time.perf_counter()
            learner.forward_backward(
                TokenSequence.from_sample(prompt, sample, advantages=advantage, weight_versions=version)
                for prompt, group in zip(workload, groups, strict=True)
                for sample, advantage in zip(group.samples, ADVANTAGES, strict=True)
            )
            metrics = learner.optim_step()
            trained = time.perf_counter()
    gaps = {name: round(value, 5) for name, value in metrics.items() if name.startswith("mismatch/")}
    print(f"replay={replay}: generate {generated - started:.3f} s, train {trained - generated:.3f} s, {gaps}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--prompts", type=int, default=32)
    parser.add_argument("--shape", type=Path, default=CONFIG_FOLDER / "shapes/qwen3-30b-a3b")
    arguments = parser.parse_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    shape = json.loads((arguments.shape / "config.json").read_text()) | {
        "num_hidden_layers": arguments.layers
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(shape))
        for replay in (False, True):
            measure(folder, replay, arguments.prompts)
            gc.collect()  # the trainer's modules refer to one another
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
