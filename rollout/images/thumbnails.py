"""Small copies of images, for saved samples and the report."""

import base64
import io
import re

from rollout.images.stored import StoredImage

SIDE = 256
_PREFIX = "data:image/jpeg;base64,"
_THUMBNAIL = re.compile(re.escape(_PREFIX) + "[A-Za-z0-9+/=]+")


def thumbnail_of(image: StoredImage) -> str:
    """As a data URL."""
    small, content = image.open(), io.BytesIO()
    small.thumbnail((SIDE, SIDE))
    small.save(content, "JPEG")
    return _PREFIX + base64.b64encode(content.getvalue()).decode()


def is_thumbnail(value: object) -> bool:
    return isinstance(value, str) and _THUMBNAIL.fullmatch(value) is not None
