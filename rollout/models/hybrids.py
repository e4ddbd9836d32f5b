"""Qwen3-Next and Qwen3.5: Gated DeltaNet beside gated attention, with norm gains centred on zero."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from rollout.models.decoder import Architecture, Block
from rollout.models.delta_net import (
    GatedDeltaNet,
    Project,
    Projections,
    by_channel,
    by_key_head,
    values_per_key,
)
from rollout.models.description import FULL_ATTENTION
from rollout.models.experts import experts_or_mlp
from rollout.models.interface import Step
from rollout.models.layers import Linear, SelfAttention
from rollout.models.parameters import Parameters

NORM_OFFSET = 1.0


def interleaved_projections(parameters: Parameters, config: Any, name: str) -> Project:
    """Qwen3-Next's: each key head's query, key, values and gates lie together."""
    count, hidden = values_per_key(config), config.hidden_size
    sizes = [config.linear_key_head_dim] * 2 + [count * config.linear_value_head_dim] * 2
    wide, narrow = (by_key_head(config, parameters.ranks, size, hidden) for size in (sum(sizes), 2 * count))
    to_vectors = Linear(parameters, {f"{name}.in_proj_qkvz": wide})
    to_numbers = Linear(parameters, {f"{name}.in_proj_ba": narrow}, may_quantise=False)

    def project(hidden: torch.Tensor, step: Step) -> Projections:
        vectors = to_vectors(hidden, step).view(len(hidden), -1, sum(sizes))
        *channels, gate = (each.flatten(1) for each in vectors.split(sizes, 2))
        rates, decays = to_numbers(hidden, step).view(len(hidden), -1, 2, count).unbind(2)
        return torch.cat(channels, dim=1), gate, rates.flatten(1), decays.flatten(1)

    return project


def separate_projections(parameters: Parameters, config: Any, name: str) -> Project:
    """Qwen3.5's."""
    ranks, count, hidden = parameters.ranks, values_per_key(config), config.hidden_size
    channels, heads = by_channel(config, ranks, hidden), by_key_head(config, ranks, count, hidden)
    gates = by_key_head(config, ranks, count * config.linear_value_head_dim, hidden)
    to_vectors = Linear(parameters, {f"{name}.in_proj_qkv": channels, f"{name}.in_proj_z": gates})
    to_numbers = Linear(
        parameters, {f"{name}.in_proj_b": heads, f"{name}.in_proj_a": heads}, may_quantise=False
    )
    split_at = channels.kept_shape[0]

    def project(hidden: torch.Tensor, step: Step) -> Projections:
        vectors, (rates, decays) = to_vectors(hidden, step), to_numbers(hidden, step).chunk(2, dim=1)
        return vectors[:, :split_at], vectors[:, split_at:], rates, decays

    return project


def build_layer(
    parameters: Parameters, config: Any, layer: int, projections: Callable[[Parameters, Any, str], Project]
) -> tuple[Block, Block]:
    mixer: Block
    if config.layer_types[layer] == FULL_ATTENTION:
        biases = {"qkv_bias": config.attention_bias, "out_bias": config.attention_bias}
        mixer = SelfAttention(
            parameters, config, layer, **biases, head_norms=True, norm_offset=NORM_OFFSET, output_gate=True
        )
    else:
        project = projections(parameters, config, f"model.layers.{layer}.linear_attn")
        mixer = GatedDeltaNet(parameters, config, layer, project)
    return mixer, experts_or_mlp(parameters, config, layer)


QWEN3_NEXT = Architecture(
    partial(build_layer, projections=interleaved_projections), NORM_OFFSET, is_hybrid=True
)
QWEN3_5 = Architecture(partial(build_layer, projections=separate_projections), NORM_OFFSET, is_hybrid=True)
