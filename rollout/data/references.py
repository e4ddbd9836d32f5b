"""Finds the replies that supervised training learns from a row."""

from collections.abc import Mapping, Sequence
from typing import Any

from rollout.chat.conversations import Messages, as_chat, read_messages, unflattened, without_nulls
from rollout.data.cells import answer_text
from rollout.data.columns import REPLY_KEYS, Columns, plain_name

# A whole reply comes before an answer, which may be only its result.
REFERENCE_KEYS = ("completion", *REPLY_KEYS, "solution")
CHAT_KEYS = ("messages", "conversations", "conversation")


def chat_key(row: Mapping[str, Any], ignored: Sequence[str]) -> str | None:
    """A whole chat comes before a `prompt`, which beside it only repeats the first message."""
    filled = {plain_name(name) for name, value in row.items() if isinstance(value, list | str) and value}
    filled -= set(map(plain_name, ignored))
    return next((key for key in CHAT_KEYS if key in filled), None)


def read_reference(
    row: Mapping[str, Any], columns: Columns, stored_answer: Any, has_answer_key: bool, from_arrow: bool
) -> tuple[str | None, Messages]:
    """The column, unless it is the answer's, and the reply in it as messages."""
    key, stored = columns.first(row, [key for key in REFERENCE_KEYS if key in columns.name_of])
    if key is None or has_answer_key:
        key, stored = None, stored_answer
    if messages := _stored_messages(stored):
        return key, read_messages(without_nulls(messages) if from_arrow else messages)
    if key is None and not columns.answer_keys:
        return None, []
    # A completion's leading space matters where it follows the prompt directly.
    return key, [
        {"role": "assistant", "content": stored if type(stored) is str else answer_text(stored) or ""}
    ]


def whole_chat(prompt: str | Messages, reference: Messages, prompt_key: str | None) -> Messages:
    """As in TRL, the assistant's turns within a `prompt` are only context."""
    if prompt_key == "prompt" and reference and isinstance(prompt, list):
        prompt = [
            message | {"weight": 0} if message["role"] == "assistant" else message for message in prompt
        ]
    return [*as_chat(prompt, None), *reference]


def _stored_messages(stored: Any) -> list[Any]:
    # Only text that may be messages is parsed, since most replies are long and are not.
    if isinstance(stored, str) and "role" in stored and "assistant" in stored:
        stored = unflattened(stored)
    items = stored if isinstance(stored, list) else [stored]
    first = items[0] if items and isinstance(items[0], dict) else {}
    return items if first.get("role") == "assistant" or {"from", "value"} <= first.keys() else []
