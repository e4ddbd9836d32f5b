"""Keeps users' and models' text from acting as terminal commands."""

import logging
import re
from typing import Any

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


def as_text(value: Any) -> str:
    """Chat messages become a paragraph each."""
    if isinstance(value, list):
        return "\n\n".join(f"{message['role']}: {message['content']}" for message in value)
    return str(value)


class PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))
