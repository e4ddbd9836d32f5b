"""The keys of a config and their types, which decide how a typed value is read."""

import difflib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, get_type_hints

from rollout.config.foreign_keys import foreign_answer
from rollout.errors import RolloutError

KeyTypes = Mapping[str, Any]
TEMPLATE_OPTIONS = "data.chat_template_options"
BY_SOURCE = "reward_by_source"
# The keys under these are the user's to choose.
FREE_FORM = (
    TEMPLATE_OPTIONS,
    "model.image_options",
    "algorithm.options",
    "episodes.options",
    "reward_options",
    BY_SOURCE,
)
SET_KEYS = ("data.train", "data.val")
PROSE_KEYS = ("data.system_prompt", "sampling.stop")


def key_types(schema: type, prefix: str = "") -> KeyTypes:
    types: dict[str, Any] = {}
    hints = get_type_hints(schema)
    for name, kind in ((field.name, hints[field.name]) for field in fields(schema)):
        if isinstance(kind, type) and is_dataclass(kind):
            types |= key_types(kind, f"{prefix}{name}.")
        else:
            types[prefix + name] = list[str] if prefix + name == "reward" else kind
    return types


def is_text(kind: Any) -> bool:
    return kind in (str, str | None)


def is_text_list(kind: Any) -> bool:
    return kind in (list[str], list[str] | None)


def set_key_of(key: str, types: KeyTypes) -> str | None:
    """data.val, for itself and for data.val.NAME."""
    return next((name for name in SET_KEYS if name in types and f"{key}.".startswith(f"{name}.")), None)


def is_free_form(key: str) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in FREE_FORM)


def has_keys_under(section: str, keys: Iterable[str]) -> bool:
    return any(key.startswith(f"{section}.") for key in keys)


def is_known(key: str, value: Any, types: KeyTypes) -> bool:
    is_free = any(has_keys_under(section, [key]) for section in (*FREE_FORM, *SET_KEYS) if section in types)
    is_empty_section = value == {} and has_keys_under(key, types)
    return key in types or is_free or is_empty_section


def suggestion(key: str, known: Sequence[str]) -> str:
    """Empty if it is no other trainer's key, and no known one is close."""
    inside = [name for name in known if name.startswith(f"{key}.") or name.endswith(f".{key}")]
    if not inside and "algorithm.name" in known and (answer := foreign_answer(key)):
        return answer
    close = inside or difflib.get_close_matches(key, known, n=1)
    return f"Did you mean {'? Or '.join(close)}?" if close else ""


def refuse_unknown(hints: Mapping[str, str]) -> None:
    """Names them all at once. `hints` has one for each key, under the words that name it."""
    if len(hints) == 1:
        raise RolloutError("Unknown config key {}. {}".format(*next(iter(hints.items()))))
    keys_by_hint: dict[str, list[str]] = {}
    for key, hint in hints.items():
        keys_by_hint.setdefault(hint, []).append(key)
    if keys_by_hint:
        parts = [f"  {', '.join(keys)}\n      {hint}" for hint, keys in keys_by_hint.items()]
        raise RolloutError("\n".join([f"{len(hints)} config keys are unknown.", *parts]))


def flattened(settings: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value under its dotted key."""
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and value and key not in SET_KEYS and not is_free_form(key):
            yield from flattened(value, f"{key}.")
        else:
            yield key, value


def map_texts(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: map_texts(change, inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [map_texts(change, item) for item in value]
    return change(value) if isinstance(value, str) else value
