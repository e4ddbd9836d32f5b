"""Tries what training will need, before any model loads."""

import logging
from dataclasses import replace
from typing import TypeVar

from rollout.config import TrainConfig, TrainerConfig
from rollout.controller.pinned_models import naming_the_setting
from rollout.controller.task import Task
from rollout.data import arithmetic
from rollout.engine.exactness import refuse_inexact
from rollout.engine.text import TextCodec
from rollout.errors import RolloutError, list_some
from rollout.models.registry import build_model, read_config
from rollout.models.rotary import longest_context
from rollout.training.algorithm.hooks import Hook
from rollout.training.algorithm.trial import try_hooks
from rollout.training.interface import load_trainer_class, require_replayable_routing, takes_shares
from rollout.weights.files import find_model, weight_files

logger = logging.getLogger(__name__)
Config = TypeVar("Config", bound=TrainConfig)


def check_learning(config: Config, task: Task, text: TextCodec) -> Config:
    """Returns the config with its learning rate settled."""
    config = replace(config, trainer=_with_learning_rate(config))
    _check_trainer_class(config)
    algorithm, reward_names = config.algorithm, [source.name for source in task.rewards]
    loss, advantage = (
        Hook("loss", algorithm, task.loss_code),
        Hook("advantage", algorithm, task.advantage_code),
    )
    try_hooks(loss, advantage, config, reward_names)
    chosen = algorithm.dynamic_sampling_reward
    if chosen is not None and chosen.partition("/")[0] not in reward_names:
        raise RolloutError(
            f"algorithm.dynamic_sampling_reward={chosen} is not among the rewards: {list_some(reward_names)}."
        )
    if algorithm.overlong_buffer > task.max_tokens:
        raise RolloutError(
            f"algorithm.overlong_buffer={algorithm.overlong_buffer} is the last part of sampling.max_tokens. "
            "Set that to as much or more."
        )
    if config.teacher.path is None:
        return config
    with naming_the_setting("teacher", config.teacher.path):
        teacher = _check_teacher(config.teacher.path, config.teacher.load_format, text, task.context_length)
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
    rate, schedule = trainer.peak_rate, "constant"
    if trainer.learning_rate is None and config.data.train == arithmetic.NAME:
        rate, schedule = arithmetic.LEARNING_RATE, arithmetic.LR_SCHEDULE
    return replace(trainer, learning_rate=rate, lr_schedule=trainer.lr_schedule or schedule)


def _check_trainer_class(config: TrainConfig) -> None:
    setting = f"trainer.class_path={config.trainer.class_path}"
    trainer_class = load_trainer_class(config.trainer.class_path)
    if config.exact:
        refuse_inexact({setting: not getattr(trainer_class, "supports_exact", False)})
    if config.trainer.routing_replay:
        model_config = read_config(find_model(config.model.path, weights=False))
        require_replayable_routing(model_config, config.engine.implementation)
        if not (getattr(trainer_class, "supports_routing_replay", False) and takes_shares(trainer_class)):
            raise RolloutError(
                f"For trainer.routing_replay, {setting} needs supports_routing_replay = True, and "
                "train_share(share), as the groups that train() gets hold no experts."
            )
    saves_models = config.checkpoint.best or config.checkpoint.weights_every
    if saves_models and not hasattr(trainer_class, "save_weights"):
        raise RolloutError(f"For checkpoint.best or weights_every, {setting} needs save_weights(folder).")
    if config.teacher.path and not hasattr(trainer_class, "measure_teacher_kl"):
        raise RolloutError(f"teacher.path is for the built-in trainer and its subclasses, not {setting}.")
    needs_whole_step = ":" in config.algorithm.advantage or config.algorithm.mask_truncated
    if needs_whole_step and not takes_shares(trainer_class):
        raise RolloutError(
            f"{setting} works out its own advantages, so it cannot have your algorithm.advantage "
            "or algorithm.mask_truncated."
        )


def _check_teacher(path: str, load_format: str, student: TextCodec, context_length: int) -> TextCodec:
    folder = find_model(path, weights=False)
    model_config = read_config(folder)
    build_model(model_config)  # or refuses
    teacher = TextCodec(folder, model_config)
    if teacher.tokenizer is None:
        raise RolloutError("It has no tokenizer to compare with the model's. Add its files.")
    theirs = teacher.tokenizer.get_vocab()
    ours = student.tokenizer.get_vocab().items()
    if differing := [repr(token) for token, token_id in ours if theirs.get(token) != token_id]:
        raise RolloutError(
            f"It needs the same tokenizer, but has no id, or another, for {list_some(sorted(differing))}."
        )
    if teacher.vocab_size < student.vocab_limit:
        raise RolloutError(
            f"It scores {teacher.vocab_size} tokens, and the model draws {student.vocab_limit}."
        )
    if (longest := longest_context(model_config)) < context_length:
        raise RolloutError(
            f"It reads at most {longest} tokens, and a prompt with its "
            f"reply may have {context_length}. Lower sampling.max_tokens or data.max_prompt_tokens."
        )
    if load_format != "dummy":
        weight_files(find_model(path, weights=True))
    return teacher
