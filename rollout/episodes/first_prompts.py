"""Adds what `reset` returned to a row's prompt. Each sample of a group may get another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rollout.chat.conversations import Messages, as_chat
from rollout.data.examples import Example
from rollout.data.prompts import PromptEncoder
from rollout.episodes.observations import Observation
from rollout.episodes.outline import Outline
from rollout.errors import RolloutError


@dataclass(frozen=True)
class FirstPrompt:
    prompt: str | Messages
    prompt_ids: np.ndarray
    max_tokens: int
    """What the observation leaves, since the engine's context has room for only the row's own prompt."""


def first_prompt(
    example: Example,
    observation: Observation | None,
    max_tokens: int,
    encoder: PromptEncoder,
    outline: Outline,
) -> FirstPrompt | None:
    """None if the row's prompt stays as it is. A refusal has the form of an episode's failure."""
    label = outline.label("reset")
    if not observation:
        if example.prompt:
            return None
        raise RolloutError(
            f"{label} returned no observation, and the row has no prompt. Its keys are {list(example.row)}"
        )
    if encoder.is_rendered(example):
        raise RolloutError(f"{label} returned an observation, but the prompt is already in the chat template")
    separator = "\n\n" if outline.is_environment else ""  # TRL, whose classes these may be, puts none

    messages = [{"role": "user", "content": observation}] if isinstance(observation, str) else observation
    if messages[-1]["role"] == "assistant":
        raise RolloutError(
            f"{label} returned messages that end with the assistant's, so none is left to answer"
        )

    def prompt_with(new: Sequence[Mapping[str, Any]]) -> str | Messages:
        if isinstance(observation, str):
            return _extended(example.prompt, new[0]["content"], separator)
        return _followed_by(example.prompt, [dict(message) for message in new])

    prompt_ids = encoder.chat.with_marks_as_text(
        messages, lambda new: encoder.encode(replace(example, prompt=prompt_with(new)))
    )
    added = max(0, len(prompt_ids) - len(encoder.encode(example)))
    if added >= max_tokens:
        raise RolloutError(
            f"{label} returned an observation of {added} tokens, which leaves none of "
            f"max_tokens={max_tokens} for a reply. Raise sampling.max_tokens"
        )
    return FirstPrompt(prompt_with(messages), prompt_ids, max_tokens - added)


def _followed_by(prompt: str | Messages, messages: Messages) -> Messages:
    """A system message that opens them still comes first, after the row's own."""
    earlier = as_chat(prompt, None) if prompt else []
    if messages[0]["role"] != "system":
        return [*earlier, *messages]
    system = [message["content"] for message in (*earlier, messages[0]) if message["role"] == "system"]
    rest = [message for message in earlier if message["role"] != "system"]
    return [{"role": "system", "content": "\n\n".join(system)}, *rest, *messages[1:]]


def _extended(prompt: str | Messages, text: str, separator: str) -> str | Messages:
    """The text goes at the end of the last user message."""
    messages = list(as_chat(prompt, None))
    places = [place for place, message in enumerate(messages) if message["role"] == "user"]
    if not places:
        return [*messages, {"role": "user", "content": text}]
    last = messages[places[-1]]
    content = separator.join(filter(None, [last["content"], text]))
    messages[places[-1]] = {**last, "content": content}
    return content if isinstance(prompt, str) else messages
