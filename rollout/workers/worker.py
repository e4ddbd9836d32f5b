"""The actor that holds an engine. It knows a model and the engine's keywords, and nothing of training."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from rollout.engine.engine import Engine
from rollout.engine.runner import Overrule
from rollout.engine.slices import SliceResult, SliceRunner, Submission
from rollout.memory.device_memory import Tag
from rollout.memory.shared import MemoryHandle
from rollout.weights.files import initial_tensors, write_description
from rollout.weights.layout import Layout
from rollout.weights.transport import Piece, drain
from rollout.workers.actors import Actor, location
from rollout.workers.engine_spec import EngineSpec
from rollout.workers.rendezvous import Rendezvous
from rollout.workers.sync import CheckedSync


@dataclass(frozen=True)
class WorkerFacts:
    location: str
    layout: Layout
    max_model_len: int
    kv_cache_tokens: int


class Worker(Actor):
    def __init__(self, device: str, threads: int) -> None:
        super().__init__(device, threads)
        # Slow, and `start` needs it. That call may come much later, when the device is free.
        from transformers import AutoConfig, AutoTokenizer  # noqa: F401

    def join_replica(self, rendezvous: Rendezvous, rank: int, size: int, timeout_s: float) -> None:
        self.join_group(rendezvous, rank, size, self.device, timeout_s)

    def start(self, spec: EngineSpec, rank: int, has_peers: bool) -> WorkerFacts:
        self.freeze_imports()
        group = torch.distributed.group.WORLD if has_peers else None
        keywords: dict[str, Any] = spec.keywords | {"device": self.device, "tensor_parallel_group": group}
        if spec.shared_bases:
            keywords["shared_base"] = spec.shared_bases[rank]
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as of_adapter:
            write_description(Path(folder), spec.description)
            write_description(Path(of_adapter), spec.adapter_description)
            keywords["tokenizer"] = of_adapter
            self.engine = engine = Engine(folder if spec.load_format == "dummy" else spec.model, **keywords)
        self._slices = SliceRunner(engine)
        self._sync = CheckedSync(engine, rank)
        self._buckets: MemoryHandle | None = None
        place = location(self, self.device.type)
        return WorkerFacts(place, engine.layout, engine.max_model_len, engine.kv_cache_tokens)

    def run_slice(self, submissions: list[Submission], watched: dict[int, list[int]]) -> SliceResult:
        self._slices.submit(submissions)
        return self._slices.run(watched)

    def abort(self, request_ids: set[int]) -> SliceResult:
        return self._slices.abort(request_ids)

    def discard(self, request_ids: set[int]) -> None:
        self._slices.discard(request_ids)

    def reset_prefix_cache(self) -> None:
        self.engine.reset_prefix_cache()

    def overrule_draws(self, overrule: Overrule) -> None:
        self.engine.overrule_draws(overrule, rescores=True)

    def sleep(self, level: Literal[1, 2]) -> None:
        self.engine.sleep(level)

    def wake_up(self, tags: list[Tag]) -> None:
        self.engine.wake_up(tags)

    def begin_update(self) -> None:
        self._sync.begin()

    def open_buckets(self, handle: MemoryHandle) -> None:
        if handle != self._buckets:
            self._mapped, self._buckets = handle.open(self.device), handle

    def drain_bucket(self, pieces: list[Piece]) -> None:
        drain(self._mapped, pieces, self._sync.update)

    def drain_copy(self, bucket: np.ndarray, pieces: list[Piece]) -> None:
        own = torch.from_numpy(bucket.copy())  # Ray's array is read-only
        drain(own.to(self.device), pieces, self._sync.update)

    def write_initial_weights(self, model: str, load_format: str) -> dict[str, int]:
        layout = self.engine.layout
        if layout.adapter:  # whose base no sleep loses
            self._sync.write(layout.adapter.zeros())
        else:
            self._sync.write(
                initial_tensors(model, self.engine.model_config, load_format, layout, self.device)
            )
        return self._sync.written()

    def commit_update(self, version: int, sent: dict[str, int]) -> None:
        self._sync.commit(version, sent)

    def verify_weights(self) -> None:
        self._sync.verify()

    def weight_checksums(self) -> dict[str, int]:
        return self.engine.weight_checksums()
