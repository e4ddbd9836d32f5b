"""The layers that architectures share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from rollout.errors import require_choice
from rollout.models.parameters import Parameters
from rollout.ops.backend import Attend, HeadNorms, Ops, Placement


@dataclass(frozen=True)
class Step:
    """All that a forward pass needs besides its tokens."""

    ops: Ops
    attend: Attend
    placement: Placement
    kv_cache: torch.Tensor


def head_dim_of(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


class Linear:
    """Several projections of one input, fused into a single product."""

    def __init__(self, parameters: Parameters, inputs: int, outputs: Mapping[str, int], bias: bool) -> None:
        self.weight = parameters.declare({f"{name}.weight": (size, inputs) for name, size in outputs.items()})
        biases = {f"{name}.bias": (size,) for name, size in outputs.items()}
        self.bias = parameters.declare(biases) if bias else None

    def __call__(self, hidden: torch.Tensor, step: Step, gated: bool = False) -> torch.Tensor:
        return step.ops.linear(hidden, self.weight.tensor, self.bias.tensor if self.bias else None, gated)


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
    ) -> None:
        name, head_dim = f"model.layers.{layer}.self_attn", head_dim_of(config)
        query_size, kv_size = config.num_attention_heads * head_dim, config.num_key_value_heads * head_dim
        projections = {f"{name}.q_proj": query_size, f"{name}.k_proj": kv_size, f"{name}.v_proj": kv_size}
        self.layer = layer
        self.eps = config.rms_norm_eps
        self.qkv = Linear(parameters, config.hidden_size, projections, qkv_bias)
        self.out = Linear(parameters, query_size, {f"{name}.o_proj": config.hidden_size}, out_bias)
        norm_names = ("q_norm", "k_norm") if head_norms else ()
        self.norms = [parameters.declare({f"{name}.{norm}.weight": (head_dim,)}) for norm in norm_names]

    def __call__(self, hidden: torch.Tensor, step: Step) -> torch.Tensor:
        kv = step.kv_cache[self.layer]
        norms = HeadNorms(self.norms[0].tensor, self.norms[1].tensor, self.eps) if self.norms else None
        query = step.ops.rotate_and_store(self.qkv(hidden, step), norms, step.placement, kv)
        return self.out(step.attend(query, kv).flatten(1), step)


class GatedMlp:
    def __init__(self, parameters: Parameters, config: Any, layer: int, *, bias: bool) -> None:
        require_choice("The model's hidden_act", config.hidden_act, ("silu",))
        name, hidden, inner = f"model.layers.{layer}.mlp", config.hidden_size, config.intermediate_size
        self.gate_and_up = Linear(
            parameters, hidden, {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, bias
        )
        self.down = Linear(parameters, inner, {f"{name}.down_proj": hidden}, bias)

    def __call__(self, hidden: torch.Tensor, step: Step) -> torch.Tensor:
        return self.down(self.gate_and_up(hidden, step, gated=True), step)
