"""A dense Llama or Qwen model's hidden states, from fused layers in place of transformers' own."""

from typing import Any

import torch

from rollout.models.interface import ImageInputs
from rollout.models.rotary import rotation_of
from rollout.ops.kernels import norm, training_norm
from rollout.training.fused.layer import FusedLayer
from rollout.training.fused.row import Row
from rollout.training.matrices import Matrices
from rollout.training.micro_batches import MicroBatch


class FusedBackbone:
    def __init__(self, backbone: Any, matrices: Matrices) -> None:
        config = backbone.config
        self._backbone = backbone
        self._matrices = matrices
        self._rotation = rotation_of(config)
        for number, layer in enumerate(backbone.layers):
            layer.forward = FusedLayer(layer, number, config, matrices)  # so FSDP's hooks still surround it

    def __call__(self, batch: MicroBatch, images: ImageInputs | None = None) -> torch.Tensor:
        backbone, row = self._backbone, Row(batch, self._rotation, images.rotary_table if images else None)
        hidden = backbone.embed_tokens(batch.input_ids).to(self._matrices.dtype)
        hidden = images.spliced(hidden) if images else hidden
        for number, layer in enumerate(backbone.layers):
            hidden = layer(hidden, row)
            hidden = images.after_layer(number, hidden) if images else hidden
        hidden = _FinalNorm.apply(hidden, backbone.norm.weight, backbone.config.rms_norm_eps)
        return hidden.index_select(0, batch.predicting)


class _FinalNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        gain = weight.to(hidden.dtype, copy=True)
        context.save_for_backward(hidden, gain)
        context.eps = eps
        return norm.norm_into(torch.empty_like(hidden), hidden, None, gain, eps, overlap=False)

    @staticmethod
    def backward(context: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, gain = context.saved_tensors
        return *training_norm.gradients(hidden, gain, upstream[0].contiguous(), context.eps), None
