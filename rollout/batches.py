"""One step's work, as host arrays: what the scheduler hands to the device."""

from dataclasses import dataclass, field

import numpy as np

from rollout.types import Alternatives

# Never given to a sequence: the padding rows of a CUDA graph read and write here.
SCRATCH_PAGE = 0
# In place of an input token that the host has not seen yet, because its step is still running.
TOKEN_ON_DEVICE = -1

SAMPLING_FIELDS = np.dtype(
    [
        ("key", np.uint64),
        ("temperature", np.float32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("top_k", np.int32),
        ("filtered_logprobs", np.int32),
        ("top_logprobs", np.int32),
    ]
)


@dataclass(eq=False)
class PromptScores:
    """Filled in as the prompt is prefilled."""

    targets: np.ndarray
    top: int
    logprobs: list[float] = field(default_factory=list)
    alternatives: list[Alternatives] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        return len(self.logprobs) == len(self.targets)


@dataclass(frozen=True)
class PrefillChunk:
    """A run of tokens that starts at position `start`. `pages` covers everything up to its end."""

    tokens: np.ndarray
    start: int
    pages: np.ndarray
    state_source: int = 0
    """For a hybrid model, the slot of the recurrent state before the run. Not read at position 0."""
    state_destination: int = 0
    scores: tuple[PromptScores, ...] = ()

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True)
class PrefillBatch:
    """Fills KV pages and draws nothing: a prompt's last token is the input of its first decode."""

    chunks: list[PrefillChunk]
    page_copies: list[tuple[int, int]]
    """(source, destination), done after the chunks: each sample gets the prompt's part-filled page."""
    state_copies: list[tuple[int, int]] = field(default_factory=list)
    """Likewise, for a hybrid model: each sample gets the recurrent state after the prompt."""


@dataclass(frozen=True)
class DecodeBatch:
    """Draws one token for each row."""

    slots: np.ndarray
    tickets: np.ndarray
    """Which occupant of each slot the row is for. The slot may be reused before the result is in."""
    tokens: np.ndarray
    positions: np.ndarray
    pages: np.ndarray
    """[rows, most pages]. Entries past a row's own length are meaningless."""
    prompt_pages: np.ndarray
    """How many of a row's leading pages hold only prompt, and so may be shared with other rows."""
    sampling: np.ndarray

    def __len__(self) -> int:
        return len(self.slots)
