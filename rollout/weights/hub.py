"""Models on the Hugging Face hub: their commits, and their files in the hub client's cache.

Files are asked for by name, as transformers asks for them. So a mirror need not list them, and a cache
that `from_pretrained` filled is enough without the hub.
"""

import logging
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError

from rollout.errors import RolloutError
from rollout.models.general.transformers_internals import fetch_if_present
from rollout.weights.file_names import (
    ACCOMPANYING_FILES,
    ADAPTER_CONFIG,
    ADAPTER_FILE,
    is_accompanying,
    shard_names,
    weight_entry_points,
)

logger = logging.getLogger(__name__)
PARALLEL_REQUESTS = 8
# transformers asks for these of every model, so a cache that it filled also knows which are absent.
COMMON_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_NAME = re.compile(r"(?P<repo>[^/.~@][^/@]*(/[^/@]+)?)(@(?P<revision>.*))?")
_SNAPSHOT = re.compile(r".*/models--(?P<repo>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})")
_fetched: set[object] = set()
"""By this process. To look again would take as long as loading the tokenizer, or as the hub's retries."""


@dataclass(frozen=True)
class HubModel:
    repo: str
    revision: str | None = None
    """A branch, a tag or a commit."""

    def __str__(self) -> str:
        return self.repo if self.revision is None else f"{self.repo}@{self.revision}"

    @classmethod
    def named(cls, model: object) -> "HubModel | None":
        """From NAME or NAME@REVISION. None for a path, which wins if it exists."""
        if not isinstance(model, str) or os.path.exists(model) or not (match := _NAME.fullmatch(model)):
            return None
        return cls(match["repo"], match["revision"])

    @classmethod
    def cached_in(cls, folder: Path) -> "HubModel | None":
        """None unless the folder is one of the cache's snapshots."""
        match = _SNAPSHOT.fullmatch(folder.as_posix())
        return cls(match["repo"].replace("--", "/"), match["commit"]) if match else None

    def pinned(self) -> "HubModel":
        """At the commit that its revision stands for now."""
        return replace(self, revision=self._snapshot().name)

    def fetch(self, weights: bool) -> Path:
        """Its folder in the cache, in which every file is of one commit."""
        folder = self._snapshot()
        with self._naming_failures():
            for fetch_part in (_fetch_description, _fetch_weights) if weights else (_fetch_description,):
                # A commit never changes, but the cache may have been emptied, and the config fetched anew.
                part = fetch_part, folder, (folder / _config_in(folder)).lstat().st_mtime_ns
                if part not in _fetched:
                    fetch_part(self.repo, folder)
                    _fetched.add(part)
        return folder

    def is_adapter(self) -> bool:
        commit = self._snapshot().name
        with self._naming_failures():
            return fetch_if_present(self.repo, commit, ADAPTER_CONFIG)

    def fetch_adapter(self) -> Path:
        folder = self.fetch(weights=False)
        with self._naming_failures():
            for name in (ADAPTER_CONFIG, ADAPTER_FILE):
                fetch_if_present(self.repo, folder.name, name)
        return folder

    def _snapshot(self) -> Path:
        if self.revision == "":  # as from an unset shell variable
            raise RolloutError(f"{self} has no revision after its @. Give a branch, a tag or a commit.")
        if os.path.isdir(self.repo):  # transformers would read that folder in place of the hub
            raise RolloutError(
                f"{self} names a revision on the hub, but {self.repo} is also a folder here. "
                "Leave out the revision to use the folder, or start in another directory."
            )
        with self._naming_failures():
            try:
                return self._download("config.json").parent
            except EntryNotFoundError:
                with suppress(EntryNotFoundError):
                    return self._download(ADAPTER_CONFIG).parent
                raise

    def _download(self, name: str) -> Path:
        # Of a pinned adapter, the hub need not be asked again whether it has a config.json.
        if _is_known_absent(self.repo, self.revision, name):
            raise EntryNotFoundError(f"it has no {name}")
        return Path(huggingface_hub.hf_hub_download(self.repo, name, revision=self.revision))

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except RolloutError:
            raise
        except Exception as error:  # the hub client's errors depend on its HTTP library
            raise RolloutError(
                f"{str(self)!r} is not a folder here, and neither the Hugging Face hub nor its cache "
                f"supplied it ({_reason(error)}). Check the name, the revision and the connection, "
                "or log in with `hf auth login` for a gated model."
            ) from error


