"""Holds each hub model of a job at one commit, for all of its processes and through every resume."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from rollout.config import EvalConfig, GenerationConfig
from rollout.config.learning import OTHER_MODELS
from rollout.errors import prefixed_errors
from rollout.weights.files import pin, pin_model
from rollout.weights.hub import HubModel

Config = TypeVar("Config", bound=GenerationConfig)
MADE_FROM, COMMITS = "made_from", "commits"
"""Where a stored record has `PinnedModels.names`."""
MODEL_SECTIONS = ("model", *OTHER_MODELS, "classifier", "judge")


class PinnedModels:
    def __init__(self) -> None:
        self.names: dict[str, str] = {}
        """NAME@COMMIT for each hub model, by the name that the user gave."""

    def recall(self, stored: Mapping[str, Any]) -> None:
        """Takes over the commits in the record that a job stored."""
        self.names |= stored.get(MADE_FROM, {}).get(COMMITS, {})

    def pin(self, config: Config) -> Config:
        """With each of its models under a name that means the same files in any process."""
        with prefixed_errors(f"{_naming_the_model(config)} cannot be used. "):
            config = config.with_base_and_adapter(self._pin)
        pinned = {}
        for name, section in model_sections(config).items():
            if name != "model":
                with prefixed_errors(f"{name}.path={section.path} cannot be used. "):
                    pinned[name] = replace(section, path=pin_model(self._pin(section.path)))
        return replace(config, **pinned)

    def _pin(self, name: str) -> str:
        if HubModel.named(name) is None:
            return pin(name)
        if name not in self.names:
            self.names[name] = pin(name)
        return self.names[name]


def _naming_the_model(config: GenerationConfig) -> str:
    adapter = "" if config.lora.path is None else f" with lora.path={config.lora.path}"
    return f"model.path={config.model.path}{adapter}"


def model_sections(config: GenerationConfig) -> dict[str, Any]:
    """Those whose model the job loads."""
    unused = OTHER_MODELS if isinstance(config, EvalConfig) else ()
    sections = {name: getattr(config, name, None) for name in MODEL_SECTIONS if name not in unused}
    return {name: section for name, section in sections.items() if section and section.path}
