"""Reads a KEY=VALUE word. Hydra's syntax holds, but text needs no quotes beyond the shell's."""

import json
import logging
import os
import re
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from rollout.cli.escapes import LATEX_COMMAND
from rollout.config.keys import (
    BY_SOURCE,
    PROSE_KEYS,
    TEMPLATE_OPTIONS,
    KeyTypes,
    flattened,
    is_text,
    is_text_list,
    map_texts,
    set_key_of,
)
from rollout.errors import RolloutError

logger = logging.getLogger(__name__)
_KEY_AND_VALUE = re.compile(rf"\+{{0,2}}({BY_SOURCE}\.[^=]+|[\w$-]+(?:\.[\w$-]+)*)=(.*)", re.DOTALL)
_LIST_ITEM = re.compile(
    r"""[ \t]*+("(?>(?:\\.|[^"\\])*)"|'(?>(?:\\.|[^'\\])*)'|(?>(?:\\.|\$\{[^${}]*\}|[^,])+))"""
    r"[ \t]*(?:,(?!\Z)|\Z)",
    re.DOTALL,
)
_SET_NAME = re.compile(r"""\s*(["']?)([^:=,]*?)\1\s*[:=]""")
_STARTS_WITH_GLOB = re.compile(r"""\[[^][,"']+\].""")  # as [ab]*.[cC][sS][vV] does
_PADDING = re.compile(r"(?<![\\: \t])[ \t]+$")  # as in Hydra, [Human: ] keeps its space
_UNCLOSED_QUOTE = re.compile("\"[^\"]+|'[^']+")
_ESCAPE = re.compile(r"(?:\\u[0-9a-fA-F]{4})+|\\[\\nrt]")
_UNREADABLE = object()


def parse_override(word: str, types: KeyTypes) -> dict[str, Any]:
    """Each value under its dotted key."""
    if not (found := _KEY_AND_VALUE.fullmatch(word)):
        raise RolloutError(
            f"Cannot read {word!r} as KEY=VALUE. Put no spaces around the =, and quotes around a value "
            "that has spaces."
        )
    key, text = found[1], found[2].lstrip(" \t")
    if is_text_list(types.get(key)):
        return {key: _text_list(key, text)}
    if set_key_of(key, types) and (sets := _sets(key, text.rstrip())) is not None:
        return {key: sets}
    if is_text(types.get(key)) or set_key_of(key, types):
        return {key: None if _hydra_value(text) is None else _text(key, text)}
    settings = dict(flattened({key: _other_value(key, text)}))
    for inner_key in settings.keys() & PROSE_KEYS:  # as in sampling={stop:[...]}
        settings[inner_key] = map_texts(_with_line_breaks, settings[inner_key])
    return settings


def _sets(key: str, text: str) -> Any:
    """None for a single path, which may have brackets, braces and commas of its own."""
    if text[:1] + text[-1:] not in ("[]", "{}") or _STARTS_WITH_GLOB.match(text) or os.path.exists(text):
        return None
    if text.startswith("["):
        return _text_list(key, text)
    inside, position, sets = text[1:-1].strip(), 0, {}
    while position < len(inside):
        name = _SET_NAME.match(inside, position)
        path = _LIST_ITEM.match(inside, name.end()) if name else None
        if not (name and path) or _UNCLOSED_QUOTE.fullmatch(path[1]):
            raise RolloutError(
                f"Cannot read {text!r} as named sets for {key}. Give each a name and one path, with quotes "
                f"""around a path that has a comma, as in '{key}={{aime: a.jsonl, math: "b,c.csv"}}'."""
            )
        if name[2] in sets:
            raise RolloutError(f"{key} has two sets named {name[2]!r}. Rename one.")
        sets[name[2]] = None if path[1].strip() == "null" else _text(key, path[1].strip())
        position = path.end()
    return sets


def _other_value(key: str, text: str) -> Any:
    if key.startswith(TEMPLATE_OPTIONS) and text.lower() in ("no", "off"):
        logger.warning(
            "%s is the text %r, which is true to a template. To turn it off, write false.", key, text
        )
    if (value := _hydra_value(text)) is not _UNREADABLE:
        return value
    if not text.startswith(("[", "{")):
        return text
    try:
        return json.loads(text)  # Hydra refuses quotes around an object's keys
    except (ValueError, RecursionError):
        raise RolloutError(
            f"Cannot read the value of {key}, {text}. Close its brackets, and quote the text inside them, "
            """as in "key={name: 'a, b'}"."""
        ) from None


def _hydra_value(text: str) -> Any:
    try:
        override = OverridesParser.create().parse_override(f"key={text}")
    except (HydraException, RecursionError):
        return _UNREADABLE
    return _UNREADABLE if override.is_sweep_override() else override.value()


def _text(key: str, typed: str) -> str:
    """As typed, unless Hydra reads it as text too. So 1.10 is not 1.1, nor [INST] a list."""
    value = _hydra_value(typed)
    text = value if isinstance(value, str) else typed
    is_quoted = text != typed and typed.startswith(("'", '"'))
    lost_backslashes = not is_quoted and text.count("\\") < typed.count("\\")
    if lost_backslashes and key in (*PROSE_KEYS, "scoring.format_pattern"):
        logger.warning("%s is read as %s. To keep its backslashes, write \"%s='...'\".", key, text, key)
    if key not in PROSE_KEYS or (lost_backslashes and "\\\\" in typed):  # \\n has become \n, and stays so
        return text
    text = _with_line_breaks(text)
    return text.replace("\\\\", "\\") if is_quoted and key == "sampling.stop" else text  # as in JSON


def _with_line_breaks(text: str) -> str:
    return _ESCAPE.sub(_unescaped, text)


def _unescaped(escape: re.Match[str]) -> str:
    if escape[0] == "\\\\" or LATEX_COMMAND.match(escape.string, escape.start()):
        return escape[0]
    return json.loads(f'"{escape[0]}"')


def _text_list(key: str, text: str) -> list[str] | str | None:
    """The shell takes the quotes out of ["</answer>"], so an item ends only at a comma."""
    text = text.rstrip(" \t")
    if text.lower() == "null":
        return None
    is_bracketed = text.startswith("[")
    inside = text[1:-1].lstrip(" \t") if is_bracketed else text
    items, position = [], 0
    while (found := _LIST_ITEM.match(inside, position)) and not _UNCLOSED_QUOTE.fullmatch(found[1]):
        items.append(_text(key, _PADDING.sub("", found[1])))
        position = found.end()
    if position < len(inside) or not (text.endswith("]") if is_bracketed else len(items) == 1):
        raise RolloutError(
            f"Cannot read {text!r} as a list for {key}. Write it in brackets, with quotes around an item "
            f"""that has a comma, as in '{key}=[a,"b,c"]'."""
        )
    return items if is_bracketed else items[0]
