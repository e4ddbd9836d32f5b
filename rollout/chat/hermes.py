"""Tools as plain text in Hermes's format, for a chat template that has no place for them."""

import json
from collections.abc import Mapping
from typing import Any

from rollout.chat.calls import CALL, END_CALL, Schemas
from rollout.chat.histories import Messages

TOOLS_PROMPT = "You can call these tools:\n<tools>\n{schemas}\n</tools>\nTo call one, write:\n{example}"
EXAMPLE = '<tool_call>\n{"name": NAME, "arguments": {...}}\n</tool_call>'


def offer(tools: Schemas, example: str = EXAMPLE) -> str:
    schemas = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    return TOOLS_PROMPT.format(schemas=schemas, example=example)


def with_offer(messages: Messages, tools: Schemas, example: str = EXAMPLE) -> Messages:
    if not tools:
        return messages
    text = offer(tools, example)
    if messages[0].get("role") == "system":
        return [{"role": "system", "content": f"{messages[0].get('content')}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def as_plain(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if message.get("role") == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message.get('content')}\n</tool_response>"}
    return with_calls_as_text(message)


def with_calls_as_text(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if not message.get("tool_calls"):
        return message
    calls = [json.dumps(call.get("function", call), ensure_ascii=False) for call in message["tool_calls"]]
    parts = [message.get("content"), *(f"{CALL}\n{call}\n{END_CALL}" for call in calls)]
    return {"role": message.get("role"), "content": "\n".join(filter(None, parts))}
