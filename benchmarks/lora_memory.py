"""Measures a run's peak of GPU memory, as NVML shows it, beside the figure of `rollout train --dry-run`.

Usage: python benchmarks/lora_memory.py SHAPE [--free-gib 23] [settings of train, as engine.quantization=int4]
It takes real steps with random weights and a rank 16 adapter, on samples that all have the full length.
"""

import argparse
import random
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from rollout import RolloutError
from rollout.bench.step_timings import start_run, time_checkpoint
from rollout.bench.workloads import Workload
from rollout.cli.bench import SHAPES
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.controller.controller import Controller
from rollout.models.registry import read_config
from rollout.policy.gpu_plan import (
    ACTIVATIONS,
    GENERATING,
    GIB,
    GRADIENTS,
    SLACK,
    TRAINING,
    Gpu,
    GpuPlan,
    PolicyUse,
)
from rollout.policy.gpu_plan_text import choices_of, table_of
from rollout.policy.trainers import TrainerActor
from rollout.training.rank import TrainingRank
from rollout.weights.files import find_model, pin_model

POLL_SECONDS = 0.005
CPU_GIB = 23  # only for trying the script, which then measures nothing
START, SWITCHING, SAVING, AT_REST = "Start", "Switching", "Saving", "At rest"


class Meter:
    """The most that the device has in use in each phase, beyond what it had at first."""

    def __init__(self) -> None:
        self.phase = START
        self.peaks: defaultdict[str, int] = defaultdict(int)
        self._before = used_bytes()
        threading.Thread(target=self._poll, daemon=True).start()

    def read(self) -> None:
        phase, used = self.phase, used_bytes() - self._before
        if phase == self.phase:
            self.peaks[phase] = max(self.peaks[phase], used)

    @contextmanager
    def during(self, phase: str) -> Iterator[None]:
        self.phase = phase
        yield
        self.read()
        self.phase = SWITCHING

    def _poll(self) -> None:
        while True:
            self.read()
            time.sleep(POLL_SECONDS)


def used_bytes() -> int:
    return torch.cuda.device_memory_used(0) if torch.cuda.is_available() else 0


def hold_ballast(free_gib: float | None) -> tuple[torch.Tensor | None, int]:
    """Also returns what is left free. Without a number, this process stays off the GPU."""
    if not torch.cuda.is_available():
        return None, int((free_gib or CPU_GIB) * GIB)
    if free_gib is None:
        return None, torch.cuda.get_device_properties(0).total_memory
    free_bytes = int(free_gib * GIB)
    return torch.empty(
        torch.cuda.mem_get_info()[0] - free_bytes, dtype=torch.uint8, device="cuda"
    ), free_bytes


def watch(controller: Controller, meter: Meter) -> None:
    """Training begins once the engine sleeps, and ends before it wakes."""
    method, collector = controller.method, controller.method.collector
    train, next_batch = method.train, collector.next_batch

    def watched_batch(step: int) -> object:
        with meter.during(GENERATING):
            batch = next_batch(step)
        controller.policy.colocation.give_to_trainers()
        meter.phase = TRAINING
        return batch

    def watched_train(step: int) -> None:
        with meter.during(SWITCHING):
            train(step)

    collector.next_batch, method.train = watched_batch, watched_train


def take_steps(config: TrainConfig, workload: Workload, meter: Meter) -> None:
    started = time.perf_counter()
    with start_run(config, workload) as controller:
        colocation = controller.policy.colocation
        print(f"\nThe run started in {time.perf_counter() - started:.0f} s.", *colocation.notes, sep="\n")
        if colocation.plan:
            print(*choices_of(colocation.plan), sep="\n")
        watch(controller, meter)
        for _ in range(config.steps):
            controller.take_step()
            row = controller.folder.logs.metrics.rows()[controller.step]
            print(
                f"Step {controller.step}: {row['time/step']:.2f} s (generate {row['time/generate']:.2f}, "
                f"train {row['time/train']:.2f}), gradient norm {row['train/grad_norm']:.3g}, log-prob gap "
                f"{row['mismatch/logprob_abs_mean']:.3g} (at most {row['mismatch/logprob_abs_max']:.3g})",
                flush=True,
            )
        colocation.give_to_trainers()
        if config.lora.is_on:
            with meter.during(SAVING):
                print(
                    "Checkpoint: {gigabytes:.3f} GB in {seconds:.2f} s".format(**time_checkpoint(controller))
                )
        colocation.trainers.call_all(TrainingRank.release_memory)
        with meter.during(AT_REST):
            allocated = max(colocation.trainers.call(TrainerActor.peak_bytes).values())
        print(f"The trainer's tensors peaked at {allocated / GIB:.2f} GiB, without a shared base.")


def compare(meter: Meter, plan: GpuPlan) -> None:
    planned = {name: sum(parts.values()) for name, parts in plan.phases.items()}
    passing = (GRADIENTS, ACTIVATIONS, SLACK)
    planned[AT_REST] = sum(size for name, size in plan.phases[TRAINING].items() if name not in passing)
    print(f"\n{'GiB':<12}{'Measured':>10}{'Dry run':>10}")
    for name, peak in dict(meter.peaks).items():
        print(f"{name:<12}{peak / GIB:>10.2f}" + (f"{planned[name] / GIB:>10.2f}" if name in planned else ""))
    peak = max(meter.peaks.values())
    print(f"{'Peak':<12}{peak / GIB:>10.2f}{plan.peak / GIB:>10.2f}")
    with suppress(ZeroDivisionError):
        print(f"The dry run's peak is {plan.peak / peak - 1:+.1%} from the measured one.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", help="a folder name in configs/shapes, or a model")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--free-gib", type=float, help="a ballast holds the rest of the card")
    parser.add_argument("--prompt-tokens", type=int, default=256)
    options = parser.parse_intermixed_args()
    model = pin_model(SHAPES.get(options.shape, options.shape))
    settings = [f"model.path={model}", "model.load_format=dummy", "lora.rank=16", "steps=3"]
    settings += ["prompts_per_step=2", "sampling.max_tokens=2048", "trainer.learning_rate=1e-5"]
    settings += ["validation.every=0", "checkpoint.every=0", *options.settings]
    sampling = load_config("train", TrainConfig, settings).sampling
    length = options.prompt_tokens + sampling.max_tokens
    config = load_config("train", TrainConfig, [f"engine.max_model_len={length}", *settings])

    rng, vocab_size = random.Random(0), read_config(find_model(model, weights=False)).vocab_size
    prompts = [
        rng.choices(range(vocab_size), k=options.prompt_tokens) for _ in range(config.prompts_per_step)
    ]
    workload = Workload("full length", prompts, [[sampling.max_tokens] * sampling.n for _ in prompts])

    _ballast, free_bytes = hold_ballast(options.free_gib)
    plan = GpuPlan(PolicyUse(config, longest_sequence=length), Gpu(free_bytes, free_bytes))
    print(
        f"The dry run for {free_bytes / GIB:.2f} GiB:",
        table_of(plan),
        *choices_of(plan),
        sep="\n",
        flush=True,
    )
    meter = Meter()
    try:
        take_steps(config, workload, meter)
    except RolloutError as error:
        raise SystemExit(f"error: {error}") from None
    finally:
        compare(meter, plan)


if __name__ == "__main__":
    main()
