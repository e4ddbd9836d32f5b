"""Puts our kernels into those of transformers' norms, MLPs and experts that compute just the same."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from rollout.models.general import transformers_internals as internals
from rollout.models.general.replacements import MLP_INPUTS, Mlp, Norm, Replacements
from rollout.models.layers import GELU
from rollout.models.registry import ARCHITECTURES
from rollout.ops.kernels.training_gate import Gate
from rollout.ops.kernels.training_norm import RmsNorm
from rollout.training.frozen_layers import sort_by_expert
from rollout.training.structure import Structure, has_clamped_experts


def use_kernels(model: Any, structure: Structure) -> None:
    found = structure.analysis.replacements if structure.analysis else _native_replacements(model)
    for name, module in model.named_modules():
        if name in found.norms:
            module.forward = partial(_norm, module, found.norms[name])
        elif not structure.analysis and type(module).__name__.endswith("RMSNormGated"):
            module.forward = partial(_gated_norm, module)
        elif name in found.mlps:
            module.forward = partial(_mlp, module, found.mlps[name])
        elif name in found.experts and "forward" not in vars(module):  # an adapter has its own
            module.forward = partial(_experts, module)


def _native_replacements(model: Any) -> Replacements:
    """The engine's own layers have vouched for the config."""
    config, found = model.config, Replacements()
    norm = Norm(config.rms_norm_eps, ARCHITECTURES[config.model_type].norm_offset)
    activation = config.hidden_activation if config.model_type == "gemma3_text" else config.hidden_act
    for name, module in model.named_modules():
        if type(module).__name__.endswith("RMSNorm"):
            found.norms[name] = norm
        elif hasattr(module, "up_proj"):
            found.mlps[name] = Mlp(MLP_INPUTS[0], gelu=activation == GELU)
        elif internals.is_experts(module) and not has_clamped_experts(config):
            found.experts.add(name)
    return found


def _norm(module: Any, norm: Norm, hidden: torch.Tensor) -> torch.Tensor:
    if hidden.dtype != module.weight.dtype:  # modules differ in the result's dtype
        return type(module).forward(module, hidden)
    return RmsNorm.apply(hidden, module.weight, norm.eps, norm.offset)


def _gated_norm(module: Any, hidden: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
    return Gate.apply(gates, RmsNorm.apply(hidden, module.weight, module.variance_epsilon, 0.0), False)


def _mlp(module: Any, mlp: Mlp, hidden: torch.Tensor) -> torch.Tensor:
    products = [getattr(module, name)(hidden) for name in mlp.inputs]
    gates, ups = products if len(products) == 2 else products[0].chunk(2, -1)
    return module.down_proj(Gate.apply(gates, ups, mlp.gelu))


def _experts(module: Any, hidden: torch.Tensor, choices: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    _, order, multiply = sort_by_expert(choices, len(module.down_proj))
    tokens, rows = order // choices.shape[1], order.argsort().view(choices.shape)
    product = multiply(_ToExperts.apply(hidden, tokens, rows), module.gate_up_proj.mT)
    # The shares go in where rows are narrowest, and so the last product's need not be kept.
    inner = Gate.apply(*product.chunk(2, -1), False) * shares.reshape(-1, 1).index_select(0, order)
    return _ToTokens.apply(multiply(inner.to(hidden.dtype), module.down_proj.mT), tokens, rows)


class _ToExperts(torch.autograd.Function):
    """`tokens` has each row's token, and `rows` each token's rows. Autograd's own gradient would scatter."""

    @staticmethod
    def forward(context: Any, hidden: torch.Tensor, tokens: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        context.places = tokens, rows
        return hidden.index_select(0, tokens)

    @staticmethod
    def backward(context: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _ToTokens.apply(upstream[0], *context.places), None, None


class _ToTokens(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, output: torch.Tensor, tokens: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        context.places = tokens, rows
        return F.embedding_bag(rows, output.detach(), mode="sum")

    @staticmethod
    def backward(context: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _ToExperts.apply(upstream[0], *context.places), None, None
