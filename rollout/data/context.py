"""What a row tells the model beside its prompt: system text, tools and template options."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollout.chat.conversations import RENDERING_OPTIONS, read_tools, unflattened
from rollout.errors import RolloutError

SYSTEM_KEYS = ("system", "system_prompt")
IMAGE_KEYS, OTHER_MEDIA_KEYS = ("images", "image"), ("video", "videos", "audio", "audios")
MEDIA_KEYS = (*IMAGE_KEYS, *OTHER_MEDIA_KEYS)
CONTEXT_KEYS = frozenset([*SYSTEM_KEYS, *MEDIA_KEYS, "tools", "chat_template_kwargs"])
_NAMES_MEDIA = re.compile(
    r"^(https?://|data:)|^[A-Za-z0-9+/=]{200,}$"
    r"|\.(png|jpe?g|gif|webp|bmp|tiff?|heic|svg|mp[34]|m4a|mov|avi|mkv|webm|wav|flac|ogg)$",
    re.IGNORECASE,
)
# How a data URL, a file in base64 and a file's own bytes begin, the last also as Python prints them.
_MEDIA_TEXT = re.compile(
    r"data:(image|audio|video)/[\w.+-]+[;,]|(iVBORw0KGg|/9j/[A-Za-z0-9+/]{20}|R0lGOD[dl]h|UklGR[A-Za-z0-9+/]{20})"
    r"|(\{'bytes': )?b['\"](\\x89PNG|\\xff\\xd8|GIF8|RIFF)"
)
_MEDIA_BYTES = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF|II\*\0|MM\0\*|OggS|fLaC|ID3[\2-\4]|\0...ftyp", re.S
)


@dataclass(frozen=True, slots=True)
class Context:
    system: str | None = None
    tools: Sequence[Mapping[str, Any]] = ()
    template_options: Mapping[str, Any] = field(default_factory=dict)


NO_CONTEXT = Context()


def read_context(columns: Mapping[str, Any]) -> Context:
    for key in OTHER_MEDIA_KEYS:
        if is_media(columns.get(key)):
            raise RolloutError(f"has {key}, and only text and images are supported. {_way_round(key)}")
    try:
        tools = read_tools(columns.get("tools"))
    except RolloutError as error:
        raise RolloutError(f"{error} {_way_round('tools')}") from None
    return Context(_system_text(columns), tools, _template_options(columns))


def refuse_media(name: str, value: Any) -> None:
    """For a column of any name, so only the data itself counts, and a file's name does not."""
    if _holds_media(value):
        raise RolloutError(
            f"has a picture, sound or video in {name!r}. Only a column named images or image is shown to the "
            f"model. {_way_round(repr(name))}"
        )


def _holds_media(value: Any) -> bool:
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            if value.keys() == {"bytes", "path"} and any(value.values()):  # as `datasets` stores media
                return True
            pending += value.values()
        elif isinstance(value, list):
            pending += value
        elif (isinstance(value, str) and _MEDIA_TEXT.match(value)) or (
            isinstance(value, bytes) and _MEDIA_BYTES.match(value)
        ):
            return True
    return False


def _way_round(key: str) -> str:
    return f"If that column is not meant for the model, set data.ignore_columns=[{key}]."


def is_media(value: Any) -> bool:
    """As against text in a column of that name, such as a caption or a container's image."""
    value = unflattened(value)
    if isinstance(value, list):
        return any(map(is_media, value))
    if isinstance(value, dict):
        return any(value.values())
    if isinstance(value, str):
        return bool(_NAMES_MEDIA.search(value.strip()))
    return isinstance(value, bytes) and bool(value)


def _system_text(columns: Mapping[str, Any]) -> str | None:
    texts = []
    for key in SYSTEM_KEYS:
        value = columns.get(key)
        if value is None or value != value:  # pandas leaves NaN in an empty cell
            continue
        if not isinstance(value, str):
            raise RolloutError(f"has {reprlib.repr(value)} as its {key}, not text. {_way_round(key)}")
        if value.strip() and value not in texts:
            texts.append(value)
    if len(texts) > 1:
        raise RolloutError(
            f"has one text as its system and another as its system_prompt. {_way_round('system')}"
        )
    return texts[0] if texts else None


def _template_options(columns: Mapping[str, Any]) -> Mapping[str, Any]:
    options = unflattened(columns.get("chat_template_kwargs")) or {}
    if not isinstance(options, dict):
        raise RolloutError(f"has chat_template_kwargs that are not a JSON object: {reprlib.repr(options)}.")
    if reserved := sorted(RENDERING_OPTIONS & options.keys()):
        raise RolloutError(f"sets {reserved[0]} in chat_template_kwargs, which a row may not.")
    return options
