"""Times whole GRPO steps: the real controller, actors and trainer, on a workload's prompts and lengths."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from statistics import median

import numpy as np

from rollout.bench.engine_timings import SLEEP_CYCLES, timed
from rollout.bench.workloads import Workload
from rollout.cluster.colocation import Colocation, colocate
from rollout.cluster.connection import ray_connection
from rollout.config import TrainConfig
from rollout.controller.collector import Collector
from rollout.controller.controller import Controller
from rollout.controller.open_groups import TrajectoryGroup
from rollout.controller.run_folder import RunFolder
from rollout.tasks.data.examples import Example
from rollout.tasks.rewards.scoring import start_scoring
from rollout.tasks.rewards.sources import find_rewards
from rollout.tasks.task import Problem, Task
from rollout.tracking.progress import ProgressDisplay
from rollout.tracking.tracker import Tracker

STEPS = 2  # the first warms up the trainer; the last is reported


class WorkloadCollector(Collector):
    workload: Workload

    def _draw(self, step: int) -> list[TrajectoryGroup]:
        workload, groups = self.workload, self._open
        params = self._config.sampling.params(seed=step, ignore_eos=True)
        with self._tracker.phase("generate"):
            for number, (prompt, lengths) in enumerate(zip(workload.prompts, workload.lengths, strict=True)):
                problem = Problem(np.array(prompt, np.int32), Example("", None, workload.name))
                groups.add(number, problem, params, step - 1, lengths)
            groups.run(self._sampler.workers, len(workload.prompts))
        # A shape has no tokenizer, so the ids stand in for text, and each first sample is the right one.
        for group in groups.groups.values():
            answer = str(group.trajectories[0].tokens["token_ids"][-1])
            group.problem = replace(group.problem, example=Example("", answer, workload.name))
            group.trajectories = [
                replace(trajectory, text=str(trajectory.tokens["token_ids"].tolist()))
                for trajectory in group.trajectories
            ]
        return self._sampler.complete(groups, len(workload.prompts), "generate")


def time_steps(config: TrainConfig, workload: Workload) -> Iterator[tuple[str, dict[str, float]]]:
    with tempfile.TemporaryDirectory() as output_dir:
        config = replace(config, output_dir=output_dir, steps=STEPS + 1)  # never due for a checkpoint
        task = Task([], [], find_rewards(["gsm8k"], None), 0)
        folder = RunFolder(config, task)
        with (
            ray_connection(config.ray.address, config.workers),
            start_scoring(config, task) as scoring,
            colocate(config) as colocation,
        ):
            tracker = Tracker(folder.logs, ProgressDisplay(STEPS, quiet=True))
            controller = Controller(config, task, colocation, scoring, folder, tracker)
            controller.collector = collector = WorkloadCollector(config, task, controller.sampler, tracker)
            collector.workload = workload
            yield "sleep 2 and update", _time_update_cycle(colocation)
            colocation.hand_over_to_engines(version=0)
            for _ in range(STEPS):
                controller.take_step()
        metrics = folder.logs.metrics.rows()[STEPS]
    phases = {f"{key[5:]}_s": value for key, value in metrics.items() if key.startswith("time/")}
    seconds = phases.pop("step_s")
    yield (
        "step",
        {"seconds": seconds, **phases, "sync_and_switch": (phases["sync_s"] + phases["switch_s"]) / seconds},
    )


def _time_update_cycle(colocation: Colocation) -> dict[str, float]:
    """The trainer's own moves are left out, as they are in the step's figure."""
    workers, cycles = colocation.workers, []
    for _ in range(SLEEP_CYCLES):
        wake = timed(lambda: workers.wake_up(["weights"]))
        update = timed(lambda: colocation.sync_weights(version=0))
        colocation.move_trainers(onto_device=False)
        wake += timed(lambda: workers.wake_up(["kv_cache"]))
        update += timed(workers.verify_weights)
        sleep = timed(lambda: workers.sleep(2))
        colocation.move_trainers(onto_device=True)
        cycles.append((sleep + wake + update, sleep, wake, update))
    names = "seconds", "sleep_s", "wake_s", "update_s"
    return dict(zip(names, map(median, zip(*cycles, strict=True)), strict=True))
