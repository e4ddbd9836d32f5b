"""Reads a run's training and validation rows."""

import itertools
import json
import logging
import random

from rollout.config import DataConfig
from rollout.errors import RolloutError
from rollout.tasks import arithmetic
from rollout.tasks.data.examples import Example, RowReader
from rollout.tasks.data.sources import find_files

logger = logging.getLogger(__name__)


def row_reader(data: DataConfig, lenient: bool = False) -> RowReader:
    return RowReader(data.prompt_key, data.answer_key, tuple(data.ignore_columns), data.last_reply, lenient)


def read_splits(data: DataConfig, reader: RowReader) -> tuple[list[Example], list[Example]]:
    if data.train is None:
        raise RolloutError("This recipe needs a value for data.train: your training file.")
    examples = arithmetic.examples() if data.train == arithmetic.NAME else list(reader.read(data.train))
    if data.val is None:
        return _hold_out(examples, data)
    return examples, _first_of_each_file(data.val, data.val_size, reader)


def _first_of_each_file(source: str, most: int, reader: RowReader) -> list[Example]:
    files = [list(reader.read_file(path)) for path in find_files(source)]
    total = sum(map(len, files))
    if not total:
        raise RolloutError(f"{source} has no rows.")
    if total <= most:
        return list(itertools.chain.from_iterable(files))
    which = f"the first {most}" if len(files) == 1 else f"{most}, drawn evenly from {len(files)} files,"
    logger.warning("Validating on %s of %d rows; see data.val_size.", which, total)
    in_turn = (example for row in itertools.zip_longest(*files) for example in row if example is not None)
    return list(itertools.islice(in_turn, most))


def _hold_out(examples: list[Example], data: DataConfig) -> tuple[list[Example], list[Example]]:
    # By prompt, so that a repeated row cannot be on both sides; and the same for every seed.
    by_prompt = {_key(example): example for example in examples}
    if len(by_prompt) < 2:
        raise RolloutError(
            f"{data.train} has one prompt, so none can be held out. Add more, or set data.val."
        )
    held_out = random.Random(0).sample(list(by_prompt), min(data.val_size, max(1, len(by_prompt) // 4)))
    val = [by_prompt.pop(key) for key in held_out]
    return [example for example in examples if _key(example) in by_prompt], val


def _key(example: Example) -> str:
    return example.prompt if isinstance(example.prompt, str) else json.dumps(example.prompt, default=str)
