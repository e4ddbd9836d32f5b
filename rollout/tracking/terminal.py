"""Keeps users' and models' text from acting as terminal commands, and keys from being shown."""

import logging
import re
from typing import Any, TextIO

from rollout.secret_values import mask

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


def as_text(value: Any) -> str:
    """Chat messages become a paragraph each."""
    if isinstance(value, list):
        return "\n\n".join(f"{message['role']}: {message['content']}" for message in value)
    return str(value)


class MaskingStream:
    """For stdout and stderr, to which Ray also passes on what its actors print."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(mask(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))
