"""Images in chat messages. A message's content stays text, with a mark for each of its own `IMAGES`."""

from collections.abc import Mapping, Sequence
from typing import Any

from rollout.errors import RolloutError

IMAGE_MARK = "\u27e8image\u27e9"  # not "<image>", which is a tag of SVG, and a token of some models
IMAGES = "images"
IMAGE_TYPES = ("image", "image_url", "input_image")
SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path")
MAX_IMAGES = 256  # in one prompt


def is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type", "image" in part and "image") in IMAGE_TYPES


def split_content(content: Any) -> tuple[Any, list[Any]]:
    """A list of text and image parts becomes marked text. Anything else stays as it is.

    Each image is returned as it was given, or as None where its part holds nothing.
    """
    if not isinstance(content, list) or not all(is_image_part(part) or _is_text(part) for part in content):
        return content, []
    text = "".join(IMAGE_MARK if is_image_part(part) else part["text"] for part in content)
    return text, [source_in(part) for part in content if is_image_part(part)]


def split_messages(messages: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """`split_content` over a chat."""
    marked: list[Any] = []
    sources: list[Any] = []
    for message in messages:
        if isinstance(message, Mapping) and isinstance(message.get("content"), list):
            content, own = split_content(message["content"])
            message, sources = {**message, "content": content}, sources + own
        marked.append(message)
    return marked, sources


def images_in(messages: str | Sequence[Mapping[str, Any]]) -> tuple[Any, ...]:
    if isinstance(messages, str):
        return ()
    return tuple(image for message in messages for image in message.get(IMAGES, ()))


def filled(sources: Sequence[Any], listed: Sequence[Any]) -> list[Any]:
    """The images of a list take the places of the parts that hold nothing."""
    gaps = sum(source is None for source in sources)
    if gaps != len(listed):
        raise RolloutError(f"The prompt has places for {gaps} images, and {len(listed)} are given.")
    remaining = iter(listed)
    return [next(remaining) if source is None else source for source in sources]


def require_few(count: int) -> None:
    if count > MAX_IMAGES:
        raise RolloutError(f"A prompt may have at most {MAX_IMAGES} images, and this one has {count}.")


def as_parts(content: str) -> list[dict[str, str]]:
    """The form that the chat template of a model with vision takes."""
    parts: list[dict[str, str]] = []
    for number, text in enumerate(content.split(IMAGE_MARK)):
        parts += [{"type": "image"}] * (number > 0) + [{"type": "text", "text": text}] * bool(text)
    return parts or [{"type": "text", "text": ""}]


def _is_text(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def source_in(part: Mapping[str, Any]) -> Any:
    """As transformers, `datasets`, Qwen, OpenAI and Anthropic spell it."""
    source = part["source"] if isinstance(part.get("source"), Mapping) else part
    if encoded := source.get("base64") or source.get("data"):
        return f"data:;base64,{encoded}"
    given = next((source[key] for key in SOURCE_KEYS if source.get(key) is not None), None)
    return source_in(given) if isinstance(given, Mapping) else given
