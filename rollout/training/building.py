"""Builds a transformers model, whose weights are then read module by module."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from rollout.config import LoraConfig, PolicyConfig
from rollout.engine.sizing import choose_dtype
from rollout.models import registry
from rollout.models.general import transformers_internals as internals
from rollout.models.parameters import Parameters
from rollout.models.registry import read_config
from rollout.ops.quantization import round_trip
from rollout.training.adapter_choice import first_adapter
from rollout.training.delta_rule import sound_delta_rule
from rollout.training.frozen_layers import bind_base, take_over_layers
from rollout.training.lora import Adapter
from rollout.training.source_weights import SourceWeights
from rollout.training.structure import Structure
from rollout.weights.files import find_model, random_tensors
from rollout.weights.frozen_base import FrozenBase
from rollout.weights.layout import Layout

Fill = Callable[[torch.nn.Module], None]
"""Gives a module's parameters their values."""
Read = Callable[[str, torch.dtype], torch.Tensor]


@dataclass(frozen=True)
class BuiltModel:
    model: Any
    structure: Structure
    fill: Fill
    adapter: Adapter | None = None
    base: FrozenBase | None = None
    """What its frozen tensors are views of, if each rank holds them whole."""


def with_model(config: PolicyConfig, path: str, load_format: str) -> PolicyConfig:
    """With that model's folder on this node as model.path."""
    folder = find_model(path, weights=load_format != "dummy")
    return replace(config, model=replace(config.model, path=str(folder), load_format=load_format))


def with_other_model(config: PolicyConfig, path: str, load_format: str = "safetensors") -> PolicyConfig:
    """For a model that no engine runs, and that the policy's stored adapter is not for."""
    return replace(
        with_model(config, path, load_format),
        engine=replace(config.engine, quantization=None, implementation="auto"),
        lora=new_adapter_settings(config.lora),
        exact=False,
    )


def new_adapter_settings(lora: LoraConfig) -> LoraConfig:
    return replace(lora, path=None) if lora.rank else LoraConfig()


def load_frozen_base(config: PolicyConfig, device: torch.device, shared: bool) -> FrozenBase | None:
    """None without LoRA, and for a base that is large enough to need tensor parallel: FSDP shards that."""
    if not config.lora.is_on or config.tensor_parallel > 1:
        return None
    model_config = read_config(Path(config.model.path))
    dtype = choose_dtype(config.model.dtype, device.type)
    base = FrozenBase(_engine_parameters(model_config, config), dtype, device, shared)
    base.load(config.model.path, model_config, config.model.load_format)
    return base


def build_model(
    folder: Path,
    config: PolicyConfig,
    device_type: str,
    trainable: bool,
    base: FrozenBase | None = None,
    as_critic: bool = False,
) -> BuiltModel:
    """Trainable weights are fp32 masters; the arithmetic is in the engine's dtype either way."""
    has_adapter = trainable and config.lora.is_on
    is_frozen = has_adapter or not trainable
    compute_dtype = choose_dtype(config.model.dtype, device_type)
    dtype = compute_dtype if is_frozen else torch.float32
    model_config = read_config(folder, as_critic)
    is_stored_quantised = bool(vars(model_config).pop("quantization_config", None))
    with sound_delta_rule(model_config, device_type, compute_dtype):
        internals.causal_lm_class(model_config)  # imports it
    # Given the folder, transformers would follow its pointers to pickles, adapters and code.
    model = internals.empty_model(model_config, compute_dtype)
    torch.manual_seed(config.seed)  # every rank, and the reference, must draw the same weights
    is_dummy = config.model.load_format == "dummy"
    if is_dummy and not has_adapter:
        model = _with_random_weights(model, dtype, device_type)
    structure = Structure.of(model, model_config)
    fill: Fill = _nothing_to_read
    quantised = bind_base(model, base.parameters) if base else {}
    if not base and (has_adapter or not is_dummy):
        read: Read = (
            _engines_random_weights(model_config, config, dtype, device_type)
            if is_dummy
            else SourceWeights(folder, config.engine.quantization, as_critic).read
        )
        if has_adapter and config.engine.quantization and not is_stored_quantised:
            read = _as_quantised(read, model_config, config)
        _read_buffers(model, structure, read, compute_dtype)
        fill = _filler(model, read, dtype)
    if device_type == "cuda" and any(internals.is_experts(module) for module in model.modules()):
        model.set_experts_implementation("grouped_mm")
    model.requires_grad_(not is_frozen)
    adapter = None
    if has_adapter:
        adaptable = _engine_parameters(model_config, config).adaptable
        adapter = Adapter(model, *first_adapter(config.lora, adaptable))
        take_over_layers(model, adapter, quantised)
    # Dropout of any kind, and routers' noise, would make the trainer's log-probs differ from the engine's.
    return BuiltModel(model.eval(), structure, fill, adapter, base)


def _engine_parameters(model_config: Any, config: PolicyConfig) -> Parameters:
    engine = config.engine
    return registry.build_model(model_config, None, engine.quantization, engine.implementation).parameters


def _engines_random_weights(
    model_config: Any, config: PolicyConfig, dtype: torch.dtype, device_type: str
) -> Read:
    """No sync brings the base under an adapter, so both sides must draw the same."""
    layout = Layout.of(_engine_parameters(model_config, config), dtype)
    tensors = dict(random_tensors(layout, torch.device(device_type)))
    return lambda name, dtype: tensors.pop(layout.held_name(name)).to(dtype)


def _as_quantised(read: Read, model_config: Any, config: PolicyConfig) -> Read:
    """With the values that the engine computes with."""
    weights, quantization = _engine_parameters(model_config, config).weights, config.engine.quantization
    names = {name for weight in weights if weight.scales for name in weight.parts}
    assert quantization is not None
    return lambda name, dtype: (
        round_trip(read(name, dtype), quantization) if name in names else read(name, dtype)
    )


def _with_random_weights(empty: Any, dtype: torch.dtype, device_type: str) -> Any:
    """Its buffers are in the engine's dtypes, and not the masters'."""
    with torch.device(device_type):
        model = AutoModelForCausalLM.from_config(empty.config, dtype=dtype, trust_remote_code=False)
    for name, buffer in empty.named_buffers(remove_duplicate=False):
        internals.set_tensor(model, name, model.get_buffer(name).to(buffer.dtype))
    return model


def _nothing_to_read(module: torch.nn.Module) -> None:
    """Random weights, and the views of a frozen base, have their values from the start."""


def _read_buffers(model: Any, structure: Structure, read: Read, dtype: torch.dtype) -> None:
    """Those that checkpoints hold, such as a router's bias. No native family has any."""
    for name, stored in structure.analysis.tensors.items() if structure.analysis else ():
        if stored.is_buffer:
            internals.set_tensor(model, name, read(name, torch.float32 if stored.in_fp32 else dtype))


def _filler(model: Any, read: Read, dtype: torch.dtype) -> Fill:
    unread = {parameter: name for name, parameter in model.named_parameters()}

    def fill(module: torch.nn.Module) -> None:
        for parameter in module.parameters():
            if name := unread.pop(parameter, None):
                filled = torch.nn.Parameter(read(name, dtype), parameter.requires_grad)
                torch.utils.swap_tensors(parameter, filled)  # in place, so a tied head stays tied

    return fill
