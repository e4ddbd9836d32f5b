"""Chooses between the fused layers and transformers' own, and says why."""

import gc
from typing import Any, NamedTuple

import torch

from rollout.config import PolicyConfig
from rollout.engine.exactness import obstacles_to_shared_kernels
from rollout.errors import RolloutError, list_some
from rollout.ops.self_check import REMEDY
from rollout.training.failures import gather


class LayerChoice(NamedTuple):
    is_fused: bool
    description: str
    """For the user."""


def choose_layers(
    model_config: Any, config: PolicyConfig, dtype: torch.dtype, device: torch.device
) -> LayerChoice:
    """Every rank makes the same choice, even if their GPUs differ."""
    obstacles = obstacles_to_shared_kernels(model_config, dtype, device)
    if names := _on_any_rank([name for name, applies in obstacles.items() if applies]):
        return LayerChoice(
            False, f"transformers' layers, as the fused ones do not cover {' or '.join(names)}."
        )
    if faults := _on_any_rank(_faults_of_fused_layers(model_config, dtype, device, config.exact)):
        cause = f"the fused layers give wrong results on this GPU: {list_some(faults, 2)}. {REMEDY}"
        if config.exact:
            raise RolloutError(f"exact=true cannot be kept, as {cause}")
        return LayerChoice(False, f"transformers' layers, which are slower, as {cause}")
    return LayerChoice(True, "the fused layers, which agree with transformers' on this GPU.")


def _on_any_rank(own: list[str]) -> list[str]:
    return next((found for found in gather(own) if found), [])


def _faults_of_fused_layers(config: Any, dtype: torch.dtype, device: torch.device, exact: bool) -> list[str]:
    from rollout.training.fused.check import fused_results  # a CPU install has no Triton

    faults = [str(result) for result in fused_results(config, dtype, device, exact) if not result.passed]
    gc.collect()  # its modules refer to one another, and would keep their memory
    return faults
