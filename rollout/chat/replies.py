"""Splits a model's reply into its reasoning, its content and its tool calls."""

import itertools
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from rollout.chat import hermes
from rollout.chat.call_forms import CallForm
from rollout.chat.calls import CALL, PYTHON_TAG, Calls, Schemas, may_be_bare_call, printable_name, take_calls
from rollout.chat.calls import END_CALL as END_CALL
from rollout.chat.calls import BrokenCall as BrokenCall
from rollout.chat.calls import ToolCall as ToolCall
from rollout.chat.histories import Messages

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class Reply:
    reasoning: str
    content: str
    """All that is neither reasoning nor a sound call."""
    calls: Calls


@dataclass(frozen=True)
class ReplyFormat:
    """How a model writes its replies, and how its template takes them back.

    It always has <think> and the calls of Hermes, Qwen and Llama 3, and adds what its template shows.
    """

    MARKS: ClassVar[tuple[str, ...]] = (THINK, END_THINK, CALL, END_CALL, PYTHON_TAG)
    CALL_OPENERS: ClassVar[tuple[str, ...]] = (CALL, PYTHON_TAG)
    TURN_ENDS: ClassVar[tuple[str, ...]] = ()
    """A reply that ends in one of these needs no other from the template."""

    thought_tags: tuple[tuple[str, str], ...] = ((THINK, END_THINK),)
    answer_tags: tuple[str, str] = ("", "")
    """What the template puts around the content, if anything."""
    call_form: CallForm | None = None

    @property
    def marks(self) -> tuple[str, ...]:
        """The special tokens in these must stay in the decoded text."""
        learned = [*itertools.chain(*self.thought_tags), *self.answer_tags]
        learned += [self.call_form.example] if self.call_form else []
        return (*self.MARKS, *filter(None, learned))

    @property
    def call_openers(self) -> tuple[str, ...]:
        return (*self.CALL_OPENERS, self.call_form.opener) if self.call_form else self.CALL_OPENERS

    def split(self, text: str, tools: Schemas, opened: str = "", is_whole: bool = True) -> Reply:
        """`opened` is the tag with which the prompt opened the reasoning, if it did.

        Of a reply that is not whole, both texts are beginnings of what the whole one will give.
        """
        reasoning, opening, tags = "", text.lstrip(), dict(self.thought_tags)
        if not is_whole and any(tag.startswith(opening) for tag in tags):
            return Reply("", "", [])
        if start := opened or next(filter(opening.startswith, tags), ""):
            end = tags[start]
            reasoning, closed, text = opening.removeprefix(start).partition(end)
            reasoning = (reasoning if closed or is_whole else without_unfinished(reasoning, [end])).strip()
            text = text.lstrip()
        text = self._without_answer_tags(text, is_whole)
        if not tools:
            return Reply(reasoning, text, [])
        if not is_whole:
            before = self._before_calls(text)
            if before == text:
                before = without_unfinished(text, self.call_openers)
            return Reply(reasoning, "" if self.may_be_bare_call(text) else before.rstrip(), [])
        content, calls = self.take_calls(text, tools)
        return Reply(reasoning, content.rstrip() if calls else content, calls)

    def graded_part(self, text: str) -> Reply:
        """A whole reply as rewards read it: its content has no thought, and no call, sound or broken."""
        reply = self.split(text, ())
        content = reply.content
        for start, end in self.thought_tags:
            content = _without_thoughts(content, start, end)
        content, calls = self.take_calls(content, ())
        return Reply(reply.reasoning, self._before_calls(content).strip(), calls)

    def take_calls(self, text: str, tools: Schemas) -> tuple[str, Calls]:
        """The text without its sound calls, and all the calls. Without `tools`, any name may be a tool's."""
        own = self.call_form.take_calls(text, tools) if self.call_form else (text, [])
        if any(isinstance(call, ToolCall) for call in own[1]):
            return own
        # A prompt, or a row's answer, may have one of the usual forms instead.
        usual = take_calls(text, tools)
        return usual if not own[1] or any(isinstance(call, ToolCall) for call in usual[1]) else own

    def may_be_bare_call(self, text: str) -> bool:
        """Whether a text that begins so may turn out to be a call with no mark before it."""
        return may_be_bare_call(text)

    def new_call_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    def result_fields(self, call: ToolCall | BrokenCall, turn: int, index: int) -> dict[str, str]:
        """What a tool's message must say of its call, for the template."""
        return {"name": printable_name(call)}

    def as_plain_messages(self, messages: Messages, tools: Schemas) -> Messages:
        """With the tools, calls and results as text, for a template that has no place for them."""
        return hermes.with_offer([hermes.as_plain(message) for message in messages], tools)

    def template_messages(self, messages: Messages) -> Messages:
        return messages

    def template_tools(self, tools: Schemas) -> Schemas:
        return tools

    def _without_answer_tags(self, text: str, is_whole: bool) -> str:
        opener, closer = self.answer_tags
        if opener and not is_whole and opener.startswith(text.lstrip()):
            return ""
        if opener and text.lstrip().startswith(opener):
            text = text.lstrip().removeprefix(opener)
        if closer:
            text = text.replace(closer, "")
        return text if is_whole or not closer else without_unfinished(text, [closer])

    def _before_calls(self, text: str) -> str:
        for opener in self.call_openers:
            text = text.partition(opener)[0]
        return text


DEFAULT_FORMAT = ReplyFormat()


def graded_part(text: str) -> Reply:
    """In the default format."""
    return DEFAULT_FORMAT.graded_part(text)


def for_default_reader(text: str, reply_format: ReplyFormat, opening: str) -> str:
    """For code that is given only a text, and reads it with `graded_part`. The prompt held the `opening`."""
    return text if reply_format == DEFAULT_FORMAT else reply_format.graded_part(opening + text).content


def without_unfinished(text: str, marks: Sequence[str]) -> str:
    """Without an end that may yet become one of the marks."""
    for first in range(max(0, len(text) - max(map(len, marks), default=0)), len(text)):
        if any(mark.startswith(text[first:]) for mark in marks):
            return text[:first]
    return text


def _without_thoughts(text: str, start: str, end: str) -> str:
    kept: list[str] = []
    is_thinking = False
    for piece in re.split(f"({re.escape(start)}|{re.escape(end)})", text):
        if piece == end and not is_thinking:  # all before it was a thought that the prompt opened
            kept.clear()
        if piece in (start, end):
            is_thinking = piece == start
        elif not is_thinking:
            kept.append(piece)
    return "\n".join(kept)
