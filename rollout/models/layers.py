"""The layers that architectures share. A block returns this rank's term of a sum over the ranks."""

from collections.abc import Mapping
from typing import Any

import torch

from rollout.errors import require_choice, require_integer
from rollout.models.description import LINEAR_ATTENTION, SLIDING_ATTENTION, head_dim_of, layer_types_of
from rollout.models.interface import AttentionLayer, Heads, Step
from rollout.models.parameters import Parameters
from rollout.models.sharding import Shard, TensorRanks
from rollout.ops.backend import AttentionScoring, HeadNorms, TokenPositions

GELU = "gelu_pytorch_tanh"


def heads_of(config: Any, ranks: TensorRanks) -> Heads:
    queries, kv = ranks.heads(config.num_attention_heads, config.num_key_value_heads)
    return Heads(len(queries), len(kv), head_dim_of(config))


class Linear:
    """Several projections of one input, fused into a single product."""

    def __init__(
        self,
        parameters: Parameters,
        parts: Mapping[str, Shard],
        bias: bool = False,
        may_quantise: bool = True,
    ) -> None:
        self.weight = parameters.declare(
            {f"{name}.weight": shard for name, shard in parts.items()}, may_quantise
        )
        parameters.offer_to_adapters(self.weight)
        is_partial_sum = next(iter(parts.values())).axis == 1
        biases = {
            f"{name}.bias": Shard(shard.shape[:1], None if is_partial_sum else shard.ranges)
            for name, shard in parts.items()
        }
        self.bias = parameters.declare(biases) if bias else None
        if is_partial_sum and parameters.ranks.rank > 0:
            self.bias = None  # the sum needs it once

    def __call__(
        self, hidden: torch.Tensor, step: Step, gated: bool = False, gelu: bool = False
    ) -> torch.Tensor:
        bias = self.bias.tensor if self.bias else None
        return step.ops.linear(hidden, self.weight.matrix, bias, gated, gelu)


class SelfAttention:
    rotary_table: torch.Tensor

    def __init__(
        self,
        parameters: Parameters,
        config: Any,
        layer: int,
        *,
        qkv_bias: bool,
        out_bias: bool,
        head_norms: bool,
        norm_offset: float = 0.0,
        output_gate: bool = False,
        scale: float | None = None,
        sinks: bool = False,
    ) -> None:
        """With `output_gate`, each head's query is followed by a gate for its output."""
        name, hidden, ranks = f"model.layers.{layer}.self_attn", config.hidden_size, parameters.ranks
        heads, kv_heads, head_dim = (
            config.num_attention_heads,
            config.num_key_value_heads,
            head_dim_of(config),
        )
        own_heads, own_kv_heads = ranks.heads(heads, kv_heads)
        kv = Shard.of_rows(own_kv_heads, kv_heads, head_dim, hidden)
        query = Shard.of_rows(own_heads, heads, head_dim * (1 + output_gate), hidden)
        layer_types = layer_types_of(config)
        self.layer_type = layer_types[layer]
        self.kv_layer = layer - layer_types[:layer].count(LINEAR_ATTENTION)
        window = None
        if self.layer_type == SLIDING_ATTENTION:
            require_integer("The model's sliding_window", window := config.sliding_window, 1)
        self.description = AttentionLayer(window, None if scale == head_dim**-0.5 else scale, has_sinks=sinks)
        self.sinks = (
            parameters.declare({f"{name}.sinks": Shard.of_rows(own_heads, heads, 1)}) if sinks else None
        )
        self.norm_settings = config.rms_norm_eps, norm_offset
        self.gated_shape = (len(own_heads), 2, head_dim) if output_gate else None
        self.query_size = query.kept_shape[0]
        projections = {f"{name}.q_proj": query, f"{name}.k_proj": kv, f"{name}.v_proj": kv}
        self.qkv = Linear(parameters, projections, qkv_bias)
        outputs = "attention outputs", heads * head_dim
        self.out = Linear(parameters, {f"{name}.o_proj": ranks.columns(hidden, *outputs)}, out_bias)
        # Where ranks have heads in common, each passes on only its own part of what they give.
        own_outputs, first = ranks.share(*outputs), own_heads.start * head_dim
        self.own_outputs = slice(own_outputs.start - first, own_outputs.stop - first)
        norm_names = ("q_norm", "k_norm") if head_norms else ()
        self.norms = [
            parameters.declare({f"{name}.{norm}.weight": Shard((head_dim,))}) for norm in norm_names
        ]

    def __call__(self, hidden: torch.Tensor, step: Step) -> torch.Tensor:
        cache, qkv, gate = step.caches[self.kv_layer], self.qkv(hidden, step), None
        if self.gated_shape:
            query, gate = qkv[:, : self.query_size].unflatten(1, self.gated_shape).unbind(2)
            qkv = torch.cat([query.flatten(1), qkv[:, self.query_size :]], dim=1)
        norms = None
        if self.norms:
            norms = HeadNorms(self.norms[0].tensor, self.norms[1].tensor, *self.norm_settings)
        own_table = step.images.rotary_table if step.images else None
        table = self.rotary_table if own_table is None else own_table
        token_positions = TokenPositions(step.positions, cache.write_pages, table, step.rotary_rows)
        scoring = AttentionScoring(self.description.scale, sinks=self.sinks.tensor if self.sinks else None)
        output = cache.attend(
            step.ops.rotate_and_store(qkv, norms, token_positions, cache.kv), cache.kv, scoring
        )
        if gate is not None:
            output = output * gate.sigmoid()
        return self.out(output.flatten(1)[:, self.own_outputs].contiguous(), step)


class GatedMlp:
    def __init__(
        self,
        parameters: Parameters,
        config: Any,
        layer: int,
        *,
        bias: bool,
        name: str = "mlp",
        inner: int | None = None,
        activation: str | None = None,
    ) -> None:
        activation = activation or config.hidden_act
        require_choice("The model's hidden_act", activation, ("silu", GELU))
        self.gelu = activation == GELU
        name, hidden, ranks = f"model.layers.{layer}.{name}", config.hidden_size, parameters.ranks
        units = "MLP units", inner or config.intermediate_size
        rows = ranks.rows(*units, 1, hidden)
        self.gate_and_up = Linear(parameters, {f"{name}.gate_proj": rows, f"{name}.up_proj": rows}, bias)
        self.down = Linear(parameters, {f"{name}.down_proj": ranks.columns(hidden, *units)}, bias)

    def __call__(self, hidden: torch.Tensor, step: Step) -> torch.Tensor:
        return self.down(self.gate_and_up(hidden, step, gated=True, gelu=self.gelu), step)
