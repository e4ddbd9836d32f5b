"""Qwen3-MoE: Qwen3's attention, and experts in place of the MLP."""

from typing import Any

from rollout.models.decoder import Block
from rollout.models.experts import experts_or_mlp
from rollout.models.layers import SelfAttention
from rollout.models.parameters import Parameters


def build_layer(parameters: Parameters, config: Any, layer: int) -> tuple[Block, Block]:
    bias = config.attention_bias
    attention = SelfAttention(parameters, config, layer, qkv_bias=bias, out_bias=bias, head_norms=True)
    return attention, experts_or_mlp(parameters, config, layer)
