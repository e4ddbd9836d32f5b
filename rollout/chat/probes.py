"""Made-up chats, whose renderings show how a template writes thinking, tool calls and results."""

import re
from collections.abc import Mapping
from typing import Any

from rollout.chat.histories import Message, Messages
from rollout.engine.text import TextCodec
from rollout.engine.turn_ends import TAG

QUESTION: Message = {"role": "user", "content": "probe-question"}
_WORD_OR_TAG = re.compile(rf"{TAG}|\w+|.", re.DOTALL)
_PARAMETERS = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "description": "A number."},
        "flags": {"type": "array", "items": {"type": "boolean"}, "description": "A list."},
        "text": {"type": "string", "description": "A text."},
    },
    "required": ["text"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A probe.", "parameters": _PARAMETERS}}
    for name in ("probe_first", "probe_second")
]


def calls_with(results: Messages, arguments: list[Any]) -> Messages:
    """An assistant's message with the calls that these results answer, and then the results."""
    # Mistral's templates take only ids of nine letters and digits.
    answers = [
        {"name": "unknown", "tool_call_id": f"call{index:05}", **result}
        for index, result in enumerate(results)
    ]
    calls = [
        {
            "id": each["tool_call_id"],
            "type": "function",
            "function": {"name": each["name"], "arguments": given},
        }
        for each, given in zip(answers, arguments, strict=True)
    ]
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *answers]


class Prober:
    def __init__(self, codec: TextCodec, options: Mapping[str, Any]) -> None:
        self.codec = codec
        self._options = options

    def render(self, messages: Messages, **options: Any) -> str:
        """Empty if the template refuses them."""
        return self.codec.try_render(messages, {**self._options, **options})

    def reply(self, messages: Messages, **options: Any) -> str:
        """What the messages after `QUESTION` add to the prompt that the model would be given."""
        rendered = self.render([QUESTION, *messages], add_generation_prompt=False, **options)
        prompt, whole = (
            text.partition(QUESTION["content"])[2] for text in (self.render([QUESTION], **options), rendered)
        )
        return whole.removeprefix(shared_start(prompt, whole))


def shared_start(first: str, second: str) -> str:
    """In whole words and tags."""
    shared = ""
    for one, other in zip(_WORD_OR_TAG.finditer(first), _WORD_OR_TAG.finditer(second), strict=False):
        if one[0] != other[0]:
            break
        shared += one[0]
    return shared
