"""Finds the prompt and the answer in a row, in the shapes of veRL, ms-swift, TRL, Alpaca and ShareGPT."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from rollout.errors import RolloutError
from rollout.tasks.data.cells import answer_text
from rollout.tasks.data.context import CONTEXT_KEYS, NO_CONTEXT, Context, read_context
from rollout.tasks.data.context import MEDIA_KEYS as MEDIA_KEYS
from rollout.tasks.data.conversations import Messages as Messages
from rollout.tasks.data.conversations import read_messages, without_nulls
from rollout.tasks.data.conversations import unflattened as unflattened
from rollout.tasks.data.formats import read_rows
from rollout.tasks.data.sources import find_files

logger = logging.getLogger(__name__)
# The first that a row has is used.
INSTRUCTION_KEYS = ("query", "instruction", "input")
PROMPT_KEYS = (
    "prompt",
    "messages",
    "question",
    "problem",
    "conversations",
    "conversation",
    *INSTRUCTION_KEYS,
)
ANSWER_KEYS = ("reward_model.ground_truth", "answer", "solution", "ground_truth")
REPLY_KEYS = ("response", "output")  # beside an instruction they are the reference; elsewhere, any model's
_LOOKS_LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{""")
_MESSAGE_FIELDS = (("role", "content"), ("from", "value"), ("human", "assistant"))


