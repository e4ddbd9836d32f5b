"""Which settings may differ when a run resumes."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

from rollout.errors import RolloutError, list_some

DATA = "data_fingerprint"
# Where, how fast and for how long a run goes, as against what it learns from and how.
FREE = (
    "steps",
    "workers",
    "tensor_parallel",
    "device",
    "sleep_level",
    "output_dir",
    "engine",
    "exact",
    "sync",
    "ray",
    "recovery",
    "guard",
    "validation",
    "checkpoint",
    "samples",
    "wandb",
    "episodes.timeout_s",
    "episodes.max_open",
    "classifier.batch_tokens",
    "judge.tensor_parallel",
    "scoring.workers",
    "scoring.async_calls",
    "scoring.timeout_s",
    "scoring.on_failure",
    "scoring.max_failed_fraction",
    "trainer.micro_batch_tokens",
    "trainer.gradient_checkpointing",
    "trainer.offload",
    "trainer.memory_gib",
    "data.train",  # the files may move; their rows are compared by fingerprint
    "data.val",
)
# A checkpoint means nothing without these.
FIXED = ("model.path", "model.load_format", "lora", "trainer.class_path")
# Samples that were begun under other values of these cannot go on.
SHAPE_SAMPLES = (DATA, "seed", "prompts_per_step", "sampling", "partial", "episodes.tools", "model.dtype")
TYPED_TEXT = ("sampling.stop", "data.system_prompt", "data.chat_template_options", "scoring.format_pattern")
NEW_READING = (
    "This release reads data and settings more fully than the one that stored the run. "
    "See the prompts with `rollout data FILE model.path=MODEL`."
)
_PINNED_MODEL = re.compile(r"(?P<name>\w[\w./-]*)@[0-9a-f]{40}")


@dataclass(frozen=True)
class Change:
    after_step: int
    setting: str
    before: Any
    now: Any

    def __str__(self) -> str:
        if self.setting == DATA:
            return "the prompts or answers differ, or other columns that a reward may read"
        return f"{self.setting} was {self.before!r} and is now {self.now!r}"

    def is_among(self, names: tuple[str, ...]) -> bool:
        return self.setting in names or self.setting.partition(".")[0] in names

    @property
    def may_be_a_new_reading(self) -> bool:
        """Whether the same files and command can give it, in a release that reads them otherwise."""
        return self.setting == DATA or (
            self.setting in TYPED_TEXT and _without_escapes(self.before) == _without_escapes(self.now)
        )

    @property
    def fits_the_checkpoint(self) -> bool:
        adds_or_drops_critic = self.setting == "algorithm.advantage" and "gae" in (self.before, self.now)
        return not (self.is_among(FIXED) or adds_or_drops_critic)


def _without_escapes(value: Any) -> str:
    """The same for a control character, and for the backslash and letter that stand for it."""
    text = json.dumps(value)
    for code, letter in {"u0007": "a", "u000b": "v", "u001b": "e"}.items():
        text = text.replace(code, letter)
    return text.replace("\\", "").replace('"', "")


def with_later_keys(stored: Mapping[str, Any], config: Any) -> dict[str, Any]:
    """A key that a stored run lacks is from a later release. Its default is what that run did."""
    filled = dict(stored)
    for field in fields(config) if stored else ():
        section = getattr(config, field.name)
        if is_dataclass(section) and field.name in stored:
            if field.name != "data":  # its effects are in the fingerprint
                filled[field.name] = with_later_keys(stored[field.name], section)
        elif field.name not in stored:
            default = field.default if field.default_factory is MISSING else field.default_factory()
            if default is not MISSING:
                filled[field.name] = vars(default) if is_dataclass(default) else default
    return filled


def is_unchanged(before: Any, now: Any) -> bool:
    """Earlier releases stored a hub model's name without its commit."""
    if isinstance(before, dict) and isinstance(now, dict):
        return before.keys() == now.keys() and all(is_unchanged(before[key], now[key]) for key in before)
    pinned = _PINNED_MODEL.fullmatch(now) if isinstance(now, str) else None
    return before == now or (pinned is not None and before == pinned["name"])


def changes_between(
    stored: Mapping[str, Any], wanted: Mapping[str, Any], after_step: int, prefix: str = ""
) -> Iterator[Change]:
    """A key that only one of them has belongs to another release, and is no change."""
    for key in sorted(stored.keys() & wanted.keys()):
        before, now = stored[key], wanted[key]
        if is_unchanged(before, now) or key == "allow_changes":
            continue
        is_section = not prefix and key != "reward_options"  # whose keys are the user's, in any release
        if is_section and isinstance(before, dict) and isinstance(now, dict):
            yield from changes_between(before, now, after_step, f"{key}.")
        else:
            yield Change(after_step, prefix + key, before, now)


def require_allowed(changes: list[Change], run: Path, allow_changes: bool) -> None:
    if unfit := [str(change) for change in changes if not change.fits_the_checkpoint]:
        raise RolloutError(
            f"{run} holds a run with other settings, which its checkpoints depend on: {list_some(unfit)}. "
            "Give the same ones to resume it, or start from its weights with model.path=ITS_CHECKPOINT "
            "and another output_dir."
        )
    unasked = [str(change) for change in changes if not (allow_changes or change.is_among(FREE))]
    if unasked:
        raise RolloutError(
            f"{run} holds a run with other settings: {list_some(unasked)}. Give the same ones to resume it, "
            "add allow_changes=true to go on with the new ones, or choose another output_dir."
        )
