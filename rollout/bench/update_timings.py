"""Times the trainer's update alone, on a workload's prompts, lengths and rewards."""

import gc
import math
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist

from rollout.bench.workloads import WARM_UP, Workload
from rollout.config import TrainConfig
from rollout.engine.sizing import choose_device
from rollout.episodes.trajectory import Share
from rollout.training.interface import ScoredGroup, load_trainer_class, share_of, train_share
from rollout.types import Sample


def time_updates(
    config: TrainConfig, workload: Workload, vocab_size: int, memory_limits: list[float | None]
) -> list[dict[str, float]]:
    """One result for each limit. In a process of its own, which takes its group and its memory with it."""
    config = replace(config, algorithm=replace(config.algorithm, importance_cap=None))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_time_each, config, workload, vocab_size, memory_limits).result()


def _time_each(
    config: TrainConfig, workload: Workload, vocab_size: int, memory_limits: list[float | None]
) -> list[dict[str, float]]:
    device = choose_device(config.device)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    warm_up, share = (_share(config, each, vocab_size) for each in (workload.cut(**WARM_UP), workload))
    results = []
    for limit in memory_limits:
        limited = replace(config, trainer=replace(config.trainer, memory_gib=limit))
        results.append(_time_one(limited, device, warm_up, share))
        gc.collect()  # the trainer's modules refer to one another
    dist.destroy_process_group()
    return results


def _time_one(config: TrainConfig, device: torch.device, warm_up: Share, share: Share) -> dict[str, float]:
    trainer = load_trainer_class(config.trainer.class_path)(config, device)
    train_share(trainer, warm_up)
    trainer.offload()  # as around a generation; the step's figure has these
    trainer.reload()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    metrics = train_share(trainer, share)
    figures = {"seconds": time.perf_counter() - started, "grad_norm": metrics["train/grad_norm"]}
    if device.type == "cuda":
        figures["peak_allocated_gib"] = torch.cuda.max_memory_allocated() / 2**30
    return figures


def _share(config: TrainConfig, workload: Workload, vocab_size: int) -> Share:
    rng = np.random.default_rng(0)

    def sample(length: int) -> Sample:
        tokens = rng.integers(vocab_size, size=length).tolist()
        return Sample(tokens, [-math.log(vocab_size)] * length, [0] * length, "", "length")

    # No engine drew this batch. As if older weights had, it is kept from the guard.
    groups = [
        ScoredGroup(
            prompt, [*map(sample, workload.lengths[number])], workload.rewards_of(number), weight_version=1
        )
        for number, prompt in enumerate(workload.prompts)
    ]
    return share_of(groups, config.algorithm)