def _is_known_absent(repo: str, revision: str | None, name: str) -> bool:
    if not re.fullmatch("[0-9a-f]{40}", revision or ""):  # a branch may have moved
        return False
    return not isinstance(huggingface_hub.try_to_load_from_cache(repo, name, revision=revision), str | None)


def _config_in(folder: Path) -> str:
    return "config.json" if (folder / "config.json").exists() else ADAPTER_CONFIG


def _fetch_description(repo: str, folder: Path) -> None:
    commit = folder.name
    if _hub_answers(repo, commit, _config_in(folder)):
        _fetch_tokenizer(repo, commit)
        _fetch_accompanying_files(repo, commit)
    # With retries, since a passing outage must not leave one process without a template or an EOS token.
    for name in COMMON_FILES:
        fetch_if_present(repo, commit, name)


def _hub_answers(repo: str, commit: str, name: str) -> bool:
    """One try, where transformers would retry each of its listings for half a minute in every process."""
    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(repo, name, revision=commit))
    except Exception as error:  # the hub client's errors depend on its HTTP library
        if not huggingface_hub.is_offline_mode():
            logger.warning(
                "The hub did not answer for %s (%s), so its cache is used. HF_HUB_OFFLINE=1 avoids any wait.",
                repo,
                _reason(error),
            )
        return False
    return True


def _fetch_tokenizer(repo: str, commit: str) -> None:
    """Its class knows the names of its vocabulary files, and looks for additional chat templates."""
    from transformers import AutoTokenizer  # slow to import

    # These come from building a tokenizer, and not from fetching it. A model need not have one, and one
    # that is broken is refused when it is loaded from the folder.
    with suppress(ValueError, TypeError, KeyError, AttributeError, ImportError):
        AutoTokenizer.from_pretrained(repo, revision=commit, trust_remote_code=False)


def _fetch_accompanying_files(repo: str, commit: str) -> None:
    try:
        _download(repo, commit, _accompanying_files(repo, commit))
    except Exception as error:  # the model runs without them
        logger.warning(
            "A checkpoint of %s may lack its licence or processor files: %s.", repo, _reason(error)
        )


def _accompanying_files(repo: str, commit: str) -> list[str]:
    from transformers.utils import has_file

    with suppress(Exception):  # mirrors that list no files refuse in many ways
        if listed := huggingface_hub.model_info(repo, revision=commit).siblings:
            return [file.rfilename for file in listed if is_accompanying(file.rfilename)]
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        found = pool.map(lambda name: has_file(repo, name, revision=commit), ACCOMPANYING_FILES)
        return list(compress(ACCOMPANYING_FILES, found))


def _fetch_weights(repo: str, folder: Path) -> None:
    commit, entry_points = folder.name, weight_entry_points(folder)
    for entry_point in entry_points:
        if fetch_if_present(repo, commit, entry_point):
            return _download(repo, commit, shard_names(folder, entry_point))
    raise RolloutError(
        f"Neither the Hugging Face hub nor its cache supplied {' or '.join(entry_points)} of "
        f"{repo}@{commit}. Check the connection and HF_HUB_OFFLINE. Weights in another format must first be "
        "saved as safetensors."
    )


def _download(repo: str, commit: str, names: list[str]) -> None:
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        list(pool.map(lambda name: huggingface_hub.hf_hub_download(repo, name, revision=commit), names))


def _reason(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".")
