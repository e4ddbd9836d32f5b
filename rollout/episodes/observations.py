"""Turns what a tool or an environment returns into the text, images or messages that the model reads."""

import dataclasses
import json
import math
import sys
from collections.abc import Iterable, Mapping, Set
from datetime import date, time
from decimal import Decimal
from enum import Enum
from numbers import Real
from typing import Any

from rollout.images.marks import IMAGE_MARK, IMAGES, is_image_part, source_in
from rollout.images.stored import StoredImage

Message = dict[str, Any]
Observation = str | list[Message]


def as_messages(value: Any) -> list[Message] | None:
    """None unless it is a chat message, or a list of them."""
    if not isinstance(value, list | tuple | Mapping):
        return None
    messages = []
    for given in [value] if isinstance(value, Mapping) else value:
        images: list[StoredImage] = []
        if not _is_message(item := _plain(_with_marks(given, images))):
            return None
        fields = {
            key: item[key] for key in ("role", "name", "tool_call_id") if isinstance(item.get(key), str)
        }
        messages.append(fields | _content(_text_of(item["content"]), images))
    return messages or None


def as_content(value: Any) -> Message:
    """A message's content, and its images if it has any."""
    images: list[StoredImage] = []
    return _content(as_observation(_with_marks(value, images)), images)


def _content(text: str, images: list[StoredImage]) -> Message:
    return {"content": text} | ({IMAGES: images} if images else {})


def _with_marks(value: Any, images: list[StoredImage]) -> Any:
    """With a mark in place of each image, which is added to `images`. Text that spells one stays text."""
    if isinstance(value, str):
        return value.replace(IMAGE_MARK, "<image>") if IMAGE_MARK in value else value
    if _is_image(value):
        images.append(StoredImage.of(source_in(value) if isinstance(value, Mapping) else value))
        return IMAGE_MARK
    if isinstance(value, Mapping):
        return {key: _with_marks(item, images) for key, item in value.items()}
    if not isinstance(value, list | tuple):
        return value
    items = [_with_marks(item, images) for item in value]
    texts = [item.get("text") if isinstance(item, dict) else item for item in items]
    is_parts = any(map(_is_image, value)) and all(isinstance(text, str) for text in texts)
    return "".join(map(str, texts)) if is_parts else items


def _is_image(value: Any) -> bool:
    """A path or a web address is only data, as from a search."""
    if is_image_part(value) and "type" in value:
        value = source_in(value)
        if isinstance(value, bytes) or (isinstance(value, str) and value.startswith("data:")):
            return True
    pillow = sys.modules.get("PIL.Image")  # without it, nothing can be one of its images
    return isinstance(value, StoredImage) or (pillow is not None and isinstance(value, pillow.Image))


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
