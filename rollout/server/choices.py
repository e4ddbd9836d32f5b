"""Turns one sample's tokens into an OpenAI choice, whole or as a stream of parts."""

import bisect
import itertools
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

from rollout.chat.calls import Schemas, ToolCall
from rollout.chat.replies import ReplyFormat
from rollout.engine.continuation import Continuation, TextStream
from rollout.engine.scheduler.sequence import Drawn
from rollout.engine.vocabulary import as_text
from rollout.server.chat_calls import ChatReply, Json, arguments_text
from rollout.types import Alternatives, Group, Sample, SamplingParams

LOWEST_LOGPROB = -9999.0  # JSON has no infinity


@dataclass(frozen=True)
class Echo:
    text: str
    offsets: list[int]


@dataclass
class Choice:
    """A whole answer is the last part of a stream that had no others."""

    BYTES_PREFIX: ClassVar[str] = ""

    index: int
    continuation: Continuation | None
    """None where there is no text, as for a model without a tokenizer."""
    params: SamplingParams
    streams: bool
    with_logprobs: bool
    with_ids: bool
    _drawn: Drawn = field(default_factory=lambda: Drawn([], [], [], None), init=False)
    _sent_tokens: int = field(default=0, init=False)

    def opening(self) -> list[Json]:
        """The parts that start a stream."""
        return []

    def next_part(self, drawn: Drawn) -> Json | None:
        if drawn.finish_reason or not drawn.token_ids:  # the last tokens may hold a stop string
            return None
        self._drawn.token_ids.extend(drawn.token_ids)
        self._drawn.logprobs.extend(drawn.logprobs)
        self._drawn.top_logprobs.extend(drawn.top_logprobs)
        text = self._stream.add(drawn.token_ids) if self._stream else ""
        ready = len(self._drawn.token_ids)
        if self._stream and self._has_offsets:  # a token waits until its offset is certain
            ready = bisect.bisect_right(self._stream.offsets, len(text))
        return self._with_tokens(self._drawn, ready, text, None)

    def last_part(self, sample: Sample, group: Group) -> Json:
        text = self._stream.finish(sample.token_ids[len(self._drawn.token_ids) :]) if self._stream else ""
        drawn = Drawn(sample.token_ids, sample.logprobs, sample.top_logprobs, sample.finish_reason)
        return self._with_tokens(drawn, len(sample.token_ids), text, group)

    @property
    def _has_offsets(self) -> bool:
        return False

    @cached_property
    def _stream(self) -> TextStream | None:
        return TextStream(self.continuation, self._has_offsets) if self.continuation else None

    def _with_tokens(self, drawn: Drawn, ready: int, text: str, group: Group | None) -> Json:
        new = slice(self._sent_tokens, ready)
        drawn = Drawn(drawn.token_ids[new], drawn.logprobs[new], drawn.top_logprobs[new], drawn.finish_reason)
        part: Json = {"index": self.index, "finish_reason": drawn.finish_reason, "logprobs": None}
        if self.with_ids:
            part["token_ids"] = drawn.token_ids
        part |= self._part(drawn, text, group)
        self._sent_tokens = ready
        return part

    def _part(self, drawn: Drawn, text: str, group: Group | None) -> Json:
        """`text` is all of it so far."""
        raise NotImplementedError

    def _bytes(self, token: int) -> bytes:
        return self.continuation.vocabulary.bytes_of(token) if self.continuation else b"token_id:%d" % token

    def _spelling(self, token: int) -> str:
        """A token that is not whole characters is written as escaped bytes."""
        spelling = self._bytes(token)
        if (text := as_text(spelling)) is not None:
            return text
        return self.BYTES_PREFIX + "".join(f"\\x{byte:02x}" for byte in spelling)

    def _chat_logprobs(self, drawn: Drawn) -> Json:
        rows = itertools.zip_longest(drawn.token_ids, drawn.logprobs, drawn.top_logprobs)
        return {"content": [self._scored(*row) for row in rows]}

    def _scored(self, token: int, logprob: float, likeliest: Alternatives | None) -> Json:
        others = [self._entry(*each) for each in (likeliest or {}).items()]
        return self._entry(token, logprob) | {"top_logprobs": others}

    def _entry(self, token: int, logprob: float) -> Json:
        return {
            "token": self._spelling(token),
            "logprob": max(logprob, LOWEST_LOGPROB),
            "bytes": list(self._bytes(token)),
        }


