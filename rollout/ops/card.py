"""What the kernels need to know of a GPU, to choose their tiles."""

import sys
from functools import cache
from typing import NamedTuple

import torch

AMPERE, ADA, HOPPER, BLACKWELL = (8, 0), (8, 9), (9, 0), (10, 0)


class Card(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int
    """The most that one program may have."""

    @property
    def is_hopper(self) -> bool:
        return self.capability[0] == HOPPER[0]

    def stages(self, wanted: int, stage_bytes: int) -> int:
        """As many of the wanted pipeline stages as shared memory holds."""
        return max(1, min(wanted, self.shared_bytes // stage_bytes))


INTERPRETER = Card(capability=(0, 0), multiprocessors=2, shared_bytes=sys.maxsize)


@cache
def card_of(device: torch.device) -> Card:
    if device.type == "cpu":
        return INTERPRETER
    properties = torch.cuda.get_device_properties(device)
    shared_bytes = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Card((properties.major, properties.minor), properties.multi_processor_count, shared_bytes)
