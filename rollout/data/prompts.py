"""The one path from a row to the tokens that the model is given."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rollout.chat import hermes
from rollout.chat.conversations import as_chat
from rollout.chat.replies import Schemas
from rollout.chat.targets import Span, Tokens, chat_spans, continuation_spans
from rollout.chat.templates import ChatFormat
from rollout.config import RowsConfig, TrainConfig
from rollout.data import arithmetic
from rollout.data.examples import Example
from rollout.engine.text import EncodedPrompt, TextCodec
from rollout.errors import RolloutError, prefixed_errors
from rollout.images.marks import images_in

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, eq=False)
class Problem:
    prompt_ids: np.ndarray
    example: Example
    dataset: str | None = None
    """The name of its set, if the sets have names."""
    tokens: Tokens | None = None
    """For supervised training: the whole row, with its targets."""
    source_name: str | None = None
    """What the metrics call its row's `data_source`, if that has figures of its own."""

    @property
    def encoded(self) -> EncodedPrompt:
        return EncodedPrompt(self.prompt_ids, self.example.images)

    @property
    def set_names(self) -> list[str]:
        """Under each of these it counts in the metrics, as well as overall."""
        return [name for name in (self.dataset, self.source_name) if name is not None]


@dataclass(frozen=True)
class PromptLimit:
    """A prompt is never truncated: it would no longer be the question that its answer belongs to."""

    data: RowsConfig
    context_length: int
    max_tokens: int
    max_tokens_key: str = "sampling.max_tokens"

    @property
    def tokens(self) -> int:
        return min(self.context_length - self.max_tokens, self.data.max_prompt_tokens or self.context_length)

    def refuse_or_warn(self, origin: str, length: int, overlong: int, total: int) -> None:
        """`origin` and `length` are those of the first prompt that is too long."""
        if self.tokens == self.data.max_prompt_tokens:
            cause, remedy = f"is past data.max_prompt_tokens={self.tokens}", "Raise that"
        else:
            cause = f"and {self.max_tokens} new ones pass the context length of {self.context_length}"
            remedy = f"Lower {self.max_tokens_key}, raise engine.max_model_len if the model allows"
        first = f"{origin}: a prompt of {length} tokens {cause}"
        report_overlong(self.data, "prompts", first, remedy, overlong, total)


def report_overlong(data: RowsConfig, what: str, first: str, remedy: str, overlong: int, total: int) -> None:
    summary = f"{first}. In all, {overlong} of {total} are too long."
    if overlong == total:
        raise RolloutError(f"{summary} {remedy}, or shorten the {what}.")
    if data.overlong == "error":
        raise RolloutError(f"{summary} {remedy}, or set data.overlong=drop.")
    logger.warning("%s They are left out.", summary)


