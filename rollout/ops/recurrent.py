"""The state of Gated DeltaNet layers: for each slot, a convolution's last inputs and a matrix per head.

A sequence that starts at position 0 never reads its slot, so a slot needs no reset.
"""

import itertools
import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from rollout.ops.backend import DeltaInputs, Ops, Recur, RecurrentShape, upload
from rollout.ops.batches import PrefillBatch, PrefillChunk
from rollout.ops.page_lists import running_total


@dataclass(frozen=True)
class _Wave:
    """Chunks of which none needs another's final state."""

    starts: np.ndarray
    tokens: torch.Tensor
    """Places in the batch."""
    sources: torch.Tensor
    destinations: torch.Tensor
    is_new: torch.Tensor
    # These index the chunks' histories, followed by their tokens.
    taps: torch.Tensor
    last_inputs: torch.Tensor


class RecurrentState:
    def __init__(self, shape: RecurrentShape, blocks: torch.Tensor, ops: Ops) -> None:
        """Each row of `blocks` is a slot's bytes."""
        self._ops = ops
        self._history = shape.taps - 1
        self._device = blocks.device
        sizes = [shape.layers * math.prod(part) for part in (shape.matrices, shape.history)]
        matrices, histories = blocks.view(torch.float32)[:, : sum(sizes)].split(sizes, dim=1)
        self._matrices = matrices.unflatten(1, (shape.layers, *shape.matrices)).transpose(0, 1)
        self._histories = histories.unflatten(1, (shape.layers, *shape.history)).transpose(0, 1)

    def plan_prefill(self, batch: PrefillBatch) -> Recur:
        members: list[list[tuple[PrefillChunk, int]]] = []
        written_in: dict[int, int] = {}
        firsts = running_total([len(chunk.tokens) for chunk in batch.chunks])
        for chunk, first in zip(batch.chunks, firsts.tolist(), strict=False):
            wave = written_in.get(chunk.state_source, -1) + 1 if chunk.start else 0
            written_in[chunk.state_destination] = wave
            members += [[]] * (wave == len(members))
            members[wave].append((chunk, first))
        return partial(self._prefill, [self._plan_wave(each) for each in members])

    def plan_decode(self, slots: torch.Tensor, positions: torch.Tensor) -> Recur:
        return partial(self.decode, slots, positions == 0, None)

    def _plan_wave(self, members: list[tuple[PrefillChunk, int]]) -> _Wave:
        chunks, history = [chunk for chunk, _ in members], self._history
        starts = running_total([len(chunk.tokens) for chunk in chunks])
        inputs = [
            np.r_[index * history : (index + 1) * history, len(chunks) * history + np.arange(first, end)]
            for index, (first, end) in enumerate(itertools.pairwise(starts))
        ]
        arrays = (
            np.concatenate([first + np.arange(len(chunk.tokens)) for chunk, first in members]),
            np.array([chunk.state_source for chunk in chunks]),
            np.array([chunk.state_destination for chunk in chunks]),
            np.array([chunk.start == 0 for chunk in chunks]),
            np.concatenate([np.lib.stride_tricks.sliding_window_view(each, history + 1) for each in inputs]),
            np.stack([each[len(each) - history :] for each in inputs]),
        )
        return _Wave(starts, *(upload(each, self._device) for each in arrays))

    def _prefill(
        self, waves: list[_Wave], layer: int, weights: torch.Tensor, inputs: DeltaInputs
    ) -> torch.Tensor:
        histories, matrices = self._histories[layer], self._matrices[layer]
        output = inputs.channels.new_empty(len(inputs.channels), matrices.shape[1], matrices.shape[3])
        for wave in waves:
            channels, log_decays, rates = (each[wave.tokens] for each in inputs)
            earlier = _read(histories, wave.sources, wave.is_new).flatten(0, 1)
            seen = torch.cat([earlier.to(channels.dtype), channels])
            histories[wave.destinations] = seen[wave.last_inputs].float()
            total = torch.zeros_like(channels, dtype=torch.float32)
            for places, weight in zip(wave.taps.T, weights.float().T, strict=True):
                total.addcmul_(seen[places], weight)
            convolved = DeltaInputs(F.silu(total, inplace=True).to(channels.dtype), log_decays, rates)
            output[wave.tokens], matrices[wave.destinations] = self._ops.delta_chunks(
                convolved, _read(matrices, wave.sources, wave.is_new), wave.starts
            )
        return output

    def decode(
        self,
        slots: torch.Tensor,
        is_new: torch.Tensor,
        runs: torch.Tensor | None,
        layer: int,
        weights: torch.Tensor,
        inputs: DeltaInputs,
    ) -> torch.Tensor:
        rows = slots, is_new, runs
        channels = self._ops.convolve_step(inputs.channels, weights, self._histories[layer], *rows)
        return self._ops.delta_step(inputs._replace(channels=channels), self._matrices[layer], *rows)


class Verification:
    """The `Recur` of a step with drafts. A state takes its row's first token, and drafts only once accepted.

    Running those again costs far less than keeping a state after each draft would.
    """

    def __init__(self, state: RecurrentState, slots: torch.Tensor, runs: torch.Tensor) -> None:
        """`runs` is the table of `Runs`."""
        self._state, self._slots = state, slots.contiguous()
        self._firsts, counts, positions = runs.T
        self._is_new = positions == 0
        self._runs = torch.stack([self._firsts, counts, torch.ones_like(counts)], dim=1)
        self._layers: list[tuple[int, torch.Tensor, DeltaInputs]] = []

    def __call__(self, layer: int, weights: torch.Tensor, inputs: DeltaInputs) -> torch.Tensor:
        self._layers.append((layer, weights, inputs))
        return self._state.decode(self._slots, self._is_new, self._runs, layer, weights, inputs)

    def accept(self, drafts: torch.Tensor) -> None:
        """How many of each row's."""
        runs, is_new = torch.stack([self._firsts + 1, drafts, drafts], dim=1), torch.zeros_like(self._is_new)
        for arguments in self._layers:
            self._state.decode(self._slots, is_new, runs, *arguments)


def _read(states: torch.Tensor, slots: torch.Tensor, is_new: torch.Tensor) -> torch.Tensor:
    """Masked, not multiplied: a slot that was never written may hold NaN."""
    return states[slots].masked_fill_(is_new.view(-1, *[1] * (states.dim() - 1)), 0)
