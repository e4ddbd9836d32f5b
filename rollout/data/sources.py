"""Finds the files that a data setting names: a file, a folder, a glob, or files of a hub dataset."""

import glob
import os
from pathlib import Path

from rollout.data.folders import folder_parts
from rollout.errors import RolloutError

HUB_PREFIX = "hf://datasets/"
HUB_EXAMPLE = f"{HUB_PREFIX}openai/gsm8k/main/train-*.parquet"


def find_files(source: str) -> list[Path]:
    """In order of name, so that every machine reads the same rows in the same order."""
    if source.startswith("hf://"):
        return _from_hub(source)
    if not source:  # as from an unset shell variable; Path would make it the current folder
        raise RolloutError("The path of the data is empty. Name a file or a folder.")
    path = Path(os.path.expanduser(source))
    if os.path.isdir(path):
        return folder_parts(path)
    if os.path.exists(path):  # before globbing, as a name may have brackets in it
        return [path]
    if files := _matching(str(path), Path()):
        return files
    hint = f"A hub dataset is written as in {HUB_EXAMPLE}."
    if "," in source or ":" in source:  # a shell turns key={a:x,b:y} into key=a:x key=b:y
        hint += " Several sets go in quotes, as in 'data.val=[a.jsonl,b.csv]' or 'data.val={aime: a.jsonl}'."
    raise RolloutError(f"Cannot read the data file {path}: No such file. Check the path. {hint}")


def _matching(pattern: str, folder: Path) -> list[Path]:
    paths = (folder / name for name in sorted(glob.glob(pattern, root_dir=folder, recursive=True)))
    return [path for path in paths if path.is_file()]


def _from_hub(source: str) -> list[Path]:
    from huggingface_hub import snapshot_download

    parts = source.removeprefix(HUB_PREFIX).split("/", 2)
    if not source.startswith(HUB_PREFIX) or len(parts) < 3 or not all(parts):
        raise RolloutError(f"{source} must name a dataset and its files, as in {HUB_EXAMPLE}.")
    owner, name_and_revision, pattern = parts
    name, _, revision = name_and_revision.partition("@")
    try:
        folder = snapshot_download(
            f"{owner}/{name}",
            repo_type="dataset",
            revision=revision or None,
            allow_patterns=pattern.replace("**/", "*"),  # the hub's * also crosses folders
        )
    except Exception as error:  # the hub client's errors depend on its HTTP library
        reason = str(error).strip().partition("\n")[0]
        raise RolloutError(
            f"The Hugging Face hub did not supply {owner}/{name} ({reason}). "
            "Check the name, or log in with `hf auth login`."
        ) from error
    if files := _matching(pattern, Path(folder)):
        return files
    raise RolloutError(
        f"The dataset {owner}/{name} has no file that matches {pattern}. Check its list of files."
    )
