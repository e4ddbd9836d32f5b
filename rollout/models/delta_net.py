"""The Gated DeltaNet layer of hybrid models. An architecture supplies its input projections."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from rollout.errors import require_choice
from rollout.models.description import LINEAR_ATTENTION, layer_types_of
from rollout.models.interface import Step
from rollout.models.layers import Linear
from rollout.models.parameters import Parameters
from rollout.models.sharding import Shard, TensorRanks
from rollout.ops.backend import DeltaInputs, RecurrentShape

KEY_HEADS = "linear-attention key heads"
Projections = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]
"""For each token: its queries, keys and values in one row; the output gate; the raw rates; the raw decays."""
Project = Callable[[torch.Tensor, Step], Projections]


def recurrent_shape(config: Any, ranks: TensorRanks) -> RecurrentShape | None:
    if not (layers := layer_types_of(config).count(LINEAR_ATTENTION)):
        return None
    key_heads = len(ranks.share(KEY_HEADS, config.linear_num_key_heads))
    return RecurrentShape(
        layers,
        key_heads,
        key_heads * values_per_key(config),
        config.linear_key_head_dim,
        config.linear_value_head_dim,
        config.linear_conv_kernel_dim,
    )


def values_per_key(config: Any) -> int:
    return config.linear_num_value_heads // config.linear_num_key_heads


def by_key_head(config: Any, ranks: TensorRanks, size: int, *rest: int) -> Shard:
    """Of a tensor that has `size` rows for each key head."""
    return ranks.rows(KEY_HEADS, config.linear_num_key_heads, size, *rest)


def by_channel(config: Any, ranks: TensorRanks, *rest: int) -> Shard:
    """Of a tensor whose rows are all the queries, then all the keys, then all the values."""
    key_size, ranges, rows = config.linear_key_head_dim, [], 0
    for size in (key_size, key_size, values_per_key(config) * config.linear_value_head_dim):
        kept = ranks.share(KEY_HEADS, config.linear_num_key_heads, size)
        ranges.append(range(rows + kept.start, rows + kept.stop))
        rows += config.linear_num_key_heads * size
    return Shard((rows, *rest), tuple(ranges))


class GatedDeltaNet:
    def __init__(self, parameters: Parameters, config: Any, layer: int, project: Project) -> None:
        require_choice("The model's hidden_act", config.hidden_act, ("silu",))
        name, ranks = f"model.layers.{layer}.linear_attn", parameters.ranks
        self.project = project
        self.state_layer = layer_types_of(config)[:layer].count(LINEAR_ATTENTION)
        self.eps = config.rms_norm_eps
        taps = by_channel(config, ranks, 1, config.linear_conv_kernel_dim)
        self.convolution = parameters.declare({f"{name}.conv1d.weight": taps})
        heads, value_dim = by_key_head(config, ranks, values_per_key(config)), config.linear_value_head_dim
        self.decay_bias = parameters.declare({f"{name}.dt_bias": heads})
        self.log_decay_scale = parameters.declare({f"{name}.A_log": heads})
        self.norm = parameters.declare({f"{name}.norm.weight": Shard((value_dim,))})
        columns = ranks.columns(
            config.hidden_size, KEY_HEADS, config.linear_num_key_heads, values_per_key(config) * value_dim
        )
        self.out = Linear(parameters, {f"{name}.out_proj": columns})

    def __call__(self, hidden: torch.Tensor, step: Step) -> torch.Tensor:
        assert step.recur is not None
        channels, gate, rates, decays = self.project(hidden, step)
        scale = -self.log_decay_scale.tensor.float().exp()
        log_decays = scale * F.softplus(decays.float() + self.decay_bias.tensor)
        inputs = DeltaInputs(channels, log_decays, rates.float().sigmoid())
        output = step.recur(self.state_layer, self.convolution.tensor[:, 0], inputs)
        normed = step.ops.rms_norm(output.flatten(0, 1), self.norm.tensor, self.eps)
        return self.out(normed.view_as(gate) * F.silu(gate), step)
