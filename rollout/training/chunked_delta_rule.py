"""The gated delta rule on PyTorch ops, for all of a packed row's sequences at once.

For each token, the state S decays by exp(log_decay), and then gains k u^T, where u = beta (v - S^T k).
The output is S^T q. Within a chunk the u solve a triangular system, so only the chunks are taken in turn.
"""

import numpy as np
import torch

from rollout.ops.backend import upload
from rollout.training.packing import Packing

CHUNK = 64
NORM_EPSILON = 1e-6


class Chunks:
    """Every sequence's first chunk, then every second one, and so on. Longer sequences come first."""

    def __init__(self, packing: Packing) -> None:
        runs = sorted(range(len(packing.runs)), key=lambda run: -packing.key_lengths[run])
        chunk_counts = [-(-packing.key_lengths[run] // CHUNK) for run in runs]
        self.widths = [sum(count > turn for count in chunk_counts) for turn in range(chunk_counts[0])]
        """How many sequences have a first chunk, a second one, and so on."""
        turn_starts = np.cumsum([0, *self.widths])
        # What fills up a last chunk comes after all that is read, so any token will do.
        sources = np.zeros(turn_starts[-1] * CHUNK, np.int64)
        results = np.empty(sum(packing.query_lengths), np.int64)
        for rank, run in enumerate(runs):
            prefix, own = packing.runs[run]
            turns, offsets = np.divmod(np.arange(packing.key_lengths[run]), CHUNK)
            slots = (turn_starts[turns] + rank) * CHUNK + offsets
            sources[slots] = packing.contexts[run]
            results[own.start : own.stop] = slots[len(prefix) :]
        self._sources, self._results = upload(sources, packing.device), upload(results, packing.device)

    def of_row(self, values: torch.Tensor) -> torch.Tensor:
        """From [tokens, heads, size] to [chunks, heads, CHUNK, size]."""
        return values.index_select(0, self._sources).unflatten(0, (-1, CHUNK)).transpose(1, 2).contiguous()

    def to_row(self, values: torch.Tensor) -> torch.Tensor:
        return values.transpose(1, 2).flatten(0, 1).index_select(0, self._results)


def chunked_delta_rule(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    log_decay: torch.Tensor,
    beta: torch.Tensor,
    chunks: Chunks,
) -> torch.Tensor:
    """All begin with [the row's tokens, heads]. The arithmetic is in fp32."""
    dtype = value.dtype
    query = chunks.of_row(_unit_length(query.float()) * query.shape[-1] ** -0.5)
    key, value = chunks.of_row(_unit_length(key.float())), chunks.of_row(value.float())
    beta = chunks.of_row(beta.float()[..., None])
    decayed = chunks.of_row(log_decay.float()[..., None]).cumsum(2)  # since the chunk began, as a log

    is_later = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=key.device).triu_(1)
    between = (decayed - decayed.mT).masked_fill(is_later, -torch.inf).exp()
    system = (beta * (key @ key.mT) * between).tril(-1)
    knowns = beta * torch.cat([value, key * decayed.exp()], -1)
    solved = torch.linalg.solve_triangular(system, knowns, upper=False, unitriangular=True)
    fresh_updates, state_readers = solved.split([value.shape[-1], key.shape[-1]], -1)

    at_end = decayed[:, :, -1:]
    by_chunk = (
        fresh_updates,
        state_readers,
        query * decayed.exp(),
        key * (at_end - decayed).exp(),
        at_end.exp(),
    )
    state = key.new_zeros(chunks.widths[0], key.shape[1], key.shape[-1], value.shape[-1])
    updates, from_state = [], []
    for fresh, readers, queries, keys, decay in zip(
        *(tensor.split(chunks.widths) for tensor in by_chunk), strict=True
    ):
        state = state[: len(fresh)]
        updates.append(fresh - readers @ state)
        from_state.append(queries @ state)
        state = state * decay + keys.mT @ updates[-1]
    output = torch.cat(from_state) + (query @ key.mT * between) @ torch.cat(updates)
    return chunks.to_row(output).to(dtype)


def _unit_length(vectors: torch.Tensor) -> torch.Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt()
