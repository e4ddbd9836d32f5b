"""Reads calls such as [f(x=1), g(s="a")], in which each value is a literal. Nothing is run.

Python's own parser is given only single literals: it refuses a parameter named `from` and a tool named
`get-time`, and promises no linear time on hostile text.
"""

import ast
import math
import re
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from rollout.chat.calls import DECODER, BrokenCall, Calls, ToolCall, as_bare_call

Item = TypeVar("Item")
CONSTANTS = {"True": True, "False": False, "None": None, "true": True, "false": False, "null": None}

_SPACE = re.compile(r"(?>(?:\s++|#[^\n]*+)*)")
_NAME = re.compile(r"[^\W\d][\w.-]*+")
_NUMBER = re.compile(r"[-+]?+\.?+\d[\d_.]*+(?:[eE][-+]?+\d++)?")
_STRING = re.compile(r"""[rR]?+("{3}|'{3}|"|')(?>(?:\\.|(?!\1)[^\\])*)\1""", re.DOTALL)


def read_calls(text: str, start: int, until: str) -> tuple[Calls, int]:
    """The calls from `start` to the mark `until` or the text's end, and where they end. One may be JSON.

    Raises a ValueError that tells the model what is wrong.
    """
    reader = _Reader(text, start)
    calls: Calls = []
    try:
        while not (reader.takes(until) or reader.position == len(text)):
            calls += reader.items(reader.call, "]") if reader.takes("[") else [reader.call()]
            if not reader.takes(";"):
                reader.takes(",")
    except RecursionError:
        raise ValueError("the tool call is nested too deeply") from None
    if not calls:
        raise ValueError("the block has no tool call")
    return calls, reader.position


class _Reader:
    def __init__(self, text: str, position: int) -> None:
        self._text = text
        self.position = position

    def takes(self, mark: str) -> bool:
        self._match(_SPACE)
        is_next = self._text.startswith(mark, self.position)
        if is_next:
            self.position += len(mark)
        return is_next

    def items(self, read: Callable[[], Item], closer: str) -> list[Item]:
        items = []
        while not self.takes(closer):
            items.append(read())
            if not self.takes(","):
                self._require(closer)
                break
        return items

    def call(self) -> ToolCall:
        if self.takes("{"):
            return self._json_call(self.position - 1)
        name = self._match(_NAME)
        if not (name and self.takes("(")):
            raise self._error("name(parameter=value, ...)")
        if name == "print" and self._is_at_call():  # Gemma likes to wrap a call so
            call = self.call()
            self._require(")")
            return call
        pairs = self.items(self._argument, ")")
        if len(dict(pairs)) < len(pairs):
            raise ValueError("the tool call gives a parameter twice")
        return ToolCall(name, dict(pairs))

    def _json_call(self, start: int) -> ToolCall:
        try:
            written, self.position = DECODER.raw_decode(self._text, start)
            call = as_bare_call(written)
        except ValueError as error:
            raise ValueError(f"the tool call is not valid JSON ({error})") from None
        if isinstance(call, BrokenCall):
            raise ValueError(call.problem)
        return call

    def _is_at_call(self) -> bool:
        ahead = _Reader(self._text, self.position)
        ahead._match(_SPACE)
        return bool(ahead._match(_NAME)) and ahead.takes("(")

    def _argument(self) -> tuple[str, Any]:
        name = self._match(_NAME)
        if not (name and self.takes("=")):
            raise self._error("parameter=value")
        return name, self._value()

    def _value(self) -> Any:
        if self.takes("["):
            return self.items(self._value, "]")
        if self.takes("{"):
            return dict(self.items(self._entry, "}"))
        if self.takes("("):
            if self.takes(")"):
                return []
            first = self._value()
            if self.takes(","):
                return [first, *self.items(self._value, ")")]
            self._require(")")
            return first
        if literal := self._match(_STRING) or self._match(_NUMBER):
            return _literal(literal)
        if (name := self._match(_NAME)) not in CONSTANTS:
            raise self._error("a literal value")
        return CONSTANTS[name]

    def _entry(self) -> tuple[str, Any]:
        if not (key := self._match(_STRING)):
            raise self._error("a key in quotes")
        self._require(":")
        return _literal(key), self._value()

    def _match(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._text, self.position)
        if found is None:
            return ""
        self.position = found.end()
        return found[0]

    def _require(self, mark: str) -> None:
        if not self.takes(mark):
            raise self._error(repr(mark))

    def _error(self, expected: str) -> ValueError:
        following = self._text[self.position : self.position + 20]
        return ValueError(f"the tool call is not valid (expected {expected} near {following!r})")


def _literal(text: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes such as \d
            value = ast.literal_eval(text)
    except (SyntaxError, ValueError):
        raise ValueError(f"the tool call has a value that is not valid: {text[:100]!r}") from None
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"the tool call has a number that is too large: {text[:100]!r}")
    return value
