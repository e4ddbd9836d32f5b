"""Measures the present weights on the held-out prompts."""

from rollout.config import TrainConfig
from rollout.controller.metrics import record
from rollout.controller.sampler import Sampler
from rollout.tasks.task import Task
from rollout.tracking.tracker import Tracker


def validate(config: TrainConfig, task: Task, sampler: Sampler, tracker: Tracker, step: int) -> None:
    greedy = config.sampling.params(n=1, temperature=0)
    groups = sampler.sample(task.val, [greedy] * len(task.val), "validate")
    record(tracker, groups, "val", step, config.samples.prompts)
