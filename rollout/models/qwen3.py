"""Qwen3: a norm on each query and key head."""

from typing import Any

from rollout.models.decoder import Block
from rollout.models.layers import GatedMlp, SelfAttention
from rollout.models.parameters import Parameters


def build_layer(parameters: Parameters, config: Any, layer: int) -> tuple[Block, Block]:
    bias = config.attention_bias
    attention = SelfAttention(parameters, config, layer, qkv_bias=bias, out_bias=bias, head_norms=True)
    return attention, GatedMlp(parameters, config, layer, bias=False)
