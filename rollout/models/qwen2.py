"""Qwen2 and Qwen2.5: biases on the query, key and value projections."""

from typing import Any

from rollout.models.decoder import Block
from rollout.models.layers import GatedMlp, SelfAttention
from rollout.models.parameters import Parameters


def build_layer(parameters: Parameters, config: Any, layer: int) -> tuple[Block, Block]:
    attention = SelfAttention(parameters, config, layer, qkv_bias=True, out_bias=False, head_norms=False)
    return attention, GatedMlp(parameters, config, layer, bias=False)
