"""The least time that a workload could take on a card."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rollout.bench.workloads import Workload
from rollout.models.delta_net import recurrent_shape
from rollout.models.layers import FULL_ATTENTION, head_dim_of, layer_types_of
from rollout.models.registry import build_model


@dataclass(frozen=True)
class Floor:
    model_config: Any
    dtype: torch.dtype
    bytes_per_second: float
    flops: float
    quantization: str | None = None
    kv_cache_dtype: str = "auto"

    def seconds(self, workload: Workload) -> float:
        """Each step reads the weights or multiplies by them, whichever is slower, and reads each KV once.

        Experts are taken to be chosen evenly, and each recurrent state is read and written once a step.
        """
        config = self.model_config
        model = build_model(config, quantization=self.quantization)
        share = config.num_experts_per_tok / config.num_experts if getattr(config, "num_experts", 0) else 0
        head_values = layer_types_of(config).count(FULL_ATTENTION) * head_dim_of(config)

        running = np.zeros(max(map(max, workload.lengths)))
        kv_tokens = attention_flops = 0
        for prompt, lengths in zip(workload.prompts, workload.lengths, strict=True):
            attention_flops += 2 * len(prompt) ** 2 * config.num_attention_heads * head_values
            kv_tokens += len(prompt) * max(lengths) + sum(length * (length - 1) // 2 for length in lengths)
            for length in lengths:
                running[:length] += 1

        used, bytes_read = 0.0, np.zeros_like(running)
        for weight in model.parameters.weights:
            if weight is not model.embedding or weight is model.head:
                is_experts = ".experts." in next(iter(weight.parts))
                used += math.prod(weight.shape) * (share if is_experts else 1)
                bytes_read += weight.byte_count(self.dtype) * (
                    1 - (1 - share) ** running if is_experts else 1
                )
        products = np.maximum(bytes_read / self.bytes_per_second, 2 * used * running / self.flops).sum()
        prefill_flops = 2 * sum(map(len, workload.prompts)) * (used - math.prod(model.head.shape))

        kv_size = 1 if self.kv_cache_dtype == "fp8" else self.dtype.itemsize
        state_bytes = kv_tokens * 2 * config.num_key_value_heads * head_values * kv_size
        if recurrent := recurrent_shape(config, model.ranks):
            state_bytes += 2 * recurrent.bytes_per_slot * workload.output_tokens
        return float(
            products + state_bytes / self.bytes_per_second + (prefill_flops + attention_flops) / self.flops
        )
