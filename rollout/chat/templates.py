"""Renders prompts and observations with a model's chat template, and sees that it drops nothing."""

import copy
import itertools
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, TypeVar

import numpy as np

from rollout.chat import hermes, histories, probes
from rollout.chat.formats import learn_traits
from rollout.chat.histories import Messages as Messages
from rollout.chat.replies import THINK, Schemas
from rollout.chat.turn_marks import TurnMarks
from rollout.engine.text import TextCodec
from rollout.errors import RolloutError
from rollout.images.marks import images_in
from rollout.images.stored import StoredImage

Value = TypeVar("Value")
_PROBE = "\ue000"  # a private-use character, which no template has
_ANY_MODELS_MARK = re.compile(r"<[|\uff5c][^<>\s]{1,40}[|\uff5c]>")
_CONTINUE = {"add_generation_prompt": False, "continue_final_message": True}
_THOUGHT_TAG_TOKENS = 32  # enough for a tag that is spelled in bytes, and some spaces
_MOST_REMEMBERED, _LONGEST_KEY = 128, 2048
_marks_of = lru_cache(maxsize=4)(TurnMarks)


class ChatFormat:
    def __init__(self, text: TextCodec, options: Mapping[str, Any] | None = None) -> None:
        self.codec = text
        self._options = dict(options or {})
        self.traits = learn_traits(text, self._options)
        self.reply_format = self.traits.reply_format
        self._by_options: dict[object, ChatFormat] = {}
        self._dropped_by_shape: dict[object, list[int]] = {}
        self._unshown_by_shape: dict[object, list[str]] = {}

    def with_options(self, options: Mapping[str, Any]) -> "ChatFormat":
        """Without new probes, since each row or request may have options of its own."""
        if not options:
            return self

        def derived() -> ChatFormat:
            chat = copy.copy(self)
            chat._options = self._options | dict(options)
            chat._by_options, chat._dropped_by_shape, chat._unshown_by_shape = {}, {}, {}
            for cached in ("_sample_prompt", "_reply_header"):
                vars(chat).pop(cached, None)
            return chat

        return _remembered(self._by_options, repr(options), derived)

    def require_readable_calls(self) -> None:
        if problem := self.traits.tool_problem:
            raise RolloutError(f"The model's chat template {problem}. Use another template, or no tools.")

    def require_episodes(self, tools: Schemas) -> None:
        """Tries all that an episode will ask of the template."""
        if tools:
            self.require_readable_calls()
        self.prompt_ids([probes.QUESTION], tools)
        observations = [{"role": "tool", "content": "?"}] * 2 if tools else [probes.QUESTION]
        for is_first in (True, False):
            self._require_shown(observations, is_first)

    def prompt_ids(self, messages: Messages, tools: Schemas = ()) -> np.ndarray:
        return self.encode(self.prompt_text(messages, tools), images_in(messages))

    def prompt_text(self, messages: Messages, tools: Schemas = (), begun: bool = False) -> str:
        """With `begun`, the last message is the start of the reply, and the model goes on from it."""
        messages, options = self._for_template(messages, tools)
        if dropped := self._dropped(messages):
            raise RolloutError(
                f"The model's chat template leaves out a message with the role "
                f"{messages[dropped[0]].get('role')!r}. Use one system message, first, and otherwise "
                "the roles user, assistant and tool."
            )
        if not begun:
            return self.codec.render(messages, options)
        start = messages[-1]["content"]
        if not start.lstrip().startswith(THINK):
            return self.codec.render(messages, options | _CONTINUE)
        # Templates take a message's thinking for finished, and would cut it or put an empty one before it.
        before = self.codec.render(messages[:-1], options)
        if THINK in self._sample_prompt.rpartition(_PROBE)[2]:
            before = before.rpartition(THINK)[0]
        return self.with_bos(before + start)

    def render(self, messages: Messages, tools: Schemas, starts_reply: bool) -> str:
        """With no check that the template shows every message."""
        messages, options = self._for_template(messages, tools)
        return self.codec.render(messages, options | {"add_generation_prompt": starts_reply})

    def with_bos(self, text: str) -> str:
        """With a BOS only if the template writes one, and the text has lost it."""
        bos = self.codec.tokenizer.bos_token
        if bos and self._sample_prompt.startswith(bos) and not text.lstrip().startswith(bos):
            return bos + text
        return text

    def encode(self, rendered: str, images: Sequence[StoredImage] = ()) -> np.ndarray:
        return self.codec.encode_rendered(self.codec.with_placeholders([rendered], images)[0])

    def unchecked_prompt_ids(self, messages: Messages, tools: Schemas) -> np.ndarray:
        return self.codec.encode(*self._for_template(messages, tools))

    def is_rendered(self, text: str) -> bool:
        """Whether it is already a whole prompt in this template. One that only starts like it is refused."""
        opening = text.lstrip()
        first_mark = self._marks.pattern.match(opening)
        if not self._reply_header:
            return bool(first_mark)
        earlier, header, last_turn = text.rpartition(self._reply_header)
        # A question that only quotes the header has no turn before it, or starts with words of its own.
        is_framed = first_mark or (self._may_open_with_text and last_turn.strip() in self._sample_prompt)
        if header and is_framed and self._marks.pattern.search(earlier):
            if self._marks.ends_a_turn(last_turn):
                raise RolloutError(
                    "Its prompt is already in the chat template, but goes on past the start of the "
                    f"last reply. End it with {self._reply_header!r}, or give chat messages."
                )
            return True
        starts_a_turn = first_mark and first_mark[0] in self._sample_prompt and first_mark[0] != THINK
        if starts_a_turn or _ANY_MODELS_MARK.match(opening):
            raise RolloutError(
                f"Its prompt starts like a chat template's output, but lacks this model's "
                f"{self._reply_header!r}. Give plain text or chat messages."
            )
        return False

    def opened_thought(self, prompt_ids: Sequence[int]) -> str:
        """The tag with which the prompt has opened the reply's reasoning, if it has."""
        for tag, _ in self.reply_format.thought_tags:
            if tag == THINK:
                is_open = self._marks.thinking_is_open(prompt_ids)
            else:
                ending = self.codec.vocabulary.decode(prompt_ids[-_THOUGHT_TAG_TOKENS:])
                is_open = ending.rstrip().endswith(tag)
            if is_open:
                return tag
        return ""

    def observation_ids(
        self, observations: Messages, last_token: int, is_first: bool = True, ending: str | None = None
    ) -> list[int]:
        """All that the template puts between a reply that ends in `last_token` and the next reply.

        With `ending`, the text of a whole prompt, it is refused unless that ends in the same way.
        """
        self._require_shown(observations, is_first)
        # A turn mark's spelling in an observation stays text, and cannot end the turn.
        fence = secrets.token_hex(16)
        shown = [{**message, "content": self._fenced(message["content"], fence)} for message in observations]
        text = self.after_reply(shown, is_first)
        if ending is not None and not ending.endswith(text.replace(fence, "")):
            raise RolloutError("The model's chat template shows these messages otherwise in a whole chat.")
        pieces = text.split(fence)
        pieces[::2] = self.codec.with_placeholders(pieces[::2], images_in(observations))
        ids = self._ids_of_fenced(pieces)
        # A drawn token cannot be replaced, so gpt-oss's <|return|> stands for the template's <|end|>.
        turn_ends = set(map(self.codec.token_id, self.reply_format.TURN_ENDS))
        if ids and {ids[0], last_token} <= turn_ends:
            return ids[1:]
        # The model has itself written the end of its turn, and any marks that lead up to it.
        end = self.codec.turn_end_pattern.search(text)
        is_drawn = end and last_token in self.codec.eos_ids and self.codec.token_id(end[0]) == last_token
        if end and is_drawn and not self._marks.pattern.sub("", text[: end.start()]).strip():
            return ids[ids.index(last_token) + 1 :]
        return ids

    def with_marks_as_text(self, added: Messages, encode: Callable[[Messages], np.ndarray]) -> np.ndarray:
        """`encode` builds a prompt around `added`, in which a turn mark's spelling stays text."""
        fence = secrets.token_hex(16)
        fenced = [{**message, "content": self._fenced(message["content"], fence)} for message in added]
        if fenced == added:
            return encode(added)
        rendered = self.codec.tokenizer.decode(encode(fenced), clean_up_tokenization_spaces=False)
        return np.array(self._ids_of_fenced(rendered.split(fence)), np.int32)

    def tokenize(self, text: str) -> list[int]:
        return self.codec.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _require_shown(self, observations: Messages, is_first: bool) -> None:
        roles = [message["role"] for message in observations]

        def unshown() -> list[str]:
            probed = [{"role": role, "content": f"probe-{index}."} for index, role in enumerate(roles)]
            text = self.after_reply(probed, is_first)
            return [message["role"] for message in probed if message["content"] not in text]

        for role in _remembered(self._unshown_by_shape, (is_first, *roles), unshown):
            raise RolloutError(
                f"The model's chat template does not show a message with the role {role!r} "
                "after a reply, so the model would never see it."
            )

    def after_reply(self, observations: Messages, is_first: bool) -> str:
        """From the end of a reply's text, or of its calls, to the start of the next reply."""
        anchor = secrets.token_hex(16)
        results = list(itertools.takewhile(lambda message: message["role"] == "tool", observations))
        if not (results and self.traits.writes_calls):
            chat = [probes.QUESTION, {"role": "assistant", "content": anchor}, *observations]
            return self.codec.render(*self._for_template(chat, ())).partition(anchor)[2]
        # Templates find a result's name and place by its call, and some write the first results otherwise.
        earlier = [] if is_first else probes.calls_with([{"role": "tool", "content": "?"}], [{"text": "?"}])
        batches = [[each] for each in results] if self.traits.has_one_call_per_message else [results]
        text = ""
        for batch in batches:
            is_last = batch is batches[-1]
            chat = [probes.QUESTION, *earlier, *probes.calls_with(batch, [{"text": anchor}] * len(batch))]
            chat += observations[len(results) :] if is_last else []
            messages, options = self._for_template(chat, probes.TOOLS)
            after = self.codec.render(messages, options | {"add_generation_prompt": is_last}).rpartition(
                anchor
            )[2]
            if not (end := self.codec.turn_end_pattern.search(after)):
                raise RolloutError(
                    "The model's chat template has no mark between tool calls and their results, "
                    "at which the model could stop."
                )
            text += after[end.end() if text else end.start() :]
        return text

    def _fenced(self, text: str, fence: str) -> str:
        return self._marks.pattern.sub(lambda mark: fence + mark[0] + fence, text)

    def _ids_of_fenced(self, pieces: list[str]) -> list[int]:
        """Every second piece is a mark that stood between fences."""
        ids: list[int] = []
        for index, piece in enumerate(pieces):
            ids += self._marks.as_text(piece) if index % 2 else self.tokenize(piece)
        return ids

    @property
    def _marks(self) -> TurnMarks:
        return _marks_of(self.codec.tokenizer)

    @cached_property
    def _sample_prompt(self) -> str:
        return self.codec.render([{"role": "user", "content": _PROBE}], self._options)

    @cached_property
    def _reply_header(self) -> str:
        """What starts a reply, such as "<|im_start|>assistant". Empty unless it has a turn mark."""
        without_header = self._options | {"add_generation_prompt": False}
        question = self.codec.render([{"role": "user", "content": _PROBE}], without_header)
        header = self._sample_prompt.removeprefix(question) or question.rpartition(_PROBE)[2]
        header = header.rpartition(_PROBE)[2]
        for tag, _ in self.reply_format.thought_tags:
            header = header.partition(tag)[0]
        header = header.strip()
        return header if self._marks.pattern.search(header) else ""

    @cached_property
    def _may_open_with_text(self) -> bool:
        """As DeepSeek's prompts do, whose system text has no mark before it."""
        prompt = self.codec.try_render([{"role": "system", "content": "?"}, probes.QUESTION], self._options)
        opening = (prompt or self._sample_prompt).removeprefix(self.codec.tokenizer.bos_token or "")
        return not self._marks.pattern.match(opening.lstrip())

    def _for_template(self, messages: Messages, tools: Schemas) -> tuple[Messages, dict[str, Any]]:
        """The one way from messages and tools to what the template is given."""
        traits, options, messages = self.traits, self._options, histories.completed(messages)
        if tools and traits.lists_tools:
            options = options | {"tools": self.reply_format.template_tools(tools)}
        if tools or any(message.get("role") == "tool" or "tool_calls" in message for message in messages):
            has_system = messages[0].get("role") == "system"
            messages = self._with_tools_shown(messages, tools)
            if not (traits.takes_system or has_system) and messages[0].get("role") == "system":
                messages = histories.alternating([{**messages[0], "role": "user"}, *messages[1:]])
        messages = self.reply_format.template_messages(messages)
        return histories.alternating(messages) if traits.roles_alternate else messages, options

    def _with_tools_shown(self, messages: Messages, tools: Schemas) -> Messages:
        """What the template would drop of tools, calls and results becomes text."""
        traits = self.traits
        if not (traits.writes_calls or traits.lists_tools):
            return self.reply_format.as_plain_messages(messages, tools)
        if not traits.writes_calls:
            if any("tool_calls" in message for message in messages):
                self.require_readable_calls()
            return [hermes.with_calls_as_text(message) for message in messages]
        if traits.has_one_call_per_message:
            messages = histories.one_call_each(messages)
        if traits.takes_arguments_as_text:
            messages = [histories.with_arguments_as_text(message) for message in messages]
        if traits.lists_tools:
            return messages
        form = self.reply_format.call_form
        return hermes.with_offer(messages, tools, form.example if form else hermes.EXAMPLE)

    def _dropped(self, messages: Messages) -> list[int]:
        """Templates pass over roles that they do not know. What they keep of replies is their own choice."""
        roles = tuple(message.get("role") for message in messages)
        if {*roles[1:]} <= {"user", "assistant"} and roles[:1] == ("user",) and _PROBE in self._sample_prompt:
            return []

        def dropped() -> list[int]:
            texts = {index: f"{_PROBE}{index}." for index, role in enumerate(roles) if role != "assistant"}
            probed = [
                {**message, "content": texts[index]} if index in texts else message
                for index, message in enumerate(messages)
            ]
            rendered = self.codec.render(probed, self._options)
            shown = set(re.findall(rf"{_PROBE}\d+\.", rendered))
            return [index for index, text in texts.items() if text not in shown]

        return _remembered(self._dropped_by_shape, roles, dropped)


def _remembered(known: dict[object, Value], key: object, make: Callable[[], Value]) -> Value:
    """Within bounds, since a server's clients choose the keys."""
    if (value := known.get(key)) is None:
        value = make()
        if len(known) < _MOST_REMEMBERED and len(repr(key)) < _LONGEST_KEY:
            known[key] = value
    return value
