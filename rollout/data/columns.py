"""Which of a row's columns hold what. It is worked out once for each set of names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from rollout.chat.conversations import unflattened
from rollout.data.context import CONTEXT_KEYS, MEDIA_KEYS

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
ANSWER_KEYS = ("reward_model.ground_truth", "answer", "final_answer", "solution", "ground_truth")
REPLY_KEYS = ("response", "output")  # beside an instruction they are the reference; elsewhere, any model's
# Beside a bare question these are the rest of it. A column named prompt or messages is taken to be whole.
QUESTION_KEYS = ("question", "problem")
PASSAGE_KEYS = ("body", "passage")
CHOICE_KEYS = ("choices", "options")
EXTRA_KEYS = ("final_answer", *PASSAGE_KEYS, *CHOICE_KEYS)
BOOKKEEPING_KEYS = ("id", "task_id", "idx", "index", "data_source", "ability", "extra_info")
# The tests of reward=code, and the solution of HumanEval's rows, which the model must not be shown.
CODE_KEYS = (
    *("test_list", "challenge_test_list", "test_setup_code", "test_imports"),
    *("test", "entry_point", "canonical_solution", "input_output"),
)


@dataclass(frozen=True)
class Columns:
    name_of: Mapping[str, str]
    """The row's own spelling of each plain name."""
    prompt_keys: Sequence[str]
    answer_keys: Sequence[str]
    context_keys: Sequence[str]
    adds_to_prompt: bool
    question_parts: Sequence[str]
    unread: Sequence[str]
    """In the row's own spelling, the columns that are neither read nor ignored by the user."""

    def values(self, row: Mapping[str, Any]) -> dict[str, Any]:
        return {key: row[name] for key, name in self.name_of.items()}

    def first(self, row: Mapping[str, Any], keys: Sequence[str]) -> tuple[str | None, Any]:
        """By the column's presence, not its value: an empty answer is no reason to read another column."""
        for key in keys:
            if key in self.name_of:
                return key, row[self.name_of[key]]
            outer, _, inner = key.partition(".")
            if isinstance(nested := unflattened(row[self.name_of[outer]]), dict):
                return key, _inside(nested, inner)
        return None, None


@lru_cache(maxsize=256)
def find_columns(
    names: tuple[str, ...],
    prompt_key: str | None,
    answer_key: str | None,
    ignored: tuple[str, ...],
    reads_extra_columns: bool,
) -> Columns:
    name_of = {plain_name(name): name for name in names}
    ignored = tuple(map(plain_name, ignored))
    for key in ignored:
        name_of.pop(key, None)

    def present(keys: Sequence[str]) -> list[str]:
        return [key for key in keys if key in name_of or key.partition(".")[0] in name_of]

    prompt_keys = present(wanted_prompt_keys(prompt_key))
    is_instruction = bool(prompt_keys) and prompt_keys[0] in INSTRUCTION_KEYS
    usual_answer_keys = ANSWER_KEYS + REPLY_KEYS if is_instruction else ANSWER_KEYS
    skipped = () if reads_extra_columns else EXTRA_KEYS
    answer_keys = present(
        [plain_name(answer_key)] if answer_key else [key for key in usual_answer_keys if key not in skipped]
    )
    context_keys = [key for key in name_of if key in CONTEXT_KEYS and key not in prompt_keys[:1]]
    used = {part for key in prompt_keys[:1] + answer_keys[:1] for part in (key, key.partition(".")[0])}
    parts = PASSAGE_KEYS + CHOICE_KEYS if reads_extra_columns and used & {*QUESTION_KEYS} else ()
    read = {name_of.get(key) for key in used | (CONTEXT_KEYS - {*MEDIA_KEYS})}
    return Columns(
        name_of,
        prompt_keys,
        answer_keys,
        context_keys,
        adds_to_prompt=is_instruction or "history" in name_of,
        question_parts=[key for key in parts if key in name_of and key not in used],
        unread=[name for name in names if name not in read and plain_name(name) not in ignored],
    )


def wanted_prompt_keys(prompt_key: str | None) -> Sequence[str]:
    return [plain_name(prompt_key)] if prompt_key else PROMPT_KEYS


def plain_name(name: str) -> str:
    return name.strip().casefold().replace(" ", "_")


def _inside(nested: Mapping[Any, Any], key: str) -> Any:
    fields = {plain_name(str(name)): value for name, value in nested.items()}
    outer, _, inner = key.partition(".")
    if key in fields or not isinstance(deeper := unflattened(fields.get(outer)), dict):
        return fields.get(key)
    return _inside(deeper, inner)
