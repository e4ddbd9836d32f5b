"""The text of a reply as rewards and episodes read it, which is more than the engine's `Sample.text`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rollout.chat.final_answers import ANSWER, END_ANSWER
from rollout.chat.templates import ChatFormat
from rollout.types import Sample

_CLOSING_TAG = re.compile(r"</[\w-]{2,}>|\[/[\w-]{2,}\]")  # not </s>, which ends a sequence


class Transcriber:
    """Gives back the tags that the engine drops as special tokens, or cuts as stop strings."""

    def __init__(self, chat: ChatFormat, stop: Sequence[str]) -> None:
        self._codec = chat.codec
        self._stop = stop
        self._stops_at_tag = any("</" in text or "[/" in text for text in stop)
        specials = self._codec.vocabulary.specials
        # Beside the tags that we read, any pair such as <code> and </code>, which a user's reward may.
        closing = [text for text in specials.values() if text[0] == "<" and _CLOSING_TAG.fullmatch(text)]
        tags = {ANSWER, END_ANSWER, *closing}
        tags |= {text.replace("/", "", 1) for text in closing}
        self._tag_tokens = {token for token, text in specials.items() if text in tags}
        self._tag_tokens |= self._codec.vocabulary.specials_in(chat.reply_format.marks)
        self._tag_tokens -= set(map(self._codec.token_id, self._codec.turn_ends))
        self._kept = (*(specials[token] for token in self._tag_tokens), *stop)
        shown = self._codec.vocabulary.specials_in(self._kept)
        self._only_for_stops = [specials[token] for token in shown - self._tag_tokens]

    def with_tags(self, turn: Sample, prompt_ids: Sequence[int]) -> Sample:
        may_be_cut = self._stops_at_tag and turn.finish_reason == "stop"
        if not may_be_cut and self._tag_tokens.isdisjoint(turn.token_ids):
            return turn
        text = self._codec.continuation(prompt_ids, keep=self._kept).text(turn.token_ids)
        if found := [(text.find(stop), len(stop)) for stop in self._stop if stop in text]:
            start, length = min(found)
            tag_ends = [tag.end() for tag in _CLOSING_TAG.finditer(text) if tag.start() < start + length]
            text = text[: max([start, *tag_ends])]
        for special in self._only_for_stops:
            text = text.replace(special, "")
        return replace(turn, text=text)


def reply_opening(prompt: str | Sequence[Mapping[str, Any]], is_first_turn: bool, opened: str) -> str:
    """The part of a reply that its prompt holds: what the row began, and the tag that `opened` a thought."""
    begun = ""
    if is_first_turn and prompt and not isinstance(prompt, str) and prompt[-1]["role"] == "assistant":
        begun = prompt[-1]["content"]
    return f"{opened}\n{begun}" if opened and opened not in begun else begun
