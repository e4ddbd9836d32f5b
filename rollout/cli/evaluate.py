"""The settings of `rollout eval`: training's, with the defaults that an evaluation needs."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rollout.cli.settings import compose_config, read_settings
from rollout.config import EvalConfig

logger = logging.getLogger(__name__)


def load_eval_config(overrides: Sequence[str], files: Sequence[Path] | None = None) -> EvalConfig:
    given = read_settings(EvalConfig, overrides, files)
    config = compose_config("train", EvalConfig, given)
    keys = {key for settings in given for key in settings}
    if config.data.val is not None:  # else the rows must be those that training holds out
        if "data.val_size" not in keys:
            config.data = replace(config.data, val_size=None)
        if not any(f"{key}.".startswith("data.train.") for key in keys):
            config.data = replace(config.data, train=None)  # not the built-in task, with its short replies

    typed = {key for settings in given[len(files or ()) :] for key in settings}
    is_greedy = config.validation.params(config.sampling).temperature == 0
    for name in ("n", "temperature") if is_greedy else ("n",):
        if f"sampling.{name}" in typed and f"validation.{name}" not in keys:
            logger.warning("sampling.%s is for training. To sample here, set validation.%s.", name, name)
    return config