@dataclass
class CompletionChoice(Choice):
    BYTES_PREFIX = "bytes:"

    prompt_ids: list[int]
    echo: Echo | None
    only_echoes: bool
    _sent_characters: int = field(default=0, init=False)

    def last_part(self, sample: Sample, group: Group) -> Json:
        return super().last_part(Sample([], [], [], "", "length") if self.only_echoes else sample, group)

    @property
    def _has_offsets(self) -> bool:
        return self.with_logprobs

    def _part(self, drawn: Drawn, text: str, group: Group | None) -> Json:
        echoed = self.echo.text if self.echo else ""
        part: Json = {"text": (echoed + text)[self._sent_characters :]}
        self._sent_characters += len(part["text"])
        if self.with_ids and group:
            part["prompt_token_ids"] = self.prompt_ids
        if not self.with_logprobs:
            return part
        tokens, logprobs, tops = drawn.token_ids, drawn.logprobs, drawn.top_logprobs
        offsets = (
            self._stream.offsets[self._sent_tokens :][: len(tokens)] if self._stream else [0] * len(tokens)
        )
        offsets = [len(echoed) + min(offset, len(text)) for offset in offsets]
        unscored = []
        if self.echo and group:
            tokens, offsets, unscored = self.prompt_ids + tokens, self.echo.offsets + offsets, [None]
            logprobs, tops = group.prompt_logprobs + logprobs, group.prompt_top_logprobs + tops
        part["logprobs"] = {
            "tokens": [self._spelling(token) for token in tokens],
            "token_logprobs": unscored + [max(logprob, LOWEST_LOGPROB) for logprob in logprobs],
            "top_logprobs": [*unscored, *map(self._by_spelling, tops)] if self.params.top_logprobs else None,
            "text_offset": offsets,
        }
        return part

    def _by_spelling(self, likeliest: Alternatives) -> dict[str, float]:
        spelled: dict[str, float] = {}
        for token, logprob in likeliest.items():  # of tokens that are spelled alike, the likeliest stays
            spelled.setdefault(self._spelling(token), max(logprob, LOWEST_LOGPROB))
        return spelled


@dataclass
class ChatChoice(Choice):
    reply_format: ReplyFormat
    tools: Schemas
    opened_thought: str
    reply: ChatReply = field(default_factory=ChatReply, init=False)
    """All of it up to the latest part."""

    def opening(self) -> list[Json]:
        delta = {"role": "assistant", "content": ""}
        return [{"index": self.index, "delta": delta, "finish_reason": None, "logprobs": None}]

    def stop_string(self) -> str | None:
        """The one that ended the whole reply."""
        if not (self.continuation and self.params.stop):
            return None
        text = self.continuation.added(
            self.continuation.context, self.continuation.decoded(self.reply.token_ids)
        )
        return min((stop for stop in self.params.stop if stop in text), key=text.find, default=None)

    def reasoning_tokens(self) -> int:
        """Of the whole reply, those that begin before the end of its reasoning."""
        if not (reasoning := self.reply.reasoning.encode(errors="replace")):
            return 0
        spellings = [*map(self._bytes, self.reply.token_ids)]
        end = max(0, b"".join(spellings).find(reasoning.partition(b"\n")[0])) + len(reasoning)
        return sum(start < end for start in itertools.accumulate(map(len, spellings[:-1]), initial=0))

    def _part(self, drawn: Drawn, text: str, group: Group | None) -> Json:
        before, reply = self.reply, self._read(text, drawn.finish_reason, group)
        self.reply = reply
        message: Json = {} if self.streams else {"role": "assistant"}
        if reasoning := reply.reasoning[len(before.reasoning) :]:
            message["reasoning_content"] = reasoning
        message["content"] = reply.content[len(before.content) :]
        if reply.calls:
            message |= {
                "content": message["content"] or None,
                "tool_calls": [*map(self._call, itertools.count(), reply.calls)],
            }
        part: Json = {"delta" if self.streams else "message": message, "finish_reason": reply.finish_reason}
        if self.with_logprobs:
            part["logprobs"] = self._chat_logprobs(drawn)
        return part

    def _read(self, text: str, finish_reason: str | None, group: Group | None) -> ChatReply:
        read = self.reply_format.split(text, self.tools, self.opened_thought, is_whole=group is not None)
        if group is None:
            return ChatReply(read.reasoning, read.content)
        sound = [call for call in read.calls if isinstance(call, ToolCall)]
        calls = [replace(call, id=self.reply_format.new_call_id()) for call in sound]
        finish_reason = "tool_calls" if calls and finish_reason == "stop" else finish_reason
        return ChatReply(
            read.reasoning, read.content, calls, finish_reason, group.samples[self.index].token_ids
        )

    def _call(self, index: int, call: ToolCall) -> Json:
        function = {"name": call.name, "arguments": arguments_text(call)}
        entry = {"id": call.id, "type": "function", "function": function}
        return {"index": index, **entry} if self.streams else entry


@dataclass
class TokensChoice(Choice):
    def _part(self, drawn: Drawn, text: str, group: Group | None) -> Json:
        logprobs = self._chat_logprobs(drawn) if self.with_logprobs else None
        return {"token_ids": drawn.token_ids, "logprobs": logprobs}

    def _entry(self, token: int, logprob: float) -> Json:
        return super()._entry(token, logprob) | {"bytes": None}
