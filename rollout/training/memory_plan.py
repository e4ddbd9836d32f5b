"""Chooses how long a micro-batch is, and what it keeps for its backward pass, from the room there is."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from rollout.config import DEFAULT_MICRO_BATCH_TOKENS, TrainerConfig
from rollout.errors import RolloutError, format_bytes
from rollout.models.description import LINEAR_ATTENTION, chosen_share_of, head_dim_of, layer_types_of
from rollout.models.interface import Heads
from rollout.training.chunked_delta_rule import CHUNK
from rollout.training.head import LOGITS_PER_SLICE
from rollout.training.micro_batches import MicroBatch, pack
from rollout.training.sequences import TokenSequence
from rollout.training.structure import general_analysis, has_clamped_experts
from rollout.training.tensor_files import local_part

# Longest first. Down to 4,096 tokens, a shorter row is preferred to recomputing layers.
ROW_TOKENS = (16_384, 8192, 4096)
RECOMPUTING_ROW_TOKENS = (8192, 4096, 2048)
USABLE_SHARE = 0.9  # of the card; the allocator's blocks do not fit together perfectly
WORKSPACE_BYTES = 2**28
GATHERED_BYTES_PER_PARAMETER = 14  # FSDP's whole weights and their gradients, with its buffers
TORCH_DELTA_RULE_FACTOR = 8  # on PyTorch's ops, a recurrent layer keeps far more than its shapes suggest
FLA_VALUES_KEPT = 8  # times a token's values in the delta rule
GATHERED_KEYS_SHARE = 0.25  # keys and values are less than this of what such a layer keeps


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


def _widest_mlp(config: Any) -> int:
    """A layer's experts count together."""
    dense = getattr(config, "intermediate_size", 0)
    if not (share := chosen_share_of(config)):
        return dense
    return round(config.num_experts_per_tok / share) * (
        getattr(config, "moe_intermediate_size", None) or dense
    )


def _has_gate_kernel(config: Any, is_frozen: bool) -> bool:
    """Whether its widest MLPs run on ours, which keeps less. Experts under an adapter do not."""
    analysis = general_analysis(config)
    if not _width_in_experts(config):
        return not analysis or bool(analysis.replacements.mlps)
    return not is_frozen and (
        bool(analysis.replacements.experts) if analysis else not has_clamped_experts(config)
    )


def _kept_by_delta_rule(config: Any) -> int:
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    return 2 * keys + FLA_VALUES_KEPT * config.linear_num_value_heads * config.linear_value_head_dim


class PassCosts:
    """The bytes that one pass forward and backward takes."""

    def __init__(
        self,
        config: Any,
        dtype: torch.dtype,
        *,
        is_fused: bool,
        is_sharded: bool,
        is_frozen: bool = False,
        is_quantised: bool = False,
        uses_fla: bool = False,
        masters: int = 0,
    ) -> None:
        """`is_frozen` and `is_quantised` are of the model's own matrices, whatever adapter they have.

        `masters` counts the parameters that it rounds itself.
        """
        hidden, (heads, inner) = config.hidden_size, _widths(config)
        queries = heads.query * heads.size
        qkv = queries + 2 * heads.kv * heads.size
        self.layers = config.num_hidden_layers
        self.is_fused = is_fused
        self.is_hybrid = LINEAR_ATTENTION in layer_types_of(config)
        self.borrowed = 0 if is_fused else 1 if self.is_hybrid else GATHERED_KEYS_SHARE
        """What a token of a shared prefix costs each further sequence, as a share of one of its own."""
        if is_fused:
            kept = 4 * hidden + qkv * (2 if config.model_type == "qwen3" else 1) + queries + 2 * inner
        else:
            mixer = max(3 * qkv, _kept_by_delta_rule(config) if self.is_hybrid and uses_fla else 0)
            kept = 6 * hidden + mixer + (3 if _has_gate_kernel(config, is_frozen) else 5) * inner
            kept *= TORCH_DELTA_RULE_FACTOR if self.is_hybrid and not uses_fla else 1
        self._layer, self._residual = kept * dtype.itemsize, hidden * dtype.itemsize
        self._logits = config.vocab_size * dtype.itemsize
        self._slice_rows = LOGITS_PER_SLICE // config.vocab_size
        self._slice_row = config.vocab_size * (torch.float32.itemsize + dtype.itemsize)
        tables = config.vocab_size * hidden * (1 if getattr(config, "tie_word_embeddings", False) else 2)
        self._embedding_gradient = (not is_frozen) * config.vocab_size * hidden * torch.float32.itemsize
        self._gathered = is_sharded * tables * GATHERED_BYTES_PER_PARAMETER
        # transformers' layers round theirs on use. The fused layers' copies are in `update_bytes`.
        rounded = 0 if is_fused else masters * dtype.itemsize
        self._rounded_tables = min(rounded, tables * dtype.itemsize)
        self._rounded_layer = (rounded - self._rounded_tables) // self.layers
        self._widened = hidden * max(qkv, 2 * _widest_mlp(config)) * dtype.itemsize if is_quantised else 0

    def peak(self, tokens: int, recomputed_layers: int = 0, keeps_logits: bool = False) -> int:
        kept = (self.layers - recomputed_layers) * self._layer + recomputed_layers * self._residual
        weights = (self.layers - recomputed_layers) * self._rounded_layer
        return tokens * (kept + keeps_logits * self._logits) + weights + self.working(tokens)

    def working(self, tokens: int) -> int:
        """Without what is kept for the backward pass."""
        head = min(tokens, self._slice_rows) * self._slice_row
        layer = 2 * (tokens * self._layer + self._rounded_layer) + self._widened
        return max(head, self._embedding_gradient, layer) + self._gathered + self._rounded_tables


