"""All that the project knows of peft's layers beyond its documented interface. It imports no peft."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch


def adapter_layers(model: torch.nn.Module) -> dict[str, Any]:
    """By name. On fused experts two are nested, and wrap one module."""
    return {
        name: module
        for name, module in model.named_modules()
        if hasattr(module, "base_layer") and hasattr(module, "unmerge")
    }


def wrapped_parameters(layer: Any) -> list[torch.nn.Parameter]:
    return list(layer.get_base_layer().parameters())


def is_merged(layer: Any) -> bool:
    return bool(layer.merged)


def intercept_merging(layer: Any, around: Callable[[Any, Callable[[], None]], None]) -> None:
    """Each merge or unmerge of the layer becomes `around(layer, action)`, which must call the action."""

    def intercepted(method: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        around(layer, partial(method, *arguments, **keywords))

    layer.merge = partial(intercepted, layer.merge)
    layer.unmerge = partial(intercepted, layer.unmerge)


def is_lora(module: torch.nn.Module) -> bool:
    return hasattr(module, "lora_A")


def is_plain_linear_lora(layer: Any) -> bool:
    """Whether merging it only adds the product of its factors to one matrix, unlike DoRA for example."""
    return (
        is_lora(layer)
        and isinstance(layer.get_base_layer(), torch.nn.Linear)
        and not layer.lora_variant
        and not any(layer.lora_bias.values())
    )


def factors(layer: Any, adapter: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The projection down to the adapter's rank, and the one back up."""
    return layer.lora_A[adapter].weight, layer.lora_B[adapter].weight


def scale_of(layer: Any, adapter: str) -> float:
    return layer.scaling[adapter]


def set_scale(layer: Any, adapter: str, scale: float) -> None:
    layer.scaling[adapter] = scale


def initialise_in_float32_on_cpu(layer: Any, adapter: str) -> None:
    for factor in (layer.lora_A, layer.lora_B):
        factor.to_empty(device="cpu").float()
    layer.reset_lora_parameters(adapter, True)


def base_name(name: str) -> str | None:
    """What a parameter was called before the model had adapters. None for an adapter's own."""
    return None if ".lora_" in name else name.replace(".base_layer.", ".")


def name_in_files(name: str, adapter: str) -> str:
    return "base_model.model." + name.replace(f".{adapter}.", ".")
