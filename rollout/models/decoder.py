"""The pre-norm decoder stack. An architecture supplies each layer's two blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from rollout.models.layers import Step
from rollout.models.parameters import Parameters, Weight
from rollout.models.sharding import Shard
from rollout.ops.backend import Ops

Block = Callable[[torch.Tensor, Step], torch.Tensor]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Architecture:
    build_layer: Callable[[Parameters, Any, int], tuple[Block, Block]]
    norm_offset: float = 0.0
    """Added to each norm's stored gain."""
    is_hybrid: bool = False
    """Whether it may have Gated DeltaNet layers, and rotate only a part of each head."""


class Decoder:
    def __init__(self, config: Any, architecture: Architecture, parameters: Parameters) -> None:
        self.parameters = parameters
        self.ranks = parameters.ranks
        self.norm_settings = config.rms_norm_eps, architecture.norm_offset
        self.vocabulary = self.ranks.share("vocabulary entries", config.vocab_size)
        table = Shard((config.vocab_size, config.hidden_size), (self.vocabulary,))
        self.embedding = parameters.declare({EMBEDDING: table})
        if config.tie_word_embeddings:
            self.head = self.embedding
            parameters.tied[HEAD] = EMBEDDING
        else:
            self.head = parameters.declare({HEAD: table})

        self.blocks: list[Block] = []
        norm_names = []
        for layer in range(config.num_hidden_layers):
            self.blocks += architecture.build_layer(parameters, config, layer)
            norm_names += [f"layers.{layer}.input_layernorm", f"layers.{layer}.post_attention_layernorm"]
        self.norms: list[Weight] = [
            parameters.declare({f"model.{name}.weight": Shard((config.hidden_size,))})
            for name in (*norm_names, "norm")
        ]

    def __call__(self, tokens: torch.Tensor, step: Step) -> torch.Tensor:
        """The final hidden states. Each block's residual add is fused with the norm after it."""
        residual = self._embed(tokens)
        hidden = step.ops.rms_norm(residual, self.norms[0].tensor, *self.norm_settings)
        for block, norm in zip(self.blocks, self.norms[1:], strict=True):
            output = self.ranks.sum(block(hidden, step))
            hidden = step.ops.add_rms_norm(output, residual, norm.tensor, *self.norm_settings)
        return hidden

    def logits(self, hidden: torch.Tensor, ops: Ops) -> torch.Tensor:
        """Every rank gets all of them, and so draws the same tokens."""
        return self.ranks.join_columns(ops.logits(hidden, self.head.tensor))

    def _embed(self, tokens: torch.Tensor) -> torch.Tensor:
        if self.ranks.count == 1:
            return F.embedding(tokens, self.embedding.tensor)
        wanted = tokens - self.vocabulary.start
        held = wanted.clamp(0, len(self.vocabulary) - 1)
        vectors = F.embedding(held, self.embedding.tensor)
        return self.ranks.sum(vectors.masked_fill_((held != wanted)[:, None], 0))
