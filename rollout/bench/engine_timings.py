"""Times one engine through its public methods."""

import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Literal

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from rollout.bench.workloads import Workload
from rollout.engine.engine import Engine
from rollout.errors import RolloutError
from rollout.models.adapter import AdapterSpec
from rollout.types import SamplingParams

SLEEP_CYCLES = 5
ADAPTER_SPREAD = 0.005


def timed(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def random_adapter(spec: AdapterSpec) -> Iterator[tuple[str, torch.Tensor]]:
    """Under peft's names, and small beside the base, as a trained one is."""
    generator = torch.Generator().manual_seed(0)
    for name, target in spec.targets.items():
        for factor, shape in zip("AB", target.factor_shapes, strict=True):
            values = torch.randn(shape, generator=generator) * ADAPTER_SPREAD
            yield f"{spec.layer_name(name)}.lora_{factor}.weight", values


def time_generation(engine: Engine, workload: Workload, params: SamplingParams, repeats: int = 1) -> float:
    prompts, settings = workload.requests(params)

    def generate() -> None:
        drawn = sum(len(group.samples[0].logprobs) for group in engine.generate(prompts, settings))
        if drawn != workload.output_tokens:
            raise RolloutError(
                f"{workload.name} drew {drawn} of its {workload.output_tokens} tokens, so its time means "
                "nothing. Raise engine.max_model_len, and leave sampling.stop empty."
            )

    times = []
    for _ in range(repeats):
        engine.reset_prefix_cache()
        times.append(timed(generate))
    return median(times)


def busy_fractions(engine: Engine, workload: Workload, params: SamplingParams) -> dict[str, float]:
    """The time in which a kernel or a copy ran, over the wall time. The profiler slows the host."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        seconds = time_generation(engine, workload, params)
    events = trace.profiler.kineto_results.events()
    busy = reached = 0
    for start, end in sorted(
        (each.start_ns(), each.end_ns()) for each in events if each.device_type() == DeviceType.CUDA
    ):
        busy += max(0, end - max(start, reached))  # kernels overlap
        reached = max(reached, end)
    unprofiled = time_generation(engine, workload, params)
    return {"of_profiled_time": busy / 1e9 / seconds, "of_unprofiled_time": busy / 1e9 / unprofiled}


def time_sleep(engine: Engine, level: Literal[1, 2]) -> dict[str, float]:
    """Medians, so the first cycle's copy of the weights to the host is left out."""
    sleeps, wakes, held = [], [], {}
    for _ in range(SLEEP_CYCLES):
        sleeps.append(timed(lambda: engine.sleep(level)))
        if engine.device.type == "cuda":
            free, total = torch.cuda.mem_get_info(engine.device)
            held = {"asleep_mib": (total - free) / 2**20}
        wakes.append(timed(engine.wake_up))
    cycle = median(map(sum, zip(sleeps, wakes, strict=True)))
    return {"seconds": cycle, "sleep_s": median(sleeps), "wake_s": median(wakes), **held}
