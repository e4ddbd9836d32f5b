"""Builds a config from the command line's keys and Python values."""

import difflib
import os
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from datetime import datetime
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

import yaml

from rollout.config.training import TrainConfig
from rollout.errors import RolloutError, require_choice

Config = TypeVar("Config")
_PACKAGE = Path(__file__).parent.parent
# A wheel carries the configs inside the package; a checkout has them beside it.
CONFIG_FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def from_settings(schema: type[Config], settings: Mapping[str, Any]) -> Config:
    """Keys may be dotted or nested. `"algorithm": NAME` takes that preset, under any algorithm.* keys."""
    given = dict(_flattened(settings))
    name = given.pop("algorithm", given.get("algorithm.name", "grpo"))
    require_choice("algorithm", name, sorted(path.stem for path in CONFIG_FOLDER.glob("algorithm/*.yaml")))
    known, values = list(_keys(schema)), {}
    for path in [*CONFIG_FOLDER.glob("shared/*.yaml"), CONFIG_FOLDER / "train.yaml"]:
        values |= _flattened(yaml.safe_load(path.read_text()))
    for preset in ("grpo", name):
        text = (CONFIG_FOLDER / "algorithm" / f"{preset}.yaml").read_text()
        values |= _flattened({"algorithm": yaml.safe_load(text)})
    values["output_dir"] = f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S}"
    if not issubclass(schema, TrainConfig):
        values |= {"sampling.n": 1, "sampling.max_tokens": 256}
    for key, value in given.items():
        owner = next((name for name in known if f"{key}.".startswith(f"{name}.")), None)
        if owner is None:
            if any(f"{key}.".startswith(f"{name}.") for name in _keys(TrainConfig)):
                raise RolloutError(f"Only `rollout train` reads {key}. Leave it out.")
            close = difflib.get_close_matches(key, known, n=1, cutoff=0)
            raise RolloutError(f"Unknown config key {key!r}. Did you mean {close[0]}?")
        values[key] = value
    return _build(schema, values, "")


def _build(schema: Any, values: Mapping[str, Any], prefix: str) -> Any:
    fields = {}
    for name, kind in get_type_hints(schema).items():
        key = prefix + name
        inner = {k.removeprefix(f"{key}."): value for k, value in values.items() if k.startswith(f"{key}.")}
        fields[name] = _build(kind, values, f"{key}.") if is_dataclass(kind) else inner or values[key]
    return schema(**fields)


def _keys(schema: Any, prefix: str = "") -> Iterator[str]:
    for name, kind in get_type_hints(schema).items():
        yield from _keys(kind, f"{prefix}{name}.") if is_dataclass(kind) else [prefix + name]


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, Mapping) and value:
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, _plain(value)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, Integral) else float(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value
