"""Reads ms-swift's arguments: what they mean for the engine, and what cannot be honoured."""

from typing import Any

from trainer_adapters.shared import peft_internals
from trainer_adapters.shared.engines import compute_dtype
from trainer_adapters.shared.processes import require_whole_groups
from trainer_adapters.shared.support import check_options, refuse_unsupported, warn_ignored
from trainer_adapters.swift.internals import tensor_parallel_group, uses_fsdp2

# Each maps to the value that describes what the engine does. None also means unset.
FIXED = {
    "use_vllm": True,
    "vllm_mode": "colocate",
    "vllm_pipeline_parallel_size": 1,
    "vllm_data_parallel_size": 1,
    "async_generate": False,
    "repetition_penalty": 1.0,
}
HARMLESS = {
    "vllm_enable_expert_parallel": False,
    "vllm_enable_prefix_caching": True,
    "vllm_enforce_eager": False,
    "vllm_limit_mm_per_prompt": {},
    "vllm_speculative_config": {},
}
MUST_BE_UNSET = ("structured_outputs_regex", "vllm_quantization", "vllm_reasoning_parser")
# vLLM's own keywords, which scripts written for it pass in --vllm_engine_kwargs.
HARMLESS_KEYWORDS = (
    "compilation_config",
    "disable_log_stats",
    "enable_chunked_prefill",
    "load_format",
    "max_num_batched_tokens",
)


def check(trainer: Any) -> None:
    args = trainer.args
    needs = {f"--{name} {value}": _is_unset_or(args, name, value) for name, value in FIXED.items()}
    needs |= {f"no --{name}": not getattr(args, name, None) for name in MUST_BE_UNSET}
    refuse_unsupported(needs)
    require_whole_groups(args.vllm_tensor_parallel_size, trainer.accelerator.num_processes)
    check_options(_options(args))
    if trainer.accelerator.is_main_process:
        ignored = [f"--{name}" for name, value in HARMLESS.items() if not _is_unset_or(args, name, value)]
        keywords = [name for name in args.vllm_engine_kwargs or {} if name in HARMLESS_KEYWORDS]
        warn_ignored(ignored + [f"{name} in --vllm_engine_kwargs" for name in keywords])


def check_merging(trainer: Any) -> None:
    if uses_fsdp2(trainer):  # ms-swift then merges by itself, and passes over every other kind of adapter
        layers = peft_internals.adapter_layers(trainer.model).values()
        is_mergeable = all(map(peft_internals.is_plain_linear_lora, layers))
        need = "under FSDP2, an adapter that runs unmerged, or plain LoRA on linear layers only"
        refuse_unsupported({need: is_mergeable})


def engine_keywords(trainer: Any) -> dict[str, Any]:
    args = trainer.args
    return {
        "device": trainer.accelerator.device,
        "dtype": compute_dtype(trainer.model, trainer.accelerator),
        "gpu_memory_utilization": args.vllm_gpu_memory_utilization,
        "max_model_len": args.vllm_max_model_len,
        "max_batch_size": args.vllm_max_num_seqs or 512,
        "group_attention": not args.vllm_disable_cascade_attn,
        "tensor_parallel_group": tensor_parallel_group(trainer),
        **_options(args),
    }


def _is_unset_or(args: Any, name: str, value: object) -> bool:
    return getattr(args, name, None) in (None, value)


def _options(args: Any) -> dict[str, Any]:
    return {
        name: value
        for name, value in (args.vllm_engine_kwargs or {}).items()
        if name not in HARMLESS_KEYWORDS
    }
