"""The text of a reply as it is to be read, which is more than the engine's `Sample.text`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rollout.chat.calls import CALL, END_CALL, PYTHON_TAG
from rollout.chat.final_answers import ANSWER, END_ANSWER
from rollout.chat.replies import END_THINK, THINK
from rollout.types import Sample

_KNOWN_TAGS = {THINK, END_THINK, ANSWER, END_ANSWER, CALL, END_CALL, PYTHON_TAG}
_CLOSING_TAG = re.compile(r"</[\w-]{2,}>|\[/[\w-]{2,}\]")  # not </s>, which ends a sequence


def tag_tokens(tokenizer: Any) -> dict[int, str]:
    """The special tokens that belong to a reply's text: our tags, and any pair such as <code> and </code>."""
    specials = _special_tokens(tokenizer)
    closing = {text for text in specials.values() if text.startswith("<") and _CLOSING_TAG.fullmatch(text)}
    tags = _KNOWN_TAGS | closing | {text.replace("/", "", 1) for text in closing}
    return {token: text for token, text in specials.items() if text in tags}


class Transcriber:
    """Gives back the tags that the engine drops as special tokens, or cuts as stop strings."""

    def __init__(self, tokenizer: Any, stop: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._stop = stop
        self._tags = tag_tokens(tokenizer)
        self._hidden = [text for token, text in _special_tokens(tokenizer).items() if token not in self._tags]
        self._stops_at_tag = any("</" in text or "[/" in text for text in stop)

    def with_tags(self, turn: Sample) -> Sample:
        may_be_cut = self._stops_at_tag and turn.finish_reason == "stop"
        if not may_be_cut and self._tags.keys().isdisjoint(turn.token_ids):
            return turn
        text = self._tokenizer.decode(turn.token_ids)
        if found := [(text.find(stop), stop) for stop in self._stop if stop in text]:
            start, stop = min(found)
            tag_ends = [tag.end() for tag in _CLOSING_TAG.finditer(text) if tag.start() < start + len(stop)]
            text = text[: max([start, *tag_ends])]
        for special in self._hidden:
            text = text.replace(special, "")
        return replace(turn, text=text)


def reply_opening(prompt: str | Sequence[Mapping[str, Any]], is_first_turn: bool, is_thinking: bool) -> str:
    """The part of a reply that its prompt holds: what the row began, and a <think> from the template."""
    begun = ""
    if is_first_turn and prompt and not isinstance(prompt, str) and prompt[-1]["role"] == "assistant":
        begun = prompt[-1]["content"]
    return f"{THINK}\n{begun}" if is_thinking and THINK not in begun else begun


def _special_tokens(tokenizer: Any) -> dict[int, str]:
    return {token: added.content for token, added in tokenizer.added_tokens_decoder.items() if added.special}
