"""Trained tokens per second of generation, over several steps, with and without partial rollouts."""

import time
from collections.abc import Hashable, Iterator
from dataclasses import replace

import numpy as np

from rollout.bench.workloads import Workload
from rollout.config import TrainConfig
from rollout.controller.open_groups import OpenGroups
from rollout.data.examples import Example
from rollout.data.prompts import Problem
from rollout.engine.engine import Engine
from rollout.engine.slices import SliceRunner, Submission
from rollout.engine.step_loop import StepLoop
from rollout.engine.text import EncodedPrompt
from rollout.types import Group, Sample, SamplingParams

STEPS = 10


class LocalWorker:
    """Runs an engine of this process in the slices that a worker actor would."""

    def __init__(self, engine: Engine) -> None:
        self._slices = SliceRunner(engine)
        self._prompts: list[list[int]] = []
        self._queued: list[Submission] = []
        self._aborted: set[int] = set()

    def submit(
        self,
        prompt: list[int],
        params: SamplingParams,
        *,
        first_sample: int,
        begun: list[Sample] | None,
        affinity: Hashable,
    ) -> int:
        self._queued.append(
            Submission(len(self._prompts), EncodedPrompt(np.array(prompt)), params, first_sample, begun)
        )
        self._prompts.append(prompt)
        return len(self._prompts) - 1

    def abort(self, request_id: int) -> None:
        self._aborted.add(request_id)

    def step(self, *, run_ahead: bool) -> dict[int, Group]:
        queued, aborted, self._queued, self._aborted = self._queued, self._aborted, [], set()
        self._slices.submit(queued)
        ended = (self._slices.abort(aborted) if aborted else self._slices.run({})).ended
        return {key: replace(group, prompt_ids=self._prompts[key]) for key, group in ended.items()}


def time_partial_rollouts(
    engine: Engine, workload: Workload, params: SamplingParams, config: TrainConfig
) -> Iterator[tuple[str, dict[str, float]]]:
    """Both train on the workload's groups. A step's worth are started as extras, except in the last step."""
    count = len(workload.prompts) // STEPS
    for measure, extra in (("whole rollouts", 0), ("partial rollouts", count)):
        groups, waiting = OpenGroups(), enumerate(zip(workload.prompts, workload.lengths, strict=True))
        seconds = tokens = decode_steps = 0.0
        for step in range(STEPS):
            while len(groups.groups) < count + extra * (step + 1 < STEPS):
                number, (prompt, lengths) = next(waiting)
                problem = Problem(np.array(prompt), Example("", None, workload.name))
                groups.add(number, problem, replace(params, ignore_eos=True), step, lengths)
            engine.reset_prefix_cache()  # as an update would
            started, steps_before = time.perf_counter(), engine.counters.decode_steps
            groups.run(StepLoop(LocalWorker(engine)), count, step - config.partial.max_staleness)
            seconds += time.perf_counter() - started
            decode_steps += engine.counters.decode_steps - steps_before
            for group in groups.take(count).values():
                tokens += sum(episode.token_count for episode in group.episodes)
        yield (
            measure,
            {
                "seconds": seconds,
                "tokens_per_second": tokens / seconds,
                "tokens": tokens,
                "decode_steps": decode_steps,
            },
        )
