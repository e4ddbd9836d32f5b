"""Holds each hub model of a job at one commit, for all of its processes and through every resume."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import try_to_load_from_cache

from rollout.config import EvalConfig, GenerationConfig
from rollout.errors import RolloutError
from rollout.weights.files import pin_model
from rollout.weights.hub import HubModel

logger = logging.getLogger(__name__)
Config = TypeVar("Config", bound=GenerationConfig)
HUB_MODELS = "hub_models"
"""The key of `PinnedModels.names` in a job's stored settings."""
MODEL_SECTIONS = ("model", "teacher", "classifier", "judge")


class PinnedModels:
    def __init__(self) -> None:
        self.names: dict[str, str] = {}
        """NAME@COMMIT for each hub model, by the name that the user gave."""
        self._unrecorded: set[str] = set()

    def recall(self, stored: Mapping[str, Any]) -> None:
        """Takes over the commits in the settings that a job stored."""
        if HUB_MODELS in stored:
            self.names |= stored[HUB_MODELS]
        else:
            self._unrecorded |= {stored[section]["path"] for section in MODEL_SECTIONS if section in stored}

    def pin(self, config: Config) -> Config:
        """With each of its models under a name that means the same files in any process."""
        pinned = {}
        for name in MODEL_SECTIONS:
            section = getattr(config, name, None)
            is_unused = name == "teacher" and isinstance(config, EvalConfig)
            if section is not None and section.path and not is_unused:
                try:
                    pinned[name] = replace(section, path=self._pin(section.path))
                except RolloutError as error:
                    raise RolloutError(f"{name}.path={section.path} cannot be used. {error}") from None
        return replace(config, **pinned)

    def _pin(self, name: str) -> str:
        if HubModel.named(name) is None:
            return pin_model(name)
        if name not in self.names:
            self.names[name] = _last_fetched(name) if name in self._unrecorded else pin_model(name)
        return self.names[name]


def _last_fetched(repo: str) -> str:
    """For a job whose release recorded no commit. The cache's is likelier to be the job's than the hub's."""
    cached = try_to_load_from_cache(repo, "config.json")
    pinned = str(HubModel(repo, Path(cached).parent.name)) if isinstance(cached, str) else pin_model(repo)
    logger.warning("An earlier release did not record the commit of %s. This job takes %s.", repo, pinned)
    return pinned
