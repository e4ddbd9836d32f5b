"""Turns `epochs` into steps, since the rate's schedule must know a run's length before it starts."""

import math
from dataclasses import replace
from typing import TypeVar

from rollout.config import TrainConfig
from rollout.controller.task import Task

Config = TypeVar("Config", bound=TrainConfig)


def with_steps_of_epochs(config: Config, task: Task) -> Config:
    """The last step is filled up from the next epoch, so that no row is missed."""
    if config.epochs is None:
        return config
    return replace(config, steps=math.ceil(config.epochs * len(task.train) / config.prompts_per_step))


def describe_epochs(config: TrainConfig) -> str:
    note = f"epochs={config.epochs} is {config.steps} steps of {config.prompts_per_step} prompts."
    if config.algorithm.dynamic_sampling or config.data.drop_solved:
        note += " Prompts that are passed over do not count, so the rows may go round more often."
    return note
