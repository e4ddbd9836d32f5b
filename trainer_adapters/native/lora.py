"""LoRA through peft. The base is never written to: merged weights are computed on the way out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from rollout.config import LoraConfig
from rollout.errors import RolloutError
from trainer_adapters.native.tensor_files import whole

ADAPTER = "default"


def add_adapters(model: Any, config: LoraConfig) -> None:
    import peft  # slow to import

    # In a model with experts, peft takes an MLP's names to mean the fused experts, which we cannot merge.
    has_experts = getattr(model.config, "num_experts", 0) > 0
    modules = model.model.layers.named_modules()
    layers = [(name, each) for name, each in modules if not (has_experts and ".mlp." in name)]
    linear = sorted({name.rpartition(".")[2] for name, each in layers if isinstance(each, torch.nn.Linear)})
    if unknown := [name for name in config.targets if name not in linear]:
        raise RolloutError(
            f"lora.targets names {unknown}, and this model can have adapters only on {linear}."
        )
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=config.rank,
        lora_alpha=config.alpha or 2 * config.rank,
        target_modules=config.targets or linear,
    )
    peft.inject_adapter_in_model(settings, model, ADAPTER)
    # peft has given the adapters the base's dtype and device, which may be one that holds no values.
    for module in filter(_has_adapter, model.modules()):
        for half in (module.lora_A, module.lora_B):
            half.to_empty(device="cpu").float()
        module.reset_lora_parameters(ADAPTER, True)


@torch.no_grad()
def merged_weights(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Whole, and under their Hugging Face names. The model may have no adapters."""
    for name, parameter in base_weights(model):
        module_name, _, kind = name.rpartition(".")
        module = model.get_submodule(module_name)
        if kind == "weight" and _has_adapter(module):
            down, up = whole(module.lora_A[ADAPTER].weight), whole(module.lora_B[ADAPTER].weight)
            yield name, torch.addmm(parameter.float(), up, down, alpha=module.scaling[ADAPTER])
        else:
            yield name, parameter


def base_weights(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for name, parameter in model.named_parameters():
        if ".lora_" not in name:
            yield name.replace(".base_layer.", "."), whole(parameter)


def stored_name(name: str) -> str:
    """An adapter parameter's name in peft's files."""
    return "base_model.model." + name.replace(f".{ADAPTER}.", ".")


@contextmanager
def adapters_off(model: Any) -> Iterator[None]:
    """By their scale, since peft's own switch changes requires_grad under FSDP's feet."""
    scales = {module: module.scaling[ADAPTER] for module in model.modules() if _has_adapter(module)}
    try:
        for module in scales:
            module.scaling[ADAPTER] = 0.0
        yield
    finally:
        for module, scale in scales.items():
            module.scaling[ADAPTER] = scale


def _has_adapter(module: torch.nn.Module) -> bool:
    return hasattr(module, "lora_A")