class PromptEncoder:
    def __init__(self, text: TextCodec, chat: ChatFormat, system_prompt: str | None, tools: Schemas) -> None:
        """`system_prompt` is for rows that have none. `tools` are those that an episode can run."""
        self._text = text
        self.chat = chat
        self._system_prompt = system_prompt
        self._runnable_tools = tools

    def encode(self, example: Example) -> np.ndarray:
        if isinstance(example.prompt, str) and not self._text.tokenizer.chat_template:  # a base model
            return self.encode_without_template(example)
        return self.chat.encode(self._prompt_text(example), example.images)

    def spans(self, example: Example) -> list[Span]:
        """The text of the row with its reference, for supervised training."""
        spans = self._spans_with_markers(example)
        texts = self._text.with_placeholders([span.text for span in spans], images_in(example.with_reference))
        return [span._replace(text=text) for span, text in zip(spans, texts, strict=True)]

    def _spans_with_markers(self, example: Example) -> list[Span]:
        chat, prompt = self._chat_for(example), as_chat(example.prompt, None)
        whole = example.with_reference
        if all(message["role"] != "assistant" for message in whole):
            raise RolloutError(
                "There is nothing to learn from: it has no assistant's message and no reference. Name the "
                f"reference's column with data.answer_key. Its keys are {list(example.row)}."
            )
        has_template = bool(self._text.tokenizer.chat_template)
        if has_template and (prompt[-1]["role"] == "assistant" or self.is_rendered(example)):
            return continuation_spans(chat, self._prompt_text(example), whole[len(prompt) :])
        messages = as_chat(whole, example.context.system or self._system_prompt)
        return chat_spans(chat, messages, self._offered(example.tools), last_turn_only=False)

    def _prompt_text(self, example: Example) -> str:
        system, tools = example.context.system or self._system_prompt, self._offered(example.tools)
        chat, messages = self._chat_for(example), as_chat(example.prompt, system)
        if self.is_rendered(example):
            rendered = messages[-1]["content"]
            _require_within(
                rendered, [message["content"].strip() for message in messages[:-1]], "system text"
            )
            _require_within(rendered, _names(tools), "tools")
            return chat.with_bos(rendered)
        return chat.prompt_text(messages, tools, begun=messages[-1]["role"] == "assistant")

    def is_rendered(self, example: Example) -> bool:
        messages = example.messages
        is_one_turn = [message["role"] for message in messages] in (["user"], ["system", "user"])
        return is_one_turn and self._chat_for(example).is_rendered(messages[-1]["content"])

    def encode_without_template(self, example: Example) -> np.ndarray:
        if not isinstance(example.prompt, str):
            raise RolloutError("Its prompt is chat messages, which need the chat template. Leave out --raw.")
        system, tools = example.context.system or self._system_prompt, self._offered(example.tools)
        parts = [system, hermes.offer(tools) if tools else None, example.prompt]
        return self._text.encode("\n\n".join(filter(None, parts)))

    def encode_as_given(self, example: Example) -> np.ndarray:
        """Without the row's context, and whatever the template makes of it."""
        messages = as_chat(example.prompt, self._system_prompt)
        return self.chat.unchecked_prompt_ids(messages, self._runnable_tools)

    def _chat_for(self, example: Example) -> ChatFormat:
        return self.chat.with_options(example.context.template_options)

    def _offered(self, own_tools: Schemas) -> Schemas:
        if not (own_tools and self._runnable_tools):
            return own_tools or self._runnable_tools
        own, runnable = _names(own_tools), _names(self._runnable_tools)
        if unknown := [name for name in own if name not in runnable]:
            raise RolloutError(
                f"It offers the tool {unknown[0]!r}, which episodes.tools cannot run. "
                "Add it there, or set data.ignore_columns=[tools]."
            )
        return [*own_tools, *(tool for tool in self._runnable_tools if tool["function"]["name"] not in own)]


def prompt_encoder(config: TrainConfig, text: TextCodec, chat: ChatFormat, tools: Schemas) -> PromptEncoder:
    if text.tokenizer is None:
        raise RolloutError(f"{config.model.path} has no tokenizer, which training needs. Add its files.")
    system_prompt = config.data.system_prompt
    if config.data.train == arithmetic.NAME and system_prompt is None:
        system_prompt = arithmetic.SYSTEM_PROMPT
    return PromptEncoder(text, chat, system_prompt, tools)


def check_template(config: TrainConfig, chat: ChatFormat, tools: Schemas, has_episodes: bool) -> None:
    codec, path = chat.codec, config.model.path
    if has_episodes and not codec.tokenizer.chat_template:
        raise RolloutError(f"{path} has no chat template, which episodes need. Use a chat model.")
    if has_episodes:
        with prefixed_errors(f"{path} cannot run these episodes. "):
            chat.require_episodes(tools)
    for end in codec.turn_ends:
        if codec.token_id(end) is None and end not in config.sampling.stop:
            logger.warning(
                "The chat template of %s ends a turn with %r, which is not one token, so a sample does not "
                "stop there. Add it to sampling.stop.",
                path,
                end,
            )


def _names(tools: Schemas) -> list[str]:
    return [tool["function"]["name"] for tool in tools]


def _require_within(rendered: str, texts: Sequence[str], what: str) -> None:
    if any(text not in rendered for text in texts):
        raise RolloutError(
            f"Its prompt is already in the chat template, so the {what} cannot be added. "
            f"Give plain text or chat messages, or leave out the {what}."
        )
