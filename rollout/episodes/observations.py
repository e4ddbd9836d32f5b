"""Turns what a tool or an environment returns into the text or messages that the model reads."""

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping, Set
from datetime import date, time
from decimal import Decimal
from enum import Enum
from numbers import Real
from typing import Any

Observation = str | list[dict[str, str]]


def as_messages(value: Any) -> list[dict[str, str]] | None:
    """None unless it is a chat message, or a list of them."""
    plain = _plain(value) if isinstance(value, list | tuple | Mapping) else None
    items: list[Any] = plain if isinstance(plain, list) else [plain]
    if not (items and all(_is_message(item) for item in items)):
        return None
    return [
        {key: item[key] for key in ("role", "name", "tool_call_id") if isinstance(item.get(key), str)}
        | {"content": _text_of(item["content"])}
        for item in items
    ]


def _is_message(item: Any) -> bool:
    """A game's state may have a "role" too."""
    roles = ("system", "user", "assistant", "tool")
    return isinstance(item, dict) and item.get("role") in roles and "content" in item


def _text_of(content: Any) -> str:
    parts = content if isinstance(content, list) else []
    if parts and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        return "".join(part["text"] for part in parts)
    return as_observation("" if content is None else content)


def as_observation(value: Any) -> str:
    """Text stays as it is, and anything else becomes plain JSON."""
    plain = _plain(value)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return _plain(value.value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="replace")
    if isinstance(value, Mapping):
        return {as_observation(key): _plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    for method in ("model_dump", "to_dict"):  # pydantic, pandas
        if hasattr(value, method):
            return _plain(getattr(value, method)())
    if hasattr(value, "dtype") and hasattr(value, "tolist"):  # numpy, torch
        return _plain_array(value)
    if isinstance(value, Real | Decimal):
        return float(value) if math.isfinite(value) else None  # JSON has no NaN
    if isinstance(value, Set):
        return sorted(
            map(_plain, value), key=lambda item: (0, item) if isinstance(item, Real) else (1, str(item))
        )
    return [_plain(item) for item in value] if isinstance(value, Iterable) else str(value)


def _plain_array(value: Any) -> Any:
    if value.ndim:
        return [_plain(item) for item in value]
    kind = getattr(value.dtype, "kind", None)
    if kind in ("M", "m"):  # as Python values, times in nanoseconds become integers
        return str(value)
    return _plain(float(str(value)) if kind == "f" else value.tolist())  # a float32's 0.1 stays 0.1
