"""A micro-batch's row of tokens, in the form that the fused kernels read."""

from collections.abc import Iterator

import torch

from rollout.models.rotary import Rotation
from rollout.ops.backend import TokenPositions, upload
from rollout.ops.kernels import causal, causal_gradient
from rollout.training.micro_batches import MicroBatch
from rollout.training.packing import Packing


class Row:
    def __init__(self, batch: MicroBatch, rotation: Rotation, own_table: torch.Tensor | None = None) -> None:
        """`own_table` has each token's row of the rotary table, where its position does not give that."""
        device, packing = batch.positions.device, batch.packing
        pages = torch.arange(len(batch.positions), device=device)  # of one token each
        if own_table is None:
            table = rotation.table_at(torch.arange(max(packing.key_lengths), device=device))
            self.token_positions = TokenPositions(batch.positions, pages, table)
        else:
            self.token_positions = TokenPositions(pages, pages, own_table)
        self.query_tiles, self.key_tiles = tiles_of(packing, device)
        self.recomputed_layers = batch.recomputed_layers


def tiles_of(packing: Packing, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Those of the queries, and those of the keys. The runs must be in the order of `as_trunks`."""
    runs = [
        causal.Run(own.start, len(own), len(prefix), prefix[0] if len(prefix) else 0)
        for prefix, own in packing.runs
    ]
    key_tiles = causal_gradient.key_tiles(_key_segments(packing))
    return upload(causal.query_tiles(runs), device), upload(key_tiles, device)


def _key_segments(packing: Packing) -> Iterator[tuple[range, int]]:
    """Rows of keys, each with the end of the rows that see them."""
    taken = 0  # how many of the trunk's keys later branches see, and so are in a segment already
    for prefix, own in reversed(packing.runs):
        if len(prefix):
            yield range(prefix[0] + taken, prefix[0] + len(prefix)), own.stop
            yield own, own.stop
        else:
            yield own[taken:], own.stop
        taken = len(prefix)
