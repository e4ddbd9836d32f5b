"""Llama 2 and 3, and SmolLM2."""

from typing import Any

from rollout.models.decoder import Block
from rollout.models.layers import GatedMlp, SelfAttention
from rollout.models.parameters import Parameters


def build_layer(parameters: Parameters, config: Any, layer: int) -> tuple[Block, Block]:
    bias = config.attention_bias
    attention = SelfAttention(parameters, config, layer, qkv_bias=bias, out_bias=bias, head_norms=False)
    return attention, GatedMlp(parameters, config, layer, bias=config.mlp_bias)
