"""Resume state in the files of torch.distributed.checkpoint: each rank writes and reads only its own shards.

They are stored as safetensors, because reading the default storage would unpickle it. They are written
here, because torch's writer builds each file in memory and needs collectives until it is done.
"""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Shard

from rollout.errors import RolloutError, list_some
from rollout.training.failures import READ_ADVICE, damaged, failing_together, gather
from rollout.training.file_writer import Digests, FileWriter
from rollout.training.tensor_files import fill_files, local_part, write_hashed_file

CHECKSUMS_FILE = "checksums.json"
# Files are small, so that many threads can write and hash them, unless that would make very many.
SHARD_FILE_BYTES = 2**26
FILES_PER_RANK = 32


def write_shards(writer: FileWriter, folder: Path, state: Mapping[str, torch.Tensor]) -> None:
    """A tensor that is not a DTensor must be the same on every rank. `write_checksums` must follow."""
    rank = dist.get_rank()
    shards = {
        name: local_part(tensor)
        for name, tensor in state.items()
        if (isinstance(tensor, DTensor) or rank == 0) and local_part(tensor).numel()
    }
    total_bytes = sum(shard.nbytes for shard in shards.values())
    files = fill_files(shards, max(SHARD_FILE_BYTES, total_bytes // FILES_PER_RANK))
    with failing_together():
        for number, contents in enumerate(files, start=1):
            path = folder / f"shard-{rank + 1:05}-model-{number:05}-of-{len(files):05}.safetensors"
            places = {name: {"saved_offsets": _offsets(state[name])} for name in contents}
            write_hashed_file(writer, path, contents, DCP_VERSION="1.0", DCP_SHARDING_INFO=json.dumps(places))


def write_checksums(by_rank: Iterable[Digests]) -> None:
    """Beside the shards, once every rank's are written."""
    digests = {path: digest for of_rank in by_rank for path, digest in of_rank.items()}
    for folder in {path.parent for path in digests}:
        checksums = {path.name: digests[path] for path in sorted(digests) if path.parent == folder}
        (folder / CHECKSUMS_FILE).write_text(json.dumps(checksums, indent=2) + "\n")


def new_writer() -> FileWriter:
    """The driver flushes a save, but cannot reach what other nodes have cached."""
    return FileWriter(flushes=dist.get_world_size() > 1)


@contextmanager
def blocking_writer() -> Iterator[FileWriter]:
    """At the end of the block, every rank's files are written."""
    writer = new_writer()
    try:
        yield writer
    finally:
        writer.wait()
    with failing_together():
        digests = writer.finish()
    by_rank = gather(digests)
    with failing_together():
        if dist.get_rank() == 0:
            write_checksums(by_rank)


def load_shards(folder: Path, state: Mapping[str, torch.Tensor]) -> None:
    """In place, from any number of ranks."""
    reader = dcp.HuggingFaceStorageReader(str(folder))
    with failing_together(READ_ADVICE):
        _require_intact(folder)
    with failing_together(READ_ADVICE):
        _require_complete(folder, reader.read_metadata(), state)
    with failing_together(READ_ADVICE):
        dcp.load(_detached(state), storage_reader=reader)


def _offsets(tensor: torch.Tensor) -> list[int]:
    """Of this rank's shard in the whole tensor. FSDP cuts the rows as `torch.chunk` does."""
    offsets = [0] * tensor.dim()
    if isinstance(tensor, DTensor):
        assert tensor.placements == (Shard(0),)
        offsets[0] = dist.get_rank() * math.ceil(len(tensor) / dist.get_world_size())
    return offsets


def _detached(state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: tensor.detach() for name, tensor in state.items()}


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _require_intact(folder: Path) -> None:
    """The ranks share the files out between them."""
    try:
        checksums = dict(json.loads((folder / CHECKSUMS_FILE).read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise damaged(folder / CHECKSUMS_FILE, error) from error
    found = {path.name for path in folder.glob("*.safetensors")}
    if missing := sorted(checksums.keys() - found):
        raise damaged(folder, f"it lacks {list_some(missing)}")
    if foreign := sorted(found - checksums.keys()):  # the reader takes every file that it finds
        raise RolloutError(f"{folder} holds {list_some(foreign)}, not saved with the rest. Move that away.")
    for name in sorted(found)[dist.get_rank() :: dist.get_world_size()]:
        if _checksum(folder / name) != checksums[name]:
            raise damaged(folder / name, "the checksum of its content has changed")


def _require_complete(folder: Path, metadata: dcp.Metadata, state: Mapping[str, torch.Tensor]) -> None:
    """The reader would leave rows that no file has as they are."""
    expected = {name: (tensor.shape, tensor.numel()) for name, tensor in state.items()}
    stored = {
        name: (entry.size, sum(chunk.sizes.numel() for chunk in entry.chunks))
        for name, entry in metadata.state_dict_metadata.items()
        if isinstance(entry, dcp.TensorStorageMetadata)
    }
    if wrong := [name for name in expected | stored if expected.get(name) != stored.get(name)]:
        raise damaged(folder, f"its shards of {list_some(wrong)} do not fit this model")
