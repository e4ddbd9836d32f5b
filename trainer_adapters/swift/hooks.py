"""ms-swift has no registry of engines, so this replaces the names through which it reaches vLLM."""

from typing import Any

import torch
from swift.rlhf_trainers import rollout_mixin, utils

from trainer_adapters.shared.support import check_options, refuse_unsupported, require_names
from trainer_adapters.swift.engine import SwiftEngine

SUPPORTED = "ms-swift 4.6"
# The only value of each that we can honour; None also means unset.
FIXED_ARGUMENTS = {
    "use_vllm": True,
    "vllm_mode": "colocate",
    "vllm_tensor_parallel_size": 1,
    "vllm_pipeline_parallel_size": 1,
    "vllm_data_parallel_size": 1,
    "vllm_enable_expert_parallel": False,
    "vllm_enable_lora": False,
    "vllm_enforce_eager": False,
    "vllm_enable_prefix_caching": True,
    "async_generate": False,
    "repetition_penalty": 1.0,
}
UNSET_ARGUMENTS = (
    "structured_outputs_regex",
    "vllm_limit_mm_per_prompt",
    "vllm_quantization",
    "vllm_reasoning_parser",
    "vllm_speculative_config",
)


def install() -> None:
    require_names(
        SUPPORTED, rollout_mixin, ["RolloutTrainerMixin", "is_vllm_available", "check_vllm_version_ge"]
    )
    mixin = rollout_mixin.RolloutTrainerMixin
    require_names(SUPPORTED, mixin, ["_prepare_vllm", "_prepare_vllm_engine", "_reset_vllm_cache"])
    prepare = mixin._prepare_vllm

    def check_and_prepare(trainer: Any) -> None:
        _check_arguments(trainer.args)
        prepare(trainer)

    mixin._prepare_vllm = check_and_prepare
    mixin._prepare_vllm_engine = lambda trainer: SwiftEngine(trainer)
    rollout_mixin.is_vllm_available = lambda: True
    # If this were false, importance sampling and its metrics would be turned off without a word.
    rollout_mixin.check_vllm_version_ge = lambda _version: True
    if not torch.cuda.is_available():  # it asks the CPU for statistics that only a GPU has
        for module in (rollout_mixin, utils):
            require_names(SUPPORTED, module, ["aggressive_empty_cache"])
            module.aggressive_empty_cache = lambda *_, **__: None


def _check_arguments(args: Any) -> None:
    fixed = {
        f"--{name} {value}": getattr(args, name, None) in (None, value)
        for name, value in FIXED_ARGUMENTS.items()
    }
    refuse_unsupported(fixed | {f"no --{name}": not getattr(args, name, None) for name in UNSET_ARGUMENTS})
    check_options(args.vllm_engine_kwargs or {})
