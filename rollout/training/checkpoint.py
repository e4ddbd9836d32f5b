"""The policy in a checkpoint: a whole Hugging Face model, with its LoRA adapter beside it if it has one."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open

from rollout.config import PolicyConfig
from rollout.errors import RolloutError, list_some
from rollout.memory.checksums import Checksums, differing
from rollout.training.failures import READ_ADVICE, failing_together
from rollout.training.lora import ADAPTER
from rollout.training.saved_names import SavedNames
from rollout.training.source_model import SourceModel
from rollout.training.source_weights import SourceWeights
from rollout.training.tensor_files import (
    NamedTensors,
    read_into,
    read_tensors,
    shard_like,
    whole,
    write_one_file,
    write_tensors,
)
from rollout.weights.file_names import INDEX_FILE, SINGLE_FILE, read_weight_map
from rollout.weights.files import find_model

ADAPTER_FILE = "adapter/adapter_model.safetensors"


def save_policy(folder: Path, model: Any, original: SourceModel) -> None:
    """A run resumes from these same files: they hold the fp32 weights exactly, so there is no second copy."""
    if adapter := _adapter(model, original.names):
        return write_one_file(folder / ADAPTER_FILE, adapter.items(), base=json.dumps(_base_checksums(model)))
    with failing_together():
        outline = {name: tensor.to("meta") for name, tensor in _saved_tensors(_shapes(model), original)}
    weights = ((name, whole(parameter).detach()) for name, parameter in model.named_parameters())
    write_tensors(folder / SINGLE_FILE, _saved_tensors(weights, original), outline)
    with failing_together():
        if dist.get_rank() == 0:
            original.copy_description(folder)


def restore_policy(folder: Path, model: Any, config: PolicyConfig) -> None:
    """The checkpoint's own names count, as earlier releases saved the trainer's and not the source's."""
    if not any(".lora_" in name for name, _ in model.named_parameters()):
        with failing_together(READ_ADVICE):
            return _read_weights(folder, model)
    names = SavedNames.among(_tensor_names(folder / ADAPTER_FILE))
    read_into(folder / ADAPTER_FILE, _adapter(model, names))
    with safe_open(folder / ADAPTER_FILE, "pt") as file:
        trained_on = json.loads(file.metadata()["base"])
    changed = differing(trained_on, _base_checksums(model))
    if changed and config.model.load_format != "dummy":
        # The run may have gone from float16 to another dtype or back, which rounds the same base otherwise.
        source = SourceWeights(find_model(config.model.path, weights=True), config.engine.quantization)
        changed = [name for name in changed if trained_on[name] not in _checksums_in_any_dtype(source, name)]
    if changed:
        raise RolloutError(
            f"The adapter in {folder} was trained on other base weights than model.path has now "
            f"({list_some(changed)}). Restore that model."
        )


def _shapes(model: Any) -> NamedTensors:
    for name, parameter in model.named_parameters():
        yield name, torch.empty(parameter.shape, device="meta")


def _saved_tensors(weights: NamedTensors, original: SourceModel) -> NamedTensors:
    for name, tensor in weights:
        yield from original.names.split(name, tensor.float())
    if dist.get_rank() == 0:
        yield from original.untrained_tensors()


@torch.no_grad()
def _read_weights(folder: Path, model: Any) -> None:
    saved = _tensor_names(folder / SINGLE_FILE)
    names, parameters = SavedNames.among(saved), dict(model.named_parameters())
    parts_of = {name: names.of(name, parameter) for name, parameter in parameters.items()}
    owner_of = {part: name for name, parts in parts_of.items() for part in parts}
    untrained = [name for name in saved if name not in owner_of]  # read too, for their checksums
    arrived: defaultdict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for part, tensor in read_tensors(folder / SINGLE_FILE, [*owner_of, *untrained]):
        if (name := owner_of.get(part)) is None:
            continue
        arrived[name][part] = tensor
        if len(arrived[name]) == len(parts_of[name]):
            parameter, tensors = parameters[name], arrived.pop(name)
            if len(tensors) > 1:
                tensor = torch.cat([tensors[key] for key in parts_of[name]])
            parameter.copy_(shard_like(parameter, tensor.view(parameter.shape)))


def _tensor_names(path: Path) -> list[str]:
    """Empty if the file or its index is damaged, which reading it will then report."""
    index = path.with_name(INDEX_FILE)
    try:
        if index.exists():
            return list(read_weight_map(index))
        with safe_open(path, "pt") as file:
            return file.keys()
    except (OSError, SafetensorError, ValueError):
        return []


def _adapter(model: Any, names: SavedNames) -> dict[str, torch.Tensor]:
    parameters = model.named_parameters()
    return {
        "base_model.model." + names.rename(name).replace(f".{ADAPTER}.", "."): tensor
        for name, tensor in parameters
        if ".lora_" in name
    }


def _checksums_in_any_dtype(source: SourceWeights, name: str) -> list[int]:
    checksums = Checksums(torch.bfloat16)
    for dtype in (torch.float32, torch.float16):
        checksums.add(str(dtype), source.read(name, dtype))
    return list(checksums.result().values())


def _base_checksums(model: Any) -> dict[str, int]:
    checksums = Checksums(torch.bfloat16)  # the same on a CPU, which holds the base in float32
    for name, tensor in model.named_parameters():
        if ".lora_" not in name:
            checksums.add(name, whole(tensor))
    return checksums.result()
