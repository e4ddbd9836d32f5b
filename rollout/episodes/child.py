"""Calls a user's tools, environment or agent, and checks what they return. It must not import torch."""

import inspect
import math
import reprlib
from collections.abc import Callable
from functools import cached_property, partial
from numbers import Real
from typing import Any

from rollout.episodes.access import Access
from rollout.episodes.event_loop import EventLoop
from rollout.episodes.observations import Message, Observation, as_content, as_messages
from rollout.episodes.outline import Loaded, Outline
from rollout.episodes.processes import BrokenContract
from rollout.episodes.state import public_state
from rollout.images.marks import IMAGE_MARK, IMAGES
from rollout.user_code import Parameters, place_of


class Child:
    """Its methods are the requests. They return plain values, as the driver lacks a user's classes."""

    def __init__(
        self, loaded: Loaded, outline: Outline, options: dict[str, Any], most_characters: int
    ) -> None:
        self._loaded = loaded
        self._outline = outline
        self._options = options
        self._most_characters = most_characters
        self._instance: Any = None

    @cached_property
    def loop(self) -> EventLoop:
        """Made after the fork, as processes cannot share one."""
        return EventLoop()

    def schemas(self) -> list[dict[str, Any]]:
        tool_class = self._loaded.get(self._outline.class_name or "")
        return [_schema(name, self._tool(name, tool_class)) for name in self._outline.tools]

    def call(self, name: str, arguments: dict[str, Any]) -> Message:
        return self._cut(as_content(self.loop.call(partial(self._tool(name, self._instance), **arguments))))

    def create(self, row: dict[str, Any]) -> None:
        assert self._outline.class_name
        is_environment = self._outline.is_environment
        form = "(row, **episodes.options)" if is_environment else "(**episodes.options)"
        arguments = [row] if is_environment else []
        self._instance = self._hook(self._loaded[self._outline.class_name], form, arguments, self._options)
        if is_environment and not hasattr(self._instance, "step"):
            raise BrokenContract(
                "gave an object with no step(text). A class whose methods are tools goes in episodes.tools"
            )

    def reset(self, row: dict[str, Any]) -> Observation | None:
        if not callable(reset := getattr(self._instance, "reset", None)):
            return None
        columns = Parameters.of(reset).select(row)
        observation = self._hook(reset, f"the row's columns ({', '.join(row)}) by name", [], columns)
        # It is not cut, since it is the question.
        if messages := as_messages(observation):
            return [each | {"content": _encodable(each["content"])} for each in messages]
        if observation is None:
            return None
        content = as_content(observation)
        return _as_plain_observation(content | {"content": _encodable(content["content"])})

    def step(self, text: str) -> tuple[Observation, float, bool]:
        match result := self._hook(self._instance.step, "(text)", [text], {}):
            case (observation, reward, done):
                return self._step_observation(observation), _finite(reward), bool(done)
        raise BrokenContract(f"must return (observation, reward, done), not {reprlib.repr(result)}")

    def get_reward(self) -> float:
        return _finite(self._hook(self._instance.get_reward, "no arguments", [], {}))

    def take_access(self, access: Access) -> None:
        access.take()

    def run_agent(self, row: dict[str, Any], needs_reward: bool) -> float:
        [agent] = self._loaded.values()
        reward = self.loop.call(partial(agent, row))
        return _finite(reward) if needs_reward or isinstance(reward, Real) else 0.0

    def state(self) -> dict[str, Any]:
        return {} if self._instance is None else public_state(self._instance)

    def close(self) -> None:
        """Only the first call reaches the instance."""
        instance, self._instance = self._instance, None
        if "close" not in self._outline.methods and callable(close := getattr(instance, "close", None)):
            self._hook(close, "no arguments", [], {})

    def _tool(self, name: str, owner: object) -> Callable[..., Any]:
        return getattr(owner, name) if name in self._outline.methods else self._loaded[name]

    def _hook(
        self, function: Callable[..., Any], form: str, values: list[Any], keywords: dict[str, Any]
    ) -> Any:
        try:
            inspect.signature(function).bind(*values, **keywords)
        except TypeError as error:
            raise BrokenContract(f"cannot be called with {form}: {error}") from None
        return self.loop.call(partial(function, *values, **keywords))

    def _step_observation(self, value: Any) -> Observation:
        if not (messages := as_messages(value)):
            return _as_plain_observation(self._cut(as_content("" if value is None else value)))
        if any(each["role"] == "assistant" for each in messages):
            raise BrokenContract("returned a message of the assistant. Return only the new messages")
        return list(map(self._cut, messages))

    def _cut(self, message: Message) -> Message:
        text = message["content"]
        if (excess := len(text) - self._most_characters) > 0:
            text = f"{text[: self._most_characters]}\n[{excess} more characters were cut]"
        shown = {IMAGES: message[IMAGES][: text.count(IMAGE_MARK)]} if IMAGES in message else {}
        return message | {"content": _encodable(text)} | shown


def _as_plain_observation(content: Message) -> Observation:
    return [{"role": "user", **content}] if IMAGES in content else content["content"]


def _schema(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        schema = get_json_schema(function)
    except Exception as error:
        raise BrokenContract(f"failed at {name} ({place_of(function)}): {str(error).rstrip('.')}") from None
    return schema | {"function": schema["function"] | {"name": name}}


def _finite(reward: Any) -> float:
    if not (isinstance(reward, Real) and math.isfinite(reward)):
        raise BrokenContract(f"gave the reward {reprlib.repr(reward)}, not a finite number")
    return float(reward)


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
