"""Runs a request and sends exactly one answer, unless the client has gone."""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from rollout.engine.scheduler.sequence import Drawn
from rollout.server.bodies import ChatBody, CompletionBody, GenerationBody, TokensBody
from rollout.server.choices import Json
from rollout.server.errors import as_api_error
from rollout.server.request_builder import GenerationRequest
from rollout.server.service import Job, Service
from rollout.types import Group

logger = logging.getLogger(__name__)
BYTES_PER_SEND = 2**16
SECONDS_PER_TURN = 0.005  # of writing one answer, before the event loop serves others


class ClientStalled(Exception):
    """The client has stopped reading."""


def json_response(content: Any, status: int = 200) -> Response:
    """In ASCII, so that no text of a client or a model can fail to encode."""
    return Response(json.dumps(content), status, media_type="application/json")


def error_response(error: Exception) -> Response:
    api_error = as_api_error(error)
    response = json_response(api_error.body, api_error.status)
    response.headers.update(api_error.headers)
    return response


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


class Answer(Response):
    def __init__(
        self, service: Service, request: GenerationRequest, model_name: str, timeout_seconds: float
    ) -> None:
        super().__init__()
        self._timeout_seconds = timeout_seconds
        self._service = service
        self._request = request
        self._has_begun = False
        self._drawn_tokens = 0
        self._opened: set[int] = set()
        self._head = _identity(request.body) | {"created": int(time.time()), "model": model_name}
        self._once: Json = {}
        # A completion may have several prompts, so its choices give theirs.
        if request.body.return_token_ids and not isinstance(request.body, CompletionBody):
            self._once = {"prompt_token_ids": request.prompts[0]}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async def send_in_time(message: Message) -> None:
            try:
                async with asyncio.timeout(self._timeout_seconds):
                    await send(message)
            except TimeoutError:
                logger.warning("Dropped a client that read nothing for %g s.", self._timeout_seconds)
                raise ClientStalled from None

        tasks = [
            asyncio.create_task(self._answer(scope, receive, send_in_time)),
            asyncio.create_task(hang_up()),
        ]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = self._request
        try:
            async with self._service.running(
                request.prompts, request.params, bool(request.body.stream)
            ) as job:
                if not request.body.stream:
                    return await self._send_whole(send, job)
                async for part in self._parts(job):
                    await self._send_event(send, self._head | self._once | {"choices": [part]})
                    self._once = {}
            if request.body.stream_options and request.body.stream_options.include_usage:
                await self._send_event(send, self._head | {"choices": [], "usage": self._usage()})
        except ClientStalled:
            return
        except Exception as error:
            if not self._has_begun:
                return await error_response(error)(scope, receive, send)
            await self._send_event(send, as_api_error(error).body)
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _parts(self, job: Job) -> AsyncIterator[Json]:
        async for index, event in job.events():
            parts = self._parts_of(index, event)
            if isinstance(event, Group) and self._request.params[index].top_logprobs:
                # With alternatives, a single choice can take a second to write.
                while written := await asyncio.to_thread(next, parts, None):
                    yield written
            turn_began = time.monotonic()
            for part in parts:
                yield part
                if time.monotonic() - turn_began > SECONDS_PER_TURN:
                    await asyncio.sleep(0)
                    turn_began = time.monotonic()
            await asyncio.sleep(0)

    def _parts_of(self, index: int, event: list[Drawn] | Group) -> Iterator[Json]:
        for number, choice in enumerate(self._request.choices[index]):
            if choice.streams and choice.index not in self._opened:  # late, so that a refusal gets its status
                self._opened.add(choice.index)
                yield from choice.opening()
            if isinstance(event, Group):
                self._drawn_tokens += len(event.samples[number].token_ids)
                yield choice.last_part(event.samples[number], event)
            elif part := choice.next_part(event[number]):
                yield part

    async def _send_whole(self, send: Send, job: Job) -> None:
        # Each choice is encoded as it comes: as objects, they would take many times the memory.
        choices = {part["index"]: json.dumps(part).encode() async for part in self._parts(job)}
        frame = json.dumps(self._head | self._once | {"usage": self._usage(), "choices": []}).encode()
        body = frame.removesuffix(b"]}") + b", ".join(choices.pop(index) for index in sorted(choices)) + b"]}"
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        for start in range(0, len(body), BYTES_PER_SEND):
            end = start + BYTES_PER_SEND
            await send({"type": "http.response.body", "body": body[start:end], "more_body": end < len(body)})

    async def _send_event(self, send: Send, content: Json) -> None:
        if not self._has_begun:
            self._has_begun = True
            headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        event = f"data: {json.dumps(content)}\n\n".encode()
        await send({"type": "http.response.body", "body": event, "more_body": True})

    def _usage(self) -> Json:
        given, drawn = sum(map(len, self._request.prompts)), self._drawn_tokens
        return {"prompt_tokens": given, "completion_tokens": drawn, "total_tokens": given + drawn}
