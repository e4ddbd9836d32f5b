"""A trainer's state as safetensors files of whole tensors, which any number of ranks can load."""

import copy
import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor, distribute_tensor

from rollout.errors import RolloutError, list_some
from rollout.memory.checksums import Checksums, differing
from rollout.weights.files import SINGLE_FILE

COPIED_FILES = (
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "*.jinja",
    "chat_template.json",
    "vocab.json",
    "merges.txt",
)
# A file each, so that the writer holds one model's worth at a time.
OPTIMIZER_FIELDS = ("step", "exp_avg", "exp_avg_sq")


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Every rank must call it, for each tensor in the same order."""
    if not isinstance(tensor, DTensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local() if tensor.device_mesh.size() == 1 else tensor.full_tensor()


def save_state(folder: Path, model: Any, optimizer: torch.optim.Optimizer, source: Path) -> None:
    parameters = dict(model.named_parameters())
    try:
        _write(folder / SINGLE_FILE, parameters.items())
        for field in OPTIMIZER_FIELDS:
            values = ((name, optimizer.state[each][field]) for name, each in parameters.items())
            _write(_optimizer_file(folder, field), values)
        if dist.get_rank() == 0:
            _write_description(folder, model, source)
    except (OSError, SafetensorError) as error:
        raise RolloutError(f"{error}. Check the free space, then start the job again.") from error


@torch.no_grad()
def load_state(folder: Path, model: Any, optimizer: torch.optim.Optimizer) -> None:
    parameters = dict(model.named_parameters())
    for name, tensor in _read(folder / SINGLE_FILE, parameters):
        parameters[name].copy_(_shard_like(parameters[name], tensor))
    for field in OPTIMIZER_FIELDS:
        for name, tensor in _read(_optimizer_file(folder, field), parameters):
            owner = parameters[name]
            optimizer.state[owner][field] = (
                tensor.to(owner.device, copy=True) if field == "step" else _shard_like(owner, tensor)
            )


def _optimizer_file(folder: Path, field: str) -> Path:
    return folder / "optimizer" / f"{field}.safetensors"


def _shard_like(parameter: DTensor, tensor: torch.Tensor) -> torch.Tensor:
    return distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None).clone()


def _write(path: Path, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    checksums, is_writer = Checksums(), dist.get_rank() == 0
    gathered = checksums.passing((name, whole(tensor)) for name, tensor in tensors)
    on_host = {name: tensor.detach().cpu() for name, tensor in gathered if is_writer}
    if is_writer:
        path.parent.mkdir(exist_ok=True)
        save_file(on_host, path, metadata={"format": "pt", "checksums": json.dumps(checksums.result())})


def _read(path: Path, names: Iterable[str]) -> Iterator[tuple[str, torch.Tensor]]:
    checksums, remedy = Checksums(), "Restore it, or move its checkpoint away to resume from the one before."
    try:
        with safe_open(path, "pt") as file:
            expected = json.loads((file.metadata() or {})["checksums"])
            yield from checksums.passing((name, file.get_tensor(name)) for name in names)
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise RolloutError(f"{path} is damaged ({error}). {remedy}") from error
    if wrong := differing(expected, checksums.result()):
        raise RolloutError(f"{path} is damaged: the checksum of {list_some(wrong)} has changed. {remedy}")


def _write_description(folder: Path, model: Any, source: Path) -> None:
    config = copy.deepcopy(model.config)
    config.dtype = torch.float32
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    for path in {path for pattern in COPIED_FILES for path in source.glob(pattern) if path.is_file()}:
        shutil.copyfile(path, folder / path.name)
