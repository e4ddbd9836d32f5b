"""Any supported model's hidden states, from transformers' own layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from rollout.models.registry import ARCHITECTURES
from trainer_adapters.native.micro_batches import MicroBatch


class PlainBackbone:
    def __init__(self, backbone: Any, device: torch.device) -> None:
        self._backbone = backbone
        for number, layer in enumerate(backbone.layers):
            layer.forward = _recomputable(layer.forward, number)
        if device.type == "cuda":
            _fuse_norms(backbone)

    def __call__(self, batch: MicroBatch) -> torch.Tensor:
        output = self._backbone(
            input_ids=batch.input_ids[None],
            position_ids=batch.positions[None],
            use_cache=False,
            packing=batch.packing,
            recomputed_layers=batch.recomputed_layers,
        )
        return output.last_hidden_state[0].index_select(0, batch.predicting)


def _recomputable(forward: Callable[..., Any], number: int) -> Callable[..., Any]:
    def run(*arguments: Any, recomputed_layers: int, **options: Any) -> Any:
        if number < recomputed_layers and torch.is_grad_enabled():
            return checkpoint(forward, *arguments, use_reentrant=False, **options)
        return forward(*arguments, **options)

    return run


def _fuse_norms(backbone: Any) -> None:
    from rollout.ops.kernels.training_norm import RmsNorm  # a CPU install has no Triton

    settings = backbone.config.rms_norm_eps, ARCHITECTURES[backbone.config.model_type].norm_offset
    for module in backbone.modules():
        if type(module).__name__.endswith("RMSNorm"):
            module.forward = lambda hidden, norm=module: RmsNorm.apply(hidden, norm.weight, *settings)
