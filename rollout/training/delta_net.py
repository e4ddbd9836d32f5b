"""A Gated DeltaNet block over a packed row: its convolution and its state restart at each sample."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from rollout.ops.backend import upload
from rollout.training.chunked_delta_rule import Chunks, chunked_delta_rule
from rollout.training.packing import Packing


class TorchSequences:
    """A row's runs, each after its prefix. A shared prefix is projected once, and read for each sample."""

    def __init__(self, packing: Packing, taps: int) -> None:
        self._packing = packing
        self._taps = taps
        self._chunks = Chunks(packing)

    def convolve(self, inputs: torch.Tensor, weight: torch.Tensor, repeats: int) -> torch.Tensor:
        """Causally along the tokens of [tokens, heads, size], and then SiLU. Each head is repeated."""
        sources, results = self._convolution_places
        spaced = F.pad(inputs.flatten(1), (0, 0, 0, 1)).index_select(0, sources)
        outputs = F.conv1d(spaced.T[None], weight[:, None], groups=len(weight))[0].T.index_select(0, results)
        return F.silu(outputs).view(inputs.shape).repeat_interleave(repeats, 1)

    def delta_rule(
        self, convolved: list[torch.Tensor], log_decay: torch.Tensor, beta: torch.Tensor
    ) -> torch.Tensor:
        query, key, value = convolved
        return chunked_delta_rule(query, key, value, log_decay, beta, self._chunks)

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


class KernelSequences:
    """The same, with fla's rule. Between the two calls, the whole sequences lie end to end."""

    def __init__(self, packing: Packing) -> None:
        ends = np.cumsum(packing.key_lengths)
        own = [np.arange(end - length, end) for end, length in zip(ends, packing.query_lengths, strict=True)]
        self._places, self._positions, self._own_tokens = (
            upload(np.concatenate(parts), packing.device)
            for parts in (packing.contexts, [*map(np.arange, packing.key_lengths)], own)
        )
        self._starts = packing.key_starts.long()

    def convolve(self, inputs: torch.Tensor, weight: torch.Tensor, repeats: int) -> torch.Tensor:
        from rollout.ops.kernels.training_convolution import Convolution  # a CPU install has no Triton

        return Convolution.apply(inputs, weight, self._places, self._positions, repeats)

    def delta_rule(
        self, convolved: list[torch.Tensor], log_decay: torch.Tensor, beta: torch.Tensor
    ) -> torch.Tensor:
        from rollout.ops.kernels.training_delta_rule import delta_rule

        query, key, value = convolved
        log_decay, beta = (tensor.index_select(0, self._places) for tensor in (log_decay, beta))
        return delta_rule(query, key, value, log_decay, beta, self._starts).index_select(0, self._own_tokens)


Sequences = TorchSequences | KernelSequences


def packed_delta_net(block: Any, hidden: torch.Tensor, sequences: Sequences) -> torch.Tensor:
    """In place of the `forward` of transformers' block, with its parameters. `hidden` is [tokens, size]."""
    mixed, gate, beta, rate = _project(block, hidden)
    widths, heads = [block.key_dim, block.key_dim, block.value_dim], block.num_v_heads
    convolved = [
        sequences.convolve(inputs.unflatten(1, (count, -1)), weight, heads // count)
        for inputs, weight, count in zip(
            mixed.split(widths, -1),
            block.conv1d.weight.squeeze(1).split(widths),
            (block.num_k_heads, block.num_k_heads, heads),
            strict=True,
        )
    ]
    log_decay = -block.A_log.float().exp() * F.softplus(rate.float() + block.dt_bias)
    output = sequences.delta_rule(convolved, log_decay, beta.sigmoid())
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
