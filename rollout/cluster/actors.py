"""The two processes of a worker. Each is built in `start`, so that its errors reach the driver whole."""

import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import ray
import torch
import torch.distributed as dist
from huggingface_hub.utils import disable_progress_bars

from rollout.config import TrainConfig
from rollout.engine.engine import Engine
from rollout.engine.sizing import choose_device, choose_dtype
from rollout.memory.device_memory import Tag
from rollout.trainer import ScoredGroup, load_trainer_class
from rollout.types import Group, SamplingParams
from rollout.weights.transport import BucketHandle, Piece, WeightReceiver, WeightSender

Rendezvous = str | tuple[str, int]  # a file, or a host and port


class Actor:
    def __init__(self, device: str, threads: int) -> None:
        self._device_type = device
        torch.set_num_threads(threads)  # the pair takes turns, so each may use all of the bundle's CPUs
        disable_progress_bars()

    @property
    def device(self) -> torch.device:
        return choose_device(self._device_type)

    def node(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def identity(self) -> str:
        """Equal for two actors that can share a bucket."""
        if self._device_type == "cuda":
            return f"GPU {torch.cuda.get_device_properties(self.device).uuid}"
        return f"node {self.node()}"


class EngineActor(Actor):
    def start(self, config: TrainConfig) -> None:
        self.engine = Engine(config.model.path, **config.engine_keywords(device=self.device))

    def generate(self, prompts: list[list[int]], params: list[SamplingParams]) -> list[Group]:
        return self.engine.generate(prompts, params)

    def sleep(self, level: Literal[1, 2]) -> None:
        self.engine.sleep(level)

    def wake_up(self, tags: list[Tag]) -> None:
        self.engine.wake_up(tags)

    def open_bucket(self, handle: BucketHandle) -> None:
        self._receiver = WeightReceiver(handle, self.device)

    def begin_update(self) -> None:
        self._update = self.engine.begin_update()

    def drain_bucket(self, pieces: list[Piece]) -> None:
        self._receiver.drain(pieces, self._update)

    def commit_update(self) -> int:
        return self._update.commit()


class TrainerActor(Actor):
    def host_rendezvous(self, workers: int, on_one_node: bool) -> Rendezvous:
        if on_one_node:
            # An anonymous file needs no port, and unlike the TCP store it asks DNS nothing.
            path = f"/proc/{os.getpid()}/fd/{os.memfd_create('rollout-rendezvous')}"
            self._store: dist.Store = dist.FileStore(path, workers)
            return path
        host = ray.util.get_node_ip_address()
        # Left to itself, the store listens on every interface.
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            host, port, workers, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return host, port

    def start(self, config: TrainConfig, rank: int, rendezvous: Rendezvous) -> None:
        if rank > 0 and isinstance(rendezvous, str):
            self._store = dist.FileStore(rendezvous, config.workers)
        elif rank > 0 and isinstance(rendezvous, tuple):
            self._store = dist.TCPStore(*rendezvous, config.workers)
        backend = "nccl" if self._device_type == "cuda" else "gloo"
        options: dict[str, Any] = {"device_id": self.device} if backend == "nccl" else {}
        dist.init_process_group(backend, store=self._store, rank=rank, world_size=config.workers, **options)
        self._sync_dtype = choose_dtype(config.model.dtype, self._device_type)
        self.trainer = load_trainer_class(config.trainer.class_path)(config, self.device)

    def sees_folder(self, folder: Path) -> bool:
        return os.access(folder, os.W_OK)

    def train(self, groups: list[ScoredGroup]) -> dict[str, float]:
        return self.trainer.train(groups)

    def offload(self) -> None:
        self.trainer.offload()

    def reload(self) -> None:
        self.trainer.reload()

    def save(self, folder: Path) -> None:
        self.trainer.save(folder)

    def create_bucket(self, size: int, on_host: bool) -> BucketHandle:
        self._sender = WeightSender(size, torch.device("cpu") if on_host else self.device)
        return self._sender.handle

    def begin_sync(self) -> None:
        self._buckets: Iterator[list[Piece]] = self._sender.fill(
            self.trainer.named_weights(), self._sync_dtype
        )

    def fill_bucket(self) -> list[Piece]:
        """Empty once everything has been sent."""
        return next(self._buckets, [])
