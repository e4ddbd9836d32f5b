"""Keeps values that came from the environment out of everything that a job stores or shows."""

import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from typing import Any, TextIO
from urllib.parse import quote

KEY_WORDS = "key|token|secret|password|passwd|passphrase|credentials?|auth|authorization|bearer|cookie"
SHORTEST_MASKED_KEY = 6  # a shorter text turns up by chance
_ENDS_AS_A_KEY = re.compile(rf"({KEY_WORDS}|(?<![a-z])(pass|pat|pin))[_\d]*$", re.IGNORECASE)
_HAS_A_KEY_WORD = re.compile(rf"(?<![a-z])({KEY_WORDS})(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class HiddenOption:
    value: Any
    expression: str
    """What is stored and shown in its place, such as ${oc.env:TOKEN}."""
    is_key: bool
    """A key may be renewed. Any other value may change a result."""
    without_keys: Any
    """The value less any key inside it, as in a URL."""


HiddenOptions = Mapping[str, HiddenOption]
_options: list[tuple[str, HiddenOption]] = []
_variable_of: dict[str, str] = {}


def register(setting: str, value: Any, expression: str, variables: Mapping[str, str]) -> None:
    """Notes that an option got its value from these environment variables."""
    keys = {name for name, text in variables.items() if _is_key(name, text) or _is_key(setting, text)}
    without_keys = _replaced(value, {variables[name]: name for name in sorted(keys) if variables[name]})
    _options.append((setting, HiddenOption(value, expression, keys == variables.keys(), without_keys)))
    for name, text in variables.items():
        if name in keys and len(text) >= SHORTEST_MASKED_KEY:
            _variable_of[text] = name
        # oc.decode can make a mapping of one variable, and a message may quote a single item.
        parts = [] if isinstance(value, str) else [part for _, part in _nodes(value) if isinstance(part, str)]
        _variable_of.update(dict.fromkeys(filter(_could_be_a_key, [text, *parts]), name))


def hidden_options(settings: Mapping[str, Any]) -> HiddenOptions:
    """Those of a config that came from the environment, by their dotted names."""
    values = dict(_nodes(settings))
    return {name: option for name, option in _options if name in values and values[name] == option.value}


def hide(settings: Any, options: HiddenOptions, name: str = "") -> Any:
    """With each option's expression in place of its value. `name` is that of `settings` within a config."""
    return _replaced(_with_expressions(settings, options, name), _spellings(_keys_in_environment()))


def is_expression(value: Any) -> bool:
    return isinstance(value, str) and "oc.env:" in value


def value_at(settings: Mapping[str, Any], name: str) -> Any:
    return dict(_nodes(settings)).get(name)


def mask(content: Any) -> Any:
    """For texts that may quote a key, such as a reward's error or a tool's result, alone or in rows."""
    return _replaced(content, _spellings(_keys_in_environment() | _variable_of))


def registered_keys() -> dict[str, str]:
    """Each with its variable's name, for `masked_output` in another process."""
    return dict(_variable_of)


@contextmanager
def masked_output(keys: Mapping[str, str] | None = None) -> Iterator[None]:
    """Of stdout and stderr, to which Ray also passes on what its actors print."""
    _variable_of.update(keys or {})
    with redirect_stdout(_MaskingStream(sys.stdout)), redirect_stderr(_MaskingStream(sys.stderr)):
        yield


class _MaskingStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(mask(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _with_expressions(value: Any, options: HiddenOptions, name: str) -> Any:
    if name in options and not is_expression(value):
        return options[name].expression
    if isinstance(value, Mapping):
        return {key: _with_expressions(inner, options, _joined(name, key)) for key, inner in value.items()}
    if isinstance(value, list):
        return [_with_expressions(item, options, _joined(name, index)) for index, item in enumerate(value)]
    return value


def _is_key(name: str, text: str) -> bool:
    """TOKEN and API_KEY_PROD are. MAX_TOKENS and TOKEN_PENALTY=0.1 are not."""
    name = name.rpartition(".")[2]
    return bool(_ENDS_AS_A_KEY.search(name) or (_HAS_A_KEY_WORD.search(name) and _could_be_a_key(text)))


def _could_be_a_key(text: str) -> bool:
    """As against a number, a plain word or a path."""
    if re.fullmatch(r"[-+.\de]{,15}", text) or os.path.exists(text):
        return False
    return len(text) >= (8 if re.search(r"\d", text) else 20)


def _keys_in_environment() -> dict[str, str]:
    """A user's code may read these itself."""
    return {text: name for name, text in os.environ.items() if _is_key(name, text) and _could_be_a_key(text)}


def _spellings(variable_of: Mapping[str, str]) -> dict[str, str]:
    """The longest first, as one may contain another."""
    expressions = {
        spelling: f"${{oc.env:{name}}}"
        for text, name in variable_of.items()
        for spelling in (text, text.strip(), repr(text)[1:-1], json.dumps(text)[1:-1], _in_a_url(text))
        if len(spelling) >= SHORTEST_MASKED_KEY
    }
    return dict(sorted(expressions.items(), key=lambda pair: -len(pair[0])))


def _in_a_url(text: str) -> str:
    return quote(os.fsencode(text), safe="")


def _replaced(content: Any, expressions: Mapping[str, str]) -> Any:
    if isinstance(content, str):
        for spelling, expression in expressions.items():
            content = content.replace(spelling, expression)
    elif isinstance(content, Mapping):
        return {key: _replaced(inner, expressions) for key, inner in content.items()}
    elif isinstance(content, list | tuple):
        return [_replaced(item, expressions) for item in content]
    return content


def _nodes(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    yield name, value
    if isinstance(value, Mapping | list):
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _nodes(inner, _joined(name, key))


def _joined(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)
