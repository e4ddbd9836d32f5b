"""Runs a request and sends exactly one answer, unless the client has gone."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from rollout.engine.scheduler.sequence import Drawn
from rollout.server.callers import Caller
from rollout.server.chat_calls import Json
from rollout.server.choices import ChatChoice
from rollout.server.errors import as_api_error
from rollout.server.request_builder import GenerationRequest
from rollout.server.writers import Writer
from rollout.types import Group, SamplingParams

logger = logging.getLogger(__name__)
BYTES_PER_SEND = 2**16
SECONDS_PER_TURN = 0.005  # of writing one answer, before the event loop serves others


class Job(Protocol):
    def events(self) -> AsyncIterator[tuple[int, list[Drawn] | Group]]: ...


class Runner(Protocol):
    """The `Service`, or the recorder of an agent's episode."""

    def running(
        self, prompts: list[Any], params: list[SamplingParams], streams: bool
    ) -> AbstractAsyncContextManager[Job]: ...


class ClientStalled(Exception):
    """The client has stopped reading."""


def json_response(content: Any, status: int = 200) -> Response:
    """In ASCII, so that no text of a client or a model can fail to encode."""
    return Response(json.dumps(content), status, media_type="application/json")


def error_response(error: Exception, path: str = "") -> Response:
    api_error = as_api_error(error)
    body = api_error.anthropic_body if path.startswith("/v1/messages") else api_error.body
    response = json_response(body, api_error.status)
    response.headers.update(api_error.headers)
    return response


class Answer(Response):
    def __init__(
        self,
        service: Runner,
        caller: Caller,
        request: GenerationRequest,
        writer: Writer,
        timeout_seconds: float,
    ) -> None:
        super().__init__()
        self._timeout_seconds = timeout_seconds
        self._service = service
        self._caller = caller
        self._request = request
        self._writer = writer
        self._has_begun = False
        self._opened: set[int] = set()
        self._unreported_call = request.call
        self._last_group: Group | None = None
        self._unfinished_choices = sum(map(len, request.choices))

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
            if self._unreported_call:
                self._caller.abandoned(self._unreported_call)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, writer = self._request, self._writer
        try:
            async with self._service.running(request.engine_prompts, request.params, request.streams) as job:
                if not request.streams:
                    await self._send_whole(send, await writer.whole(self._parts(job)))
                    return self._report_answer()
                async for part in self._parts(job):
                    await self._send_events(send, writer.events(part))
                    if not self._unfinished_choices:  # a client need not wait for the stream's end
                        self._report_answer()
            ending = writer.last_events()
        except ClientStalled:
            return
        except Exception as error:
            self._unreported_call, api_error = None, as_api_error(error)
            self._caller.failed(api_error)
            if not self._has_begun:
                return await error_response(api_error, scope["path"])(scope, receive, send)
            ending = writer.error_events(api_error)
        await send({"type": "http.response.body", "body": ending.encode()})

    def _report_answer(self) -> None:
        call, self._unreported_call = self._unreported_call, None
        if call and self._last_group:
            replies = [choice.reply for choice in self._request.choices[0] if isinstance(choice, ChatChoice)]
            self._caller.answered(call, self._last_group, replies)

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
                self._request.drawn_tokens += len(event.samples[number].token_ids)
                self._last_group = event
                self._unfinished_choices -= 1
                yield choice.last_part(event.samples[number], event)
            elif part := choice.next_part(event[number]):
                yield part

    async def _send_whole(self, send: Send, body: bytes) -> None:
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        for start in range(0, len(body), BYTES_PER_SEND):
            end = start + BYTES_PER_SEND
            await send({"type": "http.response.body", "body": body[start:end], "more_body": end < len(body)})

    async def _send_events(self, send: Send, events: str) -> None:
        if not self._has_begun:
            self._has_begun = True
            headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        if events:
            await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
