"""How the trainer's ranks report a failure together, such as a checkpoint that cannot be written or read."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist
from safetensors import SafetensorError
from torch.distributed.checkpoint import CheckpointException

from rollout.errors import RolloutError

REMEDY = "Restore it, or move its checkpoint away to resume from the one before."
WRITE_ADVICE = "Check the free space."
READ_ADVICE = "Check that every worker can read the checkpoint."


class StepAbandoned(RolloutError):
    """A trainer gave up its pass, as it was asked to stop."""


class GradientNotFinite(RolloutError):
    @staticmethod
    def summary(network: str) -> str:
        return f"The {network}'s gradient is not finite, so the step was not applied."


def damaged(path: Path, reason: object) -> RolloutError:
    return RolloutError(f"{path} is damaged: {reason}. {REMEDY}")


def gather(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@contextmanager
def failing_together(advice: str = WRITE_ADVICE) -> Iterator[None]:
    """If one rank fails, all raise its error, and none is left waiting in the next collective."""
    message = None
    try:
        yield
    except RolloutError as error:
        message = str(error)
    except (OSError, SafetensorError) as error:
        message = f"{error}. {advice}"
    except CheckpointException as error:  # a BaseException, which every rank gets
        cause, _ = error.failures[min(error.failures)]
        if not isinstance(cause, OSError | SafetensorError):
            raise RuntimeError(str(error)) from None
        message = f"{cause}. {advice}"
    if first := next(filter(None, gather(message)), None):
        raise RolloutError(first)
