"""Which prompts a run holds out. Each is known by a hash of what it says, however it is stored."""

import hashlib
import json
import logging
import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rollout.chat.accents import composed
from rollout.data.examples import Example
from rollout.errors import RolloutError
from rollout.images.marks import images_in
from rollout.models.registry import read_json

logger = logging.getLogger(__name__)
_JSON = json.JSONEncoder(default=str, sort_keys=True)


@dataclass(frozen=True)
class Split:
    """A run's prompts by their keys, over all of its starts. A prompt never changes sides."""

    by_context: bool = False
    """Whether one question with other system text or tools is another prompt."""
    by_columns: bool = False
    """Whether it is so with other columns too, since an environment shows the model what they hold."""
    held_out: frozenset[str] = frozenset()
    trained: frozenset[str] = frozenset()
    """Only a run of an earlier release can have a prompt both here and in `held_out`."""
    validated: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The exact keys of the rows that were chosen from each training set, in order."""
    val_size: int | None = None

    def key(self, example: Example) -> str:
        return self.exact_key(example) if self.by_context else _question_key(example)

    def keys(self, examples: Iterable[Example]) -> frozenset[str]:
        return frozenset(map(self.key, examples))

    def exact_key(self, example: Example) -> str:
        """Not of the tokens, which change with the model, the settings, and the date in some templates."""
        columns = example.row.items() if self.by_columns else ()
        others = sorted((name, repr(value)) for name, value in columns if value != example.prompt)
        return _hash([example.messages, example.tools, others])

    def may_train(self, key: str) -> bool:
        return key not in self.held_out or key in self.trained

    def may_validate(self, key: str) -> bool:
        return key not in self.trained or key in self.held_out

    def holding_out(self, keys: frozenset[str]) -> "Split":
        return replace(self, held_out=self.held_out | (keys - self.trained))

    def training_on(self, keys: frozenset[str]) -> "Split":
        return replace(self, trained=self.trained | keys)

    def as_json(self) -> str:
        return json.dumps(vars(self), default=sorted) + "\n"


def read_split(path: Path) -> Split:
    stored = read_json(path)
    try:
        for side in ("held_out", "trained"):
            stored[side] = frozenset(stored[side])
        return Split(**stored)
    except (KeyError, TypeError) as error:
        raise RolloutError(f"{path} is damaged ({error!r}). Restore the file.") from None


def new_split(examples: Sequence[Example], has_environment: bool, has_reset: bool) -> Split:
    """The question alone is the prompt, unless the rows' tasks are in their system text or columns."""
    exact = Split(by_context=True, by_columns=has_environment)
    if has_reset:
        return exact
    questions = {exact.exact_key(example): _question_key(example) for example in examples}
    commonest = max(Counter(questions.values()).values())
    return exact if commonest > max(1, len(questions) // 4) else Split()


def choose_rows(
    examples: list[Example], name: str, source: str, val_size: int | None, split: Split
) -> list[Example]:
    """Those that the run validated on before, or else the prompts with the lowest hashes."""
    kept = _validated_before(examples, name, split)[:val_size]
    if kept and val_size == split.val_size:
        return kept
    by_key = {split.key(example): example for example in examples}
    wanted = _count(len(by_key), val_size, source)
    free = [key for key in by_key.keys() - split.keys(kept) if key not in split.trained]
    free.sort(key=lambda key: (key not in split.held_out, key))
    chosen = kept + [by_key[key] for key in free[: max(0, wanted - len(kept))]]
    if not chosen:
        raise RolloutError(
            f"Every prompt of {source} has been among this run's training prompts, so none can be held out. "
            "Add new rows, or give some in data.val."
        )
    if len(chosen) < wanted:
        logger.warning(
            "Validating on %d prompts of %s, not %d: the others have been among this run's training prompts.",
            len(chosen),
            source,
            wanted,
        )
    return chosen


def draw_rows(examples: list[Example], source: str, val_size: int | None, has_reset: bool) -> list[Example]:
    """By their places. It suits generated rows, which keep theirs."""
    by_prompt = {written_prompt(example, has_reset): example for example in examples}
    return random.Random(0).sample(list(by_prompt.values()), _count(len(by_prompt), val_size, source))


def written_prompt(example: Example, has_reset: bool) -> str:
    return repr((example.prompt, example.row if has_reset else None))


def _validated_before(examples: list[Example], name: str, split: Split) -> list[Example]:
    if name not in split.validated:
        return []
    by_key = {split.exact_key(example): example for example in examples}
    return [by_key[key] for key in split.validated[name] if key in by_key]


def _count(prompts: int, val_size: int | None, source: str) -> int:
    if prompts < 2:
        raise RolloutError(
            f"{source} has one prompt, so none can be held out. Add more, or give others in data.val."
        )
    return min(val_size or prompts, max(1, prompts // 4))


def _question_key(example: Example) -> str:
    turns = [
        [message["role"], _plain(message["content"]), message.get("tool_calls"), *images_in([message])]
        for message in example.messages
        if message["role"] != "system"
    ]
    return _hash(turns)


def _plain(text: str) -> str:
    return " ".join(composed(text).split())


def _hash(value: object) -> str:
    return hashlib.sha256(_JSON.encode(value).encode()).hexdigest()[:16]
