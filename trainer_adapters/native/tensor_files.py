"""Safetensors files of whole tensors with checksums, which any number of ranks can write and read."""

import json
import stat
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor, distribute_tensor

from rollout.errors import RolloutError, list_some
from rollout.memory.checksums import Checksums, differing

FILE_BYTES = 2**32  # the writer holds one file's tensors at a time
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


def write_tensors(path: Path, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    """If they outgrow one file, they go into several with an index, as transformers lays them out."""
    held: dict[str, torch.Tensor] = {}
    parts: dict[str, str] = {}
    checksums, held_bytes, total_bytes = Checksums(), 0, 0

    def write_part() -> None:
        part = path.with_stem(f"{path.stem}-{len(set(parts.values())) + 1:05}")
        _write_file(part, held, checksums)
        parts.update(dict.fromkeys(held, part.name))
        held.clear()

    for name, tensor in _gathered(tensors):
        if held and held_bytes + tensor.nbytes > FILE_BYTES:
            write_part()
            checksums, held_bytes = Checksums(), 0
        checksums.add(name, tensor)
        held[name] = tensor.cpu()
        held_bytes, total_bytes = held_bytes + tensor.nbytes, total_bytes + tensor.nbytes
    if parts:
        write_part()
        index = {"metadata": {"total_size": total_bytes}, "weight_map": parts}
        _index_of(path).write_text(json.dumps(index, indent=2) + "\n")
    elif held:
        _write_file(path, held, checksums)


def write_one_file(path: Path, tensors: Iterable[tuple[str, torch.Tensor]], **metadata: str) -> None:
    checksums = Checksums()
    if held := {name: tensor.cpu() for name, tensor in checksums.passing(_gathered(tensors))}:
        _write_file(path, held, checksums, **metadata)


def read_tensors(path: Path, names: Iterable[str]) -> Iterator[tuple[str, torch.Tensor]]:
    index = _index_of(path)
    if not index.exists():
        yield from _read_file(path, names)
        return
    try:
        parts = json.loads(index.read_bytes())["weight_map"]
        names_in: dict[Path, list[str]] = {path.with_name(part): [] for part in parts.values()}
        for name in names:
            names_in[path.with_name(parts[name])].append(name)
    except (OSError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise RolloutError(f"{index} is damaged ({error}). {REMEDY}") from error
    for part, its_names in names_in.items():
        yield from _read_file(part, its_names)


@torch.no_grad()
def read_into(path: Path, parameters: Mapping[str, torch.Tensor]) -> None:
    for name, tensor in read_tensors(path, parameters):
        parameters[name].copy_(shard_like(parameters[name], tensor))


def _index_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.index.json")


def _gathered(tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    """Every rank takes part, and only the first gets anything."""
    for name, tensor in tensors:
        gathered = whole(tensor).detach()
        if dist.get_rank() == 0:
            yield name, gathered


def _write_file(path: Path, tensors: dict[str, torch.Tensor], checksums: Checksums, **metadata: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path, {"format": "pt", "checksums": json.dumps(checksums.result()), **metadata})
    # safetensors makes a file that only its owner can read, even in a shared folder.
    path.chmod(stat.S_IMODE(path.parent.stat().st_mode) & 0o666)


def _read_file(path: Path, names: Iterable[str]) -> Iterator[tuple[str, torch.Tensor]]:
    checksums = Checksums()
    try:
        with safe_open(path, "pt") as file:
            expected = json.loads((file.metadata() or {})["checksums"])
            yield from checksums.passing((name, file.get_tensor(name)) for name in names)
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise RolloutError(f"{path} is damaged ({error}). {REMEDY}") from error
    if wrong := differing(expected, checksums.result()):
        raise RolloutError(f"{path} is damaged: the checksum of {list_some(wrong)} has changed. {REMEDY}")
