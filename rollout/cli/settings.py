"""Composes a command's config with Hydra, and checks it against its dataclass."""

import re
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, TypeVar

from omegaconf import MISSING, DictConfig, OmegaConf, open_dict
from omegaconf.errors import GrammarParseError, InterpolationResolutionError, OmegaConfBaseException

from rollout.cli.config_tree import GROUPS, ConfigTree, Layer, UserConfigs
from rollout.cli.environment import register_hidden_options
from rollout.cli.escapes import escape_latex_dollars
from rollout.cli.overrides import parse_override
from rollout.config.keys import (
    BY_SOURCE,
    FREE_FORM,
    KeyTypes,
    has_keys_under,
    is_free_form,
    is_known,
    is_text_list,
    map_texts,
    refuse_unknown,
    set_key_of,
    suggestion,
)
from rollout.errors import RolloutError, list_some
from rollout.types import BUILT_IN_TASK

Config = TypeVar("Config")


def load_config(
    name: str, schema: type[Config], overrides: Sequence[str], files: Path | UserConfigs | None = None
) -> Config:
    """Later wins: the defaults, the chosen groups, the user's files, then the other overrides."""
    user = UserConfigs([files]) if isinstance(files, Path) else files or UserConfigs()
    return compose_config(ConfigTree(name, schema, user), overrides)


def read_layers(tree: ConfigTree, overrides: Sequence[str]) -> list[Layer]:
    group_overrides = [word for word in overrides if tree.is_group_override(word)]
    values = [parse_override(word, tree.types) for word in overrides if word not in group_overrides]
    return tree.layers(group_overrides, values)


def compose_config(tree: ConfigTree, overrides: Sequence[str]) -> Any:
    """An instance of the tree's schema."""
    return merge_layers(tree, read_layers(tree, overrides))


def merge_layers(tree: ConfigTree, layers: Sequence[Layer]) -> Any:
    types, given = tree.types, [layer.settings for layer in layers]
    if "epochs" in types and _steps_replace_epochs(layers):
        given.append({"epochs": None})
    for key, value in dict(pair for settings in given for pair in settings.items()).items():
        if value == MISSING:  # which a merge would take as "keep the default"
            raise RolloutError(f"{key} is {MISSING}, which stands for a missing value. Give it one.")
    OmegaConf.register_new_resolver("now", lambda pattern: tree.started.strftime(pattern), replace=True)
    try:
        variables = _variables(layers, types)
        _require_known(layers, types, variables)
        merged = deepcopy(tree.defaults)
        with open_dict(merged):
            merged.merge_with({name: {} for name in variables})
        for settings in _with_sets_joined(given, types):
            merged.merge_with(_nested(settings, types))
        register_hidden_options(merged)
        config = OmegaConf.to_object(merged)
    except OmegaConfBaseException as error:
        # OmegaConf names no key where a list meets a mapping, which only free-form ones allow.
        key = error.full_key or list_some(key for key in settings if is_free_form(key))
        raise RolloutError(f"Bad value for {key}: {str(error).splitlines()[0]}{_hint(error)}") from None
    except RecursionError:
        raise RolloutError("A setting contains itself, or is nested too deeply.") from None
    for name in variables:
        delattr(config, name)
    return config


def _steps_replace_epochs(layers: Sequence[Layer]) -> bool:
    """Both give the run's length, so the later wins. The overrides count as one place."""
    last = {key: place for place, layer in enumerate(layers) for key in layer.settings}
    if not {"steps", "epochs"} <= last.keys() or layers[last["epochs"]].settings["epochs"] is None:
        return False
    if (file := layers[last["steps"]].file) == layers[last["epochs"]].file:
        raise RolloutError(
            f"{file or 'The command'} sets both steps and epochs, which each give the length. Keep one."
        )
    return last["steps"] > last["epochs"]


def _hint(error: OmegaConfBaseException) -> str:
    if isinstance(error, GrammarParseError | InterpolationResolutionError):
        return r". If the ${ is text and names no setting, write \${."
    return ""


def _variables(layers: Sequence[Layer], types: KeyTypes) -> set[str]:
    """The user's groups that hold values for interpolations, as in ${paths.data}. Any other is a slip."""
    packages = {layer.package.partition(".")[0] for layer in layers if layer.package}
    used = re.findall(r"\$\{\s*([\w-]+)\.", repr([layer.settings for layer in layers]))
    return packages.intersection(used) - {key.partition(".")[0] for key in types}


def _require_known(layers: Sequence[Layer], types: KeyTypes, variables: Collection[str]) -> None:
    hints = {}
    for layer in layers:
        place = f" in {layer.file}" if layer.file else ""
        for key, value in layer.settings.items():
            if not (is_known(key, value, types) or any(has_keys_under(name, [key]) for name in variables)):
                hints[f"{key!r}{place}"] = _hint_for_unknown(key, list(types), layer)
    refuse_unknown(hints)


def _with_sets_joined(given: Sequence[Mapping[str, Any]], types: KeyTypes) -> list[Mapping[str, Any]]:
    """A value for data.val replaces all its sets, which a merge would keep. data.val.NAME changes one."""
    sets: dict[str, Any] = {}
    for settings in given:
        for key, value in settings.items():
            set_key = set_key_of(key, types)
            if key == set_key:
                sets[key] = value
            elif set_key:
                earlier = sets.get(set_key)
                if not isinstance(earlier, list):
                    earlier = [] if earlier in (None, BUILT_IN_TASK) else [earlier]
                sets[set_key] = [*earlier, {key.removeprefix(f"{set_key}."): value}]
    others = [{key: settings[key] for key in settings if not set_key_of(key, types)} for settings in given]
    return [*others, sets]


def _nested(settings: Mapping[str, Any], types: KeyTypes) -> DictConfig:
    nested = OmegaConf.create()
    for key, value in settings.items():
        value = map_texts(escape_latex_dollars, value)
        if key.startswith(f"{BY_SOURCE}."):  # the dots of a source's name do not nest
            key, value = BY_SOURCE, {key.removeprefix(f"{BY_SOURCE}."): value}
        OmegaConf.update(nested, key, _in_shape(key, value, types.get(key)))
    return nested


def _in_shape(key: str, value: Any, kind: Any) -> Any:
    """OmegaConf checks single values, but not always what holds them."""
    if value is None or (isinstance(value, str) and value.startswith("${")):
        return value
    if key in FREE_FORM and not isinstance(value, dict):
        raise RolloutError(f"{key} must map names to values, as in {key}.NAME=VALUE.")
    if is_text_list(kind) or kind == list[float] | None:
        value = value if isinstance(value, list) else [value]
        if any(isinstance(item, list | dict) for item in value):
            raise RolloutError(
                f"{key} must be a flat list, not {value}. Quote an item with brackets or a colon."
            )
    return value


def _hint_for_unknown(key: str, known: list[str], layer: Layer) -> str:
    close = suggestion(key, [*known, *GROUPS])
    if key.startswith("hydra."):
        return "Hydra's own settings are not read. output_dir names the folder of a run or a sweep."
    if layer.package and (key.removeprefix(f"{layer.package}.") in known or not close):
        return f"Its keys go under {layer.package}, unless its first line is `# @package _global_`."
    return close or "--show-config lists the keys."
