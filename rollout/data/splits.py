"""Reads a run's training and validation rows, and keeps the two apart."""

import itertools
import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from rollout.config import DataConfig, RowsConfig
from rollout.data import arithmetic, reasoning_gym_tasks, verifiers_tasks
from rollout.data.examples import Example, RowReader
from rollout.data.held_out import Split, choose_rows, draw_rows, new_split
from rollout.errors import RolloutError
from rollout.types import REASONING_GYM, SEEDS, VERIFIERS

logger = logging.getLogger(__name__)
Sets = dict[str | None, list[Example]]
"""The rows of each set, by its name. A single path has none."""
Files = list[list[Example]]


def row_reader(data: RowsConfig, has_reset: bool = False) -> RowReader:
    ignored = tuple(data.ignore_columns)
    return RowReader(data.prompt_key, data.answer_key, ignored, data.last_reply, has_reset)


def read_source(source: str, reader: RowReader) -> Iterable[Example]:
    if source == arithmetic.NAME:
        return arithmetic.examples()
    if source.startswith(REASONING_GYM):
        return reasoning_gym_tasks.examples(source)
    if source.startswith(VERIFIERS):
        return verifiers_tasks.examples(source)
    if source.startswith(SEEDS):
        return _seeds(source, reader)
    return reader.read(source)


def read_sets(
    data: DataConfig, reader: RowReader, earlier: Split | None, with_train: bool, has_environment: bool
) -> tuple[Sets, Sets, Split]:
    """Those to train on, those to validate on, and the `earlier` split with what is now held out."""
    train, val_files = read_sources(data, reader, with_train)
    split = earlier or new_split(all_rows(train, val_files), has_environment, reader.has_reset)

    if data.val is None:
        val, split = _chosen(train, data, split, reader.has_reset)
    else:
        val_files, split = _given(train, val_files, data, split, reader.has_reset)
        val = {
            name: _first_rows(val_files[name], source, data.val_size)
            for name, source in sources(data.val).items()
        }
    return (_without_held_out(train, data, split) if with_train else {}), val, split


def read_sources(
    data: DataConfig, reader: RowReader, with_train: bool
) -> tuple[Sets, dict[str | None, Files]]:
    train: Sets = {}
    if with_train or data.val is None:
        if data.train is None:
            wanted = "data.train: your training file" if with_train else "data.val: the file to evaluate on"
            raise RolloutError(f"This recipe needs a value for {wanted}.")
        train = {name: list(read_source(source, reader)) for name, source in sources(data.train).items()}
    val_sources = sources(data.val or {})
    return train, {name: _val_files(source, data.val_size, reader) for name, source in val_sources.items()}


def _val_files(source: str, val_size: int | None, reader: RowReader) -> Files:
    if is_generated(source):  # two seeds may give much the same rows, so no more are held out than are used
        return [list(read_source(source, reader))[:val_size]]
    if source.startswith(VERIFIERS):
        return [verifiers_tasks.examples(source)]
    return reader.read_by_file(source)


def _chosen(train: Sets, data: DataConfig, split: Split, has_reset: bool) -> tuple[Sets, Split]:
    """Rows of the training sets to validate on. They are the same for every seed."""
    val: Sets = {}
    for name, source in sources(data.train).items():
        if not split.trained and (source == arithmetic.NAME or is_generated(source)):
            val[name] = draw_rows(train[name], source, data.val_size, has_reset)
        else:
            val[name] = choose_rows(train[name], name or "", source, data.val_size, split)
    return val, validating_on(val, data.val_size, split)


def validating_on(val: Sets, val_size: int | None, split: Split) -> Split:
    validated = {name or "": list(map(split.exact_key, examples)) for name, examples in val.items()}
    return replace(
        split.holding_out(split.keys(_joined(val.values()))), validated=validated, val_size=val_size
    )


def _given(
    train: Sets, val_files: dict[str | None, Files], data: DataConfig, split: Split, has_reset: bool
) -> tuple[dict[str | None, Files], Split]:
    """All of data.val is held out, also past data.val_size, since `rollout eval` takes every row."""
    train_keys, val_keys = split.keys(_joined(train.values())), split.keys(all_rows({}, val_files))
    for_training: frozenset[str] = frozenset()
    if both := train_keys & split.trained & split.held_out:
        logger.warning(
            "An earlier release trained this run on %d prompts of data.val. It goes on as it began.",
            len(both),
        )
    elif train_keys and train_keys <= val_keys:
        _, split = _chosen(train, data, split, has_reset)
        for_training = train_keys - split.held_out
        logger.warning(
            "Every training prompt is also in data.val. So %d are held out, and the other %d are left out of "
            "validation.",
            len(train_keys - for_training),
            len(for_training),
        )
    if spent := {key for key in val_keys - for_training if not split.may_validate(key)}:
        logger.warning(
            "%d prompts of data.val have been among this run's training prompts, and are left out.",
            len(spent),
        )
    left_out = for_training | spent
    kept = {
        name: [[example for example in file if split.key(example) not in left_out] for file in files]
        for name, files in val_files.items()
    }
    return kept, split.holding_out(val_keys - left_out)


def _first_rows(files: Files, source: str, most: int | None) -> list[Example]:
    total = sum(map(len, files))
    if not total:
        raise RolloutError(
            f"Every prompt of {source} is a training prompt of this run. Give another data.val."
        )
    if most is None or total <= most:
        return _joined(files)
    which = f"the first {most}" if len(files) == 1 else f"{most}, drawn evenly from {len(files)} files,"
    logger.warning("Validating on %s of %d rows of %s; see data.val_size.", which, total, source)
    in_turn = (example for row in itertools.zip_longest(*files) for example in row if example is not None)
    return list(itertools.islice(in_turn, most))


def _without_held_out(train: Sets, data: DataConfig, split: Split) -> Sets:
    kept: Sets = {}
    for name, source in sources(data.train).items():
        left_out = []
        for example in train[name]:
            if split.may_train(split.key(example)):
                kept.setdefault(name, []).append(example)
            else:
                left_out.append(example)
        if left_out and (data.val is not None or name not in kept):
            logger.warning(
                "%d of the %d rows of %s are held out, and so left out of training. The first is %s.",
                len(left_out),
                len(train[name]),
                source,
                left_out[0].origin,
            )
    if not kept:
        raise RolloutError("Every prompt of data.train is held out. Add more rows, or lower data.val_size.")
    return kept


def all_rows(train: Sets, val_files: Mapping[str | None, Files]) -> list[Example]:
    return _joined([*train.values(), *map(_joined, val_files.values())])


def _joined(parts: Iterable[list[Example]]) -> list[Example]:
    return list(itertools.chain.from_iterable(parts))


def sources(setting: str | dict[str, str]) -> Mapping[Any, str]:
    return {None: setting} if isinstance(setting, str) else setting


def is_generated(source: str) -> bool:
    return source.startswith((REASONING_GYM, SEEDS))


def _seeds(source: str, reader: RowReader) -> list[Example]:
    count = source.removeprefix(SEEDS)
    if not (count.isdecimal() and int(count)):
        raise RolloutError(f"{source} must give the number of rows, as in {SEEDS}1000.")
    if not reader.has_reset:
        raise RolloutError(f"The rows of {source} have no prompt, so they need an environment with a reset.")
    return [Example("", None, f"seed {seed}", {"seed": seed}) for seed in range(int(count))]
