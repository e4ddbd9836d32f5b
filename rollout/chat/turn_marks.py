"""The added tokens that a chat template builds its turns from, whether or not they count as special."""

import re
from collections.abc import Sequence
from typing import Any

from rollout.chat.replies import CALL, END_CALL, END_THINK, THINK

WITHIN_A_REPLY = (THINK, END_THINK, CALL, END_CALL, "<answer>", "</answer>")
# Other added tokens, such as runs of spaces or new words, are ordinary vocabulary.
_BRACKETED = re.compile(r"<.+>|\[.+\]")
_OPENS_THINKING = re.compile(rf"[\W_]*(?:(?:assistant|model)\W*)?{THINK}", re.IGNORECASE)


class TurnMarks:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        spellings = {
            token_id: token.content
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special or _BRACKETED.fullmatch(token.content)
        }
        self._between_turns = {token for token, text in spellings.items() if text not in WITHIN_A_REPLY}
        longest_first = sorted(spellings.values(), key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def as_text(self, spelling: str) -> list[int]:
        """In two parts, since a tokenizer finds an added token that is not special wherever it is whole."""
        options = {"add_special_tokens": False, "split_special_tokens": True}
        return [
            token
            for part in (spelling[:1], spelling[1:])
            for token in self._tokenizer.encode(part, **options)
        ]

    def ends_a_turn(self, text: str) -> bool:
        return any(mark not in WITHIN_A_REPLY for mark in self.pattern.findall(text))

    def thinking_is_open(self, prompt_ids: Sequence[int]) -> bool:
        """A tag that an earlier turn only mentions does not count."""
        start = len(prompt_ids)
        while start > 0 and prompt_ids[start - 1] not in self._between_turns:
            start -= 1
        last_turn = self._tokenizer.decode(prompt_ids[start:])
        if last_turn.rstrip().endswith(THINK):
            return True
        return bool(_OPENS_THINKING.match(last_turn)) and END_THINK not in last_turn
