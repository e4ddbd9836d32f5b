"""Builds a transformers model, whose weights are then read module by module."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from rollout.config import PolicyConfig
from rollout.engine.sizing import choose_dtype
from rollout.models.general import transformers_internals as internals
from rollout.models.registry import read_config
from rollout.training.delta_rule import sound_delta_rule
from rollout.training.lora import add_adapters
from rollout.training.source_weights import SourceWeights
from rollout.training.structure import Structure

Fill = Callable[[torch.nn.Module], None]
"""Gives a module's parameters their values."""


@dataclass(frozen=True)
class BuiltModel:
    model: Any
    structure: Structure
    fill: Fill


def build_model(folder: Path, config: PolicyConfig, device_type: str, trainable: bool) -> BuiltModel:
    """Trainable weights are fp32 masters; the arithmetic is in the engine's dtype either way."""
    is_frozen = not trainable or config.lora.rank > 0
    compute_dtype = choose_dtype(config.model.dtype, device_type)
    dtype = compute_dtype if is_frozen else torch.float32
    model_config = read_config(folder)
    vars(model_config).pop("quantization_config", None)
    with sound_delta_rule(model_config, device_type, compute_dtype):
        internals.causal_lm_class(model_config)  # imports it
    # Given the folder, transformers would follow its pointers to pickles, adapters and code.
    model = internals.empty_model(model_config, compute_dtype)
    torch.manual_seed(config.seed)  # every rank, and the reference, must draw the same weights
    is_dummy = config.model.load_format == "dummy"
    if is_dummy:
        model = _with_random_weights(model, dtype, device_type)
    structure = Structure.of(model, model_config)
    fill: Fill = _nothing_to_read
    if not is_dummy:
        weights = SourceWeights(folder, config.engine.quantization)
        _read_buffers(model, structure, weights, compute_dtype)
        fill = _filler(model, weights, dtype)
    if device_type == "cuda" and any(internals.is_experts(module) for module in model.modules()):
        model.set_experts_implementation("grouped_mm")
    model.requires_grad_(not is_frozen)
    if trainable and config.lora.rank > 0:
        add_adapters(model, structure.layers, config.lora)
    # Dropout of any kind, and routers' noise, would make the trainer's log-probs differ from the engine's.
    return BuiltModel(model.eval(), structure, fill)


def _with_random_weights(empty: Any, dtype: torch.dtype, device_type: str) -> Any:
    """Its buffers are in the engine's dtypes, and not the masters'."""
    with torch.device(device_type):
        model = AutoModelForCausalLM.from_config(empty.config, dtype=dtype, trust_remote_code=False)
    for name, buffer in empty.named_buffers(remove_duplicate=False):
        internals.set_tensor(model, name, model.get_buffer(name).to(buffer.dtype))
    return model


def _nothing_to_read(module: torch.nn.Module) -> None:
    """Random weights have their values from the start."""


def _read_buffers(model: Any, structure: Structure, weights: SourceWeights, dtype: torch.dtype) -> None:
    """Those that checkpoints hold, such as a router's bias. No native family has any."""
    for name, stored in structure.analysis.tensors.items() if structure.analysis else ():
        if stored.is_buffer:
            internals.set_tensor(model, name, weights.read(name, torch.float32 if stored.in_fp32 else dtype))


def _filler(model: Any, weights: SourceWeights, dtype: torch.dtype) -> Fill:
    unread = {parameter: name for name, parameter in model.named_parameters()}

    def fill(module: torch.nn.Module) -> None:
        for parameter in module.parameters():
            if name := unread.pop(parameter, None):
                filled = torch.nn.Parameter(weights.read(name, dtype), parameter.requires_grad)
                torch.utils.swap_tensors(parameter, filled)  # in place, so a tied head stays tied

    return fill
