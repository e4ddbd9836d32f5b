"""Sums and maxima over the trainer's ranks. Every rank must make the same calls."""

import torch
import torch.distributed as dist


class Ranks:
    def __init__(self, device: torch.device) -> None:
        self.count = dist.get_world_size()
        self._device = device

    def sum(self, value: float) -> float:
        return self._reduce(value, dist.ReduceOp.SUM)

    def max(self, value: float) -> float:
        return self._reduce(value, dist.ReduceOp.MAX)

    def mean(self, parts: list[torch.Tensor]) -> float:
        """0 if there are no values."""
        values = torch.cat(parts).double()
        return self.sum(values.sum().item()) / max(1, self.sum(len(values)))

    def variance(self, parts: list[torch.Tensor]) -> float:
        mean = self.mean(parts)
        return self.mean([(part.double() - mean) ** 2 for part in parts])

    def _reduce(self, value: float, operation: dist.ReduceOp.RedOpType) -> float:
        tensor = torch.tensor(value, dtype=torch.float64, device=self._device)
        dist.all_reduce(tensor, operation)
        return tensor.item()
