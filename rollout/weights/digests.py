"""Identifies a model by the content of its files, wherever they lie."""

import hashlib
import json
import os
import re
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from rollout.errors import RolloutError
from rollout.models.registry import read_json
from rollout.weights.file_names import ADAPTER_CONFIG, ADAPTER_FILE, TEMPLATE_FILES, adapter_folder
from rollout.weights.files import weight_files
from rollout.weights.hub import HubModel

DESCRIBING_FILES = ("config.json", "generation_config.json", "tokenizer*.json", *TEMPLATE_FILES)
SMALLEST_CACHED_BYTES = 2**26
SETTLED_AFTER_S = 2  # a file that is written twice within one tick of its clock keeps its times
_SHA256 = re.compile(r"[0-9a-f]{64}")


def weights_digest(folder: Path) -> str:
    """Every byte counts. Shards are read side by side, as hashlib releases the GIL."""
    with ThreadPoolExecutor() as pool:
        return _combined(pool.map(_file_digest, weight_files(folder)))


def adapter_digest(folder: Path) -> str:
    """Of its tensors and of the settings that scale them, but not of where its base lies."""
    folder = adapter_folder(folder)
    settings = read_json(folder / ADAPTER_CONFIG)
    scales = json.dumps([settings.get(key) for key in ("lora_alpha", "alpha_pattern", "use_rslora")])
    return _combined([_file_digest(folder / ADAPTER_FILE), scales])


def description_digest(folder: Path) -> str:
    """Of its configs, tokenizer and chat templates."""
    return _combined(_file_digest(path) for pattern in DESCRIBING_FILES for path in folder.glob(pattern))


def _combined(digests: Iterable[str]) -> str:
    return hashlib.sha256("".join(sorted(digests)).encode()).hexdigest()


def _file_digest(path: Path) -> str:
    # The hub's cache links each file of weights to a blob that is named after its SHA-256.
    is_hub_blob = HubModel.cached_in(path.parent) and path.suffix == ".safetensors" and path.is_symlink()
    if is_hub_blob and _SHA256.fullmatch(path.readlink().name):
        return path.readlink().name
    status = path.stat()
    if status.st_size < SMALLEST_CACHED_BYTES or time.time() - status.st_ctime < SETTLED_AFTER_S:
        return _read_digest(path)
    # Unlike the time of modification, ctime cannot be set back, as `cp -p` and `rsync` would.
    identity = (path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "rollout/digests"
    entry = cache / hashlib.sha256(repr(identity).encode()).hexdigest()
    with suppress(OSError):
        if _SHA256.fullmatch(known := entry.read_text(errors="replace")):
            return known
    digest = _read_digest(path)
    with suppress(OSError):  # a read-only home costs only time
        cache.mkdir(parents=True, exist_ok=True)
        entry.write_text(digest)
    return digest


def _read_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise RolloutError(f"Cannot read {path}: {error.strerror}.") from error
