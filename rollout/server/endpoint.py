"""The chat routes of `rollout serve` on a loopback port, with a key for each episode of an agent."""

import asyncio
import ipaddress
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, cast

from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from rollout.config import ServeConfig
from rollout.engine.text import TextCodec
from rollout.episodes.access import HOST, Access
from rollout.server.access import given_keys
from rollout.server.answers import Answer, json_response
from rollout.server.callers import Caller
from rollout.server.errors import ApiError
from rollout.server.launch import http_server, listen
from rollout.server.recorder import Recorder
from rollout.server.request_builder import GenerationRequest
from rollout.server.routes import Handler, Routes
from rollout.server.service import Service
from rollout.server.writers import Writer

HEARTBEAT_SECONDS = 3.0
NO_TIMEOUT_SECONDS = 1e7  # an agent that stalls is ended by episodes.timeout_s
SOURCES = ipaddress.ip_network("127.128.0.0/9")


class Endpoint:
    def __init__(self, model_name: str, codec: TextCodec, context: int) -> None:
        """It uses `codec` from its own threads, so nothing else may."""
        config = ServeConfig(
            host=HOST, port=0, model_name=model_name, client_timeout_seconds=NO_TIMEOUT_SECONDS
        )
        self._listener = listen(config)
        self.at_import = Access(self._listener.getsockname()[1], _new_key())
        """For the agent's file while it is imported."""
        self._routes = _EpisodeRoutes(config, codec, context, self.at_import.key)
        self._server = http_server(self._routes.app(), config, keep_alive_seconds=int(NO_TIMEOUT_SECONDS))
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_until_complete,
            args=[self._server.serve([self._listener])],
            name="rollout endpoint",
            daemon=True,
        )
        self._thread.start()

    @contextmanager
    def admitting(self, recorder: Recorder) -> Iterator[Access]:
        """Afterwards the key is refused, and the recorder has every answer that was sent."""
        by_key, by_source = self._routes.by_key, self._routes.by_source
        source = _new_source()
        while by_source.setdefault(source, recorder) is not recorder:
            source = _new_source()
        access = Access(self.at_import.port, _new_key(), source)
        by_key[access.key] = recorder
        try:
            yield access
        finally:
            del by_key[access.key], by_source[source]
            self._on_loop(recorder.close)

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join()
        self._loop.close()
        self._listener.close()

    def _on_loop(self, action: Callable[[], None]) -> None:
        async def run() -> None:
            action()

        asyncio.run_coroutine_threadsafe(run(), self._loop).result()


class _NoEngine:
    """In place of a `Service`. Each episode's recorder limits and runs its own calls."""

    def __init__(self, context: int) -> None:
        self.engine = SimpleNamespace(max_model_len=context, weight_version=None)

    def reserving(self, samples: int) -> AbstractContextManager[None]:
        return nullcontext()


class _EpisodeRoutes(Routes):
    def __init__(self, config: ServeConfig, codec: TextCodec, context: int, import_key: str) -> None:
        super().__init__(config, cast(Service, _NoEngine(context)), codec)
        self.by_key: dict[str, Recorder] = {}
        self.by_source: dict[str, Recorder] = {}
        self._import_key = import_key

    def other_routes(self) -> list[tuple[str, str, Handler]]:
        return []

    def identify(self, request: Request) -> Caller:
        for key in given_keys(request):
            if recorder := self.by_key.get(key):
                return recorder
            if key == self._import_key:
                if request.client and (recorder := self.by_source.get(request.client.host)):
                    return recorder
                if request.method == "GET":
                    return Caller()
                raise ApiError(
                    401,
                    "This key was read as the agent's file was imported, and works only in an episode's own "
                    "process. Call the model, and read OPENAI_API_KEY or ANTHROPIC_API_KEY, in the function.",
                    "invalid_api_key",
                )
        raise ApiError(
            401,
            "This is not the key of an open episode. Send the one in OPENAI_API_KEY or ANTHROPIC_API_KEY.",
            "invalid_api_key",
        )

    async def _models(self, request: Request) -> Any:
        response = json_response(await super()._models(request))
        response.headers["connection"] = "close"  # or one that was opened at import would be in every fork
        return response

    def _answer(self, request: Request, built: GenerationRequest, writer: Writer) -> Answer:
        recorder: Recorder = request.state.caller
        return _AnswerWithHeartbeat(recorder, built, writer)


class _AnswerWithHeartbeat(Answer):
    """A client's timeout runs from the last byte it got. So a call that waits gets bytes that say nothing."""

    def __init__(self, recorder: Recorder, built: GenerationRequest, writer: Writer) -> None:
        super().__init__(recorder, recorder, built, writer, NO_TIMEOUT_SECONDS)
        self._kind, self._filler = (
            (b"text/event-stream", b":\n\n") if built.streams else (b"application/json", b" ")
        )
        self._has_beaten = self._has_failed = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def beat() -> None:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._has_beaten = True
            await send(
                {"type": "http.response.start", "status": 200, "headers": [(b"content-type", self._kind)]}
            )
            while True:
                await send({"type": "http.response.body", "body": self._filler, "more_body": True})
                await asyncio.sleep(HEARTBEAT_SECONDS)

        async def send_answer(message: Message) -> None:
            heartbeat.cancel()
            if self._has_beaten and message["type"] == "http.response.start":
                # Too late for an error's status. The body is left unfinished, and the client tries again.
                self._has_failed = message["status"] != 200
            elif not self._has_failed:
                await send(message)

        heartbeat = asyncio.create_task(beat())
        try:
            await super().__call__(scope, receive, send_answer)
        finally:
            heartbeat.cancel()


def _new_key() -> str:
    return f"sk-{secrets.token_hex(24)}"


def _new_source() -> str:
    return str(SOURCES[secrets.randbelow(SOURCES.num_addresses - 1)])
