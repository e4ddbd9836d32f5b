"""Reads calls that a template writes between marks of its own, as GLM, DeepSeek, Gemma 4 and LFM do."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from rollout.chat.calls import (
    DECODER,
    BrokenCall,
    Calls,
    Schemas,
    ToolCall,
    not_json,
    take_marked_calls,
    typed_argument,
)
from rollout.chat.python_calls import read_calls

_NAME = r"(?P<name>[\w.-]++)"
_SPACE = re.compile(r"\s*+")
_GEMMA_STRING = r'<\|"\|>(?P<string>.*?)<\|"\|>'
_GEMMA_OBJECT = re.compile(rf"(?>(?:{_GEMMA_STRING}|[^<]++)*)", re.DOTALL)
_GEMMA_STRING_OR_KEY = re.compile(
    rf'{_GEMMA_STRING}|(?<=[{{,])\s*+(?P<key>[^{{}}\[\],:<"]++)(?=:)', re.DOTALL
)

Arguments = tuple[Any, int]
"""With the place where they end."""


def _tagged_arguments(pattern: str, text: str, position: int, name: str, tools: Schemas) -> Arguments:
    arguments, argument = {}, re.compile(rf"\s*+{pattern}", re.DOTALL)
    while found := argument.match(text, position):
        key, value, position = found["key"].strip(), found["value"], found.end()
        is_text = found.groupdict().get("string") == "true"
        arguments[key] = value if is_text else typed_argument(value, name, key, tools)
    return arguments, position


def _json_arguments(text: str, position: int, name: str, tools: Schemas) -> Arguments:
    return DECODER.raw_decode(text, position)


def _gemma_arguments(text: str, position: int, name: str, tools: Schemas) -> Arguments:
    """JSON, but for bare keys, and strings that stand unescaped between a mark."""

    def quoted(found: re.Match[str]) -> str:
        return json.dumps(found["key"].strip() if found["key"] else found["string"])

    end = _end_of(_GEMMA_OBJECT, text, position)
    return DECODER.decode(_GEMMA_STRING_OR_KEY.sub(quoted, text[position:end])), end


@dataclass(frozen=True)
class _Syntax:
    """A call is a head with the name, the arguments, and a tail."""

    head: str
    arguments: Callable[[str, int, str, Schemas], Arguments]
    tail: str = ""


_SYNTAXES = {
    "arg_key": _Syntax(
        _NAME,
        partial(
            _tagged_arguments, r"<arg_key>(?P<key>[^<]++)</arg_key>\s*+<arg_value>(?P<value>.*?)</arg_value>"
        ),
    ),
    "invoke": _Syntax(
        rf'<[^<>"]{{0,20}}invoke name="{_NAME}">',
        partial(
            _tagged_arguments,
            r'<(?P<tag>[^<>"]{0,20}parameter) name="(?P<key>[^"]++)"(?: string="(?P<string>\w++)")?>'
            r"(?P<value>.*?)</(?P=tag)>",
        ),
        r"</[^<>]{0,20}invoke>",
    ),
    "name_then_json": _Syntax(
        rf"<[^<>]++>(?:function<[^<>]++>)?{_NAME}(?:<[^<>]++>|\s*+```json)\s*+",
        _json_arguments,
        r"(?:```)?<[^<>]++>",
    ),
    "gemma": _Syntax(f"call:{_NAME}", _gemma_arguments),
}
SYNTAXES = [*_SYNTAXES, "python_or_json"]


@dataclass(frozen=True)
class CallForm:
    opener: str
    closer: str
    """Empty if the calls run to the end of the turn."""
    syntax: str
    example: str
    """A call as the template writes it."""

    def take_calls(self, text: str, tools: Schemas) -> tuple[str, Calls]:
        return take_marked_calls(text, self.opener, partial(self._read, tools=tools))

    def _read(self, text: str, start: int, tools: Schemas) -> tuple[Calls, int]:
        try:
            if self.syntax not in _SYNTAXES:
                return read_calls(text, start, until=self.closer or self.opener)
            return self._read_with(_SYNTAXES[self.syntax], text, start, tools)
        except (json.JSONDecodeError, RecursionError) as error:
            return [not_json(error)], start
        except ValueError as error:
            return [BrokenCall(str(error))], start

    def _read_with(self, syntax: _Syntax, text: str, start: int, tools: Schemas) -> tuple[Calls, int]:
        head, tail = re.compile(syntax.head), re.compile(rf"\s*+{syntax.tail}")
        calls: Calls = []
        position = _end_of(_SPACE, text, start)
        while named := head.match(text, position):
            arguments, position = syntax.arguments(text, named.end(), named["name"], tools)
            if not (isinstance(arguments, dict) and (ended := tail.match(text, position))):
                break
            calls.append(ToolCall(named["name"], arguments))
            position = _end_of(_SPACE, text, ended.end())
            if position == len(text):  # a stop string may have cut the closing mark
                return calls, position
            if self.closer and text.startswith(self.closer, position):
                return calls, position + len(self.closer)
            if not syntax.tail:  # then nothing would tell a second name from a stray word
                break
        raise ValueError(f"the tool call is not valid near {text[position : position + 20]!r}")


def _end_of(pattern: re.Pattern[str], text: str, position: int) -> int:
    found = pattern.match(text, position)
    return found.end() if found else position
