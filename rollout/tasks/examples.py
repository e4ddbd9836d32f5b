"""Reads a JSONL file of prompts and answers."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollout.errors import RolloutError

Messages = list[dict[str, Any]]
PROMPT_KEYS = ("prompt", "question")


@dataclass(frozen=True)
class Example:
    prompt: str | Messages
    answer: str
    origin: str
    """Where it came from, for messages."""


def read_examples(path: Path) -> list[Example]:
    try:
        raw = path.read_bytes()
        text = raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise RolloutError(f"Cannot read the data file {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise RolloutError(f"{path}, line {line} is not UTF-8 text. Save the file as UTF-8 JSONL.") from error
    # Not splitlines(), which also splits at separators that JSON allows inside a string.
    lines = enumerate(re.split(r"\r\n|\r|\n", text), start=1)
    examples = [_parse(line, f"{path}, line {number}") for number, line in lines if line.strip()]
    if not examples:
        raise RolloutError(f"{path} has no rows. Give one JSON object per line.")
    return examples


def _parse(line: str, origin: str) -> Example:
    try:
        # Numbers stay as written, so that none is rounded.
        row = json.loads(line, parse_float=str, parse_int=str)
    except json.JSONDecodeError as error:
        raise RolloutError(
            f"{origin} is not valid JSON ({error.msg} at column {error.colno}). "
            "Give one JSON object per line."
        ) from None
    if not isinstance(row, dict):
        raise RolloutError(f"{origin} is not a JSON object. Give one JSON object per line.")
    prompt: Any = next((row[key] for key in PROMPT_KEYS if key in row), None)
    if not (isinstance(prompt, str) and prompt.strip()) and not _is_messages(prompt):
        raise RolloutError(
            f"{origin} needs text or chat messages under 'prompt' or 'question'. Its keys are {list(row)}."
        )
    if not isinstance(row.get("answer"), str):
        raise RolloutError(f"{origin} needs text or a number under 'answer'. Its keys are {list(row)}.")
    return Example(prompt, row["answer"], origin)


def _is_messages(prompt: object) -> bool:
    return isinstance(prompt, list) and bool(prompt) and all(isinstance(each, dict) for each in prompt)
