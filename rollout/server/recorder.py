"""Follows one episode's calls: what each is sampled from, with which settings, and what was answered."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from rollout.chat.histories import REASONING_KEYS, completed
from rollout.chat.templates import ChatFormat
from rollout.episodes.calls import conversations, token_ids_of
from rollout.episodes.episode import Ending, Episode
from rollout.errors import RolloutError
from rollout.images.marks import images_in
from rollout.server.call_queue import Draw
from rollout.server.callers import Caller
from rollout.server.chat_calls import ChatCall, ChatReply, Json
from rollout.server.errors import ApiError
from rollout.server.service import require_whole
from rollout.types import Group, Sample, SamplingParams

RUNS_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "max_tokens", "ignore_eos", "seed")
ENDING_OF_REFUSAL: dict[str, Ending] = {"context_length_exceeded": "length", "max_calls": "max_turns"}


@dataclass(frozen=True)
class _Context:
    """What a prompt depends on beside its messages."""

    setting: int
    """A hash of the tools and the template's options."""
    thoughts: frozenset[int]
    """The places of the messages whose reasoning it shows."""


class _Job:
    """A stream comes in one piece, so that no client acts on a part of what is trained."""

    def __init__(self, prompt_ids: list[int], samples: list[Sample]) -> None:
        self._group = require_whole(Group(prompt_ids, samples))

    async def events(self) -> AsyncIterator[tuple[int, Group]]:
        yield 0, self._group


