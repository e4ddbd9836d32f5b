"""Turns the overrides of a sweep into those of each run, by Hydra's sweep grammar."""

import hashlib
import itertools
import math
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob
from hydra.errors import HydraException

from rollout.cli.config_tree import ConfigTree
from rollout.errors import RolloutError, prefixed_errors

MAX_RUNS = 1000
MAX_NAME_LENGTH = 100
_FUNCTION = re.compile(r"(choice|range|glob|sort|shuffle|tag|interval|int|float|str|bool)\((.*)\)", re.DOTALL)
# An escape, a quoted value or a single character. A quote inside a word, as in don't, is no quote.
_PIECE = re.compile(r"""\\.|(?<![^\s,:\[{(])(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|.""", re.DOTALL)


@dataclass(frozen=True)
class Combination:
    overrides: list[str]
    swept: list[str]
    """Those that differ from run to run."""

    @property
    def label(self) -> str:
        return " ".join(self.swept) or self.folder_name

    def named_in_errors(self) -> AbstractContextManager[None]:
        return prefixed_errors(f"No run was started. With {self.label}: ")

    @property
    def folder_name(self) -> str:
        """From the values and not their position, so that a sweep can be resumed with more of them."""
        name = "+".join(sorted(word.lstrip("+") for word in self.swept)) or "run"
        plain = re.sub(r"[^\w.=+-]+", "_", name, flags=re.ASCII)[:MAX_NAME_LENGTH]
        return name if plain == name else f"{plain}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}"


def combinations(words: list[str], tree: ConfigTree) -> list[Combination]:
    """The last override varies fastest."""
    keys = [word.partition("=")[0].lstrip("+") for word in words]
    sweeps = [_sweep_of(word, tree) for word in words]
    for word, key, sweep in zip(words, keys, sweeps, strict=True):
        if sweep is None:
            continue
        if keys.count(key) > 1:
            raise RolloutError(f"{key} is swept, and given again. List all its values in one override.")
        if not sweep or len(set(sweep)) < len(sweep):
            raise RolloutError(f"{word} must give one or more values, each once.")
    if math.prod(len(sweep) for sweep in sweeps if sweep) > MAX_RUNS:
        raise RolloutError(f"A sweep may have at most {MAX_RUNS} runs. Give fewer values.")
    choices = [sweep or [word] for word, sweep in zip(words, sweeps, strict=True)]
    return [
        Combination(list(overrides), list(itertools.compress(overrides, sweeps)))
        for overrides in itertools.product(*choices)
    ]


@contextmanager
def suggesting_multirun(words: list[str]) -> Iterator[None]:
    """For the command of a single run."""
    try:
        yield
    except RolloutError as error:
        values = [word.partition("=")[2] for word in words]
        if any(
            text in str(error) and (len(_split(text)) > 1 or _FUNCTION.fullmatch(text)) for text in values
        ):
            error.add_note("For a run with each of several values, add -m.")
        raise


def _sweep_of(word: str, tree: ConfigTree) -> list[str] | None:
    """An override for each value, or None if it is no sweep."""
    key, _, text = word.partition("=")
    values = _split(text)
    if len(values) == 1:
        function = _FUNCTION.fullmatch(values[0])
        if not function:
            return None
        values = _split(function[2]) if function[1] == "choice" else _evaluated(key, values[0], tree)
    if "" in values:
        raise RolloutError(f"{word} has an empty value. If its comma is text, put quotes around the value.")
    return [f"{key}={value}" for value in values]


def _split(text: str) -> list[str]:
    """At the commas outside brackets and quotes. Hydra's parser would make 1.1 of 1.10, and refuse é."""
    values, depth = [""], 0
    for piece in _PIECE.findall(text):
        depth += (piece in ("[", "{", "(")) - (piece in ("]", "}", ")"))
        if piece == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += piece
    return [value.strip() for value in values]


def _evaluated(key: str, call: str, tree: ConfigTree) -> list[str]:
    try:
        override = OverridesParser.create().parse_override(f"key={call}")
    except HydraException as error:
        raise RolloutError(f"Cannot read the sweep {key}={call}: {' '.join(str(error).split())}") from None
    if not override.is_sweep_override():
        return [call]
    if not override.is_discrete_sweep():
        raise RolloutError(f"{key}={call} has no list of values. Use range(), or values with commas between.")
    if isinstance(pattern := override.value(), Glob):
        return pattern.filter(tree.options(key.lstrip("+").partition("@")[0]))
    return list(itertools.islice(override.sweep_string_iterator(), MAX_RUNS + 1))
