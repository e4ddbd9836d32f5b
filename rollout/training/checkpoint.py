"""The policy in a checkpoint: a whole Hugging Face model, or only its LoRA adapter, in peft's format."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from transformers.pytorch_utils import Conv1D

from rollout.config import PolicyConfig
from rollout.errors import RolloutError, list_some
from rollout.models.adapter import AdapterSpec
from rollout.models.registry import build_model
from rollout.training.failures import READ_ADVICE, failing_together
from rollout.training.file_writer import FileWriter
from rollout.training.lora import ADAPTER, adapter_parameters
from rollout.training.saved_names import SavedNames
from rollout.training.source_model import SourceModel
from rollout.training.tensor_files import (
    NamedTensors,
    read_tensors,
    shard_like,
    whole,
    write_one_file,
    write_tensors,
)
from rollout.weights.adapter_base import DTYPE, FINGERPRINT, QUANTIZATION, base_settings, require_same_base
from rollout.weights.adapter_layout import factor_of
from rollout.weights.adapters import differing_targets, read_adapter, settings_of
from rollout.weights.file_names import ADAPTER_CONFIG, ADAPTER_FILE, INDEX_FILE, SINGLE_FILE, read_weight_map


def write_model(writer: FileWriter, folder: Path, model: Any, original: SourceModel) -> None:
    """A run resumes from these same files: they hold the fp32 weights exactly, so there is no second copy."""
    with failing_together():
        outline = {name: tensor.to("meta") for name, tensor in _saved_tensors(_shapes(model), original)}
    weights = ((name, whole(parameter).detach()) for name, parameter in model.named_parameters())
    write_tensors(writer, folder / SINGLE_FILE, _saved_tensors(weights, original), outline)
    with failing_together():
        if dist.get_rank() == 0:
            original.write_config(folder)
            original.copy_files(folder)


def restore_model(folder: Path, model: Any) -> None:
    """The checkpoint's own names count, as earlier releases saved the trainer's and not the source's."""
    with failing_together(READ_ADVICE):
        if (folder / ADAPTER_CONFIG).exists():
            raise RolloutError(f"{folder} holds an adapter. Load it into a policy with its lora settings.")
        _read_weights(folder, model)


def write_adapter(
    writer: FileWriter,
    folder: Path,
    model: Any,
    spec: AdapterSpec,
    base: SourceModel,
    config: PolicyConfig,
    dtype: torch.dtype,
) -> None:
    # peft ignores factors under another class's names, so they are stored for each class that may be loaded.
    tensors = {
        "base_model.model." + spelling.replace(f".{ADAPTER}.", "."): tensor
        for name, tensor in adapter_parameters(model)
        for spelling in (base.names.rename(name), *[name] * base.loads_without_vision)
    }
    metadata = {DTYPE: str(dtype).removeprefix("torch.")}
    if config.model.load_format != "dummy":
        metadata[FINGERPRINT] = json.dumps(base.fingerprint)
    if config.engine.quantization:
        metadata[QUANTIZATION] = config.engine.quantization
    write_one_file(writer, folder / ADAPTER_FILE, tensors.items(), **metadata)
    with failing_together():
        if dist.get_rank() == 0:
            settings = base_settings(base.folder) | settings_of(spec, base.names.text_module)
            settings["fan_in_fan_out"] = any(isinstance(module, Conv1D) for module in model.modules())
            (folder / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2) + "\n")
            base.copy_files(folder)


@torch.no_grad()
def restore_adapter(
    folder: Path, model: Any, spec: AdapterSpec, base: SourceModel, config: PolicyConfig
) -> None:
    with failing_together(READ_ADVICE):
        built = build_model(model.config, implementation=config.engine.implementation)
        stored = read_adapter(folder, built.parameters.adaptable)
        if other := differing_targets(spec, stored.spec):
            raise RolloutError(
                f"The adapter in {folder} differs in targets, rank or alpha, in {list_some(other)}. "
                "Give the lora settings that it was saved with."
            )
        if dist.get_rank() == 0 and config.model.load_format != "dummy":
            require_same_base(folder, base.folder, base.fingerprint)
    values = {factor_of(name): tensor for name, tensor in stored.tensors.items()}
    for name, parameter in adapter_parameters(model):
        parameter.copy_(shard_like(parameter, values[factor_of(name)]))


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
