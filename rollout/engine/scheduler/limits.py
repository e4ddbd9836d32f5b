"""The sizes of the cache and of a batch, within which the scheduler works."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Blocks:
    """The cache of a model that keeps more than one kind of thing for a sample.

    A block holds a page of the sliding layers' KV, or a recurrent state, or some pages of the full layers'.
    """

    count: int
    pages_each: int
    hold_states: bool


@dataclass(frozen=True)
class Limits:
    page_size: int
    pages: int
    """With blocks, how many they could hold if no layer's window moved on, or beside one state."""
    max_model_len: int
    max_batch_size: int
    prefill_chunk_tokens: int
    draft_tokens: int = 0
    """The most that one row verifies in a step. 0 without speculation."""
    verified_tokens: int = 0
    """The most tokens of a verifying step, over all its rows."""
    window: int | None = None
    """Of the sliding layers. Without blocks, every layer is one."""
    blocks: Blocks | None = None
    recorded_experts: tuple[int, int] | None = None
    """If they are recorded: the layers that have experts, and how many a token uses in each."""


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)


def most_pages_in_prefill(window: int, chunk_tokens: int, page_size: int) -> int:
    """A chunk, the window before it, and the page that `PageTable.slide` keeps. Neither end is aligned."""
    return pages_for(window + chunk_tokens, page_size) + 2
