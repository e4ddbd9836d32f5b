"""Runs in each engine's process: collectives on buffers that sleep, in a CUDA graph where there is one."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from rollout.engine.graphs import DecodeGraphs
from rollout.memory.device_memory import TAGS, DeviceMemory
from rollout.ops.backend import DecodeShape
from rollout.workers.worker import Worker

VALUES = 2**20  # enough for NCCL to take the path that it takes for logits
SHAPE = DecodeShape(1)


def wrong_stages(actor: Worker) -> tuple[str, list[str]]:
    """What was run, and when it gave wrong values. Every rank of a replica must call it."""
    device = actor.device
    if not dist.is_initialized():  # an engine with no peers has no group
        actor.join_group(actor.host_rendezvous(1, on_one_node=True), 0, 1, device)
    rank, size = dist.get_rank(), dist.get_world_size()
    memory = DeviceMemory(device, poison_on_wake=True)
    given = memory.backed_up("input", [VALUES], torch.float32)
    results = memory.discarded("results", [1 + size, VALUES], torch.float32)

    def collectives() -> None:
        # As in a decode step, they work on temporaries, which lie in the graph's pool.
        total, parts = given.clone(), [torch.empty_like(given) for _ in range(size)]
        dist.all_reduce(total)
        dist.all_gather(parts, given.clone())
        torch.stack([total, *parts], out=results)

    graphs = DecodeGraphs(memory, [SHAPE], lambda _: collectives) if device.type == "cuda" else None
    run: Callable[[], None] = partial(graphs.replay, SHAPE) if graphs else collectives

    def is_right(first_value: int) -> bool:
        run()
        values = [first_value + peer for peer in range(size)]
        return bool((results.cpu() == torch.tensor([sum(values), *values])[:, None]).all())

    given.fill_(1 + rank)
    outcomes = {"before any sleep": is_right(1)}
    memory.back_up(["input"])
    memory.sleep()
    memory.wake(TAGS)
    outcomes["after a level 1 sleep"] = is_right(1)
    memory.invalidate_backup("input")
    memory.sleep()
    memory.wake(TAGS)
    given.fill_(100 + rank)
    outcomes["after a level 2 sleep"] = is_right(100)
    if graphs:
        graphs.close()
    memory.close()
    what = f"{dist.get_backend()}, group of {size}, {'in a CUDA graph' if graphs else 'without a graph'}"
    return what, [stage for stage, was_right in outcomes.items() if not was_right]
