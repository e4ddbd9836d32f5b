"""Reads the tool calls in a reply: Hermes's JSON, Qwen's tags, or Llama 3's bare JSON."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

CALL, END_CALL = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"
UNKNOWN_NAME = "unknown"
Schemas = Sequence[Mapping[str, Any]]
MOST_BROKEN_CALLS = 32  # each may cost a pass over the rest of the text

_CALL_KEYS = ("name", "arguments", "parameters", "type", "id", "function")
JSON_TYPES: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
}
_CALL_TAG = re.compile(f"{CALL}|{END_CALL}")
# Each skips what may hold a tag's spelling as data: a JSON string, or a parameter's value.
_JSON_BODY = re.compile(r'\s*+\{(?>(?:[^"<]++|"(?>(?:[^"\\]++|\\.)*)")*)', re.DOTALL)
_TAGGED_BODY = re.compile(
    r"\s*+<function=[^>\n]++>(?>(?:\s*+<parameter=(?>(?:(?!</?parameter[=>]).)*)</parameter>)*)", re.DOTALL
)
_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_FIRST_KEY = re.compile(r'\s*+\{\s*+(?:"(\w*+)("|\Z)|\Z)')
_BETWEEN_CALLS = re.compile(r"[\s;,]*")
_PLAIN_NAME = re.compile(r"[\w.-]{1,100}")


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = field(default="", compare=False)
    """If the model wrote one."""


@dataclass(frozen=True)
class BrokenCall:
    problem: str
    name: str = field(default="", compare=False)
    id: str = field(default="", compare=False)
    """Both as far as they could be read."""


Calls = list[ToolCall | BrokenCall]


def take_calls(text: str, tools: Schemas) -> tuple[str, Calls]:
    """The text without its sound calls, and all the calls. Without `tools`, any name may be a tool's."""
    names = {tool["function"]["name"] for tool in tools}
    if may_be_bare_call(text):
        # With no tag to say that it is a call, any doubt makes it a reply in JSON.
        bare = _read_bare(text)
        if all(isinstance(call, ToolCall) and (call.name in names or not tools) for call in bare):
            return "", bare
    before, python_tag, after = text.partition(PYTHON_TAG)
    if python_tag and CALL not in before:
        bare = _read_bare(after)
        return (before if isinstance(bare[0], ToolCall) else text), bare
    return take_marked_calls(text, CALL, partial(_tagged_call, tools=tools))


def take_marked_calls(
    text: str, mark: str, read: Callable[[str, int], tuple[Calls, int]]
) -> tuple[str, Calls]:
    """`read(text, start)` gives the sound calls after a mark, or one broken call, and where they end."""
    pieces: list[str] = []
    calls: Calls = []
    position = broken = 0
    while broken < MOST_BROKEN_CALLS and (start := text.find(mark, position)) >= 0:
        found, end = read(text, start + len(mark))
        is_broken = isinstance(found[0], BrokenCall)
        pieces.append(text[position : end if is_broken else start])
        calls += found
        broken += is_broken
        position = end
    return "".join(pieces) + text[position:], calls


def may_be_bare_call(text: str) -> bool:
    """Once false of a text that is not blank, it is false of all that begin so."""
    opening = _FIRST_KEY.match(text)
    if opening is None:
        return False
    key, is_complete = opening[1] or "", bool(opening[2])
    return key in _CALL_KEYS if is_complete else any(known.startswith(key) for known in _CALL_KEYS)


def printable_name(call: ToolCall | BrokenCall) -> str:
    """For a template to write. The model chose the name, which could spell a turn mark."""
    return call.name if _PLAIN_NAME.fullmatch(call.name) else UNKNOWN_NAME


def _tagged_call(text: str, start: int, tools: Schemas) -> tuple[Calls, int]:
    inside, end = _block(text, start)
    return [_read_block(inside.strip(), tools)], end


def _block(text: str, start: int) -> tuple[str, int]:
    """What a call's tags enclose, and where it ends. A stop string may have cut the closing tag."""
    body = _JSON_BODY.match(text, start) or _TAGGED_BODY.match(text, start)
    tag = _CALL_TAG.search(text, body.end() if body else start)
    if body and text[body.end() : tag.start() if tag else None].strip() not in ("", "</function>"):
        tag = _CALL_TAG.search(text, start)  # its quotes do not pair, and must not swallow the next call
    if tag is None:
        return text[start:], len(text)
    return text[start : tag.start()], tag.end() if tag[0] == END_CALL else tag.start()


def _read_block(text: str, tools: Schemas) -> ToolCall | BrokenCall:
    if tagged := _FUNCTION.fullmatch(text):
        return _read_tags(tagged[1], tagged[2], tools)
    try:
        return as_call(DECODER.decode(text))
    except (ValueError, RecursionError) as error:
        return not_json(error)


