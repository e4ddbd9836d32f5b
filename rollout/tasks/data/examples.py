"""Finds the prompt and the answer in a row: veRL's, ms-swift's or TRL's shape, or plain columns."""

import ast
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rollout.errors import RolloutError
from rollout.tasks.data.cells import answer_text
from rollout.tasks.data.formats import read_rows
from rollout.tasks.data.sources import find_files

Messages = list[dict[str, Any]]
# The first that a row has is used.
PROMPT_KEYS = ("prompt", "messages", "question", "problem")
ANSWER_KEYS = ("reward_model.ground_truth", "answer", "solution", "ground_truth")
MEDIA_KEYS = ("image", "images", "videos", "audios")


@dataclass(frozen=True, slots=True)
class Example:
    prompt: str | Messages
    answer: str | None
    origin: str
    """Where it came from, for messages."""
    row: Mapping[str, Any] = field(default_factory=dict)
    ground_truth: Any = None
    """The answer as stored, where a veRL reward would expect something other than text."""


def read_examples(
    source: str, prompt_key: str | None = None, answer_key: str | None = None
) -> Iterator[Example]:
    prompt_keys = [_plain(prompt_key)] if prompt_key else PROMPT_KEYS
    answer_keys = [_plain(answer_key)] if answer_key else ANSWER_KEYS
    for path in find_files(source):
        is_empty = True
        for origin, row in read_rows(path, lambda name: _plain(name) in prompt_keys):
            is_empty = False
            try:
                yield _example(row, origin, prompt_keys, answer_keys, needs_answer=bool(answer_key))
            except RolloutError as error:
                raise RolloutError(f"{origin} {error}") from None
        if is_empty:
            raise RolloutError(f"{path} has no rows.")


def _example(
    row: Any, origin: str, prompt_keys: Sequence[str], answer_keys: Sequence[str], needs_answer: bool
) -> Example:
    if not isinstance(row, dict):
        raise RolloutError("is not a JSON object. Give one JSON object per line.")
    columns = {_plain(name): value for name, value in row.items()}
    if media := [key for key in MEDIA_KEYS if columns.get(key)]:
        raise RolloutError(f"has {media[0]}, and only text is supported.")
    prompt = _as_prompt(_first(columns, prompt_keys))
    if not prompt:
        raise RolloutError(
            f"needs text or chat messages under {_either(prompt_keys)}, or data.prompt_key. "
            f"Its keys are {list(row)}."
        )
    stored = _first(columns, answer_keys)
    answer = answer_text(stored)
    if (
        isinstance(prompt, list) and prompt[-1]["role"] == "assistant"
    ):  # a reference reply, which must not be shown
        *prompt, reply = prompt
        answer = answer_text(reply["content"]) if answer is None and not needs_answer else answer
        if not prompt:
            raise RolloutError("has no message before the assistant's.")
    if needs_answer and answer is None:
        raise RolloutError(f"has nothing under {_either(answer_keys)}. Its keys are {list(row)}.")
    keeps_type = isinstance(stored, dict | list) or "reward_model" in columns
    return Example(prompt, answer, origin, row, stored if keeps_type else None)


def _plain(name: str) -> str:
    return name.strip().casefold().replace(" ", "_")


def _either(keys: Sequence[str]) -> str:
    return " or ".join(map(repr, keys))


def _first(columns: Mapping[str, Any], keys: Sequence[str]) -> Any:
    """By the column's presence, not its value: an empty answer is no reason to read another column."""
    for key in keys:
        if key in columns:
            return columns[key]
        outer, _, inner = key.partition(".")
        if inner and isinstance(nested := unflattened(columns.get(outer)), dict):
            return _first({_plain(name): value for name, value in nested.items()}, [inner])
    return None


def unflattened(value: Any) -> Any:
    """A table saved as CSV holds lists and objects as JSON or Python text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def _as_prompt(value: Any) -> str | Messages | None:
    if isinstance(value, str):
        if not (value.lstrip().startswith(("[{", "[\n")) and "role" in value and "content" in value):
            return value if value.strip() else None
        value = unflattened(value)
        if isinstance(value, str):
            raise RolloutError("has a prompt that looks like chat messages, but is not valid JSON.")
    return [_as_message(each) for each in value] if isinstance(value, list) else None


def _as_message(message: Any) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise RolloutError(f"has a chat message without a role: {message!r}.")
    content = message.get("content")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise RolloutError("has a message with a part that is not text, and only text is supported.")
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str) and not message.get("tool_calls"):
        raise RolloutError(f"has a chat message without text: {message!r}.")
    # Parquet gives every message the fields of all, filled with nulls.
    return {name: value for name, value in message.items() if value is not None} | {"content": content or ""}
