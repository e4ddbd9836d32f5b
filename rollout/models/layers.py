"""The layers that architectures share. A block returns this rank's term of a sum over the ranks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from rollout.errors import require_choice
from rollout.models.parameters import Parameters
from rollout.models.sharding import Shard, TensorRanks
from rollout.ops.backend import Attend, HeadNorms, Ops, Placement, Recur

FULL_ATTENTION, LINEAR_ATTENTION = "full_attention", "linear_attention"


@dataclass(frozen=True)
class Step:
    """All that a forward pass needs besides its tokens."""

    ops: Ops
    attend: Attend
    placement: Placement
    kv_cache: torch.Tensor
    recur: Recur | None


def head_dim_of(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def layer_types_of(config: Any) -> list[str]:
    return list(getattr(config, "layer_types", None) or [FULL_ATTENTION] * config.num_hidden_layers)


def heads_of(config: Any, ranks: TensorRanks) -> tuple[int, int]:
    """This rank's numbers of query and KV heads. Ranks repeat KV heads when there are too few."""
    queries = ranks.share("attention heads", config.num_attention_heads)
    return len(queries), len(ranks.share("KV heads", config.num_key_value_heads, may_repeat=True))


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
        is_partial_sum = next(iter(parts.values())).axis == 1
        biases = {
            f"{name}.bias": Shard(shard.shape[:1], None if is_partial_sum else shard.ranges)
            for name, shard in parts.items()
        }
        self.bias = parameters.declare(biases) if bias else None
        if is_partial_sum and parameters.ranks.rank > 0:
            self.bias = None  # the sum needs it once

    def __call__(self, hidden: torch.Tensor, step: Step, gated: bool = False) -> torch.Tensor:
        return step.ops.linear(hidden, self.weight.matrix, self.bias.tensor if self.bias else None, gated)


class SelfAttention:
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
    ) -> None:
        """With `output_gate`, each head's query is followed by a gate for its output."""
        name, hidden, ranks = f"model.layers.{layer}.self_attn", config.hidden_size, parameters.ranks
        heads, head_dim = ("attention heads", config.num_attention_heads), head_dim_of(config)
        kv = ranks.rows("KV heads", config.num_key_value_heads, head_dim, hidden, may_repeat=True)
        query = ranks.rows(*heads, head_dim * (1 + output_gate), hidden)
        self.kv_layer = layer_types_of(config)[:layer].count(FULL_ATTENTION)
        self.norm_settings = config.rms_norm_eps, norm_offset
        self.gated_shape = (heads_of(config, ranks)[0], 2, head_dim) if output_gate else None
        self.query_size = query.kept_shape[0]
        projections = {f"{name}.q_proj": query, f"{name}.k_proj": kv, f"{name}.v_proj": kv}
        self.qkv = Linear(parameters, projections, qkv_bias)
        self.out = Linear(parameters, {f"{name}.o_proj": ranks.columns(hidden, *heads, head_dim)}, out_bias)
        norm_names = ("q_norm", "k_norm") if head_norms else ()
        self.norms = [
            parameters.declare({f"{name}.{norm}.weight": Shard((head_dim,))}) for norm in norm_names
        ]

    def __call__(self, hidden: torch.Tensor, step: Step) -> torch.Tensor:
        kv, qkv, gate = step.kv_cache[self.kv_layer], self.qkv(hidden, step), None
        if self.gated_shape:
            query, gate = qkv[:, : self.query_size].unflatten(1, self.gated_shape).unbind(2)
            qkv = torch.cat([query.flatten(1), qkv[:, self.query_size :]], dim=1)
        norms = None
        if self.norms:
            norms = HeadNorms(self.norms[0].tensor, self.norms[1].tensor, *self.norm_settings)
        output = step.attend(step.ops.rotate_and_store(qkv, norms, step.placement, kv), kv)
        return self.out((output if gate is None else output * gate.sigmoid()).flatten(1), step)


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
    ) -> None:
        require_choice("The model's hidden_act", config.hidden_act, ("silu",))
        name, hidden, ranks = f"model.layers.{layer}.{name}", config.hidden_size, parameters.ranks
        units = "MLP units", inner or config.intermediate_size
        rows = ranks.rows(*units, 1, hidden)
        self.gate_and_up = Linear(parameters, {f"{name}.gate_proj": rows, f"{name}.up_proj": rows}, bias)
        self.down = Linear(parameters, {f"{name}.down_proj": ranks.columns(hidden, *units)}, bias)

    def __call__(self, hidden: torch.Tensor, step: Step) -> torch.Tensor:
        return self.down(self.gate_and_up(hidden, step, gated=True), step)
