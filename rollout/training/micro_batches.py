"""Packs sequences into micro-batches: one row of tokens each, with no padding."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, repeat

import numpy as np
import torch

from rollout.images.layout import ImageLayout, ImageRow
from rollout.training.packing import Packing
from rollout.training.prefixes import sharing_order
from rollout.training.routing import Replay
from rollout.training.sequences import TokenSequence
from rollout.types import NO_FILTERS, Filters


@dataclass
class MicroBatch:
    input_ids: torch.Tensor
    positions: torch.Tensor
    packing: Packing
    predicting: torch.Tensor
    """For each target, the index into `input_ids` of the token before it."""
    targets: torch.Tensor
    temperature: float | None
    replay: Replay | None
    """None leaves the choice of experts to the routers."""
    recomputed_layers: int = 0
    """The first so many keep only their input for the backward pass."""
    keeps_logits: bool = False
    filters: Filters | None = None
    images: ImageRow | None = None


def pack(
    sequences: Sequence[TokenSequence],
    places: Iterable[int],
    token_budget: int,
    borrowed_cost: float = 1,
    is_fused: bool = True,
) -> list[list[int]]:
    """A token that a sequence borrows from another counts as `borrowed_cost` of one."""

    def kind(place: int) -> tuple[float, Filters, bool]:
        """What all of a micro-batch's sequences must have in common."""
        sequence = sequences[place]
        return sequence.temperature or 0, sequence.filters or NO_FILTERS, sequence.experts is None

    packs: list[list[int]] = []
    for alike in (list(group) for _, group in groupby(sorted(places, key=kind), kind)):
        # The given order keeps a prompt's samples together too.
        order = zip(alike, repeat(0)) if borrowed_cost == 1 else sharing_order(sequences, alike, is_fused)
        room = -1.0
        for place, borrowed in order:
            tokens = sequences[place].input_length - borrowed * (1 - borrowed_cost)
            if tokens > room:
                packs.append([])
                room, tokens = token_budget, sequences[place].input_length
            packs[-1].append(place)
            room -= tokens
    return packs


def collate(
    sequences: Sequence[TokenSequence], device: torch.device, replays: bool = False, is_fused: bool = True
) -> MicroBatch:
    """With no sequences: a batch with no targets, for a rank that must keep step with the others.

    The targets are in the order of the sequences, whatever that of the row is.
    """
    nothing = np.empty(0, np.int64)
    input_ids = [np.zeros(0 if sequences else 1, np.int64)]
    positions = list(input_ids)
    runs = [] if sequences else [(nothing, range(1))]
    predicting = [nothing] * len(sequences)
    experts: list[np.ndarray] = []
    parts: list[tuple[ImageLayout | None, range]] = []
    context, row_length = nothing, 0  # the places in the row of the latest sequence's tokens
    for place, start in sharing_order(sequences, range(len(sequences)), is_fused):
        sequence = sequences[place]
        end = sequence.input_length
        own_places = range(row_length, row_length + end - start)
        input_ids.append(sequence.token_ids[start:end])
        positions.append(np.arange(start, end))
        if replays and sequence.experts is not None:
            experts.append(sequence.experts[start:end])
        if own_places:
            runs.append((context[:start], own_places))
            parts.append((sequence.image_layout, range(start, end)))
        context = np.concatenate([context[:start], np.arange(own_places.start, own_places.stop)])
        predicting[place] = context[sequence.target_places - 1]
        row_length = own_places.stop
    targets = [sequence.token_ids[sequence.target_places] for sequence in sequences]

    def joined(parts: list[np.ndarray]) -> torch.Tensor:
        return torch.from_numpy(np.concatenate([nothing, *parts])).to(device)

    return MicroBatch(
        input_ids=joined(input_ids),
        positions=joined(positions),
        packing=Packing(runs, device),
        predicting=joined(predicting),
        targets=joined(targets),
        temperature=sequences[0].temperature if sequences else None,
        replay=Replay.of(experts, device) if experts else None,
        filters=sequences[0].filters if sequences else None,
        images=ImageRow.of(parts),
    )
