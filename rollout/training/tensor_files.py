"""Safetensors files of whole tensors with checksums, written and read one tensor at a time."""

import json
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError, deserialize, safe_open
from safetensors.torch import save
from torch.distributed.tensor import DTensor, distribute_tensor

from rollout.errors import list_some
from rollout.memory.checksums import Checksums, differing
from rollout.training.failures import READ_ADVICE, damaged, failing_together
from rollout.training.file_writer import FileWriter
from rollout.weights.file_names import read_weight_map

FILE_BYTES = 2**32
LARGEST_CHECKSUM = 2**32 - 1

NamedTensors = Iterable[tuple[str, torch.Tensor]]
Outline = Mapping[str, torch.Tensor]
"""Tensors of which only the names, order, shapes and dtypes count."""


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Every rank must call it, for each tensor in the same order."""
    if not isinstance(tensor, DTensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local() if tensor.device_mesh.size() == 1 else tensor.full_tensor()


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def shard_like(parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(parameter, DTensor):
        return tensor
    return distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None).clone()


def fill_files(outline: Outline, file_bytes: int) -> list[Outline]:
    """A tensor larger than `file_bytes` gets a file of its own."""
    files: list[Outline] = []
    room = 0
    for name, tensor in outline.items():
        if not files or tensor.nbytes > room:
            contents: dict[str, torch.Tensor] = {}
            files.append(contents)
            room = file_bytes
        contents[name] = tensor
        room -= tensor.nbytes
    return files


def write_tensors(writer: FileWriter, path: Path, tensors: NamedTensors, outline: Outline) -> None:
    """Every rank calls it, and the first writes."""
    with _gathered(tensors) as gathered:
        if dist.get_rank() == 0:
            _write_parts(writer, path, gathered, outline)


def write_one_file(writer: FileWriter, path: Path, tensors: NamedTensors, **metadata: str) -> None:
    outline = dict(tensors)
    with _gathered(outline.items()) as gathered:
        if dist.get_rank() == 0:
            _write_file(writer, path, gathered, outline, **metadata)


def write_files(path: Path, tensors: NamedTensors, outline: Outline) -> None:
    """Outside a trainer: it needs no torch.distributed and little memory, and waits for the files."""
    writer = FileWriter(uses_spare_memory=False)
    try:
        _write_parts(writer, path, tensors, outline)
    finally:
        writer.finish()


def write_hashed_file(
    writer: FileWriter, path: Path, tensors: Mapping[str, torch.Tensor], **metadata: str
) -> None:
    """The writer gives the whole file's digest, in place of a checksum for each tensor."""
    entries = _entries(tensors)
    header = _header(entries, metadata)
    with writer.file(path, hashed=True) as write_at:
        write_at(0, header)
        for name, entry in entries.items():
            write_at(len(header) + entry["data_offsets"][0], tensors[name])


def read_tensors(path: Path, names: Iterable[str]) -> Iterator[tuple[str, torch.Tensor]]:
    index = _index_of(path)
    if not index.exists():
        yield from _read_file(path, names)
        return
    try:
        parts = read_weight_map(index)
        names_in: dict[Path, list[str]] = {path.with_name(part): [] for part in parts.values()}
        for name in names:
            names_in[path.with_name(parts[name])].append(name)
    except (OSError, KeyError, ValueError) as error:
        raise damaged(index, error) from error
    for part, its_names in names_in.items():
        yield from _read_file(part, its_names)


@torch.no_grad()
def read_into(path: Path, parameters: Mapping[str, torch.Tensor]) -> None:
    with failing_together(READ_ADVICE):
        for name, tensor in read_tensors(path, parameters):
            parameters[name].copy_(shard_like(parameters[name], tensor))


def _index_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.index.json")


@contextmanager
def _gathered(tensors: NamedTensors) -> Iterator[NamedTensors]:
    gathered = ((name, whole(tensor).detach()) for name, tensor in tensors)
    with failing_together():
        try:
            yield gathered
        finally:  # every rank takes part in every gather, even if it writes nothing or has failed to
            deque(gathered, maxlen=0)


def _write_parts(writer: FileWriter, path: Path, tensors: NamedTensors, outline: Outline) -> None:
    """If they outgrow one file, they go into several with an index, as transformers lays them out."""
    files, tensors = fill_files(outline, FILE_BYTES), iter(tensors)
    if len(files) == 1:
        return _write_file(writer, path, tensors, outline)
    weight_map: dict[str, str] = {}
    for number, contents in enumerate(files, start=1):
        part = path.with_stem(f"{path.stem}-{number:05}")
        _write_file(writer, part, tensors, contents)
        weight_map |= dict.fromkeys(contents, part.name)
    total_bytes = sum(tensor.nbytes for tensor in outline.values())
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    _index_of(path).write_text(json.dumps(index, indent=2) + "\n")


def _write_file(
    writer: FileWriter, path: Path, tensors: NamedTensors, outline: Outline, **metadata: str
) -> None:
    """Takes the next `len(outline)` tensors. safetensors' own writer needs them all in memory at once."""
    entries = _entries(outline)

    def header(checksums: Mapping[str, int], size: int = 0) -> torch.Tensor:
        return _header(entries, {"checksums": json.dumps(checksums), **metadata}, size)

    # The header comes first in the file, but is written last, when the checksums are known.
    header_bytes = len(header(dict.fromkeys(outline, LARGEST_CHECKSUM)))
    checksums = Checksums()
    with writer.file(path) as write_at:
        for name, tensor in islice(tensors, len(outline)):
            checksums.add(name, tensor)
            assert (tensor.shape, tensor.dtype) == (outline[name].shape, outline[name].dtype)
            write_at(header_bytes + entries[name]["data_offsets"][0], tensor)
        write_at(0, header(checksums.result(), header_bytes))


def _entries(outline: Outline) -> dict[str, dict[str, Any]]:
    """In the order of the file."""
    entries: dict[str, dict[str, Any]] = {}
    end = 0
    for name, tensor in sorted(outline.items(), key=lambda item: -item[1].itemsize):  # keeps each aligned
        start, end = end, end + tensor.nbytes
        entries[name] = {
            "dtype": _dtype_name(tensor.dtype),
            "shape": tensor.shape,
            "data_offsets": [start, end],
        }
    return entries


def _header(entries: Mapping[str, Any], metadata: Mapping[str, str], size: int = 0) -> torch.Tensor:
    """All the bytes before the first tensor, padded to at least `size`."""
    text = json.dumps({"__metadata__": {"format": "pt", **metadata}, **entries}, separators=(",", ":"))
    padded = text.encode().ljust(max(size - 8, 8 * math.ceil(len(text) / 8)))
    return torch.frombuffer(bytearray(len(padded).to_bytes(8, "little") + padded), dtype=torch.uint8)


@cache
def _dtype_name(dtype: torch.dtype) -> str:
    """As safetensors spells it."""
    [(_, entry)] = deserialize(save({"sample": torch.zeros(1, dtype=dtype)}))
    return str(entry["dtype"])


def _read_file(path: Path, names: Iterable[str]) -> Iterator[tuple[str, torch.Tensor]]:
    checksums = Checksums()
    try:
        with safe_open(path, "pt") as file:
            expected = json.loads((file.metadata() or {})["checksums"])
        for name in names:
            with safe_open(path, "pt") as file:  # anew, as all that was read stays resident while it is open
                tensor = file.get_tensor(name)
            checksums.add(name, tensor)
            yield name, tensor
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise damaged(path, error) from error
    if wrong := differing(expected, checksums.result()):
        raise damaged(path, f"the checksum of {list_some(wrong)} has changed")
