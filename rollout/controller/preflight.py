"""Tries what training will need, before any model loads."""

import logging
from dataclasses import replace
from typing import TypeVar

from rollout.config import TrainConfig, TrainerConfig
from rollout.controller.task import Task
from rollout.data import arithmetic
from rollout.engine.text import TextCodec
from rollout.errors import RolloutError, list_some
from rollout.models.registry import read_config
from rollout.policy.checks import check_other_models, check_trainer
from rollout.training.algorithm.hooks import Hook
from rollout.training.algorithm.trial import try_hooks
from rollout.weights.files import find_model

logger = logging.getLogger(__name__)
Config = TypeVar("Config", bound=TrainConfig)


def check_learning(config: Config, task: Task, text: TextCodec) -> Config:
    """Returns the config with its learning rate settled."""
    config = replace(config, trainer=_with_learning_rate(config))
    check_trainer(config, read_config(find_model(config.model.path, weights=False)))
    if config.algorithm.is_supervised:
        return config
    algorithm, reward_names = config.algorithm, [source.name for source in task.rewards]
    loss, advantage = (
        Hook("loss", algorithm, task.loss_code),
        Hook("advantage", algorithm, task.advantage_code),
    )
    try_hooks(loss, advantage, config, reward_names, [task.train[0].example.row, task.train[-1].example.row])
    chosen = algorithm.dynamic_sampling_reward
    if chosen is not None and chosen.partition("/")[0] not in reward_names:
        raise RolloutError(
            f"algorithm.dynamic_sampling_reward={chosen} is not among the rewards: {list_some(reward_names)}."
        )
    if not algorithm.correct_filters and not config.sampling.params().filters:
        raise RolloutError("algorithm.correct_filters is for sampling.top_k, top_p or min_p. Leave it out.")
    if algorithm.overlong_buffer > task.max_tokens:
        raise RolloutError(
            f"algorithm.overlong_buffer={algorithm.overlong_buffer} is the last part of sampling.max_tokens. "
            "Set that to as much or more."
        )
    teacher = check_other_models(config, text, task.context_length).get("teacher")
    if teacher is None:
        return config
    ends = [teacher.vocabulary.decode([token]) for token in sorted(teacher.eos_ids - text.eos_ids)]
    if unheeded := [end for end in ends if end and end not in config.sampling.stop]:
        logger.warning(
            "The teacher ends a reply with %s, at which the model does not stop. It will learn to write "
            "that and run on, unless you add it to sampling.stop.",
            " or ".join(map(repr, unheeded)),
        )
    return config


def _with_learning_rate(config: TrainConfig) -> TrainerConfig:
    trainer = config.trainer
    rate, schedule = config.peak_rate(), "constant"
    if trainer.learning_rate is None and config.data.train == arithmetic.NAME:
        rate, schedule = config.peak_rate(arithmetic.LEARNING_RATE), arithmetic.LR_SCHEDULE
    return replace(trainer, learning_rate=rate, lr_schedule=trainer.lr_schedule or schedule)
