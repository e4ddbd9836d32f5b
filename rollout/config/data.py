"""Which rows a job reads, and how they become prompts."""

from dataclasses import field
from typing import Annotated, Any

from pydantic.dataclasses import dataclass

from rollout.config.dataset_names import named_sets
from rollout.config.section import PositiveInt, Section, one_of
from rollout.types import BUILT_IN_TASK, VERIFIERS


@dataclass
class RowsConfig(Section):
    """How a data file's rows become prompts."""

    prefix = "data."
    prompt_key: str | None = None  # the prompts' column, if it is not one that we look for; a.b is nested
    answer_key: str | None = None
    max_prompt_tokens: PositiveInt | None = None  # null: what the context leaves after sampling.max_tokens
    # drop leaves longer prompts out, and says how many.
    overlong: Annotated[str, one_of("error", "drop")] = "error"
    system_prompt: str | None = None  # for rows without one of their own
    chat_template_options: dict[str, Any] = field(default_factory=dict)  # such as {enable_thinking: false}
    # Columns that are not for the model, such as [system, tools]. Rewards still get them.
    ignore_columns: list[str] = field(default_factory=list)
    # A prompt's last message, if it is the assistant's: reference takes it off, continue goes on from it.
    last_reply: Annotated[str, one_of("auto", "reference", "continue")] = "auto"


@dataclass
class DataConfig(RowsConfig):
    # A file, a glob or hf://datasets/OWNER/NAME/FILES. Or {NAME: PATH}, which a list of paths also becomes.
    train: Any = BUILT_IN_TASK
    val: Any = None  # likewise; null holds rows out of each set of data.train
    val_size: PositiveInt | None = 128  # the most rows of each set to validate on; null takes all
    shuffle: bool = True  # false takes the rows in their files' order, in every epoch
    drop_solved: bool = False  # a prompt whose samples were all right is left out for ten epochs

    def __post_init__(self) -> None:
        self.train = named_sets("data.train", self.train)
        self.val = named_sets("data.val", self.val)

    @property
    def verifiers_source(self) -> str | None:
        """The first of the sets that is a verifiers taskset, if any is."""
        sets = [each if isinstance(each, dict) else {None: each} for each in (self.train, self.val) if each]
        return next((path for each in sets for path in each.values() if path.startswith(VERIFIERS)), None)


@dataclass
class PromptFileConfig(RowsConfig):
    path: str | None = None  # a file, a folder, a glob or hf://datasets/OWNER/NAME/FILES, instead of prompts
