"""Which settings may differ when a run resumes."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollout.config.keys import is_free_form
from rollout.controller.pinned_models import MODEL_SECTIONS
from rollout.errors import RolloutError, list_some

DATA = "data_fingerprint"
VAL_ROWS = "val_rows"
REWARD_CODE, ALGORITHM_CODE = "reward_code", "algorithm_code"  # the first includes tools and environments
CODE = (REWARD_CODE, ALGORITHM_CODE)
# Where, how fast and for how long a run goes, as against what it learns from and how.
FREE = (
    "steps",
    "epochs",
    "workers",
    "tensor_parallel",
    "device",
    "gpu_memory_gib",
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
    "tensorboard",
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
    VAL_ROWS,  # which DATA covers
)
# A checkpoint means nothing without these.
FIXED = (
    *("model.path", "model.weights", "model.load_format", "trainer.class_path"),
    "trainer.freeze_vision_tower",
    *("lora.path", "lora.weights", "lora.rank", "lora.alpha", "lora.targets"),
    *("critic.path", "critic.weights"),
)
# Samples that were begun under other values of these cannot go on.
SHAPE_SAMPLES = (
    DATA,
    "seed",
    "prompts_per_step",
    "data.shuffle",
    "data.drop_solved",
    "sampling",
    "partial",
    "episodes.tools",
    "episodes.environment",
    "episodes.agent",
    "model.dtype",
    "model.image_options",
)
# Validation metrics that were measured under other such settings cannot be compared.
BASIS = (
    VAL_ROWS,
    REWARD_CODE,
    "model",
    "teacher",
    "classifier",
    "judge",
    "sampling",
    "validation",
    "episodes",
    "reward",
    "reward_weights",
    "reward_options",
    "reward_by_source",
    "code",
    "scoring.on_failure",
    "scoring.completions",
    "scoring.format_pattern",
    "checkpoint.best",
    "checkpoint.best_is",
)
# These are within those sections, but set only the pace.
PACE = (
    "validation.every",
    "validation.at_start",
    "classifier.batch_tokens",
    "judge.tensor_parallel",
    "episodes.timeout_s",
    "episodes.max_open",
)


@dataclass(frozen=True)
class Change:
    after_step: int
    setting: str
    before: Any
    now: Any

    def __str__(self) -> str:
        if self.setting == DATA:
            return "the prompts or answers differ, or other columns that a reward may read"
        if self.setting == VAL_ROWS:
            return "the held-out rows differ"
        section, _, key = self.setting.partition(".")
        if section in CODE:
            return f"the code of {key} has changed"
        if self.is_of_content:
            files = "weights" if key == "weights" else "configs, tokenizer or chat templates"
            return f"{section}.path holds other {files} than before"
        if self.before == self.now:
            return f"{self.setting} gets another value from {self.now}"
        return f"{self.setting} was {self.before!r} and is now {self.now!r}"

    def is_among(self, names: tuple[str, ...]) -> bool:
        return any(f"{self.setting}.".startswith(f"{name}.") for name in names)

    def is_free(self, with_lora: bool) -> bool:
        """With LoRA, the trainer too computes with the quantised base, and the adapter learns to suit it."""
        return self.is_among(FREE) and not (with_lora and self.setting == "engine.quantization")

    @property
    def is_of_content(self) -> bool:
        """Whether it lies in the files, and not in the settings that name them."""
        section, _, key = self.setting.partition(".")
        is_a_model = section in (*MODEL_SECTIONS, "lora") and key in ("weights", "description")
        return is_a_model or self.is_among((DATA, VAL_ROWS, *CODE))

    @property
    def alters_validation(self) -> bool:
        return self.is_among(BASIS) and not self.is_among(PACE)

    @property
    def fits_the_checkpoint(self) -> bool:
        if self.setting == "model.path" and os.path.isabs(self.before):
            return True  # model.weights decides, or else the user, if the earlier weights are not on record
        adds_or_drops_critic = self.setting == "algorithm.advantage" and "gae" in (self.before, self.now)
        return not (self.is_among(FIXED) or adds_or_drops_critic)


def changes_between(
    stored: Mapping[str, Any], wanted: Mapping[str, Any], after_step: int, prefix: str = ""
) -> Iterator[Change]:
    """A key that only one of them has belongs to another release, and is no change."""
    for key in sorted(stored.keys() & wanted.keys()):
        before, now = stored[key], wanted[key]
        if before == now or key == "allow_changes":
            continue
        is_section = not prefix and not is_free_form(key)  # whose keys are the user's, in any release
        if is_section and isinstance(before, dict) and isinstance(now, dict):
            yield from changes_between(before, now, after_step, f"{key}.")
        else:
            yield Change(after_step, prefix + key, before, now)


def require_allowed(changes: list[Change], run: Path, allow_changes: bool, with_lora: bool) -> None:
    if unfit := [str(change) for change in changes if not change.fits_the_checkpoint]:
        raise RolloutError(
            f"{run} holds a run with other settings, which its checkpoints depend on: {list_some(unfit)}. "
            "Give the same ones to resume it, or start from its weights with model.path=ITS_CHECKPOINT "
            "and another output_dir."
        )
    # Code may change unasked, as mending it may be why the run stopped.
    unasked = [str(change) for change in changes if not (change.is_free(with_lora) or change.is_among(CODE))]
    if unasked and not allow_changes:
        raise RolloutError(
            f"{run} holds a run with other settings: {list_some(unasked)}. Give the same ones to resume it, "
            "add allow_changes=true to go on with the new ones, or choose another output_dir."
        )
