"""A request's images. Only data URLs are read: the server fetches no URL and opens no file for a client."""

from collections.abc import Sequence
from typing import Any

from rollout.errors import RolloutError
from rollout.images.marks import IMAGES, images_in, require_few
from rollout.images.stored import StoredImage, read_data_url

MAX_REQUEST_PIXELS = 2**28  # a few kilobytes can hold millions


def content_of(parts: Sequence[Any], role: str, separator: str = "") -> str | list[dict[str, Any]]:
    """Text if it can be. Each part has a `text` or a `url`."""
    if all(hasattr(part, "text") for part in parts):
        return separator.join(part.text for part in parts)
    if role not in ("user", "tool"):
        raise RolloutError(f"A message with the role {role!r} cannot have an image.")
    return [
        {"type": "text", "text": part.text} if hasattr(part, "text") else {"type": "image", "url": part.url}
        for part in parts
    ]


def with_stored_images(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    require_few(len(images_in(messages)))
    pixels = 0

    def read(url: str) -> StoredImage:
        nonlocal pixels
        image = StoredImage.of_bytes(read_data_url(url))
        if (pixels := pixels + image.size[0] * image.size[1]) > MAX_REQUEST_PIXELS:
            raise RolloutError(f"A request's images may have {MAX_REQUEST_PIXELS:,} pixels in all.")
        return image

    return [each | {IMAGES: [*map(read, each[IMAGES])]} if IMAGES in each else each for each in messages]
