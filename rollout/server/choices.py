"""Turns one sample's tokens into an OpenAI choice, whole or as a stream of parts."""

import itertools
import json
import secrets
from dataclasses import dataclass, field
from typing import Any

from tokenizers.decoders import DecodeStream

from rollout.chat.replies import Schemas, ToolCall, split_reply, without_unfinished
from rollout.engine.text import TextCodec
from rollout.scheduler.sequence import Drawn
from rollout.types import Alternatives, Group, Sample, SamplingParams

Json = dict[str, Any]
LOWEST_LOGPROB = -9999.0  # JSON has no infinity


@dataclass
class Choice:
    """A whole answer is the last part of a stream that had no others."""

    index: int
    codec: TextCodec
    params: SamplingParams
    streams: bool
    with_logprobs: bool
    with_ids: bool
    _told_tokens: int = field(default=0, init=False)
    _decoder: DecodeStream = field(default_factory=lambda: DecodeStream(skip_special_tokens=True), init=False)
    _text: str = field(default="", init=False)

    def opening(self) -> list[Json]:
        """The parts that start a stream."""
        return []

    def next_part(self, drawn: Drawn) -> Json | None:
        if drawn.finish_reason or not drawn.token_ids:  # the last tokens may hold a stop string
            return None
        if self.codec.tokenizer:
            backend = self.codec.tokenizer.backend_tokenizer
            self._text += "".join(self._decoder.step(backend, token) or "" for token in drawn.token_ids)
        return self._with_tokens(drawn, without_unfinished(self._text, self.params.stop), None)

    def last_part(self, sample: Sample, group: Group) -> Json:
        told = self._told_tokens
        lists = sample.token_ids[told:], sample.logprobs[told:], sample.top_logprobs[told:]
        return self._with_tokens(Drawn(*lists, sample.finish_reason), sample.text, group)

    def _with_tokens(self, drawn: Drawn, text: str, group: Group | None) -> Json:
        self._told_tokens += len(drawn.token_ids)
        part: Json = {"index": self.index, "finish_reason": drawn.finish_reason, "logprobs": None}
        if self.with_ids:
            part["token_ids"] = drawn.token_ids
        return part | self._part(drawn, text, group)

    def _part(self, drawn: Drawn, text: str, group: Group | None) -> Json:
        """`text` is all of it so far."""
        raise NotImplementedError

    def _spelling(self, token: int) -> str:
        return self.codec.tokenizer.decode([token]) if self.codec.tokenizer else f"token_id:{token}"


@dataclass
class CompletionChoice(Choice):
    prompt_ids: list[int]
    echoed: str | None
    only_echoes: bool
    _told: int = field(default=0, init=False)
    _offset: int = field(default=0, init=False)

    def last_part(self, sample: Sample, group: Group) -> Json:
        return super().last_part(Sample([], [], [], "", "length") if self.only_echoes else sample, group)

    def _part(self, drawn: Drawn, text: str, group: Group | None) -> Json:
        text = (self.echoed or "") + text
        part: Json = {"text": text[self._told :]}
        self._told = len(text)
        if self.with_ids and group:
            part["prompt_token_ids"] = self.prompt_ids
        if not self.with_logprobs:
            return part
        tokens, logprobs, tops = drawn.token_ids, drawn.logprobs, drawn.top_logprobs
        unscored = []
        if self.echoed is not None and group:
            tokens, unscored = self.prompt_ids + tokens, [None]
            logprobs, tops = group.prompt_logprobs + logprobs, group.prompt_top_logprobs + tops
        spellings = [self._spelling(token) for token in tokens]
        *offsets, self._offset = itertools.accumulate(map(len, spellings), initial=self._offset)
        part["logprobs"] = {
            "tokens": spellings,
            "token_logprobs": unscored + [max(each, LOWEST_LOGPROB) for each in logprobs],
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
    tools: Schemas
    is_thinking: bool
    _told: tuple[int, int] = field(default=(0, 0), init=False)

    def opening(self) -> list[Json]:
        delta = {"role": "assistant", "content": ""}
        return [{"index": self.index, "delta": delta, "finish_reason": None, "logprobs": None}]

    def _part(self, drawn: Drawn, text: str, group: Group | None) -> Json:
        reply = split_reply(text, self.tools, self.is_thinking, is_whole=group is not None)
        message: Json = {} if self.streams else {"role": "assistant"}
        told, self._told = self._told, (len(reply.reasoning), len(reply.content))
        if reasoning := reply.reasoning[told[0] :]:
            message["reasoning_content"] = reasoning
        message["content"] = reply.content[told[1] :]
        part: Json = {"delta" if self.streams else "message": message}
        if calls := [each for each in reply.calls if isinstance(each, ToolCall)]:
            message |= {
                "content": message["content"] or None,
                "tool_calls": [*map(self._call, itertools.count(), calls)],
            }
            part["finish_reason"] = "tool_calls" if drawn.finish_reason == "stop" else drawn.finish_reason
        if self.with_logprobs:
            rows = itertools.zip_longest(drawn.token_ids, drawn.logprobs, drawn.top_logprobs)
            part["logprobs"] = {"content": [self._scored(*row) for row in rows]}
        return part

    def _call(self, index: int, call: ToolCall) -> Json:
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        entry = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
        return {"index": index, **entry} if self.streams else entry

    def _scored(self, token: int, logprob: float, likeliest: Alternatives | None) -> Json:
        others = [self._entry(*each) for each in (likeliest or {}).items()]
        return self._entry(token, logprob) | {"top_logprobs": others}

    def _entry(self, token: int, logprob: float) -> Json:
        spelling = self._spelling(token)
        is_part_of_a_character = "\ufffd" in spelling
        in_bytes = None if is_part_of_a_character else list(spelling.encode())
        return {"token": spelling, "logprob": max(logprob, LOWEST_LOGPROB), "bytes": in_bytes}