class Recorder(Caller):
    def __init__(
        self,
        episode: Episode,
        params: SamplingParams,
        template_options: Json,
        max_calls: int,
        turn_ends: frozenset[int],
        draw: Draw,
    ) -> None:
        """`params` are the run's, with a seed for this episode alone."""
        super().__init__()
        self.episode = episode
        self.refusal: Json | None = None
        """The error that its latest request got, if it got one."""
        self._params = params
        self._template_options = template_options
        self._max_calls = max_calls
        self._turn_ends = turn_ends
        self._draw = draw
        self._contexts: list[_Context | None] = []
        """For each of the episode's calls, with its reply. None if no later call can go on from it."""
        self._open_contexts: WeakKeyDictionary[ChatCall, _Context] = WeakKeyDictionary()
        self._repeats: Counter[int] = Counter()
        self._in_flight = 0
        self._last_active = time.monotonic()
        self._is_closed = False

    @property
    def idle_seconds(self) -> float:
        """For how long the agent has not been waiting for the model."""
        return 0.0 if self._in_flight else time.monotonic() - self._last_active

    @property
    def ending_of_failure(self) -> Ending:
        return ENDING_OF_REFUSAL.get(self.refusal["code"] if self.refusal else "", "environment_error")

    def restart_clock(self) -> None:
        self._last_active = time.monotonic()

    def close(self) -> None:
        self._is_closed = True

    def adapt(self, call: ChatCall) -> ChatCall:
        """Its own stop strings stay, since an agent's parser may need them."""
        if images_in(call.messages):
            raise call.refusal("messages", "An agent's calls cannot have images in training.")
        stop = call.sampling.get("stop") or []
        sampling = call.sampling | {name: getattr(self._params, name) for name in RUNS_SAMPLING}
        sampling["stop"] = [*self._params.stop, *([stop] if isinstance(stop, str) else stop)]
        return replace(
            call,
            model=None,
            sampling=sampling,
            stops_at_context=True,
            thinking=None,
            effort=None,
            unsupported={},
            template_options=call.template_options | self._template_options,
        )

    def prompt_ids(self, call: ChatCall, chat: ChatFormat) -> list[int]:
        text = chat.prompt_text(call.messages, call.tools, call.has_prefill)
        thoughts = [_reasoning(message) for message in call.messages]
        self._open_contexts[call] = context = _Context(
            hash(json.dumps([call.tools, call.template_options], default=str)),
            frozenset(place for place, thought in enumerate(thoughts) if thought and thought in text),
        )
        return self._continued(call.messages, context, text, chat) or chat.encode(text).tolist()

    @asynccontextmanager
    async def running(
        self, prompts: list[Any], params: list[SamplingParams], streams: bool
    ) -> AsyncIterator[_Job]:
        """As `Service.running`. Noise is keyed by the prompt, and not by the order of concurrent calls."""
        [prompt_ids], [asked] = prompts, params
        if self._is_closed:
            raise ApiError(401, "This key's episode has ended.", "invalid_api_key")
        if self._repeats.total() + asked.n > self._max_calls:
            raise ApiError(
                400, f"An episode may draw episodes.max_calls={self._max_calls} replies.", "max_calls"
            )
        first = self._repeats[prompt := hash(tuple(prompt_ids))]
        self._repeats[prompt] += asked.n
        # Each is drawn on its own, since only samples that are all unfinished can go on together.
        single = asked if asked.n == 1 else replace(asked, n=1)
        self._in_flight += 1
        try:
            draws = [self._draw(prompt_ids, single, first + index) for index in range(asked.n)]
            samples = await asyncio.gather(*map(asyncio.wrap_future, draws))
        finally:
            self.restart_clock()
            self._in_flight -= 1
        if any(sample.finish_reason == "error" for sample in samples):
            self.episode = replace(self.episode, ending="error")
        yield _Job(prompt_ids, samples)

    def answered(self, call: ChatCall, group: Group, replies: list[ChatReply]) -> None:
        context, self.refusal = self._open_contexts.pop(call), None
        if self._is_closed:
            return
        for sample, reply in zip(group.samples, replies, strict=True):
            request, message = call.messages, reply.as_message()
            if call.has_prefill:
                *request, start = request
                message["content"] = start["content"] + message["content"]
            thoughts = context.thoughts | ({len(request)} if reply.reasoning else set())
            # Its tokens may end in a stop string, which the agent never saw.
            is_cut = sample.finish_reason == "stop" and sample.token_ids[-1] not in self._turn_ends
            self._contexts.append(None if is_cut else replace(context, thoughts=thoughts))
            self.episode = self.episode.after_call(
                group.prompt_ids, sample, [*request, message], self._params.max_tokens
            )

    def failed(self, error: ApiError) -> None:
        self.refusal = error.body["error"]

    def _continued(
        self, messages: list[Json], context: _Context, text: str, chat: ChatFormat
    ) -> list[int] | None:
        """An earlier call's tokens and what follows its reply, if `text` is only another spelling of that."""
        calls = self.episode.calls
        replies = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        if not replies or (count := replies[-1] + 1) == len(messages):
            return None
        sent = list(map(_essentials, messages[:count]))
        matches = [
            number
            for number, earlier in enumerate(conversations(calls))
            if len(earlier) == count
            and self._contexts[number] == context
            and list(map(_essentials, earlier)) == sent
        ]
        if not matches:
            return None
        # Of replies that read alike, one that nothing has gone on from.
        ends = {call.sequence: number for number, call in enumerate(calls)}.values()
        number = max(matches, key=lambda each: each in ends)
        own = [call for call in calls[: number + 1] if call.sequence == calls[number].sequence]
        known, added = token_ids_of(own).tolist(), completed(messages[count - 1 :])[1:]
        try:
            return known + chat.observation_ids(added, known[-1], len(replies) == 1, ending=text)
        except RolloutError:  # some templates move their tools or system text to the last question
            return None


def _reasoning(message: Json) -> str:
    return next((text.strip() for key in REASONING_KEYS if (text := message.get(key))), "")


def _essentials(message: Json) -> tuple[object, ...]:
    """Without what SDKs change as they send a reply back: ids, outer spaces, and the spelling of JSON."""
    if message["role"] != "assistant":
        return message["role"], message["content"], message.get("name")
    calls = [
        (call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())
    ]
    return message["role"], message["content"].strip(), _reasoning(message), calls
