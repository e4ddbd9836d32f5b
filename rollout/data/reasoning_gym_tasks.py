"""The tasks of the reasoning-gym package as rows."""

import dataclasses
import difflib
import os
import pickle
import random
import subprocess
import sys
from contextlib import suppress
from functools import cache
from typing import Any

import yaml

from rollout.data.cells import answer_text
from rollout.data.examples import Example
from rollout.errors import RolloutError, require_integer
from rollout.types import REASONING_GYM
from rollout.user_code import describe

DEFAULT_OPTIONS = {"size": 2000, "seed": 0}  # the package's own seed would differ in every process
FORM = f"{REASONING_GYM}TASK:OPTION=VALUE:OPTION=VALUE"


def examples(source: str) -> list[Example]:
    maker = _row_maker()
    assert maker.stdin and maker.stdout
    try:
        pickle.dump(source, maker.stdin)
        maker.stdin.flush()
        made = pickle.load(maker.stdout)
    except (EOFError, BrokenPipeError):
        _row_maker.cache_clear()
        raise RolloutError(
            f"The process that makes the rows of {source} exited with {maker.wait()}."
        ) from None
    if isinstance(made, RolloutError):
        raise made
    return made


@cache
def _row_maker() -> subprocess.Popen[bytes]:
    """With a fixed hash seed, since some tasks draw from sets of strings. It ends with this process."""
    return subprocess.Popen(
        [sys.executable, "-m", __name__],
        env=os.environ | {"PYTHONHASHSEED": "0"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )


def _make_examples(source: str) -> list[Example]:
    dataset, made = load_dataset(source), []
    for index in range(len(dataset)):
        origin = f"{source}, item {index}"
        entry = _entry(dataset, index, origin)
        row = {"data_source": source, "extra_info": entry}
        made.append(Example(entry["question"], answer_text(entry["answer"]), origin, row))
    return made


@cache
def load_dataset(source: str) -> Any:
    try:
        from reasoning_gym.factory import DATASETS, create_dataset
    except ImportError as error:
        raise RolloutError(
            f"{source} needs the reasoning-gym package ({error}). Install rollout[reasoning-gym]."
        ) from None
    name, *settings = source.removeprefix(REASONING_GYM).split(":")
    if name not in DATASETS:
        nearest = difflib.get_close_matches(name, DATASETS) or sorted(DATASETS)
        raise RolloutError(f"reasoning-gym has no task {name!r}. Try one of {', '.join(nearest)}.")
    options = DEFAULT_OPTIONS | dict(read_option(setting, source, FORM) for setting in settings)
    known = [field.name for field in dataclasses.fields(DATASETS[name][1])]
    if unknown := [option for option in options if option not in known]:
        raise RolloutError(f"{source}: {name} has no option {unknown[0]!r}. It has {', '.join(known)}.")
    require_integer(f"The size of {source}", options["size"], 1)
    require_integer(f"The seed of {source}", options["seed"], 0)
    try:
        return create_dataset(name, **options)
    except Exception as error:  # each task checks its options in its own way
        raise RolloutError(f"{source}: reasoning-gym refuses these options. {describe(error)}.") from None


def _entry(dataset: Any, index: int, origin: str) -> dict[str, Any]:
    random.seed(dataset.seed + index)  # a few tasks also draw from the global generator
    try:
        return dataset[index]
    except Exception as error:
        raise RolloutError(f"{origin} could not be made: {describe(error)}. Check the options.") from None


def read_option(setting: str, source: str, form: str) -> tuple[str, Any]:
    name, _, value = setting.partition("=")
    if not value:
        raise RolloutError(f"{source}: {setting!r} has no value. Write {form}.")
    try:
        return name, yaml.safe_load(value)
    except yaml.YAMLError:
        raise RolloutError(f"{source}: the value of {name} is not valid YAML. Write {form}.") from None


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError), open(os.dup(1), "wb") as output:
        os.dup2(2, 1)  # a task may print
        while True:
            try:
                pickle.dump(_make_examples(pickle.load(sys.stdin.buffer)), output)
            except RolloutError as refusal:
                pickle.dump(refusal, output)
            output.flush()
