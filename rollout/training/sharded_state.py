"""Resume state through torch.distributed.checkpoint: each rank writes and reads only its own shards.

They are stored as safetensors, because reading the default storage would unpickle it.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from rollout.errors import RolloutError, list_some
from rollout.training.failures import READ_ADVICE, damaged, failing_together, gather
from rollout.training.tensor_files import fill_files

CHECKSUMS_FILE = "checksums.json"
# The writer builds each file in host memory, so files are small, unless that would make very many.
SHARD_FILE_BYTES = 2**26
FILES_PER_RANK = 32


def save_shards(folder: Path, state: Mapping[str, torch.Tensor]) -> None:
    """A tensor that is not a DTensor must be the same on every rank."""
    ranks = dist.get_world_size()
    total_bytes = sum(tensor.nbytes for tensor in state.values())
    files = fill_files(state, max(SHARD_FILE_BYTES * ranks, total_bytes // FILES_PER_RANK))
    file_numbers = {name: number for number, names in enumerate(files, start=1) for name in names}
    writer = dcp.HuggingFaceStorageWriter(str(folder), file_numbers, save_distributed=True)
    writer.per_thread_copy_ahead = 0  # copying ahead pins host memory, and starts CUDA even in a CPU job
    with failing_together():
        dcp.save(_detached(state), storage_writer=writer)
        own_files = folder.glob(f"shard-{dist.get_rank() + 1:05}-*.safetensors")
        own_checksums = {path.name: _checksum(path) for path in sorted(own_files)}
    by_rank = gather(own_checksums)
    with failing_together():
        if dist.get_rank() == 0:
            checksums = {name: checksum for of_rank in by_rank for name, checksum in of_rank.items()}
            (folder / CHECKSUMS_FILE).write_text(json.dumps(checksums, indent=2) + "\n")


def load_shards(folder: Path, state: Mapping[str, torch.Tensor]) -> None:
    """In place, from any number of ranks."""
    reader = dcp.HuggingFaceStorageReader(str(folder))
    with failing_together(READ_ADVICE):
        _require_intact(folder)
    with failing_together(READ_ADVICE):
        _require_complete(folder, reader.read_metadata(), state)
    with failing_together(READ_ADVICE):
        dcp.load(_detached(state), storage_reader=reader)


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
