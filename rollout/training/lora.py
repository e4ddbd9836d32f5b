"""LoRA through peft. The base is never written to: merged weights are computed on the way out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from rollout.config import LoraConfig
from rollout.errors import RolloutError
from rollout.training import peft_internals
from rollout.training.tensor_files import whole

ADAPTER = "default"


def add_adapters(model: Any, layers: torch.nn.ModuleList, config: LoraConfig) -> None:
    import peft  # slow to import

    adaptable = _adaptable_modules(model, layers)
    kinds = sorted({name.rpartition(".")[2] for name in adaptable})
    if not kinds:
        raise RolloutError(
            f"LoRA adapts plain Linear and Conv1D layers outside the experts, and {model.config.model_type} "
            "has none. Set lora.rank=0."
        )
    if unknown := [name for name in config.targets if name not in kinds]:
        raise RolloutError(f"lora.targets names {unknown}, and this model can have adapters only on {kinds}.")
    targets = config.targets or kinds
    namesakes = [name for name, _ in model.named_modules() if name.rpartition(".")[2] in targets]
    if any(name not in adaptable for name in namesakes):  # which peft would take too
        targets = [name for name in namesakes if name in adaptable]
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=config.rank,
        lora_alpha=config.alpha or 2 * config.rank,
        target_modules=targets,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in adaptable.values()),
    )
    peft.inject_adapter_in_model(settings, model, ADAPTER)
    # peft has given the adapters the base's dtype and device, which may be one that holds no values.
    for layer in peft_internals.adapter_layers(model).values():
        peft_internals.initialise_in_float32_on_cpu(layer, ADAPTER)


def _adaptable_modules(model: Any, layers: torch.nn.ModuleList) -> dict[str, torch.nn.Module]:
    # In a model with experts, peft takes an MLP's names to mean the fused experts, which we cannot merge.
    with_experts = {
        name.partition(".")[0] for layer in layers for name, _ in layer.named_parameters() if "expert" in name
    }
    linear = {
        module
        for layer in layers
        for name, module in layer.named_modules()
        if type(module) in (torch.nn.Linear, Conv1D) and name.partition(".")[0] not in with_experts
    }
    return {name: module for name, module in model.named_modules() if module in linear}


@torch.no_grad()
def merged_weights(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Whole, and under their Hugging Face names. The model may have no adapters."""
    for name, parameter in base_weights(model):
        module_name, _, kind = name.rpartition(".")
        module = model.get_submodule(module_name)
        if kind == "weight" and peft_internals.is_lora(module):
            down, up = map(whole, peft_internals.factors(module, ADAPTER))
            scale = peft_internals.scale_of(module, ADAPTER)
            if isinstance(module.get_base_layer(), Conv1D):  # GPT-2's, with a row for each input
                up, down = down.T, up.T
            yield name, torch.addmm(parameter.float(), up, down, alpha=scale)
        else:
            yield name, parameter


def base_weights(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for name, parameter in model.named_parameters():
        if base_name := peft_internals.base_name(name):
            yield base_name, whole(parameter)


@contextmanager
def adapters_off(model: Any) -> Iterator[None]:
    """By their scale, since peft's own switch changes requires_grad under FSDP's feet."""
    layers = peft_internals.adapter_layers(model).values()
    scales = {layer: peft_internals.scale_of(layer, ADAPTER) for layer in layers}
    try:
        for layer in scales:
            peft_internals.set_scale(layer, ADAPTER, 0.0)
        yield
    finally:
        for layer, scale in scales.items():
            peft_internals.set_scale(layer, ADAPTER, scale)
