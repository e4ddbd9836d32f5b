"""Settles what the `speculation` keyword means for a model and a back end."""

import math
from numbers import Integral
from typing import Any

from rollout.engine.cache_layout import CacheLayout
from rollout.engine.scheduler.draft_budget import StepCost
from rollout.errors import RolloutError
from rollout.models.decoder import EMBEDDING
from rollout.models.description import chosen_share_of
from rollout.models.interface import Model
from rollout.ops.drafts import MOST_DRAFT_TOKENS

AUTO_DRAFT_TOKENS = 7
CHEAP_TOKENS = 256  # about where multiplying starts to take longer than reading the weights


def read_speculation(value: object, name: str = "speculation") -> str | int:
    """Returns "auto", or a number of draft tokens, which is 0 for off."""
    if value is False or value == "off":  # YAML reads a bare off as false
        return 0
    if value == "auto":
        return "auto"
    if isinstance(value, Integral) and value is not True and 0 <= int(value) <= MOST_DRAFT_TOKENS:
        return int(value)
    raise RolloutError(
        f"{name} must be auto, off, or a number of draft tokens up to {MOST_DRAFT_TOKENS}, not {value!r}."
    )


def choose_draft_tokens(speculation: str | int, backend: str) -> int:
    if speculation == 0 or (speculation == "auto" and backend == "reference"):
        return 0
    return AUTO_DRAFT_TOKENS if speculation == "auto" else int(speculation)


def most_verified_tokens(rows: int, draft_tokens: int, is_auto: bool) -> int:
    every_draft = rows * (1 + draft_tokens) if draft_tokens else 0
    return min(every_draft, max(CHEAP_TOKENS, rows * 3 // 2)) if is_auto else every_draft


def step_cost_of(config: Any, model: Model, layout: CacheLayout) -> StepCost:
    share, dtype = chosen_share_of(config), layout.shape.dtype
    dense_bytes = expert_bytes = 0
    used = 0.0
    weights = model.parameters.weights
    for weight in weights + [factor for each in weights for factor in each.factors or ()]:
        name = next(iter(weight.parts))
        if name == EMBEDDING and not model.parameters.tied:
            continue
        if share and ".experts." in name:
            expert_bytes += weight.byte_count(dtype)
            used += share * math.prod(weight.shape) * weight.inputs_per_value
        else:
            dense_bytes += weight.byte_count(dtype)
            used += math.prod(weight.shape) * weight.inputs_per_value
    return StepCost(
        layers=config.num_hidden_layers,
        dense_bytes=dense_bytes,
        expert_bytes=expert_bytes,
        expert_share=share,
        flops_per_token=2 * used,
        kv_bytes_per_token=layout.bytes_per_token(sliding=False),
        window_bytes_per_token=layout.bytes_per_token(sliding=True),
        window=layout.window or 0,
        state_bytes=layout.recurrent.bytes_per_state if layout.recurrent else 0,
    )
