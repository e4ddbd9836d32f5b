"""Puts our paged attention, and our kernels where they are proven equal, into a model's modules."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from rollout.models.adapter import EXPERT_MATRICES
from rollout.models.general import transformers_internals as internals
from rollout.models.general.analysis import ModelAnalysis
from rollout.models.general.attention import AttentionCall
from rollout.models.general.replacements import NO_ROTATION, Attention, Mlp, Norm
from rollout.models.interface import AttentionLayer, Heads, Step
from rollout.models.parameters import Weight
from rollout.models.rotary import Rotation
from rollout.ops.backend import AttentionScoring, HeadNorms, Matrix, Routing, TokenPositions


class ModulesOnKernels:
    def __init__(
        self,
        model: Any,
        analysis: ModelAnalysis,
        heads: Heads,
        layers: list[AttentionLayer],
        weights: Mapping[str, Weight],
        tables: Mapping[Rotation, torch.Tensor],
    ) -> None:
        """`heads` and `layers` are the cache's. `weights` has each stack under its first part's name."""
        self._model, self._heads, self._layers = model, heads, layers
        self._weights, self._tables, self._head_size = weights, tables, analysis.heads.size
        internals.route_attention(model, internals.UNMASKED, self._attend_for_module)
        model.get_input_embeddings().register_forward_hook(self._with_images)
        replacements = analysis.replacements
        for name, module in model.named_modules():
            if name == analysis.head.module:
                module.forward = self._keep_hidden
            elif name in analysis.linear_layers:
                module.forward = partial(self._linear, module, self._matrix_of(name, module))
            elif name in replacements.norms:
                module.forward = partial(self._norm, module, replacements.norms[name])
            elif name in replacements.mlps:
                module.forward = partial(self._mlp, name, module, replacements.mlps[name])
            elif name in replacements.experts:
                module.forward = partial(self._experts, name)
            elif name in replacements.attentions and self._can_fuse(replacements.attentions[name]):
                module.forward = partial(self._attention, name, module, replacements.attentions[name])

    def __call__(self, tokens: torch.Tensor, step: Step) -> torch.Tensor:
        """What the model gives its head."""
        self._step, self._layers_done, self._hidden = step, 0, list[torch.Tensor]()
        try:
            positions = step.positions.long()
            self._model(input_ids=tokens.long()[None], position_ids=positions[None], use_cache=False)
            assert self._layers_done == len(self._layers)
            return self._hidden[0]
        finally:  # nothing of a step may outlast it
            del self._step, self._hidden

    def _with_images(self, _module: Any, _inputs: Any, embedded: torch.Tensor) -> torch.Tensor:
        return self._step.images.spliced(embedded) if self._step.images else embedded

    def _can_fuse(self, attention: Attention) -> bool:
        """A head's norm would count the padding."""
        return attention.norm is None or self._head_size == self._heads.size

    def _keep_hidden(self, hidden: torch.Tensor) -> torch.Tensor:
        """The model is left no logits to work on, as few tokens need them, and those in fp32."""
        self._hidden.append(_rows(hidden))
        return hidden[..., :0]

    def _matrix_of(self, name: str, module: Any) -> Matrix:
        """A part of a stack runs alone where its block is not fused."""
        weight = next((each for each in self._weights.values() if f"{name}.weight" in each.parts), None)
        if weight is None or not weight.factors:
            return Matrix(module.weight if type(module) is torch.nn.Linear else module.weight.T)
        return weight.matrix_of(f"{name}.weight")

    def _linear(self, module: Any, matrix: Matrix, hidden: torch.Tensor) -> torch.Tensor:
        if hidden.dtype != module.weight.dtype or not hidden.numel():
            return type(module).forward(module, hidden)
        product = self._step.ops.linear(_rows(hidden), matrix, module.bias, False)
        return product.view(*hidden.shape[:-1], -1)

    def _norm(self, module: Any, norm: Norm, hidden: torch.Tensor) -> torch.Tensor:
        if hidden.dtype != module.weight.dtype or not hidden.numel():  # modules differ in the result's dtype
            return type(module).forward(module, hidden)
        return self._step.ops.rms_norm(_rows(hidden), module.weight, *norm).view(hidden.shape)

    def _stacked_product(
        self, first: str, hidden: torch.Tensor, gated: bool = False, gelu: bool = False
    ) -> torch.Tensor:
        weight, bias = self._weights[f"{first}.weight"], self._weights.get(f"{first}.bias")
        return self._step.ops.linear(_rows(hidden), weight.matrix, bias.tensor if bias else None, gated, gelu)

    def _mlp(self, name: str, module: Any, mlp: Mlp, hidden: torch.Tensor) -> torch.Tensor:
        inner = self._stacked_product(f"{name}.{mlp.inputs[0]}", hidden, gated=True, gelu=mlp.gelu)
        return module.down_proj(inner).view(*hidden.shape[:-1], -1)

    def _experts(
        self, name: str, hidden: torch.Tensor, choices: torch.Tensor, shares: torch.Tensor
    ) -> torch.Tensor:
        """The model has done the routing, so each choice goes in as a token that is sure of one expert."""
        tokens, chosen = choices.shape
        first, second = (self._weights[f"{name}.{matrix}"].matrix for matrix in EXPERT_MATRICES)
        scores = hidden.new_full((tokens * chosen, len(second.values)), -torch.inf, dtype=torch.float32)
        scores.scatter_(1, choices.reshape(-1, 1).long(), 0.0)
        repeated = _rows(hidden[:, None].expand(-1, chosen, -1))
        outputs = self._step.ops.experts(repeated, scores, Routing(1, True, 0), first, second)
        return (outputs.view(tokens, chosen, -1) * shares[..., None]).sum(1).to(hidden.dtype)

    def _attention(
        self, name: str, module: Any, attention: Attention, *arguments: Any, **options: Any
    ) -> tuple[torch.Tensor, None]:
        hidden = (*arguments, *options.values())[0]
        qkv = self._stacked_product(f"{name}.{attention.inputs[0]}", hidden)
        qkv = self._padded(qkv.unflatten(1, (-1, self._head_size)))
        norms = None
        if attention.norm:
            norms = HeadNorms(module.q_norm.weight, module.k_norm.weight, *attention.norm)
        sinks = module.sinks if self._layers[self._layers_done].has_sinks else None
        output = self._attend(qkv, norms, attention.rotation, sinks)[..., : self._head_size]
        return module.o_proj(output.reshape(*hidden.shape[:-1], -1)), None

    def _attend_for_module(self, *arguments: Any, **options: Any) -> tuple[torch.Tensor, None]:
        call = AttentionCall.of(*arguments, **options)
        query, key, value = (part[0].transpose(0, 1) for part in (call.query, call.key, call.value))
        if (repeats := self._heads.kv // key.shape[1]) > 1:
            key, value = (part[:, :, None].expand(-1, -1, repeats, -1).flatten(1, 2) for part in (key, value))
        qkv = torch.cat([self._padded(part).to(value.dtype) for part in (query, key, value)], dim=1)
        output = self._attend(qkv, None, NO_ROTATION, call.scoring.sinks)
        return output[None, :, :, : value.shape[-1]].contiguous(), None

    def _attend(
        self, qkv: torch.Tensor, norms: HeadNorms | None, rotation: Rotation, sinks: torch.Tensor | None
    ) -> torch.Tensor:
        step, layer = self._step, self._layers[self._layers_done]
        cache = step.caches[self._layers_done]
        self._layers_done += 1
        token_positions = TokenPositions(step.positions, cache.write_pages, self._tables[rotation])
        query = step.ops.rotate_and_store(qkv.flatten(1).contiguous(), norms, token_positions, cache.kv)
        return cache.attend(query, cache.kv, AttentionScoring(layer.scale, layer.soft_cap, sinks))

    def _padded(self, vectors: torch.Tensor) -> torch.Tensor:
        missing = self._heads.size - vectors.shape[-1]
        return F.pad(vectors, (0, missing)) if missing else vectors


def _rows(hidden: torch.Tensor) -> torch.Tensor:
    """The kernels read no strides."""
    return hidden.reshape(-1, hidden.shape[-1]).contiguous()
