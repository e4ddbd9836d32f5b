"""Sums and maxima over the trainer's ranks. Every rank must make the same calls."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from rollout.training.interface import StepAbandoned


class Ranks:
    def __init__(self, device: torch.device) -> None:
        self.count = dist.get_world_size()
        self.should_stop: Callable[[], bool] = lambda: False
        self._device = device

    def check_for_stop(self) -> None:
        """The ranks stop at the same point, or one would be left waiting in a collective."""
        wanted = self.should_stop()
        if self.max(wanted):
            raise StepAbandoned("The step was given up, as the job was asked to stop.")

    def gather(self, value: Any) -> list[Any]:
        values = [None] * self.count
        dist.all_gather_object(values, value)
        return values

    def sum(self, value: float) -> float:
        return self._reduce(value, dist.ReduceOp.SUM)

    def max(self, value: float) -> float:
        return self._reduce(value, dist.ReduceOp.MAX)

    def mean(self, parts: list[torch.Tensor]) -> float:
        """0 if there are no values."""
        values = torch.cat(parts).double()
        return self.sum(values.sum().item()) / max(1, self.sum(len(values)))

    def means(self, parts_of: Mapping[str, list[torch.Tensor]]) -> dict[str, float]:
        """The ranks need not all have the same names."""
        names = {*parts_of} if self.count == 1 else set().union(*self.gather(set(parts_of)))
        return {name: self.mean(parts_of.get(name, [torch.empty(0)])) for name in sorted(names)}

    def variance(self, parts: list[torch.Tensor]) -> float:
        mean = self.mean(parts)
        return self.mean([(part.double() - mean) ** 2 for part in parts])

    def _reduce(self, value: float, operation: dist.ReduceOp.RedOpType) -> float:
        if self.count == 1:
            return float(value)
        tensor = torch.tensor(value, dtype=torch.float64, device=self._device)
        dist.all_reduce(tensor, operation)
        return tensor.item()
