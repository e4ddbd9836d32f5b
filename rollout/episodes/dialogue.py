"""Answers a model's turns, with the user's tools or environment. Nothing here makes its caller wait."""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from rollout.chat.arguments import with_declared_types
from rollout.chat.replies import BrokenCall, Schemas, ToolCall, for_default_reader
from rollout.chat.templates import ChatFormat
from rollout.chat.transcripts import reply_opening
from rollout.config import TrainConfig
from rollout.data.examples import Example
from rollout.data.prompts import prompt_encoder
from rollout.episodes.episode import Ending
from rollout.episodes.first_prompts import FirstPrompt, first_prompt
from rollout.episodes.instance import Instance
from rollout.episodes.observations import Message, Observation, as_content
from rollout.episodes.processes import CallFailed, CallLost, Host, Process
from rollout.episodes.sources import BUILT_IN_ENVIRONMENTS, start_host
from rollout.user_code import UserCode

logger = logging.getLogger(__name__)
MOST_CALLS_PER_TURN = 16


@dataclass(frozen=True)
class Response:
    observations: list[Message] = field(default_factory=list)
    ending: Ending | None = None
    reward: float = 0.0
    tool_errors: int = 0
    failure: str | None = None
    first_observation: Observation | None = None
    """From `begin`."""
    state: dict[str, Any] = field(default_factory=dict)
    """From `end`."""

    @classmethod
    def of_failure(cls, error: Exception) -> "Response":
        return cls(ending="environment_error", failure=str(error))


@contextmanager
def start_dialogue(
    config: TrainConfig, codes: list[UserCode], tools: Schemas, chat: ChatFormat | None
) -> Iterator["Dialogue | None"]:
    """Leaving it closes every episode that is still open."""
    if not (codes and chat) or config.episodes.agent:
        yield None
        return
    with closing(start_host(config, codes)) as host:
        yield Dialogue(config, host, tools, chat)


class Dialogue:
    def __init__(self, config: TrainConfig, host: Host, tools: Schemas, chat: ChatFormat) -> None:
        self.chat = chat
        self.has_instances = host.outline.class_name is not None
        """If so, an episode needs `begin` before its first turn, and `end` after its last."""
        self.max_open = config.episodes.max_open
        self._config = config.episodes
        self._host = host
        self._tools = tools
        self._names = [tool["function"]["name"] for tool in tools]
        self._encoder = prompt_encoder(config, chat.codec, chat, tools)
        self._instances: dict[object, Instance] = {}
        self._function_calls = threading.Semaphore(self.max_open)
        self._warned_of: set[str] = set()

    def begin(self, episode: object, example: Example) -> Future[Response]:
        return in_thread(lambda: self._begin(episode, example))

    def first_prompt(
        self, example: Example, observation: Observation | None, max_tokens: int
    ) -> FirstPrompt | None:
        """Apart from `begin`, as threads cannot share a tokenizer."""
        return first_prompt(example, observation, max_tokens, self._encoder, self._host.outline)

    def respond(
        self, episode: object, example: Example, prompt_ids: list[int], turn: int, text: str
    ) -> Future[Response]:
        """`turn` counts from 1, and `prompt_ids` is all that the model had seen before it."""
        is_last = turn >= self._config.max_turns
        reply_format = self.chat.reply_format
        opening = reply_opening(example.prompt, turn == 1, self.chat.opened_thought(prompt_ids))
        if self._config.environment in BUILT_IN_ENVIRONMENTS:
            text = for_default_reader(text, reply_format, opening)
        if self._config.environment:
            return in_thread(lambda: self._step(episode, text, is_last))
        calls = reply_format.split(opening + text, self._tools).calls
        if calls and not is_last:
            return in_thread(lambda: self._use_tools(episode, turn, calls))
        ended: Future[Response] = Future()
        ended.set_result(Response(ending="max_turns" if calls else "finished"))
        return ended

    def end(self, episode: object, has_failed: bool) -> Future[Response]:
        return in_thread(lambda: self._end(self._instances.pop(episode), has_failed))

    def _begin(self, episode: object, example: Example) -> Response:
        instance = self._instances[episode] = Instance(self._host, self._config.timeout_s)
        try:
            return Response(first_observation=instance.reset(example))
        except CallFailed as error:
            return Response.of_failure(error)

    def _step(self, episode: object, text: str, is_last: bool) -> Response:
        try:
            observation, reward, done = self._instances[episode].step(text)
        except CallFailed as error:
            return Response.of_failure(error)
        messages = [{"role": "user", "content": observation}] if isinstance(observation, str) else observation
        response = Response(messages, reward=reward)
        return replace(response, ending="finished" if done else "max_turns" if is_last else None)

    def _end(self, instance: Instance, has_failed: bool) -> Response:
        try:
            response = Response(reward=0.0 if has_failed else instance.final_reward())
        except CallFailed as error:
            response = Response.of_failure(error)
        try:
            response = replace(response, state=instance.state())
        except CallFailed as error:
            if not (has_failed or response.failure):
                response = Response.of_failure(error)
        try:
            instance.close()
        except CallFailed as error:
            # After a failure its process may be gone, and that has been reported.
            if not (isinstance(error, CallLost) and (has_failed or response.failure)):
                self._warn_once("close", f"{error}. The episode keeps its reward")
        return response

    def _use_tools(self, episode: object, turn: int, calls: list[ToolCall | BrokenCall]) -> Response:
        if len(calls) > MOST_CALLS_PER_TURN:
            problem = f"a turn may have at most {MOST_CALLS_PER_TURN} tool calls"
            calls = [BrokenCall(problem, calls[0].name, calls[0].id)]
        observations, errors = [], 0
        for index, call in enumerate(calls):
            try:
                content = self._call(episode, with_declared_types(call, self._tools))
            except CallFailed as error:
                if isinstance(error, CallLost) and self._is_method(call):
                    return replace(Response.of_failure(error), tool_errors=errors + 1)
                content, errors = as_content(f"Error: {error}".encode(errors="replace").decode()), errors + 1
            fields = self.chat.reply_format.result_fields(call, turn, index)
            observations.append({"role": "tool", **content, **fields})
        return Response(observations, tool_errors=errors)

    def _is_method(self, call: ToolCall | BrokenCall) -> bool:
        return isinstance(call, ToolCall) and call.name in self._host.outline.methods

    def _call(self, episode: object, call: ToolCall | BrokenCall) -> Message:
        if isinstance(call, BrokenCall):
            raise CallFailed(call.problem)
        if call.name not in self._names:
            raise CallFailed(f"there is no tool {call.name[:100]!r}; use one of {', '.join(self._names)}")
        if self._is_method(call):
            return self._call_in(self._instances[episode].process, call)
        with self._function_calls, closing(self._host.fork()) as process:
            return self._call_in(process, call)

    def _call_in(self, process: Process, call: ToolCall) -> Message:
        try:
            return process.ask(self._config.timeout_s, "call", call.name, call.arguments)
        except RecursionError:
            raise CallFailed("the arguments are nested too deeply") from None
        except CallFailed as error:
            self._warn_once(
                call.name, f"The tool {call.name} ({self._host.outline.tools[call.name]}) {error}"
            )
            raise type(error)(f"{call.name} {error}") from None

    def _warn_once(self, name: str, message: str) -> None:
        if name not in self._warned_of:
            self._warned_of.add(name)
            logger.warning("%s. Later failures of %s are not logged.", message, name)


def in_thread(work: Callable[[], Any]) -> Future[Any]:
    """A thread each, since they only wait for processes, and a queue would let slow ones stall the rest."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
