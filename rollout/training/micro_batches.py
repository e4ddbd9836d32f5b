"""Packs sequences into micro-batches: one row of tokens each, with no padding."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from rollout.training.packing import Packing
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
    sequences: Sequence[TokenSequence], places: Iterable[int], token_budget: int, prompts_once: bool
) -> list[list[int]]:
    """In order, so that a prompt's samples stay together. Without `prompts_once`, each counts whole."""
    packs: list[list[int]] = []
    room = 0
    for place in sorted(places, key=lambda place: _kind(sequences[place])):
        sequence, previous = sequences[place], sequences[packs[-1][-1]] if packs else None
        tokens = sequence.input_length
        if previous and prompts_once and _share_a_prompt(sequence, previous):
            tokens -= len(sequence.prompt_ids)
        if previous is None or tokens > room or _kind(sequence) != _kind(previous):
            packs.append([])
            room, tokens = token_budget, sequence.input_length
        packs[-1].append(place)
        room -= tokens
    return packs


def collate(sequences: Sequence[TokenSequence], device: torch.device, replays: bool = False) -> MicroBatch:
    """With no sequences: a batch with no targets, for a rank that must keep step with the others."""
    input_ids = [np.zeros(0 if sequences else 1, np.int64)]
    positions = list(input_ids)
    runs = [] if sequences else [(range(0), range(1))]
    predicting, targets = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    experts: list[np.ndarray] = []
    prompt_places, row_length = range(0), 0
    for number, sequence in enumerate(sequences):
        prompt_length, end = len(sequence.prompt_ids), sequence.input_length
        borrows_prompt = number > 0 and _share_a_prompt(sequence, sequences[number - 1])
        start = prompt_length if borrows_prompt else 0
        own_places = range(row_length, row_length + end - start)
        if not borrows_prompt:
            prompt_places = own_places[:prompt_length]
        input_ids.append(sequence.token_ids[start:end])
        positions.append(np.arange(start, end))
        if replays and sequence.experts is not None:
            experts.append(sequence.experts[start:end])
        if own_places:
            runs.append((prompt_places if borrows_prompt else range(0), own_places))
        previous_places = sequence.target_places - 1 + row_length - start
        previous_places[0] = prompt_places[-1]
        predicting.append(previous_places)
        targets.append(sequence.token_ids[sequence.target_places])
        row_length = own_places.stop

    def joined(parts: list[np.ndarray]) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(parts)).to(device)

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


def _share_a_prompt(first: TokenSequence, second: TokenSequence) -> bool:
    """Whether one pass over it serves both."""
    if not np.array_equal(first.prompt_ids, second.prompt_ids):
        return False
    if first.experts is None or second.experts is None:
        return first.experts is second.experts
    length = len(first.prompt_ids)
    return np.array_equal(first.experts[:length], second.experts[:length])
