"""Finds the prompt and the answer in a row, in the shapes of veRL, ms-swift, TRL, Alpaca and ShareGPT."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollout.chat.conversations import Messages, as_chat, read_messages, unflattened, without_nulls
from rollout.data.cells import answer_text
from rollout.data.columns import (
    ANSWER_KEYS,
    BOOKKEEPING_KEYS,
    CODE_KEYS,
    Columns,
    find_columns,
    plain_name,
    wanted_prompt_keys,
)
from rollout.data.context import IMAGE_KEYS, NO_CONTEXT, Context, is_media, read_context, refuse_media
from rollout.data.formats import file_format, read_rows
from rollout.data.images import TAG, ImageReader, has_tags
from rollout.data.questions import whole_question
from rollout.data.references import REFERENCE_KEYS, chat_key, read_reference, whole_chat
from rollout.data.sources import find_files
from rollout.errors import RolloutError, prefixed_errors
from rollout.images.marks import images_in
from rollout.images.stored import StoredImage

logger = logging.getLogger(__name__)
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
    chat: Messages | None = None
    """For supervised training: the prompt as messages, and then the reference."""
    is_illustrated_text: bool = False
    """Whether the row has plain text, which became messages only to hold its images."""

    @property
    def tools(self) -> Sequence[Mapping[str, Any]]:
        return self.context.tools

    @property
    def images(self) -> tuple[StoredImage, ...]:
        return images_in(self.prompt)

    @property
    def data_source(self) -> str | None:
        """veRL's column, which names the dataset that a row came from."""
        values = (value for name, value in self.row.items() if plain_name(name) == "data_source")
        return answer_text(next(values, None))

    @property
    def messages(self) -> Messages:
        """The prompt as a chat, with the row's system text."""
        return as_chat(self.prompt, self.context.system)

    @property
    def with_reference(self) -> Messages:
        """A generated row has no reference but its answer."""
        return self.chat or [*as_chat(self.prompt, None), {"role": "assistant", "content": self.answer or ""}]


