"""Renders tools and observations with a model's chat template, or in Hermes's format if it knows no tools."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from rollout.chat.replies import CALL, END_CALL, THINK, Schemas
from rollout.engine.text import TextCodec
from rollout.errors import RolloutError

Messages = Sequence[Mapping[str, Any]]
TOOLS_PROMPT = (
    "You can call these tools:\n<tools>\n{schemas}\n</tools>\n"
    'To call one, write:\n<tool_call>\n{{"name": NAME, "arguments": {{...}}}}\n</tool_call>'
)
_MARK = "\ue000"  # a private-use character, which no template has
_PROBE = {"type": "function", "function": {"name": "probe", "description": "", "parameters": {}}}


class ChatFormat:
    def __init__(self, text: TextCodec, options: Mapping[str, Any] | None = None) -> None:
        self._text = text
        self._options = dict(options or {})

    def prompt_ids(self, messages: Messages, tools: Schemas = ()) -> np.ndarray:
        if tools and self._knows_tools:
            return self._text.encode(messages, self._options | {"tools": tools})
        return self._text.encode(self._adapted(messages, tools), self._options)

    def opens_reasoning(self, prompt_ids: Sequence[int]) -> bool:
        return self._text.tokenizer.decode(prompt_ids[-len(THINK) - 2 :]).rstrip().endswith(THINK)

    def observation_ids(self, observations: Messages, last_token: int) -> list[int]:
        """All that the template puts between a reply that ends in `last_token` and the next reply."""
        tokenizer = self._text.tokenizer
        specials = [each.content for each in tokenizer.added_tokens_decoder.values() if each.special]
        # A special token's spelling in a tool's output stays text, and cannot end the turn.
        # An output that has our mark is held back too, or the text would be cut there.
        words = [*specials, _MARK]
        held = [each["content"] for each in observations if any(word in each["content"] for word in words)]
        shown = [{**each, "content": _MARK} if each["content"] in held else each for each in observations]
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}, *shown]
        _, *frames = self._text.render(self._adapted(chat, ()), self._options).split(_MARK, len(held) + 1)
        if len(frames) != len(held) + 1:
            raise RolloutError("The model's chat template drops messages, so it cannot run episodes.")
        ids = tokenizer.encode(frames[0], add_special_tokens=False)
        for content, frame in zip(held, frames[1:], strict=True):
            ids += tokenizer.encode(content, add_special_tokens=False, split_special_tokens=True)
            ids += tokenizer.encode(frame, add_special_tokens=False)
        return ids[1:] if ids[:1] == [last_token] and last_token in self._text.eos_ids else ids

    @cached_property
    def _knows_tools(self) -> bool:
        return CALL in self._text.render(
            [{"role": "user", "content": "?"}], self._options | {"tools": [_PROBE]}
        )

    def _adapted(self, messages: Messages, tools: Schemas) -> Messages:
        uses_tools = tools or any(each.get("role") == "tool" or each.get("tool_calls") for each in messages)
        if not uses_tools or self._knows_tools:
            return messages
        adapted = [_as_plain(each) for each in messages]
        if not tools:
            return adapted
        offer = TOOLS_PROMPT.format(schemas="\n".join(json.dumps(each, ensure_ascii=False) for each in tools))
        if adapted[0].get("role") == "system":
            offer = f"{adapted.pop(0).get('content')}\n\n{offer}"
        return [{"role": "system", "content": offer}, *adapted]


def _as_plain(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if message.get("role") == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message.get('content')}\n</tool_response>"}
    if not message.get("tool_calls"):
        return message
    calls = (json.dumps(each.get("function", each), ensure_ascii=False) for each in message["tool_calls"])
    parts = [message.get("content"), *(f"{CALL}\n{each}\n{END_CALL}" for each in calls)]
    return {"role": message.get("role"), "content": "\n".join(filter(None, parts))}
