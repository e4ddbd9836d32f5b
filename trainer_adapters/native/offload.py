"""Parks GPU tensors in host memory. Their storage is emptied in place, so every view stays valid."""

from collections.abc import Iterable

import torch
from torch.distributed.tensor import DTensor

from rollout.memory.cuda import PinnedBytes


class Offloader:
    def __init__(self) -> None:
        self._host: PinnedBytes | None = None
        self._parked: list[tuple[torch.UntypedStorage, torch.Tensor]] = []

    def offload(self, tensors: Iterable[torch.Tensor]) -> None:
        local = (each.to_local() if isinstance(each, DTensor) else each for each in tensors)
        on_gpu = (tensor.untyped_storage() for tensor in local if tensor.is_cuda)
        storages = list({each.data_ptr(): each for each in on_gpu if each.nbytes()}.values())
        if not storages:
            return
        sizes = [storage.nbytes() for storage in storages]
        if self._host is None or len(self._host.bytes) < sum(sizes):
            self._host = None  # before its successor is pinned
            self._host = PinnedBytes(sum(sizes))
        self._parked = list(zip(storages, self._host.bytes[: sum(sizes)].split(sizes), strict=True))
        for storage, host in self._parked:
            host.copy_(_as_bytes(storage), non_blocking=True)
        torch.cuda.synchronize()
        for storage in storages:
            storage.resize_(0)
        torch.cuda.empty_cache()

    def reload(self) -> None:
        for storage, host in self._parked:
            storage.resize_(len(host))
            _as_bytes(storage).copy_(host, non_blocking=True)
        if self._parked:
            torch.cuda.synchronize()
        self._parked = []


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
