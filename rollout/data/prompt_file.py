"""The rows that `rollout generate` samples from. They are read twice, and never held all at once."""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rollout.config import RowsConfig
from rollout.data.examples import Example
from rollout.data.prompts import Problem, PromptLimit
from rollout.data.sources import find_files
from rollout.data.splits import row_reader
from rollout.errors import RolloutError, prefixed_errors


@dataclass(frozen=True)
class Survey:
    rows: int
    longest_prompt: int
    """Of those that fit."""
    fingerprint: str


class PromptFile:
    def __init__(
        self, source: str, data: RowsConfig, encode: Callable[[Example], np.ndarray], output: Path
    ) -> None:
        self._source = source
        self._reader = row_reader(data)
        self._encode = encode
        # A glob or a folder can take in the output, once that has been begun.
        self._files = [path for path in find_files(source) if path.resolve() != output.resolve()]
        if not self._files:
            raise RolloutError(f"output={output} is the input. Choose another output.")

    def problems(self, first: int = 0) -> Iterator[Problem]:
        examples = itertools.chain.from_iterable(map(self._reader.read_file, self._files))
        for example in itertools.islice(examples, first, None):
            with prefixed_errors(f"{example.origin}: "):
                yield Problem(self._encode(example), example)

    def survey(self, limit: PromptLimit) -> Survey:
        """Checks every row."""
        digest = hashlib.sha256()
        rows = longest = overlong = 0
        first_overlong = None
        for problem in self.problems():
            rows += 1
            digest.update(
                json.dumps([problem.prompt_ids.tolist(), problem.example.row], default=str).encode()
            )
            if len(problem.prompt_ids) <= limit.tokens:
                longest = max(longest, len(problem.prompt_ids))
            else:
                overlong += 1
                first_overlong = first_overlong or problem
                digest.update(b"left out")
        if not rows:
            raise RolloutError(f"{self._source} has no rows.")
        if first_overlong:
            limit.refuse_or_warn(
                first_overlong.example.origin, len(first_overlong.prompt_ids), overlong, rows
            )
        return Survey(rows, longest, digest.hexdigest())
