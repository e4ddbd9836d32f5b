"""The pre-norm decoder stack. An architecture supplies each layer's two blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from rollout.errors import RolloutError
from rollout.memory.device_memory import DeviceMemory
from rollout.models.delta_net import recurrent_shape
from rollout.models.experts import ClampedExperts, Mixture
from rollout.models.interface import Model, Step
from rollout.models.layers import GatedMlp, SelfAttention, heads_of
from rollout.models.parameters import Parameters, Weight
from rollout.models.rotary import Rotation, rotation_of
from rollout.models.sharding import Shard
from rollout.ops.backend import ModelNeeds, Ops

Block = Callable[[torch.Tensor, Step], torch.Tensor]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Architecture:
    build_layer: Callable[[Parameters, Any, int], tuple[Block, Block]]
    norm_offset: float = 0.0
    """Added to each norm's stored gain."""
    is_hybrid: bool = False
    """Whether it may have Gated DeltaNet layers, and rotate only a part of each head."""
    input_norms: tuple[str, str] = ("input_layernorm", "post_attention_layernorm")
    """The names of those before each of the two blocks, and next, of any after them."""
    output_norms: tuple[str, ...] = ()
    scales_embedding: bool = False
    """By the root of the hidden size."""
    caps_logits: bool = False
    """Whether `final_logit_softcapping` is read."""


class Decoder:
    def __init__(self, config: Any, architecture: Architecture, parameters: Parameters) -> None:
        self.parameters = parameters
        self.ranks = parameters.ranks
        self._config = self.activation_sizes = config
        self.output_width = config.hidden_size
        self.waits_for_device = False
        self._embedding_scale = config.hidden_size**0.5 if architecture.scales_embedding else None
        self._logit_cap = config.final_logit_softcapping if architecture.caps_logits else None
        self.norm_settings = config.rms_norm_eps, architecture.norm_offset
        self.vocabulary = self.ranks.share("vocabulary entries", config.vocab_size)
        table = Shard((config.vocab_size, config.hidden_size), (self.vocabulary,))
        self.embedding = parameters.declare({EMBEDDING: table})
        if config.tie_word_embeddings:
            self.head = self.embedding
            parameters.tied[HEAD] = EMBEDDING
        else:
            self.head = parameters.declare({HEAD: table})

        def norm(name: str) -> Weight:
            return parameters.declare({f"model.{name}.weight": Shard((config.hidden_size,))})

        layers = range(config.num_hidden_layers)
        self.blocks = [
            block for layer in layers for block in architecture.build_layer(parameters, config, layer)
        ]
        self.norms = [norm(f"layers.{layer}.{name}") for layer in layers for name in architecture.input_norms]
        self.norms.append(norm("norm"))
        self._output_norms = [
            norm(f"layers.{layer}.{name}") for layer in layers for name in architecture.output_norms
        ]
        self.heads, self.recurrent = heads_of(config, self.ranks), recurrent_shape(config, self.ranks)
        self.mixtures = [block for block in self.blocks if isinstance(block, Mixture)]
        for number, mixture in enumerate(self.mixtures):
            mixture.number = number
        self._attentions = [block for block in self.blocks if isinstance(block, SelfAttention)]
        self.attention_layers = [block.description for block in self._attentions]

    def rotations(self) -> dict[str, Rotation]:
        """By type of layer."""
        return {
            kind: rotation_of(self._config, kind) for kind in {block.layer_type for block in self._attentions}
        }

    def needs(self) -> ModelNeeds:
        return ModelNeeds(
            rotated=max(rotation.dimensions for rotation in self.rotations().values()),
            norm_offset=self.norm_settings[1],
            gelu=any(isinstance(block, GatedMlp) and block.gelu for block in self.blocks),
            experts=bool(self.mixtures),
            clamped_gate=any(isinstance(block, ClampedExperts) for block in self.blocks),
            quantization=self.parameters.quantization,
            adapter_rank=self.parameters.adapter_rank,
            sinks=any(layer.has_sinks for layer in self.attention_layers),
            rotary_rows=bool(self.parameters.tower),
            recurrent=self.recurrent,
        )

    def allocate(self, memory: DeviceMemory, max_length: int) -> None:
        rotations = self.rotations()
        tables = {
            rotation: rotation.allocate_table(memory, max_length) for rotation in set(rotations.values())
        }
        for block in self._attentions:
            block.rotary_table = tables[rotations[block.layer_type]]

    def __call__(self, tokens: torch.Tensor, step: Step) -> torch.Tensor:
        """Each block's residual add is fused with the norm after it."""
        residual = self._embed(tokens)
        if self._embedding_scale:  # rounded first, as the model was trained
            residual *= torch.tensor(self._embedding_scale, dtype=residual.dtype, device="cpu").item()
        if step.images:
            residual = step.images.spliced(residual)
        hidden = step.ops.rms_norm(residual, self.norms[0].tensor, *self.norm_settings)
        for number, block in enumerate(self.blocks):
            output = self.ranks.sum(block(hidden, step))
            if self._output_norms:
                output = step.ops.rms_norm(output, self._output_norms[number].tensor, *self.norm_settings)
            if step.images and number % 2:
                output = step.images.after_layer(number // 2, output)
            hidden = step.ops.add_rms_norm(
                output, residual, self.norms[number + 1].tensor, *self.norm_settings
            )
        return hidden

    def logits(self, hidden: torch.Tensor, ops: Ops) -> torch.Tensor:
        """Every rank gets all of them, and so draws the same tokens."""
        logits = self.ranks.join_columns(ops.logits(hidden, self.head.tensor))
        return logits.div_(self._logit_cap).tanh_().mul_(self._logit_cap) if self._logit_cap else logits

    def _embed(self, tokens: torch.Tensor) -> torch.Tensor:
        if self.ranks.count == 1:
            return F.embedding(tokens, self.embedding.tensor)
        wanted = tokens - self.vocabulary.start
        held = wanted.clamp(0, len(self.vocabulary) - 1)
        vectors = F.embedding(held, self.embedding.tensor)
        return self.ranks.sum(vectors.masked_fill_((held != wanted)[:, None], 0))


def recorded_experts_of(model: Model) -> tuple[int, int]:
    """The layers that have experts, and how many a token uses in each."""
    if not isinstance(model, Decoder) or not model.mixtures:
        raise RolloutError("record_experts needs a mixture of experts that runs on the engine's own layers.")
    if all(layer.window for layer in model.attention_layers):  # they are kept by the full layers' pages
        raise RolloutError("Experts cannot be recorded for a model whose every layer has a sliding window.")
    return len(model.mixtures), model.mixtures[0].routing.chosen
