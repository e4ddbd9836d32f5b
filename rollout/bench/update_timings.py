"""Times the trainer's update alone, on a workload's prompts, lengths and rewards."""

import gc
import multiprocessing
import os
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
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
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_time_each, config, workload, vocab_size, memory_limits).result()


def _time_each(
    config: TrainConfig, workload: Workload, vocab_size: int, memory_limits: list[float | None]
) -> list[dict[str, float]]:
    results = []
    with only_rank(choose_device(config.device)):
        for limit in memory_limits:
            limited = replace(config, trainer=replace(config.trainer, memory_gib=limit))
            results.append(UpdateTimer(limited, workload, vocab_size).time(workload))
            gc.collect()  # the trainer's modules refer to one another
    return results


@contextmanager
def only_rank(device: torch.device) -> Iterator[None]:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


class UpdateTimer:
    """A trainer in this process, inside `only_rank`. It warms up on a cut of `workload`."""

    def __init__(self, config: TrainConfig, workload: Workload, vocab_size: int) -> None:
        config = replace(config, algorithm=replace(config.algorithm, importance_cap=None))
        self._vocab_size = vocab_size
        self._ranks = InProcess(config, choose_device(config.device))
        self._learner = Learner(config, self._ranks)
        learn(self._learner, *_step(workload.cut(**WARM_UP), vocab_size))

    def time(self, workload: Workload) -> dict[str, float]:
        minibatches, rewards = _step(workload, self._vocab_size)
        self._learner.logprobs(minibatches[0][:1])  # so that the last step is committed
        self._ranks.rank.offload()  # as around a generation; the step's figure has these
        self._ranks.rank.reload()
        is_on_gpu = self._ranks.device_type == "cuda"
        if is_on_gpu:
            torch.cuda.reset_peak_memory_stats()
        started = time.perf_counter()
        metrics = learn(self._learner, minibatches, rewards)
        figures = {"seconds": time.perf_counter() - started, "grad_norm": metrics["train/grad_norm"]}
        if is_on_gpu:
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
