"""A decoder layer on the engine's kernels, as a single autograd node with its backward pass written out."""

from typing import Any, NamedTuple

import torch

from rollout.ops.backend import HeadNorms
from rollout.ops.kernels import causal, causal_gradient, gate, norm, rotary, training_norm, training_rotary
from rollout.training.fused.projections import Projection, projection_of
from rollout.training.fused.row import Row
from rollout.training.matrices import Gradients, Matrices


class Activations(NamedTuple):
    """What the backward pass reads."""

    attention_input: torch.Tensor
    qkv: torch.Tensor | None
    """Before the head norms, if the model has those."""
    query: torch.Tensor
    kv: torch.Tensor
    attended: torch.Tensor
    log_sums: torch.Tensor
    midway: torch.Tensor
    """The residual between the two blocks."""
    mlp_input: torch.Tensor
    gate_and_up: torch.Tensor


class FusedLayer:
    def __init__(self, module: Any, number: int, config: Any, matrices: Matrices) -> None:
        """It computes with the parameters of `module`, a transformers layer."""
        attention = module.self_attn

        def projection(block: str, *kinds: str) -> Projection:
            names = [f"{block}.{kind}_proj" for kind in kinds]
            modules = {f"model.layers.{number}.{name}": module.get_submodule(name) for name in names}
            return projection_of(modules, matrices)

        self._module = module
        self._number = number
        self._matrices = matrices
        self._eps = config.rms_norm_eps
        self._kv_shape = config.num_key_value_heads, attention.head_dim
        self._head_norms = [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []
        self._qkv = projection("self_attn", "q", "k", "v")
        self._out = projection("self_attn", "o")
        self._gate_and_up = projection("mlp", "gate", "up")
        self._down = projection("mlp", "down")

    def __call__(self, residual: torch.Tensor, row: Row) -> torch.Tensor:
        is_recomputed = self._number < row.recomputed_layers
        return _LayerNode.apply(self, row, is_recomputed, residual, *self._module.parameters())

    def activations(self, residual: torch.Tensor, row: Row) -> Activations:
        """All but the last product, which a second pass has no use for."""
        attention_input = self._norm(self._module.input_layernorm, residual, add_to=None)
        qkv = self._qkv(attention_input)
        kv = qkv.new_empty(2, len(qkv), 1, *self._kv_shape)
        query = rotary.rotate_and_store(qkv, self._head_gains(), row.token_positions, kv, overlap=False)
        attended, log_sums = causal.attend(query, kv, row.query_tiles, None, exact=self._matrices.exact)
        midway = self._out(attended.flatten(1))
        mlp_input = self._norm(self._module.post_attention_layernorm, residual, add_to=midway)
        return Activations(
            attention_input=attention_input,
            qkv=qkv if self._head_norms else None,
            query=query,
            kv=kv,
            attended=attended,
            log_sums=log_sums,
            midway=midway,
            mlp_input=mlp_input,
            gate_and_up=self._gate_and_up(mlp_input),
        )

    def output(self, kept: Activations) -> torch.Tensor:
        return self._down(gate.gate(kept.gate_and_up)).add_(kept.midway)

    def mlp_backward(self, kept: Activations, upstream: torch.Tensor, gradients: Gradients) -> torch.Tensor:
        """The gradient by `kept.midway`. It overwrites `kept.gate_and_up`."""
        gated_grad, add_gradients = self._down.backward(upstream)
        product_grad, gated = gate.gradient_in_place(kept.gate_and_up, gated_grad)
        add_gradients(gradients, gated)
        input_grad, add_gradients = self._gate_and_up.backward(product_grad)
        add_gradients(gradients, kept.mlp_input)
        module = self._module.post_attention_layernorm
        midway_grad, gradients[module.weight] = training_norm.gradients(
            kept.midway, self._gain(module), input_grad, self._eps, residual_grad=upstream
        )
        return midway_grad

    def attention_backward(
        self,
        residual: torch.Tensor,
        kept: Activations,
        row: Row,
        upstream: torch.Tensor,
        gradients: Gradients,
    ) -> torch.Tensor:
        attended_grad, add_gradients = self._out.backward(upstream)
        add_gradients(gradients, kept.attended.flatten(1))
        qkv_grad = causal_gradient.gradient(
            kept.query,
            kept.kv,
            (kept.attended, kept.log_sums),
            attended_grad,
            query_tiles=row.query_tiles,
            key_tiles=row.key_tiles,
        )
        if gain_grads := training_rotary.gradient_in_place(
            qkv_grad, kept.qkv, self._head_gains(), row.token_positions, kv_heads=self._kv_shape[0]
        ):
            gradients.update(zip((module.weight for module in self._head_norms), gain_grads, strict=True))
        input_grad, add_gradients = self._qkv.backward(qkv_grad.flatten(1))
        add_gradients(gradients, kept.attention_input)
        module = self._module.input_layernorm
        residual_grad, gradients[module.weight] = training_norm.gradients(
            residual, self._gain(module), input_grad, self._eps, residual_grad=upstream
        )
        return residual_grad

    def _norm(self, module: Any, hidden: torch.Tensor, add_to: torch.Tensor | None) -> torch.Tensor:
        output = torch.empty_like(hidden)
        return norm.norm_into(output, hidden, add_to, self._gain(module), self._eps, overlap=False)

    def _head_gains(self) -> HeadNorms | None:
        if not self._head_norms:
            return None
        query, key = map(self._gain, self._head_norms)
        return HeadNorms(query, key, self._eps)

    def _gain(self, module: Any) -> torch.Tensor:
        return self._matrices.stacked([module.weight])


class _LayerNode(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        layer: FusedLayer,
        row: Row,
        is_recomputed: bool,
        residual: torch.Tensor,
        *parameters: torch.Tensor,
    ) -> torch.Tensor:
        kept = layer.activations(residual, row)
        context.layer, context.row, context.parameters = layer, row, parameters
        context.save_for_backward(residual, *(() if is_recomputed else kept))
        return layer.output(kept)

    @staticmethod
    def backward(context: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        layer, row, (residual, *saved) = context.layer, context.row, context.saved_tensors
        kept = Activations(*saved) if saved else layer.activations(residual, row)
        gradients: Gradients = {}
        midway_grad = layer.mlp_backward(kept, upstream[0].contiguous(), gradients)
        residual_grad = layer.attention_backward(residual, kept, row, midway_grad, gradients)
        return None, None, None, residual_grad, *map(gradients.get, context.parameters)