def _read_bare(text: str) -> Calls:
    """Either sound calls, or one broken one."""
    calls: Calls = []
    text, position = text.strip(), 0
    try:
        while position < len(text) or not calls:
            written, position = DECODER.raw_decode(text, position)
            call = as_bare_call(written)
            if isinstance(call, BrokenCall):
                return [call]
            calls.append(call)
            position = between.end() if (between := _BETWEEN_CALLS.match(text, position)) else position
    except (ValueError, RecursionError) as error:
        return [not_json(error)]
    return calls


def as_bare_call(written: Any) -> ToolCall | BrokenCall:
    """Stricter than `as_call`, since data in JSON often has a "name" too."""
    call = as_call(written)
    if isinstance(call, ToolCall) and (
        written.keys() - _CALL_KEYS or written.keys() <= {"name", "type", "id"}
    ):
        return BrokenCall('a tool call must have a "name" and "parameters", and nothing else')
    return call


def as_call(written: Any) -> ToolCall | BrokenCall:
    if isinstance(written, dict) and isinstance(written.get("function"), dict):  # as OpenAI's API has it
        written = written["function"]
    if isinstance(written, dict) and isinstance(written.get("name"), str):
        arguments = written.get("arguments") or written.get("parameters") or {}
        arguments = DECODER.decode(arguments) if isinstance(arguments, str) else arguments
        # Arguments under another key must not become a call without any.
        if isinstance(arguments, dict) and (arguments or not written.keys() - _CALL_KEYS):
            return ToolCall(written["name"], arguments)
    return BrokenCall('a tool call must be an object with a "name" and an object of "arguments"')


def not_json(error: Exception) -> BrokenCall:
    cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
    return BrokenCall(f"the tool call is not valid JSON ({cause})")


def _read_tags(name: str, text: str, tools: Schemas) -> ToolCall | BrokenCall:
    arguments = {}
    for part in text.split("<parameter=")[1:]:
        key, _, rest = part.partition(">")
        value, closed, _ = rest.partition("</parameter>")
        if not closed:
            return BrokenCall(f"the parameter {key[:100]!r} is not closed")
        arguments[key] = typed_argument(value.removeprefix("\n").removesuffix("\n"), name, key, tools)
    return ToolCall(name, arguments)


def parameters_of(name: str, tools: Schemas) -> Any:
    return next(
        (tool["function"].get("parameters") for tool in tools if tool["function"]["name"] == name), None
    )


def typed_argument(text: str, name: str, key: str, tools: Schemas) -> Any:
    """A value between tags has no quotes, so only the schema tells 2.50 from "2.50"."""
    parameters = parameters_of(name, tools)
    types = types_of(_at(parameters, "properties", key), parameters)
    if types != {"string"}:
        for value in readings(text):
            if (
                isinstance(value, float)
                and value.is_integer()
                and types & {"integer", "number"} == {"integer"}
            ):
                return text if "string" in types else int(value)
            if "string" not in types or types & JSON_TYPES.get(type(value), set()):
                return value
    return text


def readings(text: str) -> Iterator[Any]:
    """As JSON, and as Python, in which templates print None, True and lists."""
    with suppress(ValueError, RecursionError):
        yield DECODER.decode(text)
        return
    if text.strip().startswith(("None", "True", "False", "[", "{")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            with warnings.catch_warnings(action="ignore"):
                value = ast.literal_eval(text.strip())
            yield DECODER.decode(json.dumps(value))


def types_of(schema: Any, root: Any) -> set[str]:
    """The JSON types that a schema allows. Empty if it does not say."""
    types: set[str] = set()
    waiting, seen = [schema], set()
    while waiting:
        schema = waiting.pop()
        if not isinstance(schema, Mapping) or id(schema) in seen:
            continue
        seen.add(id(schema))
        types.update(name for name in _listed(schema.get("type")) if isinstance(name, str))
        for value in _listed(schema.get("enum")) + _listed(schema.get("const")):
            types |= JSON_TYPES.get(type(value), {"string"})
        if schema.get("nullable"):  # how transformers writes an optional argument
            types.add("null")
        for key in ("anyOf", "oneOf", "allOf"):
            waiting += _listed(schema.get(key))
        if isinstance(reference := schema.get("$ref"), str):
            waiting.append(_at(root, *reference.split("/")[1:]))
    return types


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _at(found: Any, *keys: str) -> Any:
    for key in keys:
        found = found.get(key) if isinstance(found, Mapping) else None
    return found


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON value")


# Not strict, since models write code in a string with its line breaks as they are.
DECODER = json.JSONDecoder(strict=False, parse_constant=_refuse_constant)
