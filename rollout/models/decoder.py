"""The pre-norm decoder stack. An architecture supplies each layer's two blocks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from rollout.models.layers import Step
from rollout.models.parameters import Parameters, Weight

Block = Callable[[torch.Tensor, Step], torch.Tensor]
BuildLayer = Callable[[Parameters, Any, int], tuple[Block, Block]]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Decoder:
    def __init__(self, config: Any, build_layer: BuildLayer) -> None:
        self.parameters = parameters = Parameters()
        self.eps = config.rms_norm_eps
        table = (config.vocab_size, config.hidden_size)
        self.embedding = parameters.declare({EMBEDDING: table})
        if config.tie_word_embeddings:
            self.head = self.embedding
            parameters.tied[HEAD] = EMBEDDING
        else:
            self.head = parameters.declare({HEAD: table})

        self.blocks: list[Block] = []
        norm_names = []
        for layer in range(config.num_hidden_layers):
            self.blocks += build_layer(parameters, config, layer)
            norm_names += [f"layers.{layer}.input_layernorm", f"layers.{layer}.post_attention_layernorm"]
        self.norms: list[Weight] = [
            parameters.declare({f"model.{name}.weight": (config.hidden_size,)})
            for name in (*norm_names, "norm")
        ]

    def __call__(self, tokens: torch.Tensor, step: Step) -> torch.Tensor:
        """The final hidden states. Each block's residual add is fused with the norm after it."""
        residual = F.embedding(tokens, self.embedding.tensor)
        hidden = step.ops.rms_norm(residual, self.norms[0].tensor, self.eps)
        for block, norm in zip(self.blocks, self.norms[1:], strict=True):
            hidden = step.ops.add_rms_norm(block(hidden, step), residual, norm.tensor, self.eps)
        return hidden