@dataclass(frozen=True, slots=True)
class Example:
    prompt: str | Messages
    """If its last message is the assistant's, the model goes on from that."""
    answer: str | None
    origin: str
    """Where it came from, for messages."""
    row: Mapping[str, Any] = field(default_factory=dict)
    ground_truth: Any = None
    """The answer as stored, where a veRL reward would expect something other than text."""
    context: Context = NO_CONTEXT

    @property
    def tools(self) -> Sequence[Mapping[str, Any]]:
        return self.context.tools

    @property
    def messages(self) -> Messages:
        """The prompt as a chat, with the row's system text."""
        chat = [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt
        if self.context.system is None or chat[0]["role"] == "system":
            return chat
        return [{"role": "system", "content": self.context.system}, *chat]


@dataclass(frozen=True)
class RowReader:
    """Its fields are the `data` settings of the same names."""

    prompt_key: str | None = None
    answer_key: str | None = None
    ignore_columns: Sequence[str] = ()
    last_reply: str = "auto"
    lenient: bool = False
    """Where a row is ambiguous, read only its prompt and answer, with a warning."""

    def read(self, source: str) -> Iterator[Example]:
        for path in find_files(source):
            yield from self.read_file(path)

    def read_file(self, path: Path) -> Iterator[Example]:
        prompt_keys = [_plain(self.prompt_key)] if self.prompt_key else PROMPT_KEYS
        from_arrow = not {".json", ".jsonl", ".ndjson", ".csv", ".tsv"} & {*map(str.lower, path.suffixes)}
        plain_reader = replace(self, ignore_columns=[*CONTEXT_KEYS, "history"], last_reply="reference")
        is_empty, has_warned = True, False
        for origin, row in read_rows(path, lambda name: _plain(name) in prompt_keys):
            is_empty = False
            try:
                yield self._example(row, origin, prompt_keys, from_arrow)
            except RolloutError as error:
                if not self.lenient:
                    raise RolloutError(f"{origin} {error}") from None
                try:
                    yield plain_reader._example(row, origin, prompt_keys, from_arrow)
                except RolloutError:
                    raise RolloutError(f"{origin} {error}") from None
                if not has_warned:
                    logger.warning(
                        "%s %s Such rows give this run only a prompt and an answer.", origin, error
                    )
                has_warned = True
        if is_empty:
            raise RolloutError(f"{path} has no rows.")

    def _example(self, row: Any, origin: str, prompt_keys: Sequence[str], from_arrow: bool) -> Example:
        if not isinstance(row, dict):
            raise RolloutError("is not a JSON object. Give one JSON object per line.")
        columns = {_plain(name): value for name, value in row.items()}
        for name in self.ignore_columns:
            columns.pop(_plain(name), None)
        prompt_key, stored_prompt = _first(columns, prompt_keys)
        prompt = _read_prompt(without_nulls(stored_prompt) if from_arrow else stored_prompt)
        if isinstance(prompt, str) or prompt_key == "instruction":
            prompt = _with_input_and_history(prompt, prompt_key, columns)
        if not prompt:
            raise RolloutError(
                f"needs text or chat messages under {_either(prompt_keys)}, or data.prompt_key. "
                f"Its keys are {list(row)}."
            )
        stored_answer = self._stored_answer(columns, prompt_key)
        answer = answer_text(stored_answer)
        if self.answer_key and answer is None:
            raise RolloutError(f"has nothing under {_plain(self.answer_key)!r}. Its keys are {list(row)}.")
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            if len(prompt) == 1:
                raise RolloutError("has no message before the assistant's.")
            if not self._is_begun(prompt[-1], prompt_key, answer):
                *prompt, reference = prompt  # which the model must not see
                answer = answer_text(reference["content"]) if answer is None else answer

        context = NO_CONTEXT
        if context_keys := CONTEXT_KEYS.intersection(columns):
            given = {key: columns[key] for key in context_keys - {prompt_key}}
            context = read_context(without_nulls(given) if from_arrow else given)
            _require_one_system_text(prompt, context)
        keeps_type = isinstance(stored_answer, dict | list) or "reward_model" in columns
        return Example(prompt, answer, origin, row, stored_answer if keeps_type else None, context)

    def _stored_answer(self, columns: Mapping[str, Any], prompt_key: str | None) -> Any:
        if self.answer_key:
            return _first(columns, [_plain(self.answer_key)])[1]
        return _first(columns, ANSWER_KEYS + REPLY_KEYS if prompt_key in INSTRUCTION_KEYS else ANSWER_KEYS)[1]

    def _is_begun(self, reply: Mapping[str, Any], prompt_key: str | None, answer: str | None) -> bool:
        """As in TRL, a `prompt` is all for the model, whereas `messages` end with the reference."""
        text = reply["content"].strip()
        if not text or reply.get("tool_calls") or self.last_reply == "reference":
            return False
        if self.last_reply == "continue":
            return True
        if prompt_key != "prompt" or answer is None or text == answer:
            return False
        final = answer.rpartition("####")[2].strip()
        if re.search(rf"(?<![\w.]){re.escape(final)}\W*(</answer>)?$", text[-len(final) - 40 :]):
            raise RolloutError(
                "has a prompt that ends with an assistant's message, which ends with the row's answer. Set "
                "data.last_reply=reference to take such messages off, or continue to have the model go on."
            )
        return True


def read_examples(
    source: str, prompt_key: str | None = None, answer_key: str | None = None
) -> Iterator[Example]:
    return RowReader(prompt_key, answer_key).read(source)


@lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    return name.strip().casefold().replace(" ", "_")


def _either(keys: Sequence[str]) -> str:
    return " or ".join(map(repr, keys))


def _first(columns: Mapping[str, Any], keys: Sequence[str]) -> tuple[str | None, Any]:
    """By the column's presence, not its value: an empty answer is no reason to read another column."""
    for key in keys:
        if key in columns:
            return key, columns[key]
        outer, _, inner = key.partition(".")
        if inner and isinstance(nested := unflattened(columns.get(outer)), dict):
            return key, _first({_plain(name): value for name, value in nested.items()}, [inner])[1]
    return None, None


def _read_prompt(value: Any) -> str | Messages | None:
    if isinstance(value, str):
        is_chat = _LOOKS_LIKE_MESSAGES.match(value) and any(
            speaker in value and text in value for speaker, text in _MESSAGE_FIELDS
        )
        if not is_chat:
            return value if value.strip() else None
        value = unflattened(value)
        if isinstance(value, str):
            raise RolloutError("has a prompt that looks like chat messages, but is not valid JSON.")
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list):
        return None
    if not all(isinstance(unflattened(item), dict) for item in value):
        raise RolloutError("has a list as its prompt, with an item that is a chat message without a role.")
    return read_messages(value)


def _with_input_and_history(
    prompt: str | Messages | None, prompt_key: str | None, columns: Mapping[str, Any]
) -> str | Messages | None:
    """As ms-swift and LLaMA-Factory join them."""
    if isinstance(prompt, list):
        return prompt
    if prompt_key == "instruction" and answer_text(given := columns.get("input")):
        given = given if isinstance(given, str) else answer_text(given)
        prompt = f"{prompt}\n{given}" if prompt else given
    history = unflattened(columns.get("history"))
    if prompt and history and isinstance(history, list):
        try:
            return [*read_messages(history), {"role": "user", "content": prompt}]
        except RolloutError:
            raise RolloutError(
                "has a history that is neither pairs of query and response nor chat messages. "
                "If that column is not meant for the model, set data.ignore_columns=[history]."
            ) from None
    return prompt


def _require_one_system_text(prompt: str | Messages, context: Context) -> None:
    if context.system is None or isinstance(prompt, str) or prompt[0]["role"] != "system":
        return
    if prompt[0]["content"].strip() != context.system.strip():
        raise RolloutError(
            "has one system text in its messages and another in a column. Remove one, or set "
            "data.ignore_columns=[system,system_prompt]."
        )
