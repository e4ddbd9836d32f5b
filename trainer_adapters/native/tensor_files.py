"""Safetensors files of whole tensors with checksums, which any number of ranks can write and read."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor, distribute_tensor

from rollout.errors import RolloutError, list_some
from rollout.memory.checksums import Checksums, differing

REMEDY = "Restore it, or move its checkpoint away to resume from the one before."


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Every rank must call it, for each tensor in the same order."""
    if not isinstance(tensor, DTensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local() if tensor.device_mesh.size() == 1 else tensor.full_tensor()


def shard_like(parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    assert isinstance(parameter, DTensor)
    return distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None).clone()


def write_tensors(path: Path, tensors: Iterable[tuple[str, torch.Tensor]], **metadata: str) -> None:
    checksums, is_writer = Checksums(), dist.get_rank() == 0
    gathered = checksums.passing((name, whole(tensor)) for name, tensor in tensors)
    on_host = {name: tensor.detach().cpu() for name, tensor in gathered if is_writer}
    if is_writer:
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(on_host, path, {"format": "pt", "checksums": json.dumps(checksums.result()), **metadata})


def read_tensors(path: Path, names: Iterable[str]) -> Iterator[tuple[str, torch.Tensor]]:
    checksums = Checksums()
    try:
        with safe_open(path, "pt") as file:
            expected = json.loads((file.metadata() or {})["checksums"])
            yield from checksums.passing((name, file.get_tensor(name)) for name in names)
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise RolloutError(f"{path} is damaged ({error}). {REMEDY}") from error
    if wrong := differing(expected, checksums.result()):
        raise RolloutError(f"{path} is damaged: the checksum of {list_some(wrong)} has changed. {REMEDY}")


@torch.no_grad()
def read_into(path: Path, parameters: Mapping[str, torch.Tensor]) -> None:
    for name, tensor in read_tensors(path, parameters):
        parameters[name].copy_(shard_like(parameters[name], tensor))
