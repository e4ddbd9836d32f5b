"""From a request's body to the engine's prompts and params, and the choices that will answer it."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from rollout.chat.conversations import RENDERING_OPTIONS
from rollout.chat.reply_grammars import ReplyRules, reply_grammar
from rollout.chat.templates import ChatFormat
from rollout.config import ServeConfig
from rollout.engine.requests import derive_key, require_room
from rollout.engine.text import TextCodec
from rollout.errors import RolloutError
from rollout.images.marks import images_in
from rollout.images.stored import StoredImage
from rollout.server.bodies import CompletionBody, TokensBody
from rollout.server.callers import Caller
from rollout.server.chat_calls import ChatCall
from rollout.server.choices import ChatChoice, Choice, CompletionChoice, Echo, TokensChoice
from rollout.server.errors import ApiError
from rollout.server.images import with_stored_images
from rollout.server.limits import AnswerSize
from rollout.server.reasoning import Reasoning
from rollout.types import Prompt, SamplingParams

COMPLETION_MAX_TOKENS = 16  # OpenAI's default
RESERVED_OPTIONS = RENDERING_OPTIONS | {"documents"}


@dataclass
class GenerationRequest:
    streams: bool
    with_ids: bool
    call: ChatCall | None = None
    prompts: list[list[int]] = field(default_factory=list)
    params: list[SamplingParams] = field(default_factory=list)
    choices: list[list[Choice]] = field(default_factory=list)
    drawn_tokens: int = 0
    fills_context: bool = False
    """A chat's reply that runs to its max_tokens has reached the context's end."""
    images: tuple[StoredImage, ...] = ()
    """A chat's."""

    @property
    def engine_prompts(self) -> list[Any]:
        return [Prompt(ids, self.images) for ids in self.prompts] if self.images else self.prompts


