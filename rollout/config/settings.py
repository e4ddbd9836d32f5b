"""Builds a config from the command line's keys and Python values."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

import yaml

from rollout.config.keys import (
    KeyTypes,
    flattened,
    is_known,
    is_text_list,
    key_types,
    refuse_unknown,
    suggestion,
)
from rollout.config.section import plain
from rollout.config.training import TrainConfig
from rollout.errors import RolloutError, require_choice
from rollout.types import SHIPPED

Config = TypeVar("Config")
CONFIG_FOLDER = SHIPPED / "configs"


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
    refuse_unknown(
        {
            repr(key): _hint(key, value, types)
            for key, value in given.items()
            if not is_known(key, value, types)
        }
    )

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


def _hint(key: str, value: Any, types: KeyTypes) -> str:
    if key == "recipe" or is_known(key, value, key_types(TrainConfig)):
        return f"Only `rollout train` reads {key}. Leave it out."
    return suggestion(key, list(types)) or "`rollout train --show-config` lists the keys."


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
