"""The least time that a workload could take on a card."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rollout.bench.workloads import Workload
from rollout.engine.cache_layout import CacheLayout
from rollout.engine.speculation import step_cost_of
from rollout.models.adapter import AdapterSpec
from rollout.models.description import head_dim_of
from rollout.models.registry import build_model
from rollout.ops.selection import DEFAULT_PAGE_SIZE


@dataclass(frozen=True)
class Floor:
    model_config: Any
    dtype: torch.dtype
    bytes_per_second: float
    flops: float
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    adapter: AdapterSpec | None = None

    def seconds(self, workload: Workload) -> float:
        """Each step reads the weights or multiplies by them, whichever is slower, and reads each KV once.

        A sliding layer reads only its window.
        Experts are taken to be chosen evenly, and each recurrent state is read and written once a step.
        """
        config = self.model_config
        model = build_model(config, quantization=self.quantization)
        if self.adapter:
            model.parameters.add_adapter(self.adapter)
        longest = max(
            len(prompt) + max(lengths)
            for prompt, lengths in zip(workload.prompts, workload.lengths, strict=True)
        )
        layout = CacheLayout.of(model, self.dtype, DEFAULT_PAGE_SIZE, self.kv_cache_dtype == "fp8", longest)
        cost = step_cost_of(config, model, layout)

        running = np.zeros(max(map(max, workload.lengths)))
        state_bytes = attention_flops = 0
        for prompt, lengths in zip(workload.prompts, workload.lengths, strict=True):
            for length in lengths:
                running[:length] += 1
            for kind in layout.kinds:
                window = kind.shape.window or longest
                pairs = (
                    len(prompt) ** 2 - max(0, len(prompt) - window) ** 2
                )  # twice those of a query and a key
                attention_flops += 2 * pairs * len(kind.layers) * model.heads.query * head_dim_of(config)
                state_bytes += _keys_read(len(prompt), lengths, window) * kind.bytes_per_token

        reading = cost.weight_bytes(running) / self.bytes_per_second
        products = np.maximum(reading, cost.flops_per_token * running / self.flops).sum()
        prefill_flops = sum(map(len, workload.prompts)) * (
            cost.flops_per_token - 2 * config.vocab_size * config.hidden_size
        )

        if model.recurrent:
            state_bytes += 2 * model.recurrent.bytes_per_state * workload.output_tokens
        return float(
            products + state_bytes / self.bytes_per_second + (prefill_flops + attention_flops) / self.flops
        )


def _keys_read(prompt_tokens: int, lengths: list[int], window: int) -> int:
    """Over a group's steps, counting the prompt once in each."""
    of_prompt = np.clip(window - np.arange(max(lengths)), 0, prompt_tokens).sum()
    return int(of_prompt + sum(np.minimum(np.arange(length), window).sum() for length in lengths))
