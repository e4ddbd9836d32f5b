"""A Gated DeltaNet block over a packed row: its convolution and its state restart at each sample."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from transformers.activations import ACT2FN

from rollout.ops.backend import upload
from rollout.training.chunked_delta_rule import Chunks, chunked_delta_rule
from rollout.training.packing import Packing


class Sequences:
    """A row's runs, each after its prefix. A shared prefix is projected once, and read for each sample."""

    def __init__(self, packing: Packing, taps: int, uses_fla: bool) -> None:
        self._packing = packing
        self._taps = taps
        self._uses_fla = uses_fla

    def convolve(self, inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """Causally, along the tokens of [tokens, channels]."""
        sources, results = self._convolution_places
        spaced = F.pad(inputs, (0, 0, 0, 1)).index_select(0, sources)
        outputs = F.conv1d(spaced.T[None], weight, groups=len(weight))
        return outputs[0].T.index_select(0, results)

    def delta_rule(self, *inputs: torch.Tensor) -> torch.Tensor:
        """Of the queries, keys, values, log decays and betas."""
        if not self._uses_fla:
            query, key, value, log_decay, beta = inputs
            return chunked_delta_rule(query, key, value, log_decay, beta, self._chunks)
        from rollout.ops.kernels.training_delta_rule import delta_rule  # a CPU install has no Triton

        places, starts, results = self._whole_sequences
        query, key, value, log_decay, beta = (tensor.index_select(0, places) for tensor in inputs)
        return delta_rule(query, key, value, log_decay, beta, starts).index_select(0, results)

    @cached_property
    def _chunks(self) -> Chunks:
        return Chunks(self._packing)

    @cached_property
    def _convolution_places(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each run goes after the end of its prefix, or after zeros, which are one place past the row."""
        packing, reach = self._packing, self._taps - 1
        zeros = np.full(reach, sum(packing.query_lengths))
        sources, results = [], []
        for number, ((_, own), context) in enumerate(zip(packing.runs, packing.contexts, strict=True)):
            sources.append(np.concatenate([zeros, context])[-(reach + len(own)) :])
            results.append(np.arange(own.start, own.stop) + number * reach)
        return upload(np.concatenate(sources), packing.device), upload(
            np.concatenate(results), packing.device
        )

    @cached_property
    def _whole_sequences(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Their places in the row, their starts when laid end to end, and where the row's tokens then are."""
        packing = self._packing
        ends = np.cumsum(packing.key_lengths)
        results = [np.arange(end - own, end) for end, own in zip(ends, packing.query_lengths, strict=True)]
        return (
            upload(np.concatenate(packing.contexts), packing.device),
            packing.key_starts.long(),
            upload(np.concatenate(results), packing.device),
        )


def packed_delta_net(block: Any, hidden: torch.Tensor, sequences: Sequences) -> torch.Tensor:
    """In place of the `forward` of transformers' block, with its parameters. `hidden` is [tokens, size]."""
    mixed, gate, beta, rate = _project(block, hidden)
    mixed = ACT2FN[block.activation](sequences.convolve(mixed, block.conv1d.weight))
    query, key, value = mixed.split([block.key_dim, block.key_dim, block.value_dim], -1)
    repeats = block.num_v_heads // block.num_k_heads
    query, key = (
        states.unflatten(1, (-1, block.head_k_dim)).repeat_interleave(repeats, 1) for states in (query, key)
    )
    log_decay = -block.A_log.float().exp() * F.softplus(rate.float() + block.dt_bias)
    value = value.unflatten(1, (-1, block.head_v_dim))
    output = sequences.delta_rule(query, key, value, log_decay, beta.sigmoid())
    normed = block.norm(output.reshape(-1, block.head_v_dim), gate.reshape(-1, block.head_v_dim))
    return block.out_proj(normed.reshape(len(hidden), -1))


def _project(block: Any, hidden: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The convolution's input, the output's gate, and what beta and the decay are made from."""
    if hasattr(block, "in_proj_qkv"):  # Qwen3.5
        projections = block.in_proj_qkv, block.in_proj_z, block.in_proj_b, block.in_proj_a
        return tuple(projection(hidden) for projection in projections)
    # Qwen3-Next interleaves them by key head.
    parts = block.fix_query_key_value_ordering(
        block.in_proj_qkvz(hidden[None]), block.in_proj_ba(hidden[None])
    )
    query, key, value, gate, beta, rate = (part.reshape(len(hidden), -1) for part in parts)
    return torch.cat([query, key, value], -1), gate, beta, rate
