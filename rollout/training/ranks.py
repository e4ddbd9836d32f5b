"""Sums and maxima over the trainer's ranks. Every rank must make the same calls."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from rollout.training.failures import StepAbandoned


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

    def sum(self, value: float) -> float:
        return self._reduce(value, dist.ReduceOp.SUM)

    def max(self, value: float) -> float:
        return self._reduce(value, dist.ReduceOp.MAX)

    def _reduce(self, value: float, operation: dist.ReduceOp.RedOpType) -> float:
        if self.count == 1:
            return float(value)
        tensor = torch.tensor(value, dtype=torch.float64, device=self._device)
        dist.all_reduce(tensor, operation)
        return tensor.item()
