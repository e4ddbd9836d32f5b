"""What a trainer's processes do together, when `torchrun` or `accelerate` has started several."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist

from rollout.errors import RolloutError, require_integer
from rollout.models.sharding import NCCL_SLEEP_SETTING, TensorRanks

Value = TypeVar("Value")


def prepare_nccl_for_sleep() -> None:
    """Once NCCL has started, it may have read its settings, and setting them would only fool the engine."""
    if not dist.is_initialized():
        for name, value in NCCL_SLEEP_SETTING.items():
            os.environ.setdefault(name, value)


def require_nccl_can_sleep(group: Any) -> None:
    if not TensorRanks.of(group).graphs_survive_sleep:
        raise RolloutError(
            "With vllm_tensor_parallel_size above 1, NCCL would hang after the engine's first sleep. "
            "Put NCCL_GRAPH_REGISTER=0 before the launch command. The adapter sets it only if it is unset, "
            "and if the adapter is imported before torch.distributed starts."
        )


def require_whole_groups(tensor_parallel_size: int, processes: int) -> None:
    require_integer("vllm_tensor_parallel_size", tensor_parallel_size, 1)
    if processes % tensor_parallel_size:
        raise RolloutError(
            f"vllm_tensor_parallel_size={tensor_parallel_size} does not divide the number of processes, "
            f"which is {processes}. Launch a multiple of {tensor_parallel_size} processes, one for each GPU, "
            "or change the size."
        )


def gather(value: Value, group: Any) -> list[Value]:
    """Every member's value, in rank order. A group of None is this process alone."""
    if group is None:
        return [value]
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


@contextmanager
def failing_together(group: Any) -> Iterator[None]:
    """If the block fails in one member, it fails in all, so that none waits for it in a collective."""
    try:
        yield
    except Exception as error:
        if group is not None:
            gather(f"Process {dist.get_rank()} failed with {type(error).__name__}: {error}", group)
        raise
    for failure in gather(None, group):
        if failure is not None:
            raise RolloutError(failure)
