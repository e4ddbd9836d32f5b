"""Brings chat messages and tool schemas, as datasets spell them, into the form that chat templates take."""

import ast
import json
import reprlib
from contextlib import suppress
from typing import Any

from rollout.errors import RolloutError
from rollout.images.marks import IMAGE_MARK, IMAGES, split_content

Messages = list[dict[str, Any]]
CALL_ROLE = "tool_call"  # in ms-swift and ShareGPT, a call is a message of its own
LOSS_KEYS = ("weight", "loss")  # with which OpenAI's and ms-swift's data keep a turn out of the loss
# Template options that a row or a client may not set. They steer the rendering itself, and the first would
# run a template of the sender's own.
RENDERING_OPTIONS = frozenset({"chat_template", "tools", "add_generation_prompt", "continue_final_message"})
ROLE_OF = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "developer": "system",
    "function": "tool",
    "function_response": "tool",
    "ipython": "tool",
    "observation": "tool",
    "tool_response": "tool",
    "function_call": CALL_ROLE,
}


def unflattened(value: Any) -> Any:
    """A table saved as CSV holds lists and objects as JSON or Python text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def without_nulls(value: Any) -> Any:
    """Arrow gives each object in a column the fields of all, filled with nulls."""
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def as_chat(prompt: str | Messages, system: str | None) -> Messages:
    """A chat's own system message wins."""
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not system or chat[0]["role"] == "system":
        return chat
    return [{"role": "system", "content": system}, *chat]


def read_messages(stored: list[Any]) -> Messages:
    """Their images are still as they were stored."""
    messages: Messages = []
    for item in stored:
        for message in _messages_in(unflattened(item)):
            if message["role"] != CALL_ROLE:
                messages.append(message)
                continue
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            messages[-1] |= {key: message[key] for key in LOSS_KEYS if key in message}
            earlier_calls = messages[-1].get("tool_calls", [])
            messages[-1]["tool_calls"] = earlier_calls + _read_calls(message["content"])
    return messages


def read_tools(stored: Any) -> list[dict[str, Any]]:
    tools = []
    for tool in _as_list(stored):
        if (function := _named_function(tool)) is None:
            raise RolloutError(f"has a tool that is not a JSON schema with a name: {reprlib.repr(tool)}.")
        function = {name: value for name, value in function.items() if value is not None}
        if "parameters" in function:
            function = function | {"parameters": unflattened(function["parameters"])}
        if "function" in tool:
            tools.append(tool | {"function": function})
        else:
            fields = {name: value for name, value in function.items() if name != "type"}
            tools.append({"type": "function", "function": fields})
    return tools


def _messages_in(item: Any) -> Messages:
    """One message, or the two of a pair of question and reply."""
    if isinstance(item, dict) and "human" in item:
        item = [item["human"], item.get("assistant") or ""]
    if isinstance(item, list | tuple) and len(item) == 2 and all(isinstance(text, str) for text in item):
        return [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
    return [_read_message(item)]


def _read_message(stored: Any) -> dict[str, Any]:
    message = (
        {name: value for name, value in stored.items() if value is not None}
        if isinstance(stored, dict)
        else {}
    )
    if "role" not in message and "from" in message:
        message["role"] = message.pop("from")
        message.setdefault("content", message.pop("value", None))
    if not isinstance(message.get("role"), str):
        raise RolloutError(f"has a chat message without a role: {reprlib.repr(stored)}.")
    role = message["role"].strip().casefold()
    role = ROLE_OF.get(role, role)
    calls = _read_calls(message.pop("tool_calls", None) or message.pop("function_call", None))
    content, images = split_content(message.get("content"))
    if listed := message.pop(IMAGES, None):  # as Ollama has them
        if not (isinstance(listed, list) and isinstance(content, str)):
            raise RolloutError(f"has a chat message whose {IMAGES} are not a list beside its text.")
        content, images = IMAGE_MARK * len(listed) + content, listed + images
    content = _read_content(content, is_data=role in ("tool", CALL_ROLE))
    if content is None and not calls:
        raise RolloutError(f"has a chat message without text: {reprlib.repr(stored)}.")
    message |= {"role": role, "content": content or ""} | ({IMAGES: images} if images else {})
    return message | {"tool_calls": calls} if calls else message


def _read_content(content: Any, is_data: bool) -> str | None:
    if content is None or isinstance(content, str):
        return content
    if is_data:
        return json.dumps(content, ensure_ascii=False, default=str)
    if isinstance(content, list):
        raise RolloutError("has a message with a part that is neither text nor an image.")
    return None


def _read_calls(stored: Any) -> list[dict[str, Any]]:
    calls = []
    for call in _as_list(stored):
        if (function := _named_function(call)) is None:
            raise RolloutError(f"has a tool call without a name, or in broken JSON: {reprlib.repr(call)}.")
        # Templates write the arguments as JSON themselves, so text would be encoded twice.
        arguments = unflattened(function.get("arguments") or function.get("parameters") or {})
        if not isinstance(arguments, dict):
            raise RolloutError(
                f"has a call of {function['name']!r} whose arguments are not a JSON object: "
                f"{reprlib.repr(arguments)}."
            )
        identity = {"id": call["id"]} if call.get("id") is not None else {}
        calls.append(
            {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
        )
    return calls


def _named_function(item: Any) -> dict[str, Any] | None:
    """Tools and calls both come bare, or wrapped as in OpenAI's API."""
    function = unflattened(item.get("function", item)) if isinstance(item, dict) else None
    return function if isinstance(function, dict) and isinstance(function.get("name"), str) else None


def _as_list(stored: Any) -> list[Any]:
    """A list or a single item. Either may be JSON text, and so may the list's items."""
    stored = unflattened(stored)
    if not stored:
        return []
    return [unflattened(item) for item in stored] if isinstance(stored, list) else [stored]
