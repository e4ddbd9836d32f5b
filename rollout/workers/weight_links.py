"""The checked weight sync, at a trainer's end: through shared buckets, to the worker on its device."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from rollout.engine.sizing import choose_device
from rollout.memory.cuda import CudaDriverError
from rollout.weights.layout import Layout, SentChecksums
from rollout.weights.transport import WeightSender
from rollout.weights.update import NamedTensors, named_pairs, unsharded
from rollout.workers.calls import Actors, Call, Deadline
from rollout.workers.replicas import WorkersLost
from rollout.workers.worker import Worker


@dataclass
class Receipt:
    checksums: dict[str, int]
    """Taken from the trainer's own tensors, so that a fault in the transport shows too."""
    failure: str | None = None
    """What happened to the worker, if it was lost."""
    ipc_refusal: str | None = None


@dataclass(frozen=True)
class WeightLink:
    """Made by the driver for one worker's update, and used in the process of the trainer beside it."""

    worker: Any
    layout: Layout
    bucket_bytes: int
    bucket_device: str
    deadline: Deadline

    def send(self, named_tensors: NamedTensors) -> Receipt:
        tensors = (
            self.layout.held_form(name, unsharded(tensor)) for name, tensor in named_pairs(named_tensors)
        )
        checksums, receipt = SentChecksums(self.layout), Receipt({})
        worker = _OneWorker([self.worker], self.deadline, "Engine")
        try:
            sender = self._open(worker, receipt)
            draining: dict[int, Call[None]] = {}
            for pieces in sender.fill(checksums.passing(tensors), self.layout.dtype):
                worker.wait(draining)  # the other bucket was being read while this one was filled
                draining = {0: worker.begin(0, Worker.drain_bucket, pieces)}
            worker.wait(draining)
            receipt.checksums = checksums.result()
        except WorkersLost as lost:
            receipt.failure = str(lost)
        finally:
            for _ in tensors:  # gathering a tensor takes every trainer, so none may stop early
                pass
        return receipt

    def _open(self, worker: Actors[Worker], receipt: Receipt) -> WeightSender:
        try:
            sender = _sender(self.bucket_bytes, self.bucket_device)
            worker.call(Worker.open_buckets, sender.handle)
        except CudaDriverError as error:
            receipt.ipc_refusal = str(error)
            _sender.cache_clear()
            sender = _sender(self.bucket_bytes, "cpu")
            worker.call(Worker.open_buckets, sender.handle)
        return sender


class _OneWorker(Actors[Worker]):
    def failed(self, rank: int, reason: str) -> WorkersLost:
        return WorkersLost(reason)


@cache
def _sender(bucket_bytes: int, device_type: str) -> WeightSender:
    """Its buckets last as long as the process, so repeated syncs allocate nothing."""
    return WeightSender(bucket_bytes, choose_device(device_type))
