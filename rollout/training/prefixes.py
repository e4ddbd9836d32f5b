"""Orders sequences so that each can borrow its first tokens from the one before, and need not repeat them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from rollout.training.sequences import TokenSequence

Order = list[tuple[int, int]]
"""Each sequence's place, and how many tokens it borrows."""
SMALLEST_SHARE = 1 / 8  # of a sequence; to borrow less costs attention more than it saves


def sharing_order(sequences: Sequence[TokenSequence], places: Iterable[int], is_fused: bool) -> Order:
    return (as_trunks if is_fused else as_trees)(sequences, places)


def as_trees(sequences: Sequence[TokenSequence], places: Iterable[int]) -> Order:
    """Every shared prefix is there once. What a sequence borrows may lie in several pieces."""
    ordered = sorted(places, key=lambda place: _inputs(sequences[place]).tobytes())
    lengths = [_shared_length(sequences[first], sequences[second]) for first, second in pairwise(ordered)]
    return list(zip(ordered, [0, *lengths], strict=False))


def as_trunks(sequences: Sequence[TokenSequence], places: Iterable[int]) -> Order:
    """For the fused attention, in which a sequence borrows one piece, and a key's readers must be adjacent.

    So a trunk borrows nothing, and its branches follow it, those that borrow most first. A branch with
    branches of its own either lets them join its trunk or becomes a trunk, whichever repeats fewer tokens.
    """
    tree = as_trees(sequences, places)
    finished: list[_Trunk] = []
    stack: list[tuple[int, _Trunk]] = []  # each with what it shares with the one below
    for (place, shared), (_, shared_with_next) in pairwise([*tree, (0, 0)]):
        stack.append((shared, _Trunk([(place, 0)])))
        while len(stack) > 1 and stack[-1][0] >= shared_with_next:
            (length, later), (below, earlier) = stack.pop(), stack.pop()
            host, guest = (later, earlier) if later.gain(length) < earlier.gain(length) else (earlier, later)
            if guest.gain(length) > 0:
                host.take(guest, length)
            else:
                finished.append(guest)
            stack.append((below, host))
    finished += [trunk for _, trunk in stack]
    return [member for trunk in sorted(finished, key=lambda each: min(each.order)) for member in trunk.order]


@dataclass
class _Trunk:
    order: Order
    borrowed: int = 0

    def gain(self, length: int) -> int:
        """The tokens that are saved if all its sequences borrow this many from another trunk instead."""
        return length * len(self.order) - self.borrowed

    def take(self, other: "_Trunk", length: int) -> None:
        self.order += [(place, length) for place, _ in other.order]
        self.borrowed += length * len(other.order)


def _inputs(sequence: TokenSequence) -> np.ndarray:
    return sequence.content_keys[: sequence.input_length]


def _shared_length(first: TokenSequence, second: TokenSequence) -> int:
    """How many tokens one pass serves both with."""
    shorter = min(first.input_length, second.input_length)
    differs = first.content_keys[:shorter] != second.content_keys[:shorter]
    if first.experts is not None and second.experts is not None:
        differs |= (first.experts[:shorter] != second.experts[:shorter]).any(axis=(1, 2))
    elif first.experts is not second.experts:
        return 0
    common = int(differs.argmax()) if differs.any() else shorter
    if first.episode is not None or second.episode is not None:
        return common
    prompt = min(len(first.prompt_ids), len(second.prompt_ids))
    certain = prompt if common >= prompt else 0
    return common if common - certain >= SMALLEST_SHARE * shorter else certain
