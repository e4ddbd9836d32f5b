"""From a request's body to the engine's prompts and params, and the choices that will answer it."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from rollout.chat.templates import ChatFormat
from rollout.config import ServeConfig
from rollout.engine.requests import derive_key, require_room
from rollout.engine.text import TextCodec
from rollout.server.bodies import ChatBody, CompletionBody, GenerationBody
from rollout.server.choices import ChatChoice, Choice, CompletionChoice
from rollout.server.errors import ApiError
from rollout.types import SamplingParams

COMPLETION_MAX_TOKENS = 16  # OpenAI's default
# They steer the rendering itself, and the first would let a client run a template of its own.
RESERVED_OPTIONS = {"chat_template", "tools", "documents", "continue_final_message"}


@dataclass
class Order:
    body: GenerationBody
    prompts: list[list[int]] = field(default_factory=list)
    params: list[SamplingParams] = field(default_factory=list)
    choices: list[list[Choice]] = field(default_factory=list)


@dataclass(frozen=True)
class OrderDesk:
    config: ServeConfig
    codec: TextCodec
    context: int

    def completion(self, body: CompletionBody) -> Order:
        order, repeats = Order(body), Counter[bytes]()
        scores_prompt, only_echoes = (
            bool(body.echo and body.logprobs is not None),
            bool(body.echo and body.max_tokens == 0),
        )
        if body.stream and (scores_prompt or only_echoes):
            raise ApiError(400, "A prompt's log-probs or a bare echo cannot be streamed.", param="stream")
        changes = {"top_logprobs": body.logprobs or 0, "prompt_logprobs": scores_prompt}
        changes |= {"max_tokens": 1} if only_echoes else {}
        for prompt in body.prompts():
            ids = self.codec.encode(prompt)
            params = self._params(body, len(ids), COMPLETION_MAX_TOKENS, changes)
            if (
                repeat := repeats[ids.tobytes()]
            ) and params.seed is not None:  # or its samples would be copies
                params = replace(params, seed=derive_key(params.seed, repeat))
            repeats[ids.tobytes()] += 1
            echoed = self._as_text(prompt) if body.echo else None
            self._add(
                order,
                listed := ids.tolist(),
                params,
                body.logprobs is not None,
                CompletionChoice,
                listed,
                echoed,
                only_echoes,
            )
        return order

    def chat(self, body: ChatBody) -> Order:
        if reserved := sorted(RESERVED_OPTIONS & set(body.chat_template_kwargs or ())):
            raise ApiError(
                400, f"chat_template_kwargs may not set {reserved[0]}.", param="chat_template_kwargs"
            )
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        order, chat, tools = (
            Order(body),
            ChatFormat(self.codec, body.chat_template_kwargs),
            body.offered_tools(),
        )
        ids = chat.prompt_ids([message.for_template() for message in body.messages], tools).tolist()
        changes = {"top_logprobs": body.top_logprobs or 0}
        changes |= {} if body.max_completion_tokens is None else {"max_tokens": body.max_completion_tokens}
        params = self._params(body, len(ids), self.context, changes)
        self._add(order, ids, params, bool(body.logprobs), ChatChoice, tools, chat.opens_reasoning(ids))
        return order

    def _params(
        self, body: GenerationBody, length: int, max_tokens: int, changes: dict[str, Any]
    ) -> SamplingParams:
        require_room(length, self.context)
        room = self.context - length
        default = {"max_tokens": min(room, self.config.sampling.max_tokens or max_tokens)}
        params = self.config.sampling.params(**default | body.sampling() | changes)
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
        order: Order,
        ids: list[int],
        params: SamplingParams,
        with_logprobs: bool,
        kind: type[Choice],
        *own: Any,
    ) -> None:
        first, body = len(order.prompts) * params.n, order.body
        shared = self.codec, params, bool(body.stream), with_logprobs, bool(body.return_token_ids)
        order.prompts.append(ids)
        order.params.append(params)
        order.choices.append([kind(first + number, *shared, *own) for number in range(params.n)])

    def _as_text(self, prompt: str | list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        return self.codec.tokenizer.decode(prompt) if self.codec.tokenizer else ""
