"""Reads a row's images, as veRL, TRL and ms-swift store them, into the messages that show them."""

import os
import re
from pathlib import Path
from typing import Any

from rollout.chat.conversations import Messages, as_chat, unflattened
from rollout.errors import RolloutError
from rollout.images.marks import IMAGE_MARK, IMAGES, filled, require_few, source_in
from rollout.images.stored import Spool, StoredImage, read_base64, read_data_url

TAG = "<image>"  # veRL's and ms-swift's
OWN_SIZES = ("min_pixels", "max_pixels", "resized_height", "resized_width")
_BASE64 = re.compile(r"[A-Za-z0-9+/=\s]{80,}")


class ImageReader:
    """No image stays in memory: a file is read again when it is needed, and bytes go to a spool."""

    def __init__(self) -> None:
        self._spool = Spool()

    def read_column(self, stored: Any, folder: Path) -> list[StoredImage]:
        stored = unflattened(stored)
        items = stored if isinstance(stored, list) else [stored]
        require_few(len(items))
        return [self._read(item, folder) for item in items]

    def with_images(self, prompt: str | Messages, listed: list[StoredImage], folder: Path) -> Messages:
        """The `listed` go where the messages have empty image parts, or else tags, or else first."""
        messages = as_chat(prompt, None)
        if listed and not any(None in message.get(IMAGES, ()) for message in messages):
            messages = _with_places(messages, len(listed))
        sources = [source for message in messages for source in message.get(IMAGES, ())]
        require_few(len(sources))
        images = (self._read(source, folder) for source in filled(sources, listed))
        return [
            message | {IMAGES: [next(images) for _ in message[IMAGES]]} if IMAGES in message else message
            for message in messages
        ]

    def _read(self, stored: Any, folder: Path) -> StoredImage:
        if isinstance(stored, dict):
            if own := [key for key in OWN_SIZES if stored.get(key) is not None]:
                raise RolloutError(f"Its {own[0]} is not read. Drop it, and set model.image_options.")
            stored = source_in(stored)
        if isinstance(stored, StoredImage):
            return stored
        if isinstance(stored, bytes):
            return self._spool.add(stored)
        if not isinstance(stored, str):
            raise RolloutError(f"An image is a file's bytes, a path or a data URL, not {stored!r:.80}.")
        if (text := stored.strip()).startswith(("data:", "http://", "https://")):
            return self._spool.add(read_data_url(text))
        if _BASE64.fullmatch(text):
            return self._spool.add(read_base64(text))
        path = Path(os.path.expanduser(text.removeprefix("file://")))
        # ms-swift's paths start from the working directory.
        is_elsewhere = os.path.exists(path) and not os.path.exists(folder / path)
        return StoredImage.of_file(path if is_elsewhere else folder / path)


def has_tags(prompt: str | Messages) -> bool:
    return any(TAG in message["content"] for message in as_chat(prompt, None))


def _with_places(messages: Messages, count: int) -> Messages:
    if any(IMAGES in message for message in messages):
        raise RolloutError("Some are in its messages, and others in a column. Keep them in one place.")
    if not has_tags(messages):
        first = next((place for place, each in enumerate(messages) if each["role"] == "user"), 0)
        opened = messages[first] | {"content": TAG * count + messages[first]["content"]}
        messages = [*messages[:first], opened, *messages[first + 1 :]]
    return [
        message | {"content": message["content"].replace(TAG, IMAGE_MARK), IMAGES: [None] * tags}
        if (tags := message["content"].count(TAG))
        else message
        for message in messages
    ]
