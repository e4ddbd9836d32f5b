"""Chooses how long a micro-batch is, and what it keeps for its backward pass, from the room there is."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from rollout.config import DEFAULT_MICRO_BATCH_TOKENS, TrainerConfig
from rollout.errors import RolloutError, format_bytes
from rollout.models.description import LINEAR_ATTENTION, head_dim_of, layer_types_of
from rollout.models.interface import Heads
from rollout.training.chunked_delta_rule import CHUNK
from rollout.training.head import LOGITS_PER_SLICE
from rollout.training.micro_batches import MicroBatch, pack
from rollout.training.sequences import TokenSequence
from rollout.training.structure import general_analysis
from rollout.training.tensor_files import local_part

# Longest first. Down to 4,096 tokens, a shorter row is preferred to recomputing layers.
ROW_TOKENS = (16_384, 8192, 4096)
RECOMPUTING_ROW_TOKENS = (8192, 4096, 2048)
USABLE_SHARE = 0.9  # of the card; the allocator's blocks do not fit together perfectly
WORKSPACE_BYTES = 2**28
GATHERED_BYTES_PER_PARAMETER = 14  # FSDP's whole weights and their gradients, with its buffers
# transformers' layers keep more than their shapes suggest, and recurrent ones far more.
HYBRID_FACTOR = 8


def _widths(config: Any) -> tuple[Heads, int]:
    """The attention's heads, and how many values a token has inside an MLP or its experts."""
    if analysis := general_analysis(config):
        return analysis.heads, max(analysis.widest_product, _width_in_experts(config))
    heads = Heads(config.num_attention_heads, config.num_key_value_heads, head_dim_of(config))
    return heads, max(getattr(config, "intermediate_size", 0), _width_in_experts(config))


def _width_in_experts(config: Any) -> int:
    chosen = getattr(config, "num_experts_per_tok", None)
    inner = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None)
    return chosen * (inner + config.hidden_size) if isinstance(chosen, int) and isinstance(inner, int) else 0


class PassCosts:
    """The bytes that one pass forward and backward takes."""

    def __init__(self, config: Any, dtype: torch.dtype, *, is_fused: bool, is_sharded: bool) -> None:
        hidden, (heads, inner) = config.hidden_size, _widths(config)
        queries = heads.query * heads.size
        qkv = queries + 2 * heads.kv * heads.size
        self.layers = config.num_hidden_layers
        self.is_fused = is_fused
        self.is_hybrid = LINEAR_ATTENTION in layer_types_of(config)
        if is_fused:
            kept = 4 * hidden + qkv * (2 if config.model_type == "qwen3" else 1) + queries + 2 * inner
        else:
            kept = (6 * hidden + 3 * qkv + 5 * inner) * (HYBRID_FACTOR if self.is_hybrid else 1)
        self._layer, self._residual = kept * dtype.itemsize, hidden * dtype.itemsize
        self._logits = config.vocab_size * dtype.itemsize
        self._slice = LOGITS_PER_SLICE * (torch.float32.itemsize + dtype.itemsize)
        tables = config.vocab_size * hidden * (1 if getattr(config, "tie_word_embeddings", False) else 2)
        self._embedding_gradient = config.vocab_size * hidden * torch.float32.itemsize
        self._gathered = is_sharded * tables * GATHERED_BYTES_PER_PARAMETER

    def peak(self, tokens: int, recomputed_layers: int = 0, keeps_logits: bool = False) -> int:
        kept = (self.layers - recomputed_layers) * self._layer + recomputed_layers * self._residual
        working = max(self._slice, self._embedding_gradient, 2 * tokens * self._layer)
        return tokens * (kept + keeps_logits * self._logits) + working + self._gathered


class MemoryPlan:
    def __init__(self, config: TrainerConfig, costs: PassCosts, room: float) -> None:
        """`room` is what is left for passes. Whatever `config` sets is taken as it is."""
        self._config = config
        self._costs = costs
        self._room = room
        # Only the fused layers read a shared prompt's keys where they lie.
        self._prompts_once = costs.is_fused and config.micro_batch_tokens is None

    @property
    def row_tokens(self) -> int:
        if self._config.micro_batch_tokens is not None:
            return self._config.micro_batch_tokens
        if self._room == math.inf:
            return DEFAULT_MICRO_BATCH_TOKENS
        recomputes = self._config.gradient_checkpointing
        choices = [(tokens, self._costs.layers if recomputes else 0) for tokens in ROW_TOKENS]
        if recomputes is not False:
            choices += [(tokens, self._costs.layers) for tokens in RECOMPUTING_ROW_TOKENS]
        fitting = (tokens for tokens, layers in choices if self._costs.peak(tokens, layers) <= self._room)
        return next(fitting, RECOMPUTING_ROW_TOKENS[-1])

    def pack(self, sequences: list[TokenSequence], places: list[int]) -> list[list[int]]:
        return pack(sequences, places, self.row_tokens, self._prompts_once)

    def settle(self, batch: MicroBatch) -> None:
        costs, tokens = self._costs, len(batch.input_ids)
        if costs.is_hybrid:  # each sample's whole sequence, in whole chunks
            tokens = sum(math.ceil(length / CHUNK) * CHUNK for length in batch.packing.key_lengths)
        if self._config.gradient_checkpointing is None:
            fitting = (layers for layers in range(costs.layers) if costs.peak(tokens, layers) <= self._room)
            batch.recomputed_layers = next(fitting, costs.layers)
        else:
            batch.recomputed_layers = costs.layers * self._config.gradient_checkpointing
        batch.keeps_logits = not batch.recomputed_layers and costs.peak(tokens, 0, True) <= self._room


def bytes_of(tensors: Iterable[torch.Tensor]) -> int:
    return sum(local_part(tensor).nbytes for tensor in tensors)


def room_for_passes(config: TrainerConfig, device: torch.device, held: int, coming: int) -> float:
    """`held` is the trainer's state. An update adds `coming` to it, whatever its micro-batches are."""
    limit = math.inf
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        limit = USABLE_SHARE * (free + cached + held)
    if config.memory_gib is not None:
        if config.memory_gib * 2**30 <= held + coming:
            raise RolloutError(
                f"trainer.memory_gib={config.memory_gib:g} is too little: weights, gradients and optimizer "
                f"state take {format_bytes(held + coming)}. Raise it, add workers, or set lora.rank."
            )
        limit = min(limit, config.memory_gib * 2**30)
    return limit - held - coming - WORKSPACE_BYTES
