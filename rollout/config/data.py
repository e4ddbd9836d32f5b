"""Which rows a job reads, and how they become prompts."""

from dataclasses import dataclass, field
from typing import Any

from rollout.config.dataset_names import named_sets
from rollout.errors import require_choice, require_integer


@dataclass
class RowsConfig:
    """How a data file's rows become prompts."""

    prompt_key: str | None = None
    answer_key: str | None = None
    max_prompt_tokens: int | None = None
    overlong: str = "error"
    system_prompt: str | None = None
    chat_template_options: dict[str, Any] = field(default_factory=dict)
    ignore_columns: list[str] = field(default_factory=list)
    last_reply: str = "auto"

    def __post_init__(self) -> None:
        require_choice("data.last_reply", self.last_reply, ["auto", "reference", "continue"])
        require_choice("data.overlong", self.overlong, ["error", "drop"])
        if self.max_prompt_tokens is not None:
            require_integer("data.max_prompt_tokens", self.max_prompt_tokens, 1)


@dataclass
class SplitsConfig:
    train: Any
    """None, a path, or several; those are {NAME: PATH} once they have been checked."""
    val: Any
    val_size: int | None


@dataclass
class DataConfig(RowsConfig, SplitsConfig):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.train = named_sets("data.train", self.train)
        self.val = named_sets("data.val", self.val)
        if self.val_size is not None:
            require_integer("data.val_size", self.val_size, 1)


@dataclass
class PromptFileConfig(RowsConfig):
    path: str | None = None
