"""A sample as a reward model reads it."""

import re
import secrets
from dataclasses import dataclass
from typing import Any

from rollout.chat.conversations import Messages, as_chat
from rollout.chat.replies import DEFAULT_FORMAT, ReplyFormat
from rollout.chat.turn_marks import TurnMarks
from rollout.data.examples import Example
from rollout.episodes.episode import Episode
from rollout.errors import RolloutError
from rollout.rewards.signatures import prompt_of


@dataclass(frozen=True)
class Exchange:
    example: Example
    earlier: Messages
    """All that came before the last reply."""
    reply: str = ""
    thinking: str = ""

    @property
    def messages(self) -> Messages:
        return [*self.earlier, {"role": "assistant", "content": self.reply}]

    @property
    def prompt(self) -> str:
        if len(self.earlier) == 1:
            return self.earlier[0]["content"]
        return "\n\n".join(f"{message['role']}: {message['content']}" for message in self.earlier)


def exchange_of(
    example: Example,
    sample: Episode | None = None,
    whole_reply: str = "",
    reply_format: ReplyFormat = DEFAULT_FORMAT,
) -> Exchange:
    """`whole_reply` is the last turn, with what the prompt held of it. A row alone has an empty one."""
    chat = as_chat(prompt_of(example, sample), example.context.system)
    earlier = [{**message, "content": message.get("content") or ""} for message in chat]
    begun = earlier.pop()["content"] if earlier[-1]["role"] == "assistant" else ""
    turns = sample.messages if sample else []
    if replies := [index for index, message in enumerate(turns) if message["role"] == "assistant"]:
        for index, message in enumerate(turns[: replies[-1]]):
            earlier.append(
                {**message, "content": (begun if index == 0 else "") + (message.get("content") or "")}
            )
    reply = reply_format.split(whole_reply, ())
    return Exchange(example, earlier, reply.content, reply.reasoning)


class LiteralChat:
    """A chat template under which a message stays text, though it spell a token such as <|im_end|>."""

    def __init__(self, tokenizer: Any, **template_options: Any) -> None:
        self._tokenizer = tokenizer
        self._options = template_options
        self._marks = TurnMarks(tokenizer)
        self._fence = secrets.token_hex(16)

    def encode(self, messages: Messages) -> list[int]:
        spellings: list[str] = []

        def stand_in(mark: re.Match[str]) -> str:
            spellings.append(mark[0])
            return f"{self._fence}{len(spellings) - 1}{self._fence}"

        hidden = [
            {**message, "content": self._marks.pattern.sub(stand_in, message["content"])}
            for message in messages
        ]
        token_ids: list[int] = []
        for index, piece in enumerate(self._render(hidden).split(self._fence)):
            if index % 2:
                token_ids += self._marks.as_text(spellings[int(piece)])
            else:  # the template writes its own BOS
                token_ids += self._tokenizer.encode(piece, add_special_tokens=False, verbose=False)
        return token_ids

    def _render(self, messages: Messages) -> str:
        try:
            text = self._tokenizer.apply_chat_template(messages, tokenize=False, **self._options)
        except Exception as error:  # a template can raise anything
            raise RolloutError(f"its chat template refused the messages: {error}") from None
        for message in messages:  # templates rewrite the other roles' text as they see fit
            if message["role"] in ("system", "user") and message["content"].strip() not in text:
                raise RolloutError(f"its chat template leaves out a {message['role']} message")
        return text
