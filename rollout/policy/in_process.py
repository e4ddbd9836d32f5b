"""One trainer rank in the caller's own process, for measuring the trainer apart from Ray."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import torch

from rollout.config import PolicyConfig
from rollout.training.rank import TrainingRank

Result = TypeVar("Result")


class InProcess:
    def __init__(self, config: PolicyConfig, device: torch.device) -> None:
        """torch.distributed must be ready."""
        self.device_type = device.type
        self.rank = TrainingRank(config, device)

    def call_ranks(self, method: Callable[..., Result], arguments: Sequence[tuple]) -> list[Result]:
        [own] = arguments
        return [method(self.rank, *own)]

    def require_shared(self, folder: Path) -> None:
        """There is no other node."""
