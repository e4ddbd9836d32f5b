"""Keeps a frozen base exact while a trainer merges and unmerges LoRA around each sync."""

from typing import Any

import torch


def make_unmerge_exact(model: torch.nn.Module) -> None:
    """PEFT unmerges by subtracting, and in half precision every such round trip moves the base."""
    for module in model.modules():
        if hasattr(module, "base_layer") and hasattr(module, "unmerge"):
            _restore_on_unmerge(module)


def _restore_on_unmerge(layer: Any) -> None:
    merge, unmerge = layer.merge, layer.unmerge
    originals: dict[str, torch.Tensor] = {}

    def merge_keeping_a_copy(*arguments: Any, **keywords: Any) -> None:
        if not layer.merged:
            for name, parameter in layer.get_base_layer().named_parameters():
                originals[name] = _local(parameter).to("cpu", copy=True)
        merge(*arguments, **keywords)

    def unmerge_from_the_copy() -> None:
        unmerge()
        for name, parameter in layer.get_base_layer().named_parameters():
            if name in originals:
                _local(parameter).copy_(originals.pop(name))

    layer.merge, layer.unmerge = merge_keeping_a_copy, unmerge_from_the_copy


def _local(parameter: Any) -> torch.Tensor:
    data = parameter.data
    return data.to_local() if hasattr(data, "to_local") else data
