"""How long a checkpoint holds training up, and how long it takes to reach the disk. One rank, without Ray."""

import argparse
import os
import shutil
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import torch.distributed as dist

from rollout import TokenSequence
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.controller.background_saves import BackgroundSaves
from rollout.controller.checkpoints import Checkpoints, RunState
from rollout.engine.sizing import choose_device
from rollout.policy.in_process import InProcess
from rollout.policy.learner import Learner

STATE = RunState(step=1, seed=0, prompts_used=0, metrics={})


def until_on_disk(started: float, cpu_started: float) -> dict[str, float]:
    return {"on disk": time.perf_counter() - started, "CPU time": time.process_time() - cpu_started}


def blocking(policy: Learner, checkpoints: Checkpoints) -> dict[str, float]:
    started, cpu_started = time.perf_counter(), time.process_time()
    with checkpoints.writing(STATE) as folder:
        policy.save(folder)
        returned = time.perf_counter()
    return {"returns": returned - started, **until_on_disk(started, cpu_started)}


def background(
    policy: Learner, ranks: InProcess, checkpoints: Checkpoints, hurried: bool
) -> dict[str, float]:
    """If `hurried`, the next step needs the host copy at once, which is the worst case."""
    trainer, saves = ranks.rank.policy, BackgroundSaves(policy)

    def refresh_host_copy() -> float:
        started = time.perf_counter()
        trainer.commit()
        trainer.back_up()
        return time.perf_counter() - started

    refresh_host_copy()  # so that it is allocated
    refresh = refresh_host_copy()
    trainer.commit()
    started, cpu_started = time.perf_counter(), time.process_time()
    saves.begin(checkpoints.writing(STATE))
    held_up = time.perf_counter() - started
    if hurried:
        held_up += refresh_host_copy() - refresh
    saves.wait()
    return {"holds training up": held_up, **until_on_disk(started, cpu_started)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("settings", nargs="+", help="such as model.path=HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    config = load_config("train", TrainConfig, arguments.settings)
    device = choose_device(config.device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    ranks = InProcess(config, device)
    policy = Learner(config, ranks)
    policy.forward_backward([TokenSequence(range(1, 9), [False] + [True] * 7)], "cross_entropy")
    policy.optim_step()
    times: defaultdict[str, list[dict[str, float]]] = defaultdict(list)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        checkpoints = Checkpoints(Path(folder).resolve(), keep=None)
        ways = {
            "Policy.save": lambda: blocking(policy, checkpoints),
            "Background": lambda: background(policy, ranks, checkpoints, hurried=False),
            "Background, with the next step at once": lambda: background(policy, ranks, checkpoints, True),
        }
        for name, save in [*ways.items()] * arguments.repeats:
            times[name].append(save())
            size = sum(path.stat().st_size for path in checkpoints.path(STATE.step).rglob("*"))
            shutil.rmtree(checkpoints.path(STATE.step))
    print(f"{size / 1e9:.2f} GB, from {device.type}. Medians of {arguments.repeats}, with the range:")
    for name, runs in times.items():
        columns = {key: [run[key] for run in runs] for key in runs[0]}
        parts = (f"{key} {median(s):.2f} s ({min(s):.2f} to {max(s):.2f})" for key, s in columns.items())
        print(f"{name}: {', '.join(parts)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
