"""`StoredImage`: an image that is known by its pixels, and decoded only when they are needed."""

import base64
import binascii
import hashlib
import io
import os
import tempfile
import threading
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from rollout.errors import RolloutError

if TYPE_CHECKING:
    from PIL.Image import Image

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM")  # some others would start other programs
MAX_PIXELS = 2**26
MAX_FILE_BYTES = 2**28
Read = Callable[[], bytes]


@dataclass(frozen=True, repr=False)
class StoredImage:
    """Images are equal if their upright RGB pixels are. A pickle holds the file's bytes."""

    digest: str
    size: tuple[int, int]
    """The width and the height."""
    read: Read = field(compare=False)

    @classmethod
    def of(cls, given: Any) -> "StoredImage":
        """From a PIL image, a file's bytes, a path or a data URL."""
        from PIL.Image import Image

        if isinstance(given, StoredImage):
            return given
        if isinstance(given, Image):
            pixels, raw = _upright_rgb(given), io.BytesIO()
            pixels.save(raw, "PPM")
            return cls(_digest_of(pixels), pixels.size, partial(bytes, raw.getvalue()))
        if isinstance(given, bytes):
            return cls.of_bytes(given)
        if isinstance(given, str) and given.startswith(("data:", "http://", "https://")):
            return cls.of_bytes(read_data_url(given))
        if isinstance(given, str | os.PathLike):
            return cls.of_file(Path(given))
        raise RolloutError(
            f"An image is a PIL image, a file's bytes, a path or a data URL, not a {type(given).__name__}."
        )

    @classmethod
    def of_bytes(cls, content: bytes, read: Read | None = None) -> Self:
        """With `read`, the bytes are not held. All of the image is decoded, since only that finds damage."""
        pixels = _decode(content)
        return cls(_digest_of(pixels), pixels.size, read or partial(bytes, content))

    @classmethod
    def of_file(cls, path: Path) -> Self:
        content = _read_file(path)
        try:
            return cls.of_bytes(content, partial(_read_unchanged, path.absolute(), zlib.crc32(content)))
        except RolloutError as error:
            raise RolloutError(f"{path}: {error}") from None

    def open(self) -> "Image":
        """As the model gets it: upright, and in RGB."""
        return _decode(self.read())

    def __repr__(self) -> str:
        return f"<{self.size[0]}x{self.size[1]} image {self.digest[:32]}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.digest, self.size, partial(bytes, self.read()))


class Spool:
    """Holds images in a temporary file without a name, so that a data set need not fit in memory."""

    def __init__(self) -> None:
        self._file: Any = None
        self._lock = threading.Lock()

    def add(self, content: bytes) -> StoredImage:
        with self._lock:
            try:
                self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 (its images keep it open)
                offset = self._file.tell()
                self._file.write(content)
                self._file.flush()
            except OSError as error:
                raise RolloutError(
                    f"The image cannot be kept in {tempfile.gettempdir()}: {error.strerror}. "
                    "Set TMPDIR to a folder with room for the data's images."
                ) from None
        return StoredImage.of_bytes(content, partial(self._read, len(content), offset))

    def _read(self, length: int, offset: int) -> bytes:
        return os.pread(self._file.fileno(), length, offset)


def read_data_url(url: str) -> bytes:
    header, _, data = url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise RolloutError(
            f"Images are never fetched, and {url[:80]!r} is no data URL. Give data:image/png;base64,..."
        )
    return read_base64(data)


def read_base64(data: str) -> bytes:
    try:
        return base64.b64decode(data)
    except (binascii.Error, ValueError) as error:
        raise RolloutError(f"The image is not valid base64: {error}.") from None


def _read_file(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_FILE_BYTES or not path.is_file():
            raise RolloutError(f"The image {path} is not a file of up to {MAX_FILE_BYTES >> 20} MiB.")
        return path.read_bytes()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise RolloutError(f"Cannot read the image {str(path)[:300]}: {reason}.") from None


def _read_unchanged(path: Path, checksum: int) -> bytes:
    content = _read_file(path)
    if zlib.crc32(content) != checksum:
        raise RolloutError(f"The image {path} has changed since it was first read. Restore it.")
    return content


def _decode(content: bytes) -> "Image":
    from PIL import Image, UnidentifiedImageError

    try:
        return _upright_rgb(Image.open(io.BytesIO(content), formats=FORMATS))
    except UnidentifiedImageError:
        raise RolloutError(f"The image is none of {', '.join(FORMATS)}. Save it as one.") from None
    except Image.DecompressionBombError:
        raise _too_large() from None
    except RolloutError:
        raise
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise RolloutError(f"The image is damaged: {error}.") from None


def _upright_rgb(image: "Image") -> "Image":
    """As transformers has it: turned by its EXIF tag, and on white where it is transparent."""
    from PIL import Image, ImageOps

    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise _too_large() if image.width and image.height else RolloutError("The image has no pixels.")
    image = ImageOps.exif_transpose(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _too_large() -> RolloutError:
    return RolloutError(f"The image has more than {MAX_PIXELS:,} pixels. Scale it down.")


def _digest_of(pixels: "Image") -> str:
    digest = hashlib.sha256(repr(pixels.size).encode())
    digest.update(pixels.tobytes())
    return digest.hexdigest()
