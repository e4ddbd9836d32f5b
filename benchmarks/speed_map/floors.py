"""The least times, at an H100's peaks."""

from pathlib import Path

import torch

from rollout.bench.floor import Floor
from rollout.bench.workloads import Workload
from rollout.config import BenchConfig
from rollout.engine.cache_layout import CacheLayout
from rollout.engine.speculation import step_cost_of
from rollout.models.registry import build_model, read_config
from rollout.ops.selection import DEFAULT_PAGE_SIZE

PEAKS = BenchConfig()


def generation_floor(model: Path, workload: Workload) -> float:
    return Floor(read_config(model), torch.bfloat16, PEAKS.peak_bytes_per_second, PEAKS.peak_flops).seconds(
        workload
    )


def update_arithmetic(model: Path, workload: Workload) -> float:
    """Three products with each weight that a token uses. A prompt counts once, and attention not at all."""
    config = read_config(model)
    built = build_model(config)
    layout = CacheLayout.of(built, torch.bfloat16, DEFAULT_PAGE_SIZE, False, config.max_position_embeddings)
    tokens = sum(map(len, workload.prompts)) + workload.output_tokens
    return 3 * step_cost_of(config, built, layout).flops_per_token * tokens / PEAKS.peak_flops
