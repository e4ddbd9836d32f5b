"""Builds a config from the command line's keys and Python values."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import yaml

from rollout.config.keys import KeyTypes, flattened, is_known, is_text_list, key_types, suggestion
from rollout.config.section import plain
from rollout.config.training import TrainConfig
from rollout.errors import RolloutError, require_choice

Config = TypeVar("Config")
_PACKAGE = Path(__file__).parent.parent
# A wheel carries the configs inside the package; a checkout has them beside it.
CONFIG_FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def from_settings(schema: type[Config], settings: Mapping[str, Any]) -> Config:
    """Keys may be dotted or nested. `"algorithm": NAME` takes that preset; algorithm.* keys win over it."""
    if not isinstance(settings, Mapping):
        raise RolloutError(
            f'Settings must map keys to values, as {{"lora.rank": 16}} does, not {settings!r}.'
        )
    types, given = key_types(schema), {}
    for key, value in flattened(plain(settings)):
        if key in given:
            raise RolloutError(f"The settings have {key} twice. Keep one.")
        given[key] = [value] if is_text_list(types.get(key)) and isinstance(value, str) else value
    if "algorithm.name" in types:
        name = given.pop("algorithm", given.get("algorithm.name", "grpo"))
        given = _preset(name) | given
    for key, value in given.items():
        _require_known(key, value, types)

    values = _nested(given)
    declared: tuple[Any, ...] = fields(schema)  # type: ignore[arg-type]
    for field in declared:
        if is_dataclass(field.type) and field.name in values:
            values[field.name] = replace(field.default_factory(), **values[field.name])
    return schema(**values)


def _preset(name: Any) -> dict[str, Any]:
    paths = {path.stem: path for path in sorted(CONFIG_FOLDER.glob("algorithm/*.yaml"))}
    require_choice("algorithm", name, paths)
    preset = yaml.safe_load(paths[name].read_text()) or {}
    return {f"algorithm.{key}": value for key, value in preset.items() if key != "defaults"}


def _require_known(key: str, value: Any, types: KeyTypes) -> None:
    if is_known(key, value, types):
        return
    if key == "recipe" or is_known(key, value, key_types(TrainConfig)):
        raise RolloutError(f"Only `rollout train` reads {key}. Leave it out.")
    hint = suggestion(key, list(types)) or "`rollout train --show-config` lists the keys."
    raise RolloutError(f"Unknown config key {key!r}. {hint}")


def _nested(given: Mapping[str, Any]) -> dict[str, Any]:
    """Shallow keys go first, so that algorithm.options.NAME adds to what algorithm.options gives."""
    nested: dict[str, Any] = {}
    for key in sorted(given, key=lambda key: key.count(".")):
        *sections, name = key.split(".")
        inside = nested
        for section in sections:
            inside = inside.setdefault(section, {})
            if not isinstance(inside, dict):
                raise RolloutError(f"{key} cannot be set, as {section} is {inside!r} and not a mapping.")
        inside[name] = given[key]
    return nested
