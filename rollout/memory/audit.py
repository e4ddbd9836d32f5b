"""Finds device tensors that have no wake policy."""

import gc
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType

import torch

from rollout.memory.device_memory import DeviceMemory
from rollout.memory.graph_pool import GRAPH_POOL


def unowned_tensors(memory: DeviceMemory, roots: Mapping[str, object]) -> list[str]:
    """The path to each tensor that `roots` can reach and that is neither in a buffer nor declared resident.

    A tensor in the graph pool counts too, whoever holds it: the pool's contents do not survive.
    """
    resident = {tensor.untyped_storage().data_ptr() for tensor in memory.resident_tensors()}
    findings = []
    for path, tensor in _reachable_tensors(roots):
        is_owned = memory.buffer_of(tensor) or tensor.untyped_storage().data_ptr() in resident
        if tensor.device == memory.device and tensor.numel() and not is_owned:
            findings.append(f"{path} {list(tensor.shape)}")
    if any(buffer.name == GRAPH_POOL for buffer in memory.buffers):
        for each in gc.get_objects():
            buffer = memory.buffer_of(each) if type(each) is torch.Tensor else None
            if buffer and buffer.name == GRAPH_POOL and each is not buffer.region.bytes:
                findings.append(f"a tensor {list(each.shape)} that lives on in the graph pool")
    return findings


def _reachable_tensors(roots: Mapping[str, object]) -> Iterator[tuple[str, torch.Tensor]]:
    waiting, seen = list(roots.items()), set()
    for path, node in waiting:  # grows as it is read: breadth first gives the shortest paths
        if id(node) in seen or isinstance(node, ModuleType | type | str | bytes | int | float):
            continue
        seen.add(id(node))
        if isinstance(node, torch.Tensor):
            yield path, node
        elif isinstance(node, FunctionType):  # its closure, and not the whole module around it
            waiting += [(path, each) for each in (node.__closure__, node.__defaults__)]
        elif isinstance(node, dict):
            waiting += [(f"{path}[{key!r}]", value) for key, value in node.items()]
        else:
            attributes = getattr(node, "__dict__", None)
            if isinstance(attributes, dict):
                waiting += [(f"{path}.{name}", value) for name, value in attributes.items()]
            waiting += [(path, each) for each in gc.get_referents(node) if each is not attributes]
