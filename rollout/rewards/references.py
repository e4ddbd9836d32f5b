"""What a row's answer accepts."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress

from rollout.data.examples import Example

Reference = str | Sequence[str]
"""An answer as text, or several of which any one is right."""

_QUOTED = re.compile(r"""'(?>(?:[^'\\]|\\.)*)'|"(?>(?:[^"\\]|\\.)*)\"""", re.DOTALL)
_LIST_OF_QUOTED = re.compile(rf"\[\s*+(?>(?:(?:{_QUOTED.pattern})[,\s]*+)+)\]", re.DOTALL)
# As Search-R1 stores them, in JSON or as pandas writes them into a CSV file.
_TARGETS = re.compile(
    rf"""\{{\s*+["']targets?["']:\s*+(?:array\()?(\[.*\]|{_QUOTED.pattern})(?:,\s*+dtype=\w++\))?\s*+\}}""",
    re.DOTALL,
)


def reference_of(example: Example) -> Reference:
    answer = example.answer or ""
    return (
        tuple(acceptable_answers(answer, is_list=True)) if isinstance(example.ground_truth, list) else answer
    )


def acceptable_answers(reference: Reference, is_list: bool = False) -> list[str]:
    """A list gives its items, and itself as written.

    Unless it `is_list` for certain, text such as [1, 2] is one answer: an interval, or a vector.
    """
    if not isinstance(reference, str):
        return list(reference)
    text = reference.strip()
    if targets := _TARGETS.fullmatch(text):
        text, is_list = targets[1] if targets[1].startswith("[") else f"[{targets[1]}]", True
    items = _items(text, is_list) if text.startswith("[") else []
    return [*(item for item in items if item.strip()), reference]


def _items(text: str, is_list: bool) -> list[str]:
    with suppress(ValueError, RecursionError):
        items = json.loads(text)
        if is_list or len(items) == 1 or any(isinstance(item, str) for item in items):
            # Read again, so that 1.10 keeps its spelling.
            written = json.loads(text, parse_float=str, parse_int=str)
            return [item for item in written if isinstance(item, str)]
    if _LIST_OF_QUOTED.fullmatch(text):  # as pandas writes a list or an array into a CSV file
        return [re.sub(r"""\\([\\'"])""", r"\1", quoted[1:-1]) for quoted in _QUOTED.findall(text)]
    return []
