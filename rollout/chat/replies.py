"""Splits a model's reply into its reasoning, its content and its tool calls."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
Schemas = Sequence[Mapping[str, Any]]
_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class BrokenCall:
    problem: str


@dataclass(frozen=True)
class Reply:
    reasoning: str
    content: str
    """All that is neither reasoning nor a sound call."""
    calls: list[ToolCall | BrokenCall]


def split_reply(text: str, tools: Schemas, is_thinking: bool = False, is_whole: bool = True) -> Reply:
    """`is_thinking` says that the prompt opened the reasoning.

    Of a reply that is not whole, both texts are beginnings of what the whole one will give.
    """
    reasoning, opening = "", text.lstrip()
    if not is_whole and THINK.startswith(opening):
        return Reply("", "", [])
    if is_thinking or opening.startswith(THINK):
        reasoning, closed, text = opening.removeprefix(THINK).partition(END_THINK)
        reasoning = (reasoning if closed or is_whole else without_unfinished(reasoning, [END_THINK])).strip()
        text = text.lstrip()
    if not tools:
        return Reply(reasoning, text, [])
    content, *blocks = text.split(CALL)
    if not is_whole:
        return Reply(reasoning, (content if blocks else without_unfinished(content, [CALL])).rstrip(), [])
    calls = []
    for block in blocks:
        inside, _, after = block.partition(END_CALL)
        calls.append(call := _read_call(inside.strip(), tools))
        content += after if isinstance(call, ToolCall) else CALL + block
    return Reply(reasoning, content.rstrip() if calls else content, calls)


def without_unfinished(text: str, marks: Sequence[str]) -> str:
    """Without an end that may yet become one of the marks."""
    for first in range(max(0, len(text) - max(map(len, marks), default=0)), len(text)):
        if any(mark.startswith(text[first:]) for mark in marks):
            return text[:first]
    return text


def _read_call(text: str, tools: Schemas) -> ToolCall | BrokenCall:
    """Hermes's JSON, or the tags of Qwen3-Coder and Qwen3.5."""
    if tagged := _FUNCTION.fullmatch(text):
        return _read_tags(tagged[1], tagged[2], tools)
    try:
        call = _parse_json(text)
        arguments = call.get("arguments", {}) if isinstance(call, dict) else None
        arguments = _parse_json(arguments) if isinstance(arguments, str) else arguments
    except ValueError as error:
        return BrokenCall(f"the tool call is not valid JSON ({error})")
    if not isinstance(arguments, dict) or not isinstance(call.get("name"), str):
        return BrokenCall('a tool call must be an object with a "name" and an object of "arguments"')
    return ToolCall(call["name"], arguments)


def _read_tags(name: str, text: str, tools: Schemas) -> ToolCall | BrokenCall:
    arguments = {}
    for part in text.split("<parameter=")[1:]:
        key, _, rest = part.partition(">")
        value, closed, _ = rest.partition("</parameter>")
        if not closed:
            return BrokenCall(f"the parameter {key[:100]!r} is not closed")
        value = value.removeprefix("\n").removesuffix("\n")
        try:
            is_text = _type_of(tools, name, key) == "string"
            arguments[key] = (
                value if is_text else _parse_json({"True": "true", "False": "false"}.get(value, value))
            )
        except ValueError:
            arguments[key] = value
    return ToolCall(name, arguments)


def _type_of(tools: Schemas, name: str, key: str) -> Any:
    found: Any = next((each["function"] for each in tools if each["function"]["name"] == name), None)
    for step in ("parameters", "properties", key, "type"):
        found = found.get(step) if isinstance(found, Mapping) else None
    return found


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