@dataclass(frozen=True)
class RequestBuilder:
    config: ServeConfig
    codec: TextCodec
    context: int

    @cached_property
    def _chat(self) -> ChatFormat:
        return ChatFormat(self.codec)

    @cached_property
    def _reasoning(self) -> Reasoning:
        return Reasoning(self._chat)

    def completion(self, body: CompletionBody) -> GenerationRequest:
        scores_prompt = bool(body.echo and body.logprobs is not None)
        only_echoes = bool(body.echo and body.max_tokens == 0)
        if body.stream and (scores_prompt or only_echoes):
            raise ApiError(400, "A prompt's log-probs or a bare echo cannot be streamed.", param="stream")
        changes = {"top_logprobs": body.logprobs or 0, "prompt_logprobs": scores_prompt}
        changes |= {"max_tokens": 1} if only_echoes else {}
        request = GenerationRequest(bool(body.stream), bool(body.return_token_ids))
        size, repeats = AnswerSize(self.config.max_logprobs), Counter[bytes]()
        for prompt in body.prompts():
            ids = self.codec.encode(prompt)
            params = self._params(body.sampling() | changes, len(ids), COMPLETION_MAX_TOKENS)
            size.add(params, repeated_tokens=len(ids) if body.echo or body.return_token_ids else 0)
            repeat = repeats[ids.tobytes()]
            if repeat and params.seed is not None:  # or its samples would be copies
                params = replace(params, seed=derive_key(params.seed, repeat))
            repeats[ids.tobytes()] += 1
            prompt_ids = ids.tolist()
            echo = self._echo(prompt, scores_prompt) if body.echo else None
            own = {"prompt_ids": prompt_ids, "echo": echo, "only_echoes": only_echoes}
            self._add(request, prompt_ids, params, body.logprobs is not None, CompletionChoice, own)
        return request

    def chat(self, call: ChatCall, caller: Caller) -> GenerationRequest:
        for name in call.unsupported:
            raise call.refusal(name, "This server has only its default.")
        request, chat = GenerationRequest(call.stream, call.with_ids, call), self._format(call)
        call = self._with_images(call)
        ids, request.images = caller.prompt_ids(call, chat), images_in(call.messages)
        size, sampling = AnswerSize(self.config.max_logprobs), call.sampling
        longest = size.most_tokens(
            sampling.get("n") or self.config.sampling.n, sampling.get("top_logprobs", 0)
        )
        params = self._params(sampling, len(ids), longest, call.stops_at_context)
        request.fills_context = len(ids) + params.max_tokens == self.context
        size.add(params, repeated_tokens=0)
        own = {
            "reply_format": chat.reply_format,
            "tools": call.tools,
            "opened_thought": chat.opened_thought(ids),
        }
        self._add(request, ids, params, call.with_logprobs, ChatChoice, own, keep=chat.reply_format.marks)
        return request

    def constrain(self, request: GenerationRequest, call: ChatCall, rules: ReplyRules) -> None:
        """Apart from `chat`, as a new schema can take seconds to compile."""
        [ids], [params] = request.prompts, request.params
        try:
            request.params = [replace(params, grammar=reply_grammar(self._chat, ids, rules))]
        except RolloutError as error:
            if rules.schema is not None and rules.tools:  # either may be the cause
                raise
            raise call.refusal("tools" if rules.tools else "output_schema", str(error)) from None

    def tokens(self, body: TokensBody) -> GenerationRequest:
        request = GenerationRequest(bool(body.stream), bool(body.return_token_ids))
        size = AnswerSize(self.config.max_logprobs)
        sampling = body.sampling_params
        ids = self.codec.encode(body.token_ids).tolist()
        alternatives = sampling.logprobs or 0
        longest = size.most_tokens(sampling.n or self.config.sampling.n, alternatives)
        params = self._params(body.sampling() | {"top_logprobs": alternatives}, len(ids), longest)
        size.add(params, repeated_tokens=0)
        self._add(request, ids, params, sampling.logprobs is not None, TokensChoice, {})
        return request

    def count_tokens(self, call: ChatCall) -> int:
        return len(self._with_images(call).prompt_ids(self._format(call)))

    def _with_images(self, call: ChatCall) -> ChatCall:
        if not images_in(call.messages):
            return call
        _ = self.codec.image_processor  # which refuses a model without vision before any image is decoded
        return replace(call, messages=with_stored_images(call.messages))

    def _format(self, call: ChatCall) -> ChatFormat:
        options = call.template_options
        if reserved := sorted(RESERVED_OPTIONS & set(options)):
            raise ApiError(
                400, f"chat_template_kwargs may not set {reserved[0]}.", param="chat_template_kwargs"
            )
        if call.tools:
            self._chat.require_readable_calls()
        if call.thinking is not None or call.effort is not None:
            options = self._reasoning.template_options(call) | options
        return self._chat.with_options(options)

    def _params(
        self, sampling: dict[str, Any], length: int, max_tokens: int, stops_at_context: bool = False
    ) -> SamplingParams:
        require_room(length, self.context)
        room = self.context - length
        default = {"max_tokens": min(room, self.config.sampling.max_tokens or max_tokens)}
        params = self.config.sampling.params(**default | sampling)
        if params.max_tokens > room and stops_at_context:
            return replace(params, max_tokens=room)
        if params.max_tokens > room:
            raise ApiError(
                400,
                f"A prompt of {length} tokens and {params.max_tokens} new ones pass "
                f"the context length of {self.context}.",
                "context_length_exceeded",
            )
        return params

    def _add(
        self,
        request: GenerationRequest,
        ids: list[int],
        params: SamplingParams,
        with_logprobs: bool,
        kind: type[Choice],
        own: dict[str, Any],
        keep: tuple[str, ...] = (),
    ) -> None:
        """The marks in `keep` stay in the text even if they are special tokens."""
        first = len(request.prompts) * params.n
        continuation = None
        if self.codec.tokenizer is not None and kind is not TokensChoice:
            continuation = self.codec.continuation(ids, params.stop, keep)
        create = partial(
            kind,
            continuation=continuation,
            params=params,
            streams=request.streams,
            with_logprobs=with_logprobs,
            with_ids=request.with_ids,
            **own,
        )
        request.prompts.append(ids)
        request.params.append(params)
        request.choices.append([create(index=first + number) for number in range(params.n)])

    def _echo(self, prompt: str | list[int], with_offsets: bool) -> Echo:
        if isinstance(prompt, str):
            return Echo(prompt, self.codec.offsets_in(prompt) if with_offsets else [])
        if self.codec.tokenizer is None:
            return Echo("", [0] * len(prompt))
        text = self.codec.vocabulary.decode(prompt)
        distances = self.codec.vocabulary.distances_from_end(prompt) if with_offsets else []
        return Echo(text, [max(0, len(text) - distance) for distance in distances])
