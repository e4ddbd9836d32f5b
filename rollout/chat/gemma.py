"""Gemma 3's format. It has no marks for tools: a prompt offers them, and a call is JSON or Python text."""

import json
import re
from dataclasses import dataclass

from rollout.chat.calls import CALL, BrokenCall, Calls, Schemas, take_marked_calls
from rollout.chat.histories import Message, Messages, alternating, with_results
from rollout.chat.python_calls import read_calls
from rollout.chat.replies import ReplyFormat

FENCE, TOOL_CODE = "```", "```tool_code"
# Of the two forms that Google documents, JSON is the one that can spell any name of a tool or a parameter.
TOOLS_PROMPT = (
    "You can call these functions:\n{schemas}\n"
    'To call one, reply with only {{"name": NAME, "parameters": {{...}}}}, and to call several, with a list '
    "of those. Each result comes back in a tool_output block."
)

_BEFORE_BARE_CALLS = re.compile(r"\s*+(?:```\w*+\s*+)?(?=[\[{])")
_MAY_BE_BARE = re.compile(r"\s*+(?:`{1,2}\Z|(?:```\w*+\s*+)?(?:[\[{]|\Z))")


@dataclass(frozen=True)
class Gemma(ReplyFormat):
    CALL_OPENERS = (*ReplyFormat.CALL_OPENERS, TOOL_CODE)

    def take_calls(self, text: str, tools: Schemas) -> tuple[str, Calls]:
        if bare := _bare_calls(text, tools):
            return "", bare
        before, fence, _ = text.partition(TOOL_CODE)
        if not fence or CALL in before:
            return super().take_calls(text, tools)
        return take_marked_calls(text, TOOL_CODE, _fenced_calls)

    def may_be_bare_call(self, text: str) -> bool:
        return _MAY_BE_BARE.match(text) is not None

    def as_plain_messages(self, messages: Messages, tools: Schemas) -> Messages:
        plain: list[Message] = []
        for message, results in with_results(messages):
            plain += map(_as_plain, [message, *results])
        if tools:
            schemas = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
            offer = {"role": "system", "content": TOOLS_PROMPT.format(schemas=schemas)}
            plain.insert(1 if plain[0].get("role") == "system" else 0, offer)
        return alternating(plain)


def _fenced_calls(text: str, start: int) -> tuple[Calls, int]:
    try:
        return read_calls(text, start, until=FENCE)
    except ValueError as error:
        return [BrokenCall(str(error))], start


def _bare_calls(text: str, tools: Schemas) -> Calls:
    """With no mark to say that the reply is a call, any doubt makes it a reply in JSON or Python."""
    opening = _BEFORE_BARE_CALLS.match(text)
    if opening is None:
        return []
    try:
        calls, end = read_calls(text, opening.end(), until=FENCE)
    except ValueError:
        return []
    names = {tool["function"]["name"] for tool in tools}
    is_unknown = bool(tools) and any(call.name not in names for call in calls)
    return [] if is_unknown or text[end:].strip() else calls


def _as_plain(message: Message) -> Message:
    if message.get("role") == "tool":
        return {"role": "user", "content": f"```tool_output\n{message.get('content') or ''}\n```"}
    if not message.get("tool_calls"):
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    calls = [{"name": function["name"], "parameters": function["arguments"]} for function in functions]
    written = json.dumps(calls if len(calls) > 1 else calls[0], ensure_ascii=False)
    if message.get("content"):  # beside other text, only a fence makes it a call
        written = f"{message['content']}\n{TOOL_CODE}\n{written}\n{FENCE}"
    return {"role": message.get("role"), "content": written}
