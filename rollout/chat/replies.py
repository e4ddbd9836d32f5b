"""Splits a model's reply into its reasoning, its content and its tool calls."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from rollout.chat.calls import (
    CALL,
    PYTHON_TAG,
    Calls,
    Schemas,
    may_be_bare_call,
    take_calls,
)
from rollout.chat.calls import END_CALL as END_CALL
from rollout.chat.calls import BrokenCall as BrokenCall
from rollout.chat.calls import ToolCall as ToolCall

THINK, END_THINK = "<think>", "</think>"
_THOUGHT_TAG = re.compile(f"({THINK}|{END_THINK})")


@dataclass(frozen=True)
class Reply:
    reasoning: str
    content: str
    """All that is neither reasoning nor a sound call."""
    calls: Calls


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
    if not is_whole:
        return Reply(reasoning, "" if may_be_bare_call(text) else _before_calls(text).rstrip(), [])
    content, calls = take_calls(text, tools)
    return Reply(reasoning, content.rstrip() if calls else content, calls)


def graded_part(text: str) -> Reply:
    """A whole reply as rewards read it: no later thought, and no call, sound or broken, is in its content."""
    reply = split_reply(text, ())
    kept: list[str] = []
    is_thinking = False
    for piece in _THOUGHT_TAG.split(reply.content):
        if piece == END_THINK and not is_thinking:  # all before it was a thought that the prompt opened
            kept.clear()
        if piece in (THINK, END_THINK):
            is_thinking = piece == THINK
        elif not is_thinking:
            kept.append(piece)
    content, calls = take_calls("\n".join(kept), ())
    return Reply(reply.reasoning, content.partition(CALL)[0].partition(PYTHON_TAG)[0].strip(), calls)


def without_unfinished(text: str, marks: Sequence[str]) -> str:
    """Without an end that may yet become one of the marks."""
    for first in range(max(0, len(text) - max(map(len, marks), default=0)), len(text)):
        if any(mark.startswith(text[first:]) for mark in marks):
            return text[:first]
    return text


def _before_calls(text: str) -> str:
    before = text.partition(CALL)[0].partition(PYTHON_TAG)[0]
    return before if before != text else without_unfinished(text, [CALL, PYTHON_TAG])
