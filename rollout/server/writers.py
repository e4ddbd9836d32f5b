"""Puts a request's choices into the body of an answer, or into the events of a stream."""

import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Protocol

from rollout.server.bodies import ChatBody, CompletionBody, GenerationBody, TokensBody
from rollout.server.chat_calls import Json
from rollout.server.errors import ApiError
from rollout.server.request_builder import GenerationRequest


class Writer(Protocol):
    async def whole(self, parts: AsyncIterator[Json]) -> bytes: ...

    def events(self, part: Json) -> str: ...

    def last_events(self) -> str: ...

    def error_events(self, error: ApiError) -> str: ...


class ChoicesWriter:
    """For completions, chat completions and token ids."""

    DONE = "data: [DONE]\n\n"

    def __init__(self, body: GenerationBody, request: GenerationRequest, model_name: str) -> None:
        self._request = request
        self._streams_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._head = _identity(body) | {"created": int(time.time()), "model": model_name}
        self._once: Json = {}
        # A completion may have several prompts, so its choices give theirs.
        if body.return_token_ids and not isinstance(body, CompletionBody):
            self._once = {"prompt_token_ids": request.prompts[0]}

    async def whole(self, parts: AsyncIterator[Json]) -> bytes:
        # Each choice is encoded as it comes: as objects, they would take many times the memory.
        choices = {part["index"]: json.dumps(part).encode() async for part in parts}
        frame = json.dumps(self._head | self._once | {"usage": self._usage(), "choices": []}).encode()
        return frame.removesuffix(b"]}") + b", ".join(choices.pop(index) for index in sorted(choices)) + b"]}"

    def events(self, part: Json) -> str:
        once, self._once = self._once, {}
        return _event(self._head | once | {"choices": [part]})

    def last_events(self) -> str:
        usage = _event(self._head | {"choices": [], "usage": self._usage()}) if self._streams_usage else ""
        return usage + self.DONE

    def error_events(self, error: ApiError) -> str:
        return _event(error.body) + self.DONE

    def _usage(self) -> Json:
        given, drawn = sum(map(len, self._request.prompts)), self._request.drawn_tokens
        return {"prompt_tokens": given, "completion_tokens": drawn, "total_tokens": given + drawn}


def _event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"


def _identity(body: GenerationBody) -> Json:
    name = secrets.token_hex(12)
    if isinstance(body, TokensBody):
        return {"request_id": body.request_id or name}
    if isinstance(body, ChatBody):
        return {
            "id": f"chatcmpl-{name}",
            "object": "chat.completion.chunk" if body.stream else "chat.completion",
        }
    return {"id": f"cmpl-{name}", "object": "text_completion"}
