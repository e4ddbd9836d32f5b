"""One step's work, as host arrays: what the scheduler hands to the device."""

from dataclasses import dataclass, field

import numpy as np

from rollout.images.layout import ImageLayout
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
    """For a hybrid model, the block with the recurrent state before the run. Not read at position 0."""
    state_destination: int = 0
    scores: tuple[PromptScores, ...] = ()
    window_pages: np.ndarray | None = None
    """The sliding layers' pages, if the model has full layers too."""
    images: ImageLayout | None = None
    """Those of its whole sequence."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True)
class PrefillBatch:
    """Fills KV pages and draws nothing: a prompt's last token is the input of its first decode."""

    chunks: list[PrefillChunk]
    page_copies: list[tuple[int, int]]
    """(source, destination), done after the chunks: each sample gets the prompt's part-filled page."""
    block_copies: list[tuple[int, int]] = field(default_factory=list)
    """Likewise for the sliding layers' page, or for the recurrent state after the prompt."""

    @property
    def token_count(self) -> int:
        return sum(len(chunk.tokens) for chunk in self.chunks)


@dataclass(frozen=True)
class NewSequences:
    """Newly scheduled sequences that shared a prefill, and the tokens that they all start from."""

    slots: list[int]
    tokens: np.ndarray
    prompt_key: int


@dataclass(frozen=True)
class Drafting:
    """What a decode step needs under speculation. Its arrays have one entry for each row."""

    budget: int
    """How many draft tokens the step may verify, over all its rows."""
    verifies: bool
    """If so, only the device knows where each row is, and the batch's positions are lower bounds."""
    reach: np.ndarray
    """The last position that a row may write."""
    end_positions: np.ndarray
    prompt_keys: np.ndarray
    """Rows with equal keys draft from one another's text."""
    new_sequences: list[NewSequences]
    resets_draft_table: bool


@dataclass(frozen=True)
class DecodeBatch:
    """Draws one token for each row, and one more for each of its draft tokens that was right."""

    slots: np.ndarray
    admission_ids: np.ndarray
    """Tells apart the sequences that use a slot in turn, as it may be reused before the result is in."""
    tokens: np.ndarray
    positions: np.ndarray
    pages: np.ndarray
    """[rows, most pages]. Entries past a row's reach, or before its window, are meaningless."""
    prompt_pages: np.ndarray
    """How many of a row's leading pages hold only prompt, and so may be shared with other rows."""
    sampling: np.ndarray
    drafting: Drafting | None = None
    blocks: np.ndarray | None = None
    """Like `pages`, for the sliding layers of a model with full ones too. Or one column of states."""
    has_grammars: bool = False
    rotary_shifts: np.ndarray | None = None
    """What its images add to each row's rotary position."""

    def __len__(self) -> int:
        return len(self.slots)

    @property
    def verifies(self) -> bool:
        return self.drafting is not None and self.drafting.verifies

    @property
    def reach(self) -> np.ndarray:
        return self.positions if self.drafting is None else self.drafting.reach

    @property
    def most_tokens(self) -> int:
        return len(self) + (0 if self.drafting is None else self.drafting.budget)


@dataclass(frozen=True)
class TokenMasks:
    """What their grammars allow some rows of a decode step."""

    rows: np.ndarray
    bits: np.ndarray
    """[rows, bytes], with a bit for each token id, the lowest first."""


@dataclass(frozen=True)
class DraftReport:
    """How a step's drafts fared. A row's first unverified draft is judged too, as that costs nothing."""

    verified: np.ndarray
    """For each row, how many of its draft tokens went through the model."""
    right: int
    expected: float
    """How many the drafter expected to be right."""
    chances: np.ndarray
    """How many draft tokens were on offer at each chance, in equal steps from 0 to 1."""


@dataclass(frozen=True)
class DecodeResults:
    """The first three are [rows, most tokens], of which a row has its first `counts`."""

    tokens: np.ndarray
    logprobs: np.ndarray
    places: np.ndarray
    """Where each was among the step's tokens."""
    counts: np.ndarray
    drafts: DraftReport | None = None
    alternatives: dict[int, list[Alternatives]] = field(default_factory=dict)
    """By row, for those that asked."""
    experts: np.ndarray | None = None
    """If recorded, those of each of the step's input tokens."""
    constrained: dict[int, bool] = field(default_factory=dict)
    """By row, for those with a grammar: whether it ruled out enough to matter."""


def verifying_sizes(most_tokens: int) -> list[int]:
    """The numbers of tokens that a verifying step can have. Drafts fill the room that its rows leave."""
    sizes = [16, 32, 64, 128, 192, *range(256, 1024, 128), *range(1024, most_tokens, 512)]
    return [size for size in sizes if size < most_tokens] + [most_tokens]
