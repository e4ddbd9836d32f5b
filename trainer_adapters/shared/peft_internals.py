"""All that the project knows of peft's layers beyond its documented interface. It imports no peft."""

from collections.abc import Callable, Iterator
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


def is_plain_lora(layer: Any) -> bool:
    """Whether it only adds the product of two linear layers, unlike DoRA or LoRA on an embedding."""
    return (
        bool(getattr(layer, "lora_A", None))
        and all(hasattr(factor, "in_features") for factor in layer.lora_A.values())
        and not layer.lora_variant
        and not any(layer.lora_bias.values())
    )


def is_plain_linear_lora(layer: Any) -> bool:
    return is_plain_lora(layer) and isinstance(layer.get_base_layer(), torch.nn.Linear)


def active_factors(layer: Any) -> Iterator[tuple[str, Any, float]]:
    """Each linear layer that it computes with: its weight's name in a saved adapter, itself and its scale."""
    for adapter in layer.active_adapters:
        if adapter in layer.lora_A:
            yield "lora_A.weight", layer.lora_A[adapter], 1.0
            yield "lora_B.weight", layer.lora_B[adapter], layer.scaling[adapter]


def is_of_base(name: str) -> bool:
    """Of a parameter in a model with LoRA adapters."""
    return ".lora_" not in name
