"""Composes a command's config with Hydra, and checks it against its dataclass."""

import difflib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rollout.errors import RolloutError

Config = TypeVar("Config")
_PACKAGE = Path(__file__).parent.parent
# A wheel carries the configs inside the package; a checkout has them beside it.
CONFIG_FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
GROUPS = ("algorithm", "recipe")
FREE_FORM = "data.chat_template_options"


def load_config(
    name: str, schema: type[Config], overrides: Sequence[str], file: Path | None = None
) -> Config:
    """Later wins: the defaults, the chosen groups, the user's file, then the other overrides."""
    layers = [_read_file(file)] if file else []
    layers += [_parse_override(each) for each in overrides]
    try:
        choices = _take_choices(layers)
        with initialize_config_dir(str(CONFIG_FOLDER), version_base="1.3"):
            config = compose(name, [f"{group}={option}" for group, option in choices.items()])
        known = list(_keys(config))
        for layer in layers:
            _refuse_unknown(_keys(layer), known)
        merged = OmegaConf.merge(OmegaConf.structured(schema), OmegaConf.to_container(config), *layers)
        return cast(Config, OmegaConf.to_object(merged))
    except OmegaConfBaseException as error:
        raise RolloutError(f"Bad value for {error.full_key}: {str(error).splitlines()[0]}") from None
    except HydraException as error:
        raise RolloutError(" ".join(str(error).partition("Config search path")[0].split())) from None


def _take_choices(layers: Sequence[DictConfig]) -> dict[str, str]:
    """Takes the choice of each group out of the layers."""
    choices, spelled_out = {}, {}
    for layer, group in itertools.product(layers, GROUPS):
        if isinstance(layer.get(group), DictConfig):
            if "name" in layer[group]:  # as a mere label, algorithm.name=ppo would still run GRPO
                choices[group] = layer[group].pop("name")
                if layer[group]:
                    spelled_out[group] = choices[group]
        elif group in layer:
            choices[group] = layer.pop(group) or "null"
    for group, option in spelled_out.items():
        if option != choices[group]:
            raise RolloutError(
                f"The {group} is both {option} and {choices[group]}, and the config file's {group} keys "
                "would win over the latter's. Take them out of the file."
            )
    return choices


def _parse_override(text: str) -> DictConfig:
    try:
        override = OverridesParser.create().parse_override(text)
    except HydraException:
        override = None
    if override is None or override.is_sweep_override() or override.is_delete():
        raise RolloutError(
            f"Cannot read {text!r} as KEY=VALUE. Quote a value that has commas or special characters, "
            """as in "key='a, b'"."""
        )
    layer = OmegaConf.create()
    OmegaConf.update(layer, override.key_or_group, override.value())
    return layer


def _read_file(path: Path) -> DictConfig:
    try:
        with path.open("rb") as file:  # as bytes, so that YAML detects the encoding
            content = OmegaConf.load(file)
    except (OSError, yaml.YAMLError) as error:
        raise RolloutError(f"Cannot read the config file {path}: {error}") from error
    if not isinstance(content, DictConfig):
        raise RolloutError(f"The config file {path} must map keys to values.")
    return content


def _keys(node: Any, prefix: str = "") -> Iterator[str]:
    plain = OmegaConf.to_container(node) if isinstance(node, DictConfig) else node
    for key, value in cast(Mapping[str, Any], plain).items():
        path = f"{prefix}{key}"
        if isinstance(value, Mapping) and path != FREE_FORM:
            yield from _keys(value, f"{path}.")
        else:
            yield path


def _refuse_unknown(keys: Iterator[str], known: list[str]) -> None:
    for key in keys:
        if key not in known:
            inside = [each for each in known if each.startswith(f"{key}.") or each.endswith(f".{key}")]
            close = inside or difflib.get_close_matches(key, [*known, *GROUPS], n=1)
            hint = f"Did you mean {' or '.join(close)}?" if close else "--show-config lists the keys."
            raise RolloutError(f"Unknown config key {key!r}. {hint}")
