"""Lets actors form a torch.distributed group."""

import os
import socket
from datetime import timedelta
from typing import Any

import ray
import torch
import torch.distributed as dist

from rollout.memory.host import anonymous_file
from rollout.models.sharding import NCCL_SLEEP_SETTING
from rollout.workers.calls import Actors, Deadline

Rendezvous = str | tuple[str, int]  # a file, or a host and port
DEFAULT_TIMEOUT_S = 3600.0


class GroupMember:
    def node(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def host_rendezvous(self, size: int, on_one_node: bool) -> Rendezvous:
        """For rank 0, before anyone joins."""
        if on_one_node:
            # An anonymous file needs no port, and unlike the TCP store it asks DNS nothing.
            path = f"/proc/{os.getpid()}/fd/{anonymous_file('rollout-rendezvous')}"
            self._store: dist.Store = dist.FileStore(path, size)
            return path
        host = ray.util.get_node_ip_address()
        # Left to itself, the store listens on every interface.
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            host, port, size, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return host, port

    def join_group(
        self,
        rendezvous: Rendezvous,
        rank: int,
        size: int,
        device: torch.device,
        timeout_s: float = DEFAULT_TIMEOUT_S,
    ) -> Any:
        """A rank waits `timeout_s` for the others, here and in each collective."""
        timeout = timedelta(seconds=timeout_s)
        os.environ.update(NCCL_SLEEP_SETTING)
        if rank > 0 and isinstance(rendezvous, str):
            self._store = dist.FileStore(rendezvous, size)
        elif rank > 0 and isinstance(rendezvous, tuple):
            self._store = dist.TCPStore(*rendezvous, size, timeout=timeout)
        self._store.set_timeout(timeout)
        backend = "nccl" if device.type == "cuda" else "gloo"
        options: dict[str, Any] = {"device_id": device} if backend == "nccl" else {}
        dist.init_process_group(
            backend, store=self._store, rank=rank, world_size=size, timeout=timeout, **options
        )
        return dist.group.WORLD


def meeting_point(actors: Actors[Any], ranks: range, deadline: Deadline) -> Rendezvous:
    """Where these members of `actors` can form a group, hosted by the first."""
    nodes = actors.wait({rank: actors.begin(rank, GroupMember.node) for rank in ranks}, deadline)
    on_one_node = len(set(nodes.values())) == 1
    hosting = actors.begin(ranks[0], GroupMember.host_rendezvous, len(ranks), on_one_node)
    return actors.wait({ranks[0]: hosting}, deadline)[ranks[0]]
