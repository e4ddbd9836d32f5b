"""Where a transformers model has its layers and its head, and what the engine knows of them."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from rollout.errors import RolloutError
from rollout.models.general.analysis import ModelAnalysis, analysis_of
from rollout.models.general.head import Head
from rollout.models.registry import ARCHITECTURES, native_obstacle


def general_analysis(config: Any) -> ModelAnalysis | None:
    """None for a native family, which trains in the same way whichever path the engine takes."""
    return analysis_of(config) if native_obstacle(config) else None


def has_clamped_experts(config: Any) -> bool:
    """Of the native families, only this one has a gate that is not a plain SiLU or GELU."""
    return bool(config.model_type == "gpt_oss")


@dataclass(frozen=True)
class Structure:
    layers: torch.nn.ModuleList
    """They are sharded and recomputed one by one."""
    head: Head
    analysis: ModelAnalysis | None

    @classmethod
    def of(cls, model: Any, config: Any) -> Self:
        if analysis := general_analysis(config):
            return cls(_find_layers(model, config.num_hidden_layers), analysis.head, analysis)
        cap = config.final_logit_softcapping if ARCHITECTURES[config.model_type].caps_logits else None
        return cls(model.model.layers, Head("lm_head", config.hidden_size, soft_cap=cap), None)


def _find_layers(model: Any, count: int) -> torch.nn.ModuleList:
    """An encoder for images or sound has layers too, which lie deeper in the model."""
    stacks = {
        name: module for name, module in model.named_modules() if isinstance(module, torch.nn.ModuleList)
    }
    if not stacks:
        raise RolloutError(f"The built-in trainer finds no list of layers in {type(model).__name__}.")

    def likelihood(name: str) -> tuple[bool, int, int]:
        size = sum(parameter.numel() for parameter in stacks[name].parameters())
        return len(stacks[name]) == count, -name.count("."), size

    return stacks[max(stacks, key=likelihood)]