class MemoryPlan:
    def __init__(self, config: TrainerConfig, costs: PassCosts, room: float) -> None:
        """`room` is what is left for passes. Whatever `config` sets is taken as it is."""
        self._config = config
        self._costs = costs
        self._room = room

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
        cost = self._costs.borrowed if self._config.micro_batch_tokens is None else 1
        return pack(sequences, places, self.row_tokens, cost, self._costs.is_fused)

    def settle(self, batch: MicroBatch) -> None:
        costs, tokens = self._costs, len(batch.input_ids)
        if costs.is_hybrid:  # each sample's whole sequence, in whole chunks
            tokens = sum(math.ceil(length / CHUNK) * CHUNK for length in batch.packing.key_lengths)
        elif costs.borrowed:
            tokens += int((sum(batch.packing.key_lengths) - tokens) * costs.borrowed)
        batch.recomputed_layers, batch.keeps_logits = self.choices(tokens)

    def choices(self, tokens: int) -> tuple[int, bool]:
        """How many layers a micro-batch of this length recomputes, and whether it keeps its logits."""
        costs = self._costs
        if self._config.gradient_checkpointing is None:
            fitting = (layers for layers in range(costs.layers) if costs.peak(tokens, layers) <= self._room)
            recomputed = next(fitting, costs.layers)
        else:
            recomputed = costs.layers * self._config.gradient_checkpointing
        return recomputed, not recomputed and costs.peak(tokens, 0, True) <= self._room


def bytes_of(tensors: Iterable[torch.Tensor]) -> int:
    return sum(local_part(tensor).nbytes for tensor in tensors)


def update_bytes(trained_bytes: Sequence[int], keeps_copies: bool) -> int:
    """What an update adds to networks of these sizes: one's gradients at a time, and any rounded copies."""
    return max(trained_bytes, default=0) + keeps_copies * (sum(trained_bytes) // 2)


def room_for_passes(config: TrainerConfig, device: torch.device, held: int, coming: int) -> float:
    """`held` is the trainer's state. An update adds `coming` to it, whatever its micro-batches are."""
    if device.type != "cuda":
        return room_within(config, math.inf, 0, held, coming)
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    capacity = min(free + torch.cuda.memory_reserved(device), allowed)
    return room_within(config, capacity, torch.cuda.memory_allocated(device), held, coming)


def room_within(config: TrainerConfig, capacity: float, allocated: int, held: int, coming: int) -> float:
    """The first two are PyTorch's allocator's, outside which a shared base lies."""
    room = USABLE_SHARE * capacity - allocated
    if config.memory_gib is not None:
        if config.memory_gib * 2**30 <= held + coming:
            raise RolloutError(
                f"trainer.memory_gib={config.memory_gib:g} is too little: weights, gradients and optimizer "
                f"state take {format_bytes(held + coming)}. Raise it, add workers, or set lora.rank."
            )
        room = min(room, config.memory_gib * 2**30 - held)
    return room - coming - WORKSPACE_BYTES
