"""Times whole GRPO steps: the real controller, actors and trainer, on a workload's prompts and lengths."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from statistics import median

from rollout.bench.engine_timings import SLEEP_CYCLES, timed
from rollout.bench.workloads import Workload
from rollout.cluster.connection import ray_connection
from rollout.cluster.workers import Workers, start_workers
from rollout.config import TrainConfig
from rollout.controller.controller import Controller
from rollout.controller.outcomes import Outcome
from rollout.controller.run_folder import RunFolder
from rollout.tasks.data.examples import Example
from rollout.tasks.rewards.scoring import start_scoring
from rollout.tasks.rewards.sources import find_rewards
from rollout.tasks.task import Task
from rollout.tracking.progress import ProgressDisplay
from rollout.tracking.tracker import Tracker
from rollout.trainer import ScoredGroup
from rollout.types import Group

STEPS = 2  # the first warms up the trainer; the last is reported


class WorkloadController(Controller):
    workload: Workload

    def roll_out(self, step: int) -> list[ScoredGroup]:
        with self.tracker.phase("generate"):
            drawn = iter(self.generate(*self.workload.requests(self.config.sampling.params(seed=step))))
        examples, groups = [], []
        for prompt, lengths in zip(self.workload.prompts, self.workload.lengths, strict=True):
            samples = [next(drawn).samples[0] for _ in lengths]
            # A shape has no tokenizer, so the ids stand in for text, and each first sample is the right one.
            groups.append(Group(prompt, [replace(each, text=str(each.token_ids)) for each in samples]))
            examples.append(Example("", str(samples[0].token_ids[-1]), self.workload.name))
        with self.tracker.phase("score"):
            samples_of = (group.samples for group in groups)
            pending = [self.scoring.begin(*each, step) for each in zip(examples, samples_of, strict=True)]
            outcomes = list(map(Outcome, examples, groups, self.scoring.finish(pending, self.check_for_stop)))
        self.record(outcomes, "train", step)
        return [outcome.for_training(self.step) for outcome in outcomes]


def time_steps(config: TrainConfig, workload: Workload) -> Iterator[tuple[str, dict[str, float]]]:
    with tempfile.TemporaryDirectory() as output_dir:
        config = replace(config, output_dir=output_dir, steps=STEPS + 1)  # never due for a checkpoint
        task = Task([], [], find_rewards(["gsm8k"], None), 0)
        folder = RunFolder(config, task)
        with (
            ray_connection(config.ray.address, config.workers),
            start_scoring(config, task) as scoring,
            start_workers(config) as workers,
        ):
            tracker = Tracker(folder.logs, ProgressDisplay(STEPS, quiet=True))
            controller = WorkloadController(config, task, workers, scoring, folder, tracker)
            controller.workload = workload
            yield "sleep 2 and update", _time_update_cycle(workers)
            controller.hand_over_to_engines()
            for _ in range(STEPS):
                controller.take_step()
        metrics = folder.logs.metrics.rows()[STEPS]
    phases = {f"{key[5:]}_s": value for key, value in metrics.items() if key.startswith("time/")}
    seconds = phases.pop("step_s")
    yield (
        "step",
        {"seconds": seconds, **phases, "sync_and_switch": (phases["sync_s"] + phases["switch_s"]) / seconds},
    )


def _time_update_cycle(workers: Workers) -> dict[str, float]:
    """The trainer's own moves are left out, as they are in the step's figure."""
    cycles = []
    for _ in range(SLEEP_CYCLES):
        wake = timed(lambda: workers.wake_up("weights"))
        update = timed(lambda: workers.sync_weights(version=0))
        workers.offload_trainers()
        wake += timed(lambda: workers.wake_up("kv_cache"))
        update += timed(workers.verify_weights)
        sleep = timed(workers.sleep)
        workers.reload_trainers()
        cycles.append((sleep + wake + update, sleep, wake, update))
    names = "seconds", "sleep_s", "wake_s", "update_s"
    return dict(zip(names, map(median, zip(*cycles, strict=True)), strict=True))
