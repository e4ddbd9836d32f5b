"""The policy in a checkpoint: a plain Hugging Face model, with its LoRA adapter beside it if it has one."""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open

from rollout.errors import RolloutError, list_some
from rollout.memory.checksums import Checksums, differing
from rollout.weights.files import SINGLE_FILE
from trainer_adapters.native.lora import ADAPTER, base_weights, merged_weights, stored_name
from trainer_adapters.native.tensor_files import read_into, write_one_file, write_tensors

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
ADAPTER_FILE = "adapter/adapter_model.safetensors"


def save_policy(folder: Path, model: Any, source: Path, model_name: str) -> None:
    write_tensors(folder / SINGLE_FILE, ((name, each.float()) for name, each in merged_weights(model)))
    if adapter := _adapter(model):
        write_one_file(folder / ADAPTER_FILE, adapter.items(), base=json.dumps(_base_checksums(model)))
    if dist.get_rank() > 0:
        return
    if adapter:
        model.peft_config[ADAPTER].base_model_name_or_path = model_name
        model.peft_config[ADAPTER].save_pretrained((folder / ADAPTER_FILE).parent)
    config = copy.deepcopy(model.config)
    config.dtype = torch.float32
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    for path in {path for pattern in COPIED_FILES for path in source.glob(pattern) if path.is_file()}:
        shutil.copyfile(path, folder / path.name)


def restore_policy(folder: Path, model: Any) -> None:
    if not (adapter := _adapter(model)):
        return read_into(folder / SINGLE_FILE, dict(model.named_parameters()))
    read_into(folder / ADAPTER_FILE, adapter)
    with safe_open(folder / ADAPTER_FILE, "pt") as file:
        trained_on = json.loads(file.metadata()["base"])
    if changed := differing(trained_on, _base_checksums(model)):
        raise RolloutError(
            f"The adapter in {folder} was trained on other base weights than model.path has now "
            f"({list_some(changed)}). Restore that model."
        )


def _adapter(model: Any) -> dict[str, torch.Tensor]:
    return {stored_name(name): each for name, each in model.named_parameters() if ".lora_" in name}


def _base_checksums(model: Any) -> dict[str, int]:
    checksums = Checksums(torch.bfloat16)  # the same on a CPU, which holds the base in float32
    for name, tensor in base_weights(model):
        checksums.add(name, tensor)
    return checksums.result()
