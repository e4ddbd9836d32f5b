"""Holds each hub model of a job at one commit, for all of its processes and through every resume."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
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
MADE_FROM, COMMITS = "made_from", "commits"
"""Where a stored record has `PinnedModels.names`."""
MODEL_SECTIONS = ("model", "teacher", "classifier", "judge")


class PinnedModels:
    def __init__(self) -> None:
        self.names: dict[str, str] = {}
        """NAME@COMMIT for each hub model, by the name that the user gave."""
        self._unrecorded: set[str] = set()

    def recall(self, stored: Mapping[str, Any]) -> None:
        """Takes over the commits in the record that a job stored."""
        if (commits := stored.get(MADE_FROM, {}).get(COMMITS)) is not None:
            self.names |= commits
        else:
            self._unrecorded |= {stored[section]["path"] for section in MODEL_SECTIONS if section in stored}

    def pin(self, config: Config) -> Config:
        """With each of its models under a name that means the same files in any process."""
        pinned = {}
        for name, section in model_sections(config).items():
            with naming_the_setting(name, section.path):
                pinned[name] = replace(section, path=self._pin(section.path))
        return replace(config, **pinned)

    def _pin(self, name: str) -> str:
        if HubModel.named(name) is None:
            return pin_model(name)
        if name not in self.names:
            self.names[name] = _last_fetched(name) if name in self._unrecorded else pin_model(name)
        return self.names[name]


def model_sections(config: GenerationConfig) -> dict[str, Any]:
    """Those whose model the job loads."""
    unused = ("teacher",) if isinstance(config, EvalConfig) else ()
    sections = {name: getattr(config, name, None) for name in MODEL_SECTIONS if name not in unused}
    return {name: section for name, section in sections.items() if section and section.path}


@contextmanager
def naming_the_setting(section: str, path: str) -> Iterator[None]:
    try:
        yield
    except RolloutError as error:
        raise RolloutError(f"{section}.path={path} cannot be used. {error}") from None


def _last_fetched(repo: str) -> str:
    """For a job whose release recorded no commit. The cache's is likelier to be the job's than the hub's."""
    cached = try_to_load_from_cache(repo, "config.json")
    pinned = str(HubModel(repo, Path(cached).parent.name)) if isinstance(cached, str) else pin_model(repo)
    logger.warning("An earlier release did not record the commit of %s. This job takes %s.", repo, pinned)
    return pinned
