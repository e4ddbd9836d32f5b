"""Finds the parts of the one table that a folder holds."""

import glob
import json
import logging
import re
from pathlib import Path

from rollout.data.formats import file_format
from rollout.errors import RolloutError, list_some

logger = logging.getLogger(__name__)
MOST_NAMED = 4
# What writers and the hub keep beside the data.
_SIDE_FILE = re.compile(
    r"(readme|licen[cs]e|notice|citation)(\.txt)?|.*\.(md|crc|ya?ml|py|lock)|cache-\w+\.arrow"
    r"|(dataset_infos?|dataset_dict|state|meta|metadata|manifest|schema|config|stats)\.json",
    re.IGNORECASE,
)
_SPLIT_WORD = re.compile(r"(train|test|val|valid|validation|dev|eval|evaluation|holdout)(ing|set|mini|data)?")
_HUB_SHARD = re.compile(r"(?P<split>.+)-\d{5}-of-(?P<count>\d{5})\b.*")


def folder_parts(folder: Path) -> list[Path]:
    """Refuses a folder with more than one table, as reading it whole could train on the test split."""
    if saved := _saved_dataset(folder):
        return saved
    parts, others = _list_files(folder)
    if not parts:
        raise RolloutError(f"{folder} is a folder with no data files. Check the path and their extensions.")
    subsets = {_subset(part): part for part in reversed(parts)}
    if len(subsets) > 1:
        raise _several(folder, "splits or subsets", sorted(subsets.values()))
    if saved := _saved_dataset(folder / parts[0].parent):  # a DatasetDict with one split
        return saved
    formats = {file_format(part): part for part in reversed(parts)}
    if len(formats) > 1:  # often the same rows twice
        raise _several(folder, "formats", sorted(formats.values()))
    _require_every_shard(folder, parts)
    if others:
        names = list_some(map(str, others), MOST_NAMED)
        logger.warning("These in %s are not data files, and are not read: %s.", folder, names)
    return [folder / part for part in parts]


def _saved_dataset(folder: Path) -> list[Path]:
    """`save_to_disk` lists its files, beside which `map` leaves other rows as cache-*.arrow."""
    state = folder / "state.json"
    if not (state.is_file() and (folder / "dataset_info.json").is_file()):
        return []
    try:
        return [folder / file["filename"] for file in json.loads(state.read_bytes())["_data_files"]]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise RolloutError(f"{state} does not list the dataset's files ({error!r}). Save it again.") from None


def _list_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """The data files and those of unknown use, relative to the folder, with part-2 before part-10."""
    parts: list[Path] = []
    others: list[Path] = []
    for name in sorted(glob.glob("**", root_dir=folder, recursive=True), key=_natural_order):
        path = Path(name)
        is_hidden = any(piece.startswith("_") and "=" not in piece for piece in path.parts)
        if not (is_hidden or _SIDE_FILE.fullmatch(path.name) or (folder / path).is_dir()):
            (parts if file_format(path) else others).append(path)
    return parts, others


def _natural_order(name: str) -> tuple[list[str | int], str]:
    pieces = re.split(r"(\d+)", name)
    return [int(piece) if piece.isdecimal() else piece for piece in pieces], name


def _subset(part: Path) -> tuple[Path, str | None, frozenset[str]]:
    """Equal for the parts of one table. A folder such as level=3 is a partition of the same table."""
    subfolder = Path(*(name for name in part.parent.parts if "=" not in name))
    shard = _HUB_SHARD.fullmatch(part.name)
    words = (word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", str(part)))
    splits = frozenset(found[1] for word in words if (found := _SPLIT_WORD.fullmatch(word)))
    return subfolder, shard["split"] if shard else None, splits


def _several(folder: Path, what: str, examples: list[Path]) -> RolloutError:
    choice = next((path for path in examples if "train" in _subset(path)[2]), examples[0])
    if sum(path.is_relative_to(choice.parent) for path in examples) == 1:
        example = str(choice.parent)
    else:
        example = str(choice.with_name(re.sub(r"(?<=[-_])\d[^.]*", "*", choice.name)))
    return RolloutError(
        f"{folder} is a folder with several {what} ({list_some(map(str, examples), MOST_NAMED)}). "
        f"Name the files to read, as in {folder / example}."
    )


def _require_every_shard(folder: Path, parts: list[Path]) -> None:
    shards = [shard for part in parts if (shard := _HUB_SHARD.fullmatch(part.name))]
    counts = {int(shard["count"]) for shard in shards}
    if shards and "=" not in str(parts[0].parent) and counts != {len(shards)}:
        raise RolloutError(
            f"{folder} has {len(shards)} parts, whose names say that there are "
            f"{' or '.join(map(str, sorted(counts)))}. Fetch it again, or name the files to read with a glob."
        )
