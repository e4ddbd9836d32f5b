"""Keeps users' and models' text from acting as terminal commands."""

import json
import logging
import re
from typing import Any

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


def as_text(value: Any) -> str:
    """Chat messages become a paragraph each."""
    if isinstance(value, list):
        return "\n\n".join(f"{message['role']}: {message_text(message)}" for message in value)
    return str(value)


def as_json(value: Any) -> str:
    """Text stays as it is."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def message_text(message: dict[str, Any]) -> str:
    """With its reasoning and its calls of tools, where it holds those apart."""
    calls = [
        json.dumps(call.get("function", call), ensure_ascii=False) for call in message.get("tool_calls") or ()
    ]
    parts = [message.get("reasoning_content"), message.get("content"), *calls]
    return "\n".join(str(part) for part in parts if part)


class PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))
