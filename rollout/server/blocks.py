"""A reply as a list of blocks, which is how Responses and Messages both give it."""

import json
import secrets
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, cast

from rollout.chat.calls import ToolCall
from rollout.server.chat_calls import Json, arguments_text
from rollout.server.choices import ChatChoice
from rollout.server.errors import ApiError
from rollout.server.request_builder import GenerationRequest

Kind = Literal["reasoning", "text", "call"]
# Both APIs have an opaque field in which a client carries reasoning back. Ours holds the text after this.
CARRIED = "plain:"


@dataclass
class Block:
    kind: Kind
    index: int
    call: ToolCall | None = None
    text: str = ""
    """Of a call, its arguments."""
    name: str = field(default_factory=lambda: secrets.token_hex(12))


class BlockWriter:
    """A subclass spells the events and the whole answer in its API."""

    shows_reasoning = True

    def __init__(self, request: GenerationRequest, model_name: str) -> None:
        self.model_name = model_name
        self.name = secrets.token_hex(12)
        self.choice = cast(ChatChoice, request.choices[0][0])
        self.prompt_tokens = len(request.prompts[0])
        self.blocks: list[Block] = []
        self._has_started = False

    async def whole(self, parts: AsyncIterator[Json]) -> bytes:
        async for _ in parts:
            *_, last = self._advance()
        return json.dumps(self.answer(last)).encode()

    def events(self, part: Json) -> str:
        return self.encoded(self._advance())

    def last_events(self) -> str:
        return ""

    def error_events(self, error: ApiError) -> str:
        return self.encoded([self.failed(error)])

    def encoded(self, events: Iterable[Json]) -> str:
        return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)

    def started(self) -> Iterator[Json]:
        raise NotImplementedError

    def block_started(self, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def block_grew(self, block: Block, text: str) -> Iterator[Json]:
        raise NotImplementedError

    def block_ended(self, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def finished(self) -> Iterator[Json]:
        raise NotImplementedError

    def failed(self, error: ApiError) -> Json:
        raise NotImplementedError

    def answer(self, last_event: Json) -> Json:
        raise NotImplementedError

    def _advance(self) -> Iterator[Json]:
        """The events for what the reply has gained."""
        reply = self.choice.reply
        if not self._has_started:
            self._has_started = True
            yield from self.started()
        texts: dict[Kind, str] = {"reasoning": reply.reasoning * self.shows_reasoning, "text": reply.content}
        for kind, text in texts.items():
            if new := text[sum(len(block.text) for block in self.blocks if block.kind == kind) :]:
                yield from self._add(kind, new)
        if reply.finish_reason is None:
            return
        if not (reply.content or reply.calls):  # agents index into the answer, or ask again without one
            yield from self._add("text", "")
        for call in reply.calls:
            yield from self._add("call", arguments_text(call), call)
        yield from self.block_ended(self.blocks[-1])
        yield from self.finished()

    def _add(self, kind: Kind, text: str, call: ToolCall | None = None) -> Iterator[Json]:
        if call or not self.blocks or self.blocks[-1].kind != kind:
            if self.blocks:
                yield from self.block_ended(self.blocks[-1])
            self.blocks.append(Block(kind, len(self.blocks), call))
            yield from self.block_started(self.blocks[-1])
        self.blocks[-1].text += text
        yield from self.block_grew(self.blocks[-1], text)


def add_message(messages: list[Json], message: Json) -> None:
    """A reply's blocks become one message again. So do system texts, of which templates take only one."""
    role = message["role"]
    if role not in ("system", "assistant") or not messages or messages[-1]["role"] != role:
        messages.append({"content": ""} | message)
        return
    last = messages[-1]
    if role == "system":
        last["content"] += "\n\n"
    for name, value in message.items():
        if name != "role":
            last[name] = last[name] + value if name in last else value


def carried_reasoning(opaque: str | None, param: str) -> str:
    if opaque and not opaque.startswith(CARRIED):
        raise ApiError(400, f"{param}: It has reasoning that another server encrypted.", param=param)
    return (opaque or "").removeprefix(CARRIED)
