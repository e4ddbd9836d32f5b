"""A model of transformers' own modules, whose weights and buffers lie in the engine's memory."""

import math
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from rollout.memory.device_memory import DeviceMemory
from rollout.models.general import transformers_internals as internals
from rollout.models.general.analysis import analysis_of
from rollout.models.general.kernels import ModulesOnKernels
from rollout.models.general.replacements import NO_ROTATION
from rollout.models.interface import AttentionLayer, Step
from rollout.models.parameters import Parameters, Weight
from rollout.models.sharding import Shard, TensorRanks
from rollout.ops.backend import ModelNeeds, Ops, RecurrentShape
from rollout.ops.selection import GPU_HEAD_DIMS


class GeneralModel:
    def __init__(self, config: Any) -> None:
        self.config = config
        self.analysis = analysis = analysis_of(config)
        self.ranks = TensorRanks()
        self.recurrent: RecurrentShape | None = None
        # Heads are padded with zeros to a size that the kernels take, on a CPU too, so that tests see it.
        size = next((size for size in GPU_HEAD_DIMS if size >= analysis.heads.size), analysis.heads.size)
        self.heads = analysis.heads._replace(size=size)
        self.attention_layers = [_without_default_scale(layer, size) for layer in analysis.attention_layers]
        self.parameters = Parameters(self.ranks)
        self._weights = self._declare_weights()
        self._rotations = {
            NO_ROTATION,
            *(block.rotation for block in analysis.replacements.attentions.values()),
        }
        self._computed_buffers: dict[str, torch.Tensor] = {}
        self.output_width = analysis.head.width
        self.waits_for_device = bool(analysis.waits)
        self.activation_sizes = SimpleNamespace(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            intermediate_size=2 * analysis.widest_product,  # unfused modules keep more temporaries
        )

    def needs(self) -> ModelNeeds:
        replacements, layers = self.analysis.replacements, self.attention_layers
        return ModelNeeds(
            rotated=max(rotation.dimensions for rotation in self._rotations),
            norm_offset=max((norm.offset for norm in replacements.norms.values()), default=0.0),
            gelu=any(mlp.gelu for mlp in replacements.mlps.values()),
            experts=bool(replacements.experts),
            adapter_rank=self.parameters.adapter_rank,
            soft_cap=next((layer.soft_cap for layer in layers if layer.soft_cap), None),
            sinks=any(layer.has_sinks for layer in layers),
        )

    def allocate(self, memory: DeviceMemory, max_length: int) -> None:
        self.dtype = self.parameters.targets[self._held_name(f"{self.analysis.head.module}.weight")].dtype
        model = internals.empty_model(self.config, self.dtype)
        self._place_computed_buffers(model, memory)
        self._bind(model)
        self._head = model.get_submodule(self.analysis.head.module)
        tables = {
            rotation: rotation.allocate_table(memory, max_length) for rotation in sorted(self._rotations)
        }
        self._run = ModulesOnKernels(
            model, self.analysis, self.heads, self.attention_layers, self._weights, tables
        )

    def __call__(self, tokens: torch.Tensor, step: Step) -> torch.Tensor:
        return self._run(tokens, step)

    def logits(self, hidden: torch.Tensor, ops: Ops) -> torch.Tensor:
        """As `Head.finish`, but in place, since the logits are a step's largest tensor."""
        head, logits = self.analysis.head, self.head_product(hidden, ops)
        if head.soft_cap:
            return logits.mul_(head.scale / head.soft_cap).tanh_().mul_(head.soft_cap)
        return logits if head.scale == 1 else logits.mul_(head.scale)

    def head_product(self, hidden: torch.Tensor, ops: Ops) -> torch.Tensor:
        product = ops.logits(hidden.to(self.dtype), self._head.weight)
        return product if self._head.bias is None else product.add_(self._head.bias)

    def plain_model(self) -> Any:
        """The model as transformers runs it, on the same tensors."""
        return self._bind(internals.empty_model(self.config, self.dtype))

    def _declare_weights(self) -> dict[str, Weight]:
        """Each by the name of its first part."""
        tensors, parameters = self.analysis.tensors, self.parameters
        parameters.tied = dict(self.analysis.tied)
        parameters.buffers = {name for name, stored in tensors.items() if stored.is_buffer}
        parameters.scalars = {name for name, stored in tensors.items() if not stored.shape}
        stack_of = {
            f"{layer}.{kind}": [f"{part}.{kind}" for part in stack]
            for stack in self.analysis.replacements.stacks()
            for layer in stack
            for kind in ("weight", "bias")
        }
        weights = {}
        for name, stored in tensors.items():
            parts = stack_of.get(name, [name])
            if name == parts[0]:
                weights[name] = parameters.declare(
                    {part: Shard(tensors[part].shape or (1,)) for part in parts}
                )
                weights[name].dtype = torch.float32 if stored.in_fp32 else None
        self._offer_to_adapters(weights)
        return weights

    def _offer_to_adapters(self, weights: dict[str, Weight]) -> None:
        analysis = self.analysis
        for name, weight in weights.items():
            module, _, kind = name.rpartition(".")
            if kind == "weight" and module in analysis.linear_layers and name not in analysis.tied.values():
                weight.is_transposed = analysis.linear_layers[module]
                self.parameters.offer_to_adapters(weight)
            elif module in analysis.replacements.experts:
                self.parameters.offer_to_adapters(weight)

    def _place_computed_buffers(self, model: Any, memory: DeviceMemory) -> None:
        """One allocation for each dtype, since a GPU maps memory in large pages."""
        originals = {
            name: buffer
            for name, buffer in model.named_buffers(remove_duplicate=False)
            if self._held_name(name) not in self.analysis.tensors
        }
        for dtype in sorted({buffer.dtype for buffer in originals.values()}, key=str):
            group = {name: buffer for name, buffer in originals.items() if buffer.dtype == dtype}
            values = torch.cat([buffer.flatten() for buffer in group.values()])
            memory.resident(partial(list, [values]))  # the copy on the host
            fill = partial(torch.Tensor.copy_, other=values)
            held = memory.rebuilt("model's buffers", values.shape, dtype, fill)
            parts = held.split([buffer.numel() for buffer in group.values()])
            for (name, buffer), part in zip(group.items(), parts, strict=True):
                self._computed_buffers[name] = part.view(buffer.shape)

    def _bind(self, model: Any) -> Any:
        for name in (*self.analysis.tensors, *self.analysis.tied):
            held = self._held_name(name)
            internals.set_tensor(
                model, name, self.parameters.targets[held].view(self.analysis.tensors[held].shape)
            )
        for name, buffer in self._computed_buffers.items():
            internals.set_tensor(model, name, buffer)
        return model

    def _held_name(self, name: str) -> str:
        return self.analysis.tied.get(name, name)


def _without_default_scale(layer: AttentionLayer, head_size: int) -> AttentionLayer:
    """Plain scoring can use the fastest kernels."""
    is_default = layer.scale is not None and math.isclose(layer.scale, head_size**-0.5, rel_tol=1e-12)
    return replace(layer, scale=None) if is_default else layer
