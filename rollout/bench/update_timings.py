"""Times the trainer's update alone, on a workload's prompts, lengths and rewards."""

import gc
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
from rollout.controller.learning import learn
from rollout.engine.sizing import choose_device
from rollout.policy.in_process import InProcess
from rollout.policy.learner import Learner
from rollout.training.algorithm.advantages import STD_EPSILON
from rollout.training.sequences import TokenSequence

Step = tuple[list[list[TokenSequence]], list[float]]
"""Minibatches and rewards."""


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
    warm_up, step = (_step(each, vocab_size) for each in (workload.cut(**WARM_UP), workload))
    results = []
    for limit in memory_limits:
        limited = replace(config, trainer=replace(config.trainer, memory_gib=limit))
        results.append(_time_one(limited, device, warm_up, step))
        gc.collect()  # the trainer's modules refer to one another
    dist.destroy_process_group()
    return results


def _time_one(config: TrainConfig, device: torch.device, warm_up: Step, step: Step) -> dict[str, float]:
    ranks = InProcess(config, device)
    learner = Learner(config, ranks)
    learn(learner, *warm_up)
    learner.logprobs(warm_up[0][0][:1])  # so that the step is committed
    ranks.rank.offload()  # as around a generation; the step's figure has these
    ranks.rank.reload()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    metrics = learn(learner, *step)
    figures = {"seconds": time.perf_counter() - started, "grad_norm": metrics["train/grad_norm"]}
    if device.type == "cuda":
        figures["peak_allocated_gib"] = torch.cuda.max_memory_allocated() / 2**30
    return figures


def _step(workload: Workload, vocab_size: int) -> Step:
    """One update, on standardised rewards. No engine drew its tokens, so they have no log-probs."""
    rng, sequences, rewards = np.random.default_rng(0), [], []
    for number, prompt in enumerate(workload.prompts):
        own = np.array(workload.rewards_of(number))
        advantages = (own - own.mean()) / (own.std(ddof=len(own) > 1) + STD_EPSILON)
        rewards += own.tolist()
        for length, advantage in zip(workload.lengths[number], advantages, strict=True):
            ids = [*prompt, *rng.integers(vocab_size, size=length)]
            sequences.append(TokenSequence(ids, np.arange(len(ids)) >= len(prompt), advantages=advantage))
    return [sequences], rewards
