"""A mixture of experts. Tensor-parallel ranks each hold an equal number of whole experts."""

from abc import ABC, abstractmethod
from typing import Any

import torch

from rollout.errors import RolloutError, require_choice, require_integer
from rollout.models.interface import Step
from rollout.models.layers import GatedMlp, Linear
from rollout.models.parameters import Parameters, Weight
from rollout.models.sharding import Shard
from rollout.ops.backend import ClampedGate, Routing

SHARPNESS, LIMIT = 1.702, 7.0  # of a clamped gate, where the config does not say


class Mixture(ABC):
    routing: Routing
    number: int
    """Among the model's mixtures."""

    @abstractmethod
    def __call__(self, hidden: torch.Tensor, step: Step) -> torch.Tensor: ...

    def record_in(self, step: Step) -> torch.Tensor | None:
        return None if step.experts is None else step.experts[:, self.number]


class MixtureOfExperts(Mixture):
    def __init__(self, parameters: Parameters, config: Any, layer: int) -> None:
        require_choice("The model's hidden_act", config.hidden_act, ("silu",))
        require_integer("The model's num_experts_per_tok", config.num_experts_per_tok, 1, config.num_experts)
        name, count = f"model.layers.{layer}.mlp", config.num_experts
        hidden, inner = config.hidden_size, config.moe_intermediate_size
        own = parameters.ranks.share("experts", count)
        self.routing = Routing(config.num_experts_per_tok, getattr(config, "norm_topk_prob", True), own.start)
        self.router = parameters.declare({f"{name}.gate.weight": Shard((count, hidden))})
        parameters.offer_to_adapters(self.router, is_router=True)
        self.gate_and_up, self.down = (
            parameters.declare({f"{name}.experts.{part}": Shard((count, *shape), (own,))}, may_quantise=True)
            for part, shape in (("gate_up_proj", (2 * inner, hidden)), ("down_proj", (hidden, inner)))
        )
        for weight in (self.gate_and_up, self.down):
            parameters.offer_to_adapters(weight)
        self.shared = None
        if size := getattr(config, "shared_expert_intermediate_size", None):
            self.shared = GatedMlp(
                parameters, config, layer, bias=False, name="mlp.shared_expert", inner=size
            )
            self.shared_gate = Linear(
                parameters, {f"{name}.shared_expert_gate": Shard((1, hidden))}, may_quantise=False
            )

    def __call__(self, hidden: torch.Tensor, step: Step) -> torch.Tensor:
        scores = step.ops.logits(hidden, self.router.tensor)
        if adapter := self.router.matrix.adapter:
            scores += adapter.share(hidden)
        output = step.ops.experts(
            hidden,
            scores,
            self.routing,
            self.gate_and_up.matrix,
            self.down.matrix,
            record=self.record_in(step),
        )
        if self.shared:
            gate = self.shared_gate(hidden, step).sigmoid()
            output.addcmul_(self.shared(hidden, step), gate)
        return output


class ClampedExperts(Mixture):
    """gpt-oss's. Their matrices are held as they arrive, with a row for each input."""

    def __init__(self, parameters: Parameters, config: Any, layer: int) -> None:
        if parameters.quantization:
            raise RolloutError("gpt-oss's experts cannot be held in FP8 or int4. Leave quantization unset.")
        name, count = f"model.layers.{layer}.mlp", config.num_local_experts
        require_integer("The model's num_experts_per_tok", config.num_experts_per_tok, 1, count)
        hidden, inner = config.hidden_size, config.intermediate_size
        own = parameters.ranks.share("experts", count)

        def of_each_expert(part: str, *shape: int) -> Weight:
            return parameters.declare({f"{name}.experts.{part}": Shard((count, *shape), (own,))})

        self.routing = Routing(config.num_experts_per_tok, True, own.start)
        self.router = parameters.declare({f"{name}.router.weight": Shard((count, hidden))})
        self.router_bias = parameters.declare({f"{name}.router.bias": Shard((count,))})
        self.gate_and_up = of_each_expert("gate_up_proj", hidden, 2 * inner)
        self.down = of_each_expert("down_proj", inner, hidden)
        for weight in (self.gate_and_up, self.down):
            weight.is_transposed = True
            parameters.offer_to_adapters(weight)
        self.biases = of_each_expert("gate_up_proj_bias", 2 * inner), of_each_expert("down_proj_bias", hidden)
        self.limit = float(getattr(config, "swiglu_limit", LIMIT))
        self.sharpness = float(getattr(config, "swiglu_alpha", SHARPNESS))

    def __call__(self, hidden: torch.Tensor, step: Step) -> torch.Tensor:
        scores = step.ops.logits(hidden, self.router.tensor).add_(self.router_bias.tensor)
        gate = ClampedGate(self.biases[0].tensor, self.biases[1].tensor, self.limit, self.sharpness)
        gate_and_up, down = self.gate_and_up.matrix, self.down.matrix
        return step.ops.experts(hidden, scores, self.routing, gate_and_up, down, gate, self.record_in(step))


def experts_or_mlp(parameters: Parameters, config: Any, layer: int) -> MixtureOfExperts | GatedMlp:
    is_sparse = (
        getattr(config, "num_experts", 0) > 0
        and layer not in (getattr(config, "mlp_only_layers", None) or ())
        and (layer + 1) % getattr(config, "decoder_sparse_step", 1) == 0
    )
    if is_sparse:
        return MixtureOfExperts(parameters, config, layer)
    return GatedMlp(parameters, config, layer, bias=False)
