"""Finds the options whose values come from ${oc.env:...}, directly or through other settings."""

import os
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.resolvers import oc

from rollout.config.keys import FREE_FORM
from rollout.redaction import secret_values

_variables_read: dict[str, str] = {}


def register_hidden_options(config: DictConfig) -> None:
    """Only the free-form options, since none of our own settings of a run takes a key."""
    OmegaConf.register_new_resolver("oc.env", _read_variable, replace=True)
    for section in FREE_FORM:
        parent_name, _, key = section.rpartition(".")
        parent = OmegaConf.select(config, parent_name)
        if parent is not None and key in parent:
            _register_under(parent, key, section)


def _read_variable(name: str, *default: Any) -> str | None:
    if name in os.environ:
        _variables_read[name] = os.environ[name]
    return oc.env(name, *default)


def _register_under(parent: Any, key: Any, setting: str) -> None:
    _variables_read.clear()
    value = parent[key]
    is_container = isinstance(value, DictConfig | ListConfig)
    if variables := dict(_variables_read):
        value = OmegaConf.to_container(value, resolve=True) if is_container else value
        typed: Any = OmegaConf.to_container(parent, resolve=False)
        secret_values.register(setting, value, _expression(typed[key], value, variables), variables)
    elif is_container:
        for inner in value if isinstance(value, DictConfig) else range(len(value)):
            _register_under(value, inner, f"{setting}.{inner!s}")


def _expression(typed: str, value: Any, variables: dict[str, str]) -> str:
    """One that names the variables, even if the option only points to another setting."""
    if secret_values.is_expression(typed):
        return typed
    references = {text: f"${{oc.env:{name}}}" for name, text in variables.items()}
    if not isinstance(value, str) or not all(text and text in value for text in references):
        return f"${{oc.decode:{''.join(references.values())}}}"
    for text, reference in references.items():
        value = value.replace(text, reference)
    return value
