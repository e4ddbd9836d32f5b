"""Where the workers' weights come from. The latest source is kept, for a worker that has to be replaced."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import ray
import torch

from rollout.errors import RolloutError
from rollout.weights.layout import SentChecksums
from rollout.weights.transport import WeightSender, dtype_in_transit
from rollout.weights.update import Coverage, NamedTensors, named_pairs, require_equal_where_tied, unsharded
from rollout.workers.actors import location
from rollout.workers.calls import Actors, Call
from rollout.workers.engine_spec import EngineSpec
from rollout.workers.replicas import Replicas
from rollout.workers.weight_links import Receipt, WeightLink
from rollout.workers.worker import Worker

logger = logging.getLogger(__name__)
COPY_BYTES = 2**25  # of a bucket that goes through Ray's object store
ChecksumsByRank = dict[int, dict[str, int]]


class WeightSource(Protocol):
    def write_to(self, replicas: Replicas) -> ChecksumsByRank:
        """Into the update that each worker has begun. Returns the checksums of what was sent."""


@dataclass(frozen=True)
class InitialWeights:
    spec: EngineSpec

    def write_to(self, replicas: Replicas) -> ChecksumsByRank:
        model, load_format = self.spec.model, self.spec.load_format
        calls = {
            rank: replicas.begin(rank, Worker.write_initial_weights, model, load_format)
            for rank in replicas.ranks
        }
        return replicas.wait(calls, replicas.start_deadline)


class HostWeights:
    """A copy in the driver's memory. All of it is judged before any worker's weights are touched."""

    def __init__(
        self,
        replicas: Replicas,
        require_open: Callable[["HostWeights"], None],
        on_commit: Callable[["HostWeights", int | None], int],
    ) -> None:
        layouts = [replicas.facts[rank].layout for rank in replicas.members[0]]
        self._layout, self._dtype = layouts[0], layouts[0].dtype
        self._coverage = Coverage(layouts[0])
        self._checksums = [SentChecksums(layout) for layout in layouts]
        self._tensors: list[tuple[str, torch.Tensor]] = []
        self._require_open = require_open
        self._on_commit = on_commit

    def write_all(self, named_tensors: NamedTensors) -> None:
        for name, tensor in named_pairs(named_tensors):
            self.write(name, tensor)

    def write(self, name: str, tensor: torch.Tensor) -> None:
        self._require_open(self)
        name, tensor = self._layout.held_form(name, unsharded(tensor))
        if self._coverage.add_values(name, tensor):
            for checksums in self._checksums:
                checksums.add(name, tensor)
            dtype = dtype_in_transit(name, tensor, self._dtype)
            self._tensors.append((name, tensor.to("cpu", dtype, copy=True)))

    def commit(self, version: int | None = None) -> int:
        self._coverage.require_all()
        require_equal_where_tied(self._layout, self._tensors)
        return self._on_commit(self, version)

    def write_to(self, replicas: Replicas) -> ChecksumsByRank:
        sender = WeightSender(COPY_BYTES, torch.device("cpu"))
        draining: dict[int, Call[None]] = {}
        for pieces in sender.fill(self._tensors, self._dtype):
            bucket, pieces = sender.bucket_of(pieces)
            shared: Any = ray.put(bucket.numpy())  # one copy for all ranks, which Ray hands them as the array
            replicas.wait(draining)
            draining = {
                rank: replicas.begin(rank, Worker.drain_copy, shared, pieces) for rank in replicas.ranks
            }
        replicas.wait(draining)
        by_shard = [checksums.result() for checksums in self._checksums]
        return {rank: by_shard[rank % len(by_shard)] for rank in replicas.ranks}


class Links:
    """Makes each worker's `WeightLink`, and reads the receipts."""

    def __init__(self, replicas: Replicas, bucket_mib: float, transport: str) -> None:
        self._replicas = replicas
        self._bucket_bytes = int(bucket_mib * 2**20)
        self._bucket_device = "cpu" if transport == "shared_memory" else replicas.device_type

    def to(self, rank: int) -> WeightLink:
        replicas = self._replicas
        handle, layout = replicas.handles[rank], replicas.facts[rank].layout
        return WeightLink(handle, layout, self._bucket_bytes, self._bucket_device, replicas.deadline)

    def checksums_in(self, receipts: Mapping[int, Receipt]) -> ChecksumsByRank:
        if refusals := [receipt.ipc_refusal for receipt in receipts.values() if receipt.ipc_refusal]:
            logger.warning(
                "CUDA IPC is not available: %s Weights go through shared memory, which is slower.",
                refusals[0],
            )
            self._bucket_device = "cpu"
        for rank, receipt in receipts.items():
            if receipt.failure:
                self._replicas.failed(rank, receipt.failure)
        self._replicas.require_none_lost()
        return {rank: receipt.checksums for rank, receipt in receipts.items()}


@dataclass(frozen=True)
class TrainerWeights:
    """Each trainer actor feeds the worker beside it."""

    handles: Sequence[Any]
    named_weights: Callable[[Any], NamedTensors]
    links: Links

    def locations(self, replicas: Replicas) -> dict[int, str]:
        if len(self.handles) != len(replicas.handles):
            raise RolloutError(
                f"Got {len(self.handles)} trainers for {len(replicas.handles)} workers. Give one for each."
            )
        return self._trainers(replicas).call(location, replicas.device_type)

    @staticmethod
    def require_beside(locations: Mapping[int, str], replicas: Replicas) -> None:
        for rank, place in locations.items():
            if place != replicas.facts[rank].location:
                raise RolloutError(
                    f"Ray put engine {rank} on {replicas.facts[rank].location} and its trainer on {place}. "
                    "Start each trainer in the bundle of its rank, with a share of the bundle's GPU, and "
                    "let Ray set CUDA_VISIBLE_DEVICES for its actors."
                )

    def write_to(self, replicas: Replicas) -> ChecksumsByRank:
        trainers = self._trainers(replicas)
        calls = {
            rank: trainers.begin(rank, _send_weights, self.links.to(rank), self.named_weights)
            for rank in trainers.ranks
        }
        return self.links.checksums_in(trainers.wait(calls))

    def _trainers(self, replicas: Replicas) -> Actors[Any]:
        return Actors(self.handles, replicas.start_deadline, "Trainer")


def _send_weights(trainer: Any, link: WeightLink, named_weights: Callable[[Any], NamedTensors]) -> Receipt:
    return link.send(named_weights(trainer))
