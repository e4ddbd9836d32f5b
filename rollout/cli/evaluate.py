"""The settings of `rollout eval`: training's, with the defaults that an evaluation needs."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from rollout.cli.config_tree import ConfigTree
from rollout.cli.settings import merge_layers, read_layers
from rollout.config import EvalConfig

logger = logging.getLogger(__name__)


def eval_config(tree: ConfigTree, overrides: Sequence[str]) -> EvalConfig:
    layers = read_layers(tree, overrides)
    config = merge_layers(tree, layers)
    keys = {key for layer in layers if not layer.is_ours for key in layer.settings}
    if config.data.val is not None:  # else the rows must be those that training holds out
        if "data.val_size" not in keys:
            config.data = replace(config.data, val_size=None)
        if not any(f"{key}.".startswith("data.train.") for key in keys):
            config.data = replace(config.data, train=None)  # not the built-in task, with its short replies

    typed = {key for layer in layers if layer.file is None for key in layer.settings}
    is_greedy = config.validation.params(config.sampling).temperature == 0
    for name in ("n", "temperature") if is_greedy else ("n",):
        if f"sampling.{name}" in typed and f"validation.{name}" not in keys:
            logger.warning("sampling.%s is for training. To sample here, set validation.%s.", name, name)
    return config
