"""The routes: OpenAI's and Anthropic's for generation, and vLLM's for token ids and control."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from rollout.config import ServeConfig
from rollout.engine.text import TextCodec
from rollout.server.access import require_access
from rollout.server.answers import Answer, error_response, json_response
from rollout.server.bodies import ChatBody, CompletionBody, GenerationBody, TokensBody, WeightsBody
from rollout.server.callers import Caller
from rollout.server.chat_calls import ChatCall
from rollout.server.errors import ApiError, as_api_error
from rollout.server.limits import MAX_TOKEN_IDS, MAX_VALUES, require_few_values
from rollout.server.messages import CountBody, MessagesBody, MessagesWriter
from rollout.server.request_builder import GenerationRequest, RequestBuilder
from rollout.server.responses import ResponsesBody, ResponsesWriter
from rollout.server.service import Service
from rollout.server.writers import ChoicesWriter, Writer

Body = TypeVar("Body", bound=BaseModel)
Result = TypeVar("Result")
Handler = Callable[[Request], Awaitable[Any]]
SMALL_BODY_BYTES = 2**15  # parsing it costs less than handing it to a thread


class Routes:
    def __init__(self, config: ServeConfig, service: Service, codec: TextCodec) -> None:
        self._config = config
        self._service = service
        self._name = config.model_name or config.model.path
        self._builder = RequestBuilder(config, codec, service.engine.max_model_len)
        # Off the event loop, since a long prompt takes a while; and one at a time, which bounds the memory.
        self._parsing, self._tokenizing = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._compiling = ThreadPoolExecutor(4)  # so that a slow schema holds up no other request
        self._created = int(time.time())
        self._only_caller = Caller()

    def app(self) -> Starlette:
        routes = self.chat_routes() + self.other_routes()
        return Starlette(
            routes=[
                Route(path, self._guarded(handler), methods=[method]) for method, path, handler in routes
            ],
            exception_handlers={
                HTTPException: lambda request, error: error_response(error, request.scope["path"])
            },
        )

    def chat_routes(self) -> list[tuple[str, str, Handler]]:
        return [
            ("POST", "/v1/chat/completions", self._chat),
            ("POST", "/v1/responses", self._responses),
            ("POST", "/v1/messages", self._messages),
            ("POST", "/v1/messages/count_tokens", self._count_tokens),
            ("GET", "/v1/models", self._models),
        ]

    def other_routes(self) -> list[tuple[str, str, Handler]]:
        return [
            ("POST", "/v1/completions", self._completions),
            ("POST", "/inference/v1/generate", self._tokens),
            ("GET", "/health", self._health),
            ("POST", "/sleep", self._sleep),
            ("POST", "/wake_up", self._wake_up),
            ("GET", "/is_sleeping", self._is_sleeping),
            ("POST", "/reset_prefix_cache", self._reset_prefix_cache),
            ("POST", "/update_weights", self._update_weights),
        ]

    def identify(self, request: Request) -> Caller:
        """Refuses a request that has no access."""
        require_access(request, self._config.api_key)
        return self._only_caller

    def _guarded(self, handler: Handler) -> Handler:
        async def endpoint(request: Request) -> Response:
            caller = None
            try:
                caller = request.state.caller = self.identify(request)
                result = await handler(request)
            except ClientDisconnect:
                return Response(status_code=400)
            except Exception as error:
                api_error = as_api_error(error)
                if caller:
                    caller.failed(api_error)
                return error_response(api_error, request.scope["path"])
            return result if isinstance(result, Response) else json_response(result or {})

        return endpoint

    async def _completions(self, request: Request) -> Answer:
        body = await self._read(request, CompletionBody)
        return await self._answer_prompts(
            request, body, len(body.prompts()), partial(self._builder.completion, body)
        )

    async def _tokens(self, request: Request) -> Answer:
        body = await self._read(request, TokensBody)
        return await self._answer_prompts(request, body, 1, partial(self._builder.tokens, body))

    async def _chat(self, request: Request) -> Answer:
        body = await self._read(request, ChatBody)
        return await self._answer_call(request, body.call, partial(ChoicesWriter, body))

    async def _responses(self, request: Request) -> Answer:
        body, stored = await self._read(request, ResponsesBody), request.state.caller.responses
        request.state.is_small = False  # a stored history may be long
        history = await self._parsed(request, partial(body.history, stored))
        writer = partial(ResponsesWriter, body, history, stored)
        return await self._answer_call(request, partial(body.call, history), writer)

    async def _messages(self, request: Request) -> Answer:
        body = await self._read(request, MessagesBody)
        return await self._answer_call(request, body.call, partial(MessagesWriter, body))

    async def _count_tokens(self, request: Request) -> Any:
        body = await self._read(request, CountBody)
        call = request.state.caller.adapt(await self._parsed(request, body.call))
        return {
            "input_tokens": await self._tokenized(call.model, 1, partial(self._builder.count_tokens, call))
        }

    async def _answer_prompts(
        self, request: Request, body: GenerationBody, prompts: int, build: Callable[[], GenerationRequest]
    ) -> Answer:
        built = await self._tokenized(body.model, prompts * self._samples(body.sampling()), build)
        return self._answer(request, built, ChoicesWriter(body, built, self._name))

    async def _answer_call(
        self,
        request: Request,
        translate: Callable[[], ChatCall],
        writer: Callable[[GenerationRequest, str], Writer],
    ) -> Answer:
        caller: Caller = request.state.caller
        call = caller.adapt(await self._parsed(request, translate))
        build = partial(self._builder.chat, call, caller)
        built = await self._tokenized(call.model, self._samples(call.sampling), build)
        if rules := call.reply_rules():
            with self._service.reserving(self._samples(call.sampling)):
                await asyncio.wrap_future(self._compiling.submit(self._builder.constrain, built, call, rules))
        return self._answer(request, built, writer(built, self._name))

    def _answer(self, request: Request, built: GenerationRequest, writer: Writer) -> Answer:
        return Answer(self._service, request.state.caller, built, writer, self._config.client_timeout_seconds)

    def _samples(self, sampling: dict[str, Any]) -> int:
        return max(1, sampling.get("n") or self._config.sampling.n)

    async def _tokenized(self, model: str | None, samples: int, build: Callable[[], Result]) -> Result:
        if model not in (None, self._name):
            raise ApiError(404, f"This server has only the model {self._name!r}.", "model_not_found", "model")
        with self._service.reserving(samples):
            return await asyncio.wrap_future(self._tokenizing.submit(build))

    async def _models(self, _: Request) -> Any:
        engine = self._service.engine
        model = {"id": self._name, "object": "model", "created": self._created, "owned_by": "rollout"}
        facts = {"max_model_len": engine.max_model_len, "weight_version": engine.weight_version}
        return {"object": "list", "data": [model | facts]}

    async def _health(self, _: Request) -> Any:
        return {"is_ready": self._service.engine.is_ready, "queued_samples": self._service.queued_samples}

    async def _sleep(self, request: Request) -> None:
        await self._require_only(request, "level", "mode")
        level = request.query_params.get("level", "1")
        await self._service.sleep(
            {"1": 1, "2": 2}.get(level, level), request.query_params.get("mode", "abort")
        )

    async def _wake_up(self, request: Request) -> None:
        await self._require_only(request, "tags")
        await self._service.wake_up(request.query_params.getlist("tags") or None)

    async def _is_sleeping(self, _: Request) -> Any:
        return {"is_sleeping": self._service.engine.is_sleeping}

    async def _reset_prefix_cache(self, request: Request) -> None:
        await self._require_only(request)
        await self._service.reset_prefix_cache()

    async def _update_weights(self, request: Request) -> Any:
        body = await self._read(request, WeightsBody)
        return {"weight_version": await self._service.update_weights(Path(body.path))}

    async def _require_only(self, request: Request, *names: str) -> None:
        """Or a level in the body, say, would be passed over without a word."""
        if set(request.query_params) - set(names) or (await self._bytes(request)).strip() not in (b"", b"{}"):
            raise ApiError(
                400, f"This route takes no body, and in its query only: {', '.join(names) or 'nothing'}."
            )

    async def _read(self, request: Request, kind: type[Body]) -> Body:
        content = await self._bytes(request)

        def parse() -> Body:
            require_few_values(
                [content], MAX_TOKEN_IDS if kind in (CompletionBody, TokensBody) else MAX_VALUES
            )
            return kind.model_validate_json(content)

        request.state.is_small = len(content) <= SMALL_BODY_BYTES
        return await self._parsed(request, parse)

    async def _parsed(self, request: Request, parse: Callable[[], Result]) -> Result:
        return parse() if request.state.is_small else await asyncio.wrap_future(self._parsing.submit(parse))

    async def _bytes(self, request: Request) -> bytes:
        self._require_small(int(request.headers.get("content-length", 0)))
        content, seconds = bytearray(), self._config.client_timeout_seconds
        try:
            async with asyncio.timeout(seconds) as timeout:
                async for chunk in request.stream():
                    content += chunk
                    self._require_small(len(content))
                    timeout.reschedule(asyncio.get_running_loop().time() + seconds)
        except TimeoutError:
            raise ApiError(408, f"The body stalled for client_timeout_seconds={seconds:g}.") from None
        return bytes(content)

    def _require_small(self, size: int) -> None:
        if size > self._config.max_body_mib * 2**20:
            raise ApiError(413, f"The body is larger than max_body_mib={self._config.max_body_mib:g}.")
