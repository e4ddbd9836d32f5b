"""The least time that a workload could take on a card."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rollout.bench.workloads import Workload
from rollout.models.layers import head_dim_of
from rollout.models.registry import build_model


@dataclass(frozen=True)
class Floor:
    model_config: Any
    bytes_per_value: int
    bytes_per_second: float
    flops: float

    def seconds(self, workload: Workload) -> float:
        """Each step reads the weights or multiplies by them, whichever is slower, and reads each KV once."""
        config = self.model_config
        table = config.vocab_size * config.hidden_size
        body = build_model(config).parameters.size - table * (1 if config.tie_word_embeddings else 2)
        head_values = config.num_hidden_layers * head_dim_of(config)

        running = np.zeros(max(map(max, workload.lengths)))
        kv_tokens = prefill_flops = 0
        for prompt, lengths in zip(workload.prompts, workload.lengths, strict=True):
            prefill_flops += 2 * len(prompt) * (body + len(prompt) * config.num_attention_heads * head_values)
            kv_tokens += len(prompt) * max(lengths) + sum(length * (length - 1) // 2 for length in lengths)
            for length in lengths:
                running[:length] += 1
        reading = (body + table) * self.bytes_per_value / self.bytes_per_second
        products = np.maximum(reading, 2 * (body + table) * running / self.flops).sum()
        kv_bytes = kv_tokens * 2 * config.num_key_value_heads * head_values * self.bytes_per_value
        return float(products + kv_bytes / self.bytes_per_second + prefill_flops / self.flops)
