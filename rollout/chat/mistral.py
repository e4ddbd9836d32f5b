"""Mistral's format: [THINK], and [TOOL_CALLS] before a JSON list (to v7) or name[ARGS]{...} (from v11)."""

import hashlib
import re
import secrets
from dataclasses import dataclass, replace
from typing import Any

from rollout.chat.calls import (
    CALL,
    DECODER,
    BrokenCall,
    Calls,
    Schemas,
    ToolCall,
    as_call,
    not_json,
    printable_name,
    take_marked_calls,
)
from rollout.chat.histories import REASONING_KEYS, Message, Messages, alternating, with_results
from rollout.chat.replies import ReplyFormat

TOOL_CALLS, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
THINK, END_THINK = "[THINK]", "[/THINK]"
ID_LENGTH = 9

_VALID_ID = re.compile(f"[a-zA-Z0-9]{{{ID_LENGTH}}}")
_BEFORE_ARGUMENTS = re.compile(r"\s*+(?P<name>[^\s\[{]++)\s*+(?:\[CALL_ID\](?P<id>[^\[]*+))?\[ARGS\]\s*+")
_BEFORE_LIST = re.compile(r"\s*+(?=\[\s*+\{|\{)")


@dataclass(frozen=True)
class Mistral(ReplyFormat):
    """The default tags are read too: the first Magistral writes <think>, and some templates have no tools."""

    MARKS = (*ReplyFormat.MARKS, TOOL_CALLS, CALL_ID, ARGS, THINK, END_THINK)
    CALL_OPENERS = (*ReplyFormat.CALL_OPENERS, TOOL_CALLS)

    thought_tags: tuple[tuple[str, str], ...] = ((THINK, END_THINK), *ReplyFormat.thought_tags)
    template_has_thinking: bool = True
    template_has_system_turn: bool = True

    def take_calls(self, text: str, tools: Schemas) -> tuple[str, Calls]:
        before, mark, _ = text.partition(TOOL_CALLS)
        if not mark or CALL in before:
            return super().take_calls(text, tools)
        return take_marked_calls(text, TOOL_CALLS, _read_calls)

    def new_call_id(self) -> str:
        return _valid_id(secrets.token_hex(16))

    def result_fields(self, call: ToolCall | BrokenCall, turn: int, index: int) -> dict[str, str]:
        # An id that we make up is not random, so that a run can be repeated.
        return {"name": printable_name(call), "tool_call_id": _valid_id(call.id or f"{turn}.{index}")}

    def template_messages(self, messages: Messages) -> Messages:
        shown: list[Message] = []
        for message, results in with_results(messages):
            # Templates read reasoning under different keys, and all write it so.
            if self.template_has_thinking and (reasoning := message.get("reasoning_content")):
                message = {key: value for key, value in message.items() if key not in REASONING_KEYS}
                message["content"] = f"{THINK}{reasoning}{END_THINK}{message.get('content') or ''}"
            calls = [{**call, "id": _valid_id(str(call["id"]))} for call in message.get("tool_calls", ())]
            shown.append(message | {"tool_calls": calls} if calls else message)
            for call, result in zip(calls, results, strict=False):
                shown.append({**result, "tool_call_id": call["id"]})
        merged = alternating(shown)
        return merged if self.template_has_system_turn else _with_system_in_last_question(merged)


def _read_calls(text: str, start: int) -> tuple[Calls, int]:
    named = _BEFORE_ARGUMENTS.match(text, start)
    opening = named or _BEFORE_LIST.match(text, start)
    if opening is None:
        return [BrokenCall(f"{TOOL_CALLS} must come before name{ARGS}{{...}} or a JSON list of calls")], start
    name, call_id = (named["name"], (named["id"] or "").strip()) if named else ("", "")
    try:
        written, end = DECODER.raw_decode(text, opening.end())
        if named and not isinstance(written, dict):
            return [BrokenCall("a tool call's arguments must be a JSON object", name, call_id)], start
        if named:
            return [ToolCall(name, written, call_id)], end
        calls = [_listed_call(item) for item in (written if isinstance(written, list) else [written])]
    except (ValueError, RecursionError) as error:
        return [replace(not_json(error), name=name, id=call_id)], start
    broken: Calls = [call for call in calls if isinstance(call, BrokenCall)]
    return (broken[:1], start) if broken else (calls, end)


def _listed_call(written: Any) -> ToolCall | BrokenCall:
    call = as_call(written)
    has_id = isinstance(written, dict) and isinstance(written.get("id"), str)
    return replace(call, id=written["id"]) if has_id else call


def _valid_id(call_id: str) -> str:
    """Templates take only nine letters and digits. Any other id stands for the same nine each time."""
    if _VALID_ID.fullmatch(call_id):
        return call_id
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:ID_LENGTH]


def _with_system_in_last_question(messages: Messages) -> Messages:
    """Older templates put it there themselves, but drop it once a call or a result follows."""
    questions = [place for place, message in enumerate(messages) if message.get("role") == "user"]
    if not questions or messages[0].get("role") != "system" or questions[-1] == len(messages) - 1:
        return messages
    last = questions[-1]
    question = alternating([{**messages[0], "role": "user"}, messages[last]])
    return [*messages[1:last], *question, *messages[last + 1 :]]
