"""Names the sets of `data.train` and `data.val`. A name becomes part of metric keys."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from rollout.errors import RolloutError
from rollout.types import REASONING_GYM, VERIFIERS

# val/reward/mean is the mean of all sets, so no set may be called reward.
RESERVED = ("reward", "response", "episode", "partial")
MAX_NAME_LENGTH = 64
_NAME = re.compile(rf"[\w-]{{1,{MAX_NAME_LENGTH}}}")
_EXTENSIONS = re.compile(r"(\.[A-Za-z][A-Za-z0-9]*)?\.(gz|bz2|zstd?|lz4|br|xz)$|\.[A-Za-z]+$")
_GLOB_RANGE = re.compile(r"\[!?\w-\w\]")


def named_sets(key: str, value: Any) -> str | dict[str, str] | None:
    """A single path stays as it is. A list may hold paths and {NAME: PATH}; a null path removes its set."""
    if value is None or isinstance(value, str):
        return value
    items = value if isinstance(value, list | tuple) else [value]
    paths = [_require_path(key, item) for item in items if not isinstance(item, Mapping)]
    sets = dict(zip(_names_of(paths), paths, strict=True))
    for item in items:
        for name, path in item.items() if isinstance(item, Mapping) else ():
            _require_name(key, str(name))
            if path is not None:
                sets[str(name)] = _require_path(f"{key}.{name}", path)
            elif sets.pop(str(name), None) is None:
                raise RolloutError(f"{key}.{name} is null, but there is no such set to remove. Give a path.")
    if not sets:
        raise RolloutError(f"{key} names no set. Give a path, or null.")
    return sets


def _require_path(key: str, path: Any) -> str:
    if not isinstance(path, str) or not path:
        raise RolloutError(f"{key} needs one path for each set, not {path!r}. A glob can name several files.")
    return path


def _require_name(key: str, name: str) -> None:
    if not _NAME.fullmatch(name):
        raise RolloutError(
            f"{key} has a set named {name!r}. A name is part of metric keys, so give it up to "
            f"{MAX_NAME_LENGTH} letters, digits, _ and -."
        )
    if name in RESERVED:
        raise RolloutError(f"{key} has a set named {name!r}, which the metrics use themselves. Rename it.")


def _names_of(paths: list[str]) -> list[str]:
    """Each after its file, with as many of its folders as tell it from the others."""
    parts = [_parts(path) for path in paths]
    names: list[str] = []
    for own in parts:
        others = [other for other in parts if other != own]
        depth = 1
        while any(other[-depth:] == own[-depth:] for other in others):
            depth += 1
        names.append(unique_name("_".join(own[-depth:])[-MAX_NAME_LENGTH + 4 :], names))
    return names


def unique_name(stem: str, taken: Collection[str]) -> str:
    name, number = stem, 1
    while name in taken or name in RESERVED:
        number += 1
        name = f"{stem}_{number}"
    return name


def _parts(path: str) -> list[str]:
    if path.startswith((REASONING_GYM, VERIFIERS)):
        path = path.split(":")[1]  # the task, without its options
    pieces = _GLOB_RANGE.sub("", _EXTENSIONS.sub("", path)).split("/")
    if path.startswith("hf://datasets/") and len(pieces) > 4:
        pieces.append(pieces.pop(4))  # the dataset's name says more than those of its files
    words = (re.sub(r"[^\w-]+", "_", piece).strip("_-") for piece in pieces)
    return [word for word in words if word] or ["set"]
