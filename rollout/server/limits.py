"""Limits on what one request may cost, checked before the cost is paid."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rollout.server.errors import ApiError
from rollout.types import MAX_TOKENS, SamplingParams

MAX_VALUES = 100_000
MAX_TOKEN_IDS = 2_000_000  # parsed, an integer takes far less memory than a list or an object
MAX_MESSAGES = 4096
MAX_TOOLS = 512
MAX_ENTRIES = 1024
MAX_STORED_BYTES = 64 * 2**20  # of one key's responses
MAX_REPEATED_TOKENS = 4_000_000
# Outside strings, every JSON value but an integer has one of these: "e" is in true, false and 1e3.
_VALUE_MARKS = b"[{.eEnNI"


def require_few_values(documents: Iterable[bytes], most_items: int = MAX_VALUES) -> None:
    """Counts without parsing, since a byte of JSON can become a hundred bytes of objects."""
    values = items = 0
    for document in documents:
        unescaped = document.replace(b"\\\\", b"").replace(b'\\"', b"")
        values += unescaped.count(b'"') // 2
        if values <= MAX_VALUES:
            outside_strings = b"".join(unescaped.split(b'"')[::2])
            values += sum(map(outside_strings.count, _VALUE_MARKS))
            items += outside_strings.count(b",")
        if values > MAX_VALUES or items > most_items:
            raise ApiError(
                400,
                f"The body's JSON has more than {MAX_VALUES:,} values, or a prompt more than "
                f"{MAX_TOKEN_IDS:,} token ids, which must be integers. Send less in one request.",
            )


def require_few_entries(value: Any) -> Any:
    """Before they are validated, which would make an error for each wrong one."""
    if isinstance(value, dict) and len(value) > MAX_ENTRIES:
        raise ValueError(f"it may have at most {MAX_ENTRIES} entries")
    return value


@dataclass
class AnswerSize:
    """The parts of an answer that cost the engine little, and the server much."""

    max_logprobs: int
    logprobs: int = 0
    repeated_tokens: int = 0

    def most_tokens(self, samples: int, alternatives: int) -> int:
        """The largest max_tokens that the limit allows."""
        if samples < 1 or alternatives < 1:
            return MAX_TOKENS
        return max(1, self.max_logprobs // (samples * alternatives))

    def add(self, params: SamplingParams, repeated_tokens: int) -> None:
        """Counts one prompt's choices, each of which repeats that many of its tokens."""
        scored = repeated_tokens if params.prompt_logprobs else 0
        self.logprobs += params.n * (scored + (scored + params.max_tokens) * params.top_logprobs)
        self.repeated_tokens += params.n * repeated_tokens
        if self.logprobs > self.max_logprobs:
            raise ApiError(
                400,
                f"The answer could have more than max_logprobs={self.max_logprobs} log-probs of prompts and "
                "alternatives. Ask for fewer alternatives, samples, prompts or tokens.",
                param="logprobs",
            )
        if self.repeated_tokens > MAX_REPEATED_TOKENS:
            raise ApiError(
                400,
                f"The choices would repeat more than {MAX_REPEATED_TOKENS:,} tokens of their prompts. "
                "Lower n, or leave out echo and return_token_ids.",
            )
