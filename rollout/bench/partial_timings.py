"""Trained tokens per second of generation, over several steps, with and without partial rollouts."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from rollout.bench.workloads import Workload
from rollout.config import TrainConfig
from rollout.controller.open_groups import OpenGroups
from rollout.engine.engine import Engine
from rollout.engine.turns import Ended, Turn, TurnRunner
from rollout.tasks.data.examples import Example
from rollout.tasks.task import Problem
from rollout.types import SamplingParams

STEPS = 10


class LocalStreams(TurnRunner):
    count = 1

    def exchange(self, turns: Mapping[int, list[Turn]]) -> Ended:
        return self.run_slice(turns.get(0, []))


def time_partial_rollouts(
    engine: Engine, workload: Workload, params: SamplingParams, config: TrainConfig
) -> Iterator[tuple[str, dict[str, float]]]:
    """Both train on the workload's groups. A step's worth are started as extras, except in the last step."""
    count = len(workload.prompts) // STEPS
    for measure, extra in (("whole rollouts", 0), ("partial rollouts", count)):
        groups, waiting = OpenGroups(None), enumerate(zip(workload.prompts, workload.lengths, strict=True))
        seconds = tokens = decode_steps = 0.0
        for step in range(STEPS):
            while len(groups.groups) < count + extra * (step + 1 < STEPS):
                number, (prompt, lengths) = next(waiting)
                problem = Problem(np.array(prompt), Example("", None, workload.name))
                groups.add(number, problem, replace(params, ignore_eos=True), step, lengths)
            engine.reset_prefix_cache()  # as an update would
            started, steps_before = time.perf_counter(), engine.counters.decode_steps
            groups.run(LocalStreams(engine), count, step - config.partial.max_staleness)
            seconds += time.perf_counter() - started
            decode_steps += engine.counters.decode_steps - steps_before
            tokens += sum(
                len(each.token_ids) for group in groups.take(count).values() for each in group.samples
            )
        yield (
            measure,
            {
                "seconds": seconds,
                "tokens_per_second": tokens / seconds,
                "tokens": tokens,
                "decode_steps": decode_steps,
            },
        )
