"""Packs sequences into micro-batches: one row of tokens each, with no padding."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, repeat

import numpy as np
import torch

from rollout.training.packing import Packing
from rollout.training.prefixes import as_trees, as_trunks
from rollout.training.routing import Replay
from rollout.training.sequences import TokenSequence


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


def pack(
    sequences: Sequence[TokenSequence], places: Iterable[int], token_budget: int, prefixes_once: bool
) -> list[list[int]]:
    """Without `prefixes_once`, each counts whole, and the given order keeps a prompt's samples together."""
    packs: list[list[int]] = []
    for _, alike in groupby(
        sorted(places, key=lambda place: _kind(sequences[place])), lambda place: _kind(sequences[place])
    ):
        room = -1
        for place, borrowed in as_trunks(sequences, alike) if prefixes_once else zip(alike, repeat(0)):
            tokens = sequences[place].input_length
            if tokens - borrowed > room:
                packs.append([])
                room, borrowed = token_budget, 0
            packs[-1].append(place)
            room -= tokens - borrowed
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
    context, row_length = nothing, 0  # the places in the row of the latest sequence's tokens
    for place, start in (as_trunks if is_fused else as_trees)(sequences, range(len(sequences))):
        sequence = sequences[place]
        end = sequence.input_length
        own_places = range(row_length, row_length + end - start)
        input_ids.append(sequence.token_ids[start:end])
        positions.append(np.arange(start, end))
        if replays and sequence.experts is not None:
            experts.append(sequence.experts[start:end])
        if own_places:
            runs.append((context[:start], own_places))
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
    )


def _kind(sequence: TokenSequence) -> tuple[float, bool]:
    """What all of a micro-batch's sequences must have in common."""
    return sequence.temperature or 0, sequence.experts is None
