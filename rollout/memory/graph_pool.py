"""A CUDA graph memory pool whose segments are engine buffers, so that it sleeps with the rest."""

import ctypes
from typing import Any

import torch

from rollout.errors import RolloutError
from rollout.memory.device_memory import DeviceMemory
from rollout.memory.torch_internals import cuda_allocator

GRAPH_POOL = "graph pool"
_Allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)


class GraphPool:
    """Holds only temporaries: whatever outlives a replay belongs in a buffer of its own."""

    def __init__(self, memory: DeviceMemory) -> None:
        def allocate(size: int, _device: int, _stream: int) -> int | None:
            try:
                return memory.discarded(GRAPH_POOL, [size], torch.uint8).data_ptr()
            except RolloutError:
                return None  # PyTorch turns a null pointer into its out-of-memory error

        self._allocate = _Allocate(allocate)
        # DeviceMemory frees the segments, so PyTorch's free must do nothing. It can run during
        # interpreter shutdown, when a Python callback would crash: give it a harmless C function.
        do_nothing = ctypes.CDLL(None).getpid
        self._allocator = cuda_allocator(_address_of(self._allocate), _address_of(do_nothing))
        self._pool = torch.cuda.MemPool(self._allocator)
        self.id: Any = self._pool.id


def _address_of(function: Any) -> int:
    address = ctypes.cast(function, ctypes.c_void_p).value
    assert address is not None
    return address
