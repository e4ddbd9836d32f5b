"""The layers of each native family whose every layer has attention."""

from typing import Any

from rollout.errors import require_choice
from rollout.models.decoder import Architecture, Block
from rollout.models.experts import ClampedExperts, experts_or_mlp
from rollout.models.layers import GatedMlp, SelfAttention
from rollout.models.parameters import Parameters

GEMMA3_NORM_OFFSET = 1.0


def llama(parameters: Parameters, config: Any, layer: int) -> tuple[Block, Block]:
    """Llama 2 and 3, and SmolLM2."""
    bias = config.attention_bias
    attention = SelfAttention(parameters, config, layer, qkv_bias=bias, out_bias=bias, head_norms=False)
    return attention, GatedMlp(parameters, config, layer, bias=config.mlp_bias)


def mistral(parameters: Parameters, config: Any, layer: int) -> tuple[Block, Block]:
    """It has a sliding window where its config has one."""
    attention = SelfAttention(parameters, config, layer, qkv_bias=False, out_bias=False, head_norms=False)
    return attention, GatedMlp(parameters, config, layer, bias=False)


def qwen2(parameters: Parameters, config: Any, layer: int) -> tuple[Block, Block]:
    """Qwen2 and Qwen2.5."""
    attention = SelfAttention(parameters, config, layer, qkv_bias=True, out_bias=False, head_norms=False)
    return attention, GatedMlp(parameters, config, layer, bias=False)


def qwen3(parameters: Parameters, config: Any, layer: int) -> tuple[Block, Block]:
    bias = config.attention_bias
    attention = SelfAttention(parameters, config, layer, qkv_bias=bias, out_bias=bias, head_norms=True)
    return attention, GatedMlp(parameters, config, layer, bias=False)


def qwen3_moe(parameters: Parameters, config: Any, layer: int) -> tuple[Block, Block]:
    bias = config.attention_bias
    attention = SelfAttention(parameters, config, layer, qkv_bias=bias, out_bias=bias, head_norms=True)
    return attention, experts_or_mlp(parameters, config, layer)


def gpt_oss(parameters: Parameters, config: Any, layer: int) -> tuple[Block, Block]:
    bias = config.attention_bias
    attention = SelfAttention(
        parameters, config, layer, qkv_bias=bias, out_bias=bias, head_norms=False, sinks=True
    )
    return attention, ClampedExperts(parameters, config, layer)


def gemma3(parameters: Parameters, config: Any, layer: int) -> tuple[Block, Block]:
    """`attn_logit_softcapping` is left unread, as in transformers."""
    require_choice(
        "The model's use_bidirectional_attention", config.use_bidirectional_attention, (False, None)
    )
    attention = SelfAttention(
        parameters,
        config,
        layer,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        head_norms=True,
        norm_offset=GEMMA3_NORM_OFFSET,
        scale=config.query_pre_attn_scalar**-0.5,
    )
    return attention, GatedMlp(parameters, config, layer, bias=False, activation=config.hidden_activation)


GEMMA3 = Architecture(
    gemma3,
    GEMMA3_NORM_OFFSET,
    input_norms=("input_layernorm", "pre_feedforward_layernorm"),
    output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    scales_embedding=True,
    caps_logits=True,
)
