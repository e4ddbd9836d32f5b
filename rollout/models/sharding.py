"""Tensor parallelism: which part of each tensor a rank keeps, and how the ranks join their results."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from rollout.errors import RolloutError

# NCCL otherwise registers the buffers of a captured graph with the peers. A sleep unmaps those buffers,
# and the first collective after the wake then hangs.
NCCL_SLEEP_SETTING = {"NCCL_GRAPH_REGISTER": "0"}


@dataclass(frozen=True)
class Shard:
    """A checkpoint tensor's shape, and the ranges of one axis that this rank keeps. None keeps it whole."""

    shape: tuple[int, ...]
    ranges: tuple[range, ...] | None = None
    axis: int = 0

    @staticmethod
    def of_rows(kept: range, total: int, size: int, *rest: int) -> "Shard":
        """Some of `total` things that each have `size` rows."""
        return Shard((total * size, *rest), (range(kept.start * size, kept.stop * size),))

    @property
    def kept_shape(self) -> tuple[int, ...]:
        return (*self.shape[: self.axis], sum(map(len, self._ranges)), *self.shape[self.axis + 1 :])

    def as_grid(self, kept: torch.Tensor) -> torch.Tensor:
        """The view of the kept tensor that `blocks` indexes."""
        return kept.view(math.prod(self.shape[: self.axis]), -1)

    def blocks(self, start: int, values: torch.Tensor) -> Iterator[tuple[tuple[slice, slice], torch.Tensor]]:
        """What is kept of a flat run of the whole tensor, in order, and where each part belongs."""
        width, inner = math.prod(self.shape[self.axis :]), math.prod(self.shape[self.axis + 1 :])
        while len(values):
            row, column = divmod(start, width)
            rows = len(values) // width if column == 0 else 0
            block = values[: rows * width].view(rows, width) if rows else values[None, : width - column]
            before = 0
            for kept in self._ranges:
                first = kept.start * inner
                low, high = max(first, column), min(kept.stop * inner, column + block.shape[1])
                if low < high:
                    columns = slice(before + low - first, before + high - first)
                    yield (slice(row, row + len(block)), columns), block[:, low - column : high - column]
                before += len(kept) * inner
            start, values = start + block.numel(), values[block.numel() :]

    @property
    def _ranges(self) -> tuple[range, ...]:
        return self.ranges or (range(self.shape[self.axis]),)


@dataclass(frozen=True)
class TensorRanks:
    count: int = 1
    rank: int = 0
    group: Any = None

    @staticmethod
    def of(group: Any) -> "TensorRanks":
        if group is None:
            return TensorRanks()
        if not isinstance(group, dist.ProcessGroup):
            raise RolloutError(f"tensor_parallel_group must be a torch.distributed group, not {group!r}.")
        return TensorRanks(group.size(), group.rank(), group)

    @property
    def can_be_captured(self) -> bool:
        """gloo goes through the host, which a CUDA graph cannot."""
        return self.count == 1 or "nccl" in dist.get_backend(self.group)

    @property
    def graphs_survive_sleep(self) -> bool:
        if self.count == 1 or not self.can_be_captured:
            return True
        return all(os.environ.get(name) == value for name, value in NCCL_SLEEP_SETTING.items())

    def share(self, what: str, total: int, size: int = 1) -> range:
        """This rank's indices, of `total` things that each have `size` of them."""
        if total % self.count:
            raise RolloutError(
                f"The model's {total} {what} cannot be split evenly over {self.count} tensor-parallel ranks. "
                "Use a number of ranks that divides it."
            )
        each = total // self.count * size
        return range(self.rank * each, (self.rank + 1) * each)

    def heads(self, query_heads: int, kv_heads: int) -> tuple[range, range]:
        """This rank's query heads and KV heads: those behind an even share of the attention's outputs.

        Where they do not divide, neighbours have some in common. Every rank has the same number.
        """
        needed = [
            range(rank * kv_heads // self.count, math.ceil((rank + 1) * kv_heads / self.count))
            for rank in range(self.count)
        ]
        count = max(map(len, needed))
        first = min(needed[self.rank].start, kv_heads - count)
        kv, heads_per_kv = range(first, first + count), query_heads // kv_heads
        if count == 1 and query_heads % self.count == 0:
            return self.share("attention heads", query_heads), kv
        return range(kv.start * heads_per_kv, kv.stop * heads_per_kv), kv

    def rows(self, what: str, total: int, size: int, *rest: int) -> Shard:
        return Shard.of_rows(self.share(what, total), total, size, *rest)

    def columns(self, rows: int, what: str, total: int, size: int = 1) -> Shard:
        return Shard(
            (rows, total * size), (self.share(what, total, size),) if self.count > 1 else None, axis=1
        )

    def exchange(self, value: int, device: torch.device) -> list[int]:
        """Every rank's value."""
        return self.join_columns(torch.tensor([[value]], device=device))[0].tolist()

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.count > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def join_columns(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.count == 1:
            return tensor
        parts = [torch.empty_like(tensor) for _ in range(self.count)]
        dist.all_gather(parts, tensor, group=self.group)
        return torch.cat(parts, dim=1)
