"""Times whole GRPO steps: the real controller, actors and trainer, on a workload's prompts and lengths."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from statistics import median

import numpy as np

from rollout.bench.engine_timings import SLEEP_CYCLES, timed
from rollout.bench.replay import Replay
from rollout.bench.workloads import WARM_UP, Workload
from rollout.config import TrainConfig
from rollout.controller.collector import Collector
from rollout.controller.controller import Controller
from rollout.controller.job import start_job
from rollout.controller.launch import start_policy
from rollout.controller.open_groups import EpisodeGroup
from rollout.controller.reinforcement import Reinforcement
from rollout.controller.run_folder import RunFolder
from rollout.controller.task import Task
from rollout.data.examples import Example
from rollout.data.prompts import Problem
from rollout.policy.colocation import Colocation
from rollout.policy.trainers import TrainerActor
from rollout.rewards.sources import find_rewards
from rollout.tracking.progress import ProgressDisplay
from rollout.tracking.tracker import Tracker
from rollout.workers.rollout_workers import RolloutWorkers
from rollout.workers.worker import Worker

STEPS = 2  # the first is cut short, and warms up the trainer; the last is reported
HANDOVER = ("switch", "sync", "guard")


class WorkloadCollector(Collector):
    workload: Workload
    short_steps: int

    def _draw(self, step: int) -> dict[int, EpisodeGroup]:
        workload, groups = (
            self.workload if step > self.short_steps else self.workload.cut(**WARM_UP),
            self._open,
        )
        params = workload.sampling(self._config.sampling.params(seed=step))
        with self._tracker.phase("generate"):
            for number, problem in enumerate(self._task.train[: len(workload.prompts)]):
                groups.add(number, problem, params, step - 1, workload.budgets(number, params))
            groups.run(self._sampler.engines().step_loop, len(workload.prompts))
        # A shape has no tokenizer, so each token stands for a word, and the answer earns the reward.
        for number, group in groups.groups.items():
            group.problem = replace(group.problem, example=Example("", "1", workload.name))
            group.episodes = [
                replace(episode, text="word " * episode.token_count + f"#### {reward:g}")
                for episode, reward in zip(group.episodes, workload.rewards_of(number), strict=True)
            ]
        return dict(enumerate(self._sampler.complete(groups, len(workload.prompts), "generate")))


@contextmanager
def start_run(config: TrainConfig, workload: Workload, short_steps: int = 0) -> Iterator[Controller]:
    """Ready for its first step, in a folder that goes with it."""
    problems = [
        Problem(np.array(prompt, np.int32), Example("", None, workload.name)) for prompt in workload.prompts
    ]
    task = Task(problems, [], find_rewards(["gsm8k"], None), max(map(max, workload.lengths)))
    with tempfile.TemporaryDirectory() as output_dir:
        config = replace(config, output_dir=output_dir, steps=config.steps + 1)  # never due for a checkpoint
        folder = RunFolder(config, task)
        with start_job(config, task) as job, start_policy(job) as policy:
            tracker = Tracker(folder.logs, ProgressDisplay(config.steps, quiet=True))
            method = Reinforcement(job, policy, tracker)
            method.collector = collector = WorkloadCollector(config, task, method.sampler, tracker)
            collector.workload, collector.short_steps = workload, short_steps
            controller = Controller(config, policy, method, folder, tracker)
            workers = policy.engines()
            if workload.samples:
                workers.replicas.call(Worker.overrule_draws, Replay(workload, seed=short_steps + 1))
            tracker.end_step(0)
            yield controller


def time_steps(config: TrainConfig, workload: Workload) -> Iterator[tuple[str, dict[str, float]]]:
    with start_run(replace(config, steps=STEPS), workload, short_steps=STEPS - 1) as controller:
        colocation, workers = controller.policy.colocation, controller.policy.engines()
        for _ in range(STEPS):
            controller.take_step()
        rows = controller.folder.logs.metrics.rows()
        peak_bytes = max(colocation.trainers.call(TrainerActor.peak_bytes).values())
        colocation.give_to_trainers()
        if config.lora.is_on:  # a whole model's would take minutes, and may not fit on the disk
            yield "checkpoint", time_checkpoint(controller)
        yield "sleep 2 and update", _time_update_cycle(colocation, workers)
    phases = {f"{key[5:]}_s": value for key, value in rows[STEPS].items() if key.startswith("time/")}
    seconds = phases.pop("step_s")
    handovers = [sum(rows[step][f"time/{name}"] for name in HANDOVER) for step in range(STEPS + 1)]
    yield (
        "step",
        {
            "seconds": seconds,
            **phases,
            "sync_and_switch": (phases["sync_s"] + phases["switch_s"]) / seconds,
            "handover_s": handovers[-1],
            "first_handover_s": max(handovers[:-1]),  # the one before the first step, or that step's own
            "logprob_gap": rows[STEPS]["mismatch/logprob_abs_max"],
            **({"trainer_peak_gib": peak_bytes / 2**30} if peak_bytes else {}),
        },
    )


def time_checkpoint(controller: Controller) -> dict[str, float]:
    seconds = timed(controller.save)
    files = controller.folder.checkpoints.path(controller.step).rglob("*")
    return {"seconds": seconds, "gigabytes": sum(path.stat().st_size for path in files) / 1e9}


def _time_update_cycle(colocation: Colocation, workers: RolloutWorkers) -> dict[str, float]:
    """The trainer's own moves are left out, as they are in the step's figure."""
    trainers, cycles = colocation.trainers.handles, []
    for _ in range(SLEEP_CYCLES):
        wake = timed(lambda: workers.wake_up(["weights"]))
        update = timed(lambda: workers.update_weights_from(trainers, TrainerActor.named_weights))
        colocation.move_trainers(onto_device=False)
        wake += timed(lambda: workers.wake_up(["kv_cache"]))
        update += timed(workers.verify_weights)
        sleep = timed(lambda: workers.sleep(2))
        colocation.move_trainers(onto_device=True)
        cycles.append((sleep + wake + update, sleep, wake, update))
    names = "seconds", "sleep_s", "wake_s", "update_s"
    return dict(zip(names, map(median, zip(*cycles, strict=True)), strict=True))