@dataclass(frozen=True)
class RowReader:
    """Its first four fields are the `data` settings of the same names."""

    prompt_key: str | None = None
    answer_key: str | None = None
    ignore_columns: tuple[str, ...] = ()
    last_reply: str = "auto"
    has_reset: bool = False
    """An environment's `reset` makes the prompt from the row, so a row without one gets an empty one."""
    reads_extra_columns: bool = True
    """Whether choices, passages, final_answer and stray pictures are looked at."""
    reads_references: bool = False
    _named: set[str] = field(default_factory=set, compare=False)
    _images: ImageReader = field(default_factory=ImageReader, compare=False)

    def read(self, source: str) -> Iterator[Example]:
        is_empty = True
        for path in find_files(source):
            for example in self.read_file(path):
                is_empty = False
                yield example
        if is_empty:
            raise RolloutError(f"{source} has no rows.")

    def read_by_file(self, source: str) -> list[list[Example]]:
        files = [list(self.read_file(path)) for path in find_files(source)]
        if not any(files):
            raise RolloutError(f"{source} has no rows.")
        return files

    def read_file(self, path: Path) -> Iterator[Example]:
        for origin, row, from_arrow in self.rows(path):
            try:
                yield self.example(row, origin, from_arrow, path.parent)
            except RolloutError as error:
                raise RolloutError(f"{origin} {error}") from None

    def rows(self, path: Path) -> Iterator[tuple[str, Any, bool]]:
        """Each row after its origin, and whether Arrow stored it."""
        prompt_keys = wanted_prompt_keys(self.prompt_key)
        answer_keys = [plain_name(self.answer_key)] if self.answer_key else ANSWER_KEYS
        if self.reads_references and not self.answer_key:
            answer_keys = [*answer_keys, *REFERENCE_KEYS]
        from_arrow = file_format(path) in ("parquet", "arrow")
        rows = read_rows(
            path, lambda name: plain_name(name) in prompt_keys, lambda name: plain_name(name) in answer_keys
        )
        return ((origin, row, from_arrow) for origin, row in rows)

    def example(self, row: Any, origin: str, from_arrow: bool, folder: Path = Path()) -> Example:
        """`folder` is where the paths of its images start."""
        if not isinstance(row, dict):
            raise RolloutError("is not a JSON object. Give one JSON object per line.")
        wanted_key = self.prompt_key or (
            chat_key(row, self.ignore_columns) if self.reads_references else None
        )
        columns = find_columns(
            tuple(row), wanted_key, self.answer_key, self.ignore_columns, self.reads_extra_columns
        )
        prompt_key, stored_prompt = columns.first(row, columns.prompt_keys)
        prompt = _read_prompt(stored_prompt, from_arrow)
        _, stored_answer = columns.first(row, columns.answer_keys)
        added: list[str] = []
        # A reset gets every column, and decides for itself what the model sees.
        if columns.question_parts and isinstance(prompt, str) and not self.has_reset:
            parts = {key: row[columns.name_of[key]] for key in columns.question_parts}
            prompt, stored_answer, added = whole_question(prompt, stored_answer, parts)
        if columns.adds_to_prompt and not isinstance(prompt, list):
            prompt = _with_input_and_history(prompt, prompt_key, columns.values(row))
            added += ["input"] * (prompt_key == "instruction") + ["history"] * isinstance(prompt, list)
        if not prompt and self.has_reset and not (self.prompt_key or stored_prompt):
            prompt = ""
        elif not prompt:
            keys = " or ".join(map(repr, [prompt_key] if prompt_key else wanted_prompt_keys(self.prompt_key)))
            raise RolloutError(
                f"needs text or chat messages under {keys}, or data.prompt_key. Its keys are {list(row)}."
            )
        is_text = isinstance(prompt, str)
        if images_in(prompt) or any(key in columns.name_of for key in IMAGE_KEYS):
            prompt, read = self._with_images(prompt, row, columns, folder)
            row, added = row | read, [*added, *map(plain_name, read)]
        answer = answer_text(stored_answer)
        if self.answer_key and answer is None:
            raise RolloutError(
                f"has nothing under {plain_name(self.answer_key)!r}. Its keys are {list(row)}."
            )
        reference_key, chat = None, None
        if self.reads_references:
            reference_key, reference = read_reference(
                row, columns, stored_answer, bool(self.answer_key), from_arrow
            )
            if images_in(reference):
                raise RolloutError("has an image in its reference. Only a prompt can have one.")
            if answer is None and reference:
                answer = answer_text(reference[-1]["content"])
            chat = whole_chat(prompt, reference, prompt_key)
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            if len(prompt) == 1:
                raise RolloutError("has no message before the assistant's.")
            if not self._is_begun(prompt[-1], prompt_key, answer):
                reference_key, chat = None, prompt if self.reads_references else None
                *prompt, reply = prompt  # which the model must not see
                answer = answer_text(reply["content"]) if answer is None else answer

        context = NO_CONTEXT
        if columns.context_keys:
            given = {key: row[columns.name_of[key]] for key in columns.context_keys}
            context = read_context(without_nulls(given) if from_arrow else given)
            _require_one_system_text(prompt, context)
        if columns.unread and not self.has_reset:
            self._name_unread(row, origin, columns, [*added, *filter(None, [reference_key])])
        keeps_type = "reward_model" in columns.name_of or isinstance(stored_answer, (dict, list))
        ground_truth, is_illustrated = (
            stored_answer if keeps_type else None,
            is_text and bool(images_in(prompt)),
        )
        return Example(prompt, answer, origin, row, ground_truth, context, chat, is_illustrated)

    def _with_images(
        self, prompt: str | Messages, row: Mapping[str, Any], columns: Columns, folder: Path
    ) -> tuple[str | Messages, dict[str, Any]]:
        """With what the row keeps in place of the columns that held them."""
        names = [columns.name_of[key] for key in IMAGE_KEYS if key in columns.context_keys]
        with prefixed_errors("has an image that cannot be used. "):
            lists = {
                name: self._images.read_column(row[name], folder) for name in names if is_media(row[name])
            }
            listed = next(iter(lists.values()), [])
            if any(other != listed for other in lists.values()):
                raise RolloutError("Its columns image and images differ. Keep one, or ignore the other.")
            if not (listed or images_in(prompt)):
                if names and has_tags(prompt):
                    raise RolloutError(f"Its prompt has {TAG}, but {names[0]!r} holds none.")
                return prompt, {}
            messages = self._images.with_images(prompt, listed, folder)
        read: dict[str, Any] = {
            name: listed[0] if plain_name(name) == "image" and len(listed) == 1 else listed for name in lists
        }
        if not listed and (name := columns.name_of.get(columns.prompt_keys[0])):
            read[name] = messages
        return messages, read

    def _name_unread(self, row: Mapping[str, Any], origin: str, columns: Columns, added: list[str]) -> None:
        """Each column is named once, at the first row that has something in it."""
        new = []
        for name in columns.unread:
            if self.reads_extra_columns:
                refuse_media(name, row[name])
            if name in self._named or row[name] in (None, "", [], {}, "[]"):
                continue
            if plain_name(name) not in (*BOOKKEEPING_KEYS, *CODE_KEYS, *added):
                new.append(name)
        if new:
            self._named.update(new)
            answer_key, _ = columns.first(row, columns.answer_keys)
            logger.warning(
                "%s: the prompt is read from %r%s. The model is not shown %s. If it needs one of those, put "
                "that into the prompt; if one is the answer, set data.answer_key; or else list them in "
                "data.ignore_columns.",
                origin,
                columns.prompt_keys[0],
                f", and the answer from {answer_key!r}" if answer_key else "",
                ", ".join(map(repr, new)),
            )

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


def _read_prompt(value: Any, from_arrow: bool) -> str | Messages | None:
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
    return read_messages(without_nulls(value) if from_arrow else value)


def _with_input_and_history(
    prompt: str | None, prompt_key: str | None, columns: Mapping[str, Any]
) -> str | Messages | None:
    """As ms-swift and LLaMA-Factory join them."""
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
