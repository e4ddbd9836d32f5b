"""Small copies of images, for saved samples and the report. A file of samples holds each one once."""

import base64
import io
import re
from collections.abc import Callable
from typing import Any

from rollout.images.marks import IMAGES, images_in
from rollout.images.stored import StoredImage

Row = dict[str, Any]
SIDE = 256
THUMBNAILS = "thumbnails"
CHATS = ("prompt", "messages")
_PREFIX = "data:image/jpeg;base64,"
_THUMBNAIL = re.compile(re.escape(_PREFIX) + "[A-Za-z0-9+/=]+")


def as_saved(rows: list[Row]) -> list[Row]:
    """Each image becomes its name. The first row that shows it gets its thumbnail, under that name."""
    seen: set[StoredImage] = set()
    saved = []
    for row in rows:
        new = [image for key in CHATS for image in images_in(row.get(key) or ()) if image not in seen]
        seen.update(new)
        own = {THUMBNAILS: {repr(image): _thumbnail_of(image) for image in new}} if new else {}
        saved.append(_with_images_replaced(row, repr) | own)
    return saved


def as_shown(rows: list[Row]) -> list[Row]:
    """With data URLs in place of the names. Nothing else is shown, as a file may hold any text there."""
    known = {name: each for row in rows for name, each in row.get(THUMBNAILS, {}).items()}
    safe = {name: each for name, each in known.items() if _THUMBNAIL.fullmatch(str(each))}
    return [_with_images_replaced(row, lambda name: safe.get(str(name), "")) for row in rows]


def _with_images_replaced(row: Row, replace: Callable[[Any], str]) -> Row:
    def replaced(message: Row) -> Row:
        return message | {IMAGES: [*map(replace, message[IMAGES])]} if IMAGES in message else message

    return row | {key: [*map(replaced, row[key])] for key in CHATS if isinstance(row.get(key), list)}


def _thumbnail_of(image: StoredImage) -> str:
    small, content = image.open(), io.BytesIO()
    small.thumbnail((SIDE, SIDE))
    small.save(content, "JPEG")
    return _PREFIX + base64.b64encode(content.getvalue()).decode()
