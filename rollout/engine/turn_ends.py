"""Finds the marks with which a chat template ends the model's turn. A base model's configs omit them."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

TAG = r"<[^<>\s][^<>\n]{0,60}>|\[/?[A-Z_]+\]"
# gpt-oss's <|end|> also closes each message within a turn, which a probe of one message cannot show.
HARMONY_ENDS = ["<|call|>", "<|return|>"]
_QUESTION, _REPLY, _LATER = "probe-question", "probe-reply", "probe-later"

Render = Callable[[Sequence[Any], bool], str]
"""From messages, and whether to start the next reply. Empty if the template refuses them."""


def find_turn_ends(render: Render, specials: Iterable[str], known: Iterable[str]) -> list[str]:
    """The end of a reply, and that of a turn of tool calls if it is another. They need not be tokens."""
    longest_first = sorted(specials, key=len, reverse=True)
    if {"<|channel|>", "<|message|>"} <= set(longest_first):
        return HARMONY_ENDS
    mark = "|".join([*map(re.escape, longest_first), TAG])
    chat = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _REPLY}]
    closed, going_on = render(chat, False), render([*chat, {"role": "user", "content": _LATER}], True)

    def marks_after_reply(text: str) -> list[str]:
        run = re.search(rf"{_REPLY}((?:\s*(?:{mark}))+)", text)
        return re.findall(mark, run[1]) if run else []

    last, between = marks_after_reply(closed), marks_after_reply(going_on)
    # GLM has no end of its own, and stops at the next turn's opening.
    ends = last[:1] + between[:1]
    if closed != render(chat, True):  # otherwise `last` runs on into the next reply's opening
        # Cohere closes the text, and then the turn.
        ends = [each for each in last if each in between][-1:] or ends
    return list(dict.fromkeys(ends + _end_of_calls(render, mark, {*ends, *known})))


def _end_of_calls(render: Render, mark: str, ends: set[str]) -> list[str]:
    """The first mark after the last call that does not also stand between two calls."""
    calls, results = [], []
    for call_id, value in (("probe0001", _REPLY), ("probe0002", _LATER)):
        function = {"name": "probe", "arguments": {"text": value}}
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append({"role": "tool", "name": "probe", "tool_call_id": call_id, "content": _QUESTION})
    calling = {"role": "assistant", "content": "", "tool_calls": calls}
    text = render([{"role": "user", "content": "?"}, calling, *results], True)
    found = re.search(f"{_REPLY}(.*?){_LATER}(.*?){_QUESTION}", text, re.DOTALL)
    if found is None or any(end in found[2] for end in ends):
        return []
    return [each for each in re.findall(mark, found[2]) if each not in found[1]][:1]
