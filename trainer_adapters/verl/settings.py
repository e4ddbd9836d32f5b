"""Reads veRL's rollout config: what it means for the engine, and what cannot be honoured."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from rollout import SamplingParams
from rollout.errors import require_choice, require_number
from trainer_adapters.shared.support import check_options, refuse_unsupported
from trainer_adapters.verl.plugin import NAME

OWN_OPTIONS = {"sleep_level": 2, "bucket_mib": 256, "engine_timeout_s": 300}
# The only value of each that we can honour.
FIXED = {
    "data_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "repetition_penalty": 1.0,
    "full_determinism": False,
    "enable_rollout_routing_replay": False,
}
# These change no result. Each maps to the value that describes what the engine does.
HARMLESS = {
    "enforce_eager": False,
    "cudagraph_capture_sizes": None,
    "enable_chunked_prefill": True,
    "enable_prefix_caching": True,
    "scheduling_policy": "fcfs",
    "disable_log_stats": True,
    "limit_images": None,
}
# veRL would train on the tokens that a grammar forced.
_NOT_TAKEN = {"n", "top_logprobs", "prompt_logprobs", "json_schema", "grammar"}
REQUEST_KEYS = {field.name for field in fields(SamplingParams)} - _NOT_TAKEN


def check(config: Any) -> None:
    needs = {f"rollout.{name}={value}": config.get(name) == value for name, value in FIXED.items()}
    is_raw = config.logprobs_mode == "raw_logprobs" and config.temperature == 1
    needs |= {
        "rollout.expert_parallel_size=1, or the tensor-parallel size": config.expert_parallel_size
        in (1, config.tensor_model_parallel_size),
        "rollout.quantization=None or fp8": config.quantization in (None, "fp8"),
        "rollout.logprobs_mode=processed_logprobs, or raw_logprobs at temperature 1": is_raw
        or config.logprobs_mode == "processed_logprobs",
        "rollout.checkpoint_engine.backend=naive": config.checkpoint_engine.backend == "naive",
        "rollout.qat.enable=False": not (config.qat or {}).get("enable"),
        "model.mtp.enable_rollout=False": not (config.mtp and config.mtp.enable_rollout),
    }
    refuse_unsupported(needs)
    check_options(options(config), OWN_OPTIONS)
    require_choice("sleep_level", own_option(config, "sleep_level"), (1, 2))
    require_number("bucket_mib", own_option(config, "bucket_mib"), 0.001, 16_384)


def has_unmerged_lora(model: Any) -> bool:
    has_lora = model.lora_rank > 0 or model.lora.get("rank", 0) > 0 or model.lora_adapter_path
    return bool(has_lora) and not model.lora.get("merge", False)


def ignored(config: Any) -> list[str]:
    names = [name for name, value in HARMLESS.items() if config.get(name) != value]
    if config.profiler and config.profiler.enable:
        names.append("profiler.enable")
    return [f"rollout.{name}" for name in names]


def own_option(config: Any, name: str) -> Any:
    return options(config).get(name, OWN_OPTIONS[name])


def engine_keywords(config: Any, context_length: int) -> dict[str, Any]:
    return {
        "dtype": config.dtype,
        "quantization": config.quantization,
        "gpu_memory_utilization": config.gpu_memory_utilization,
        "max_model_len": config.max_model_len
        or min(context_length, config.prompt_length + config.response_length),
        "max_batch_size": config.max_num_seqs,
        "prefill_chunk_tokens": min(config.max_num_batched_tokens, 65_536),
        **{name: value for name, value in options(config).items() if name not in OWN_OPTIONS},
    }


def request_params(config: Any, request: Mapping[str, Any], prompt_length: int, seed: int) -> SamplingParams:
    given = {name: value for name, value in request.items() if value is not None and name != "logprobs"}
    if "max_new_tokens" in given:
        given.setdefault("max_tokens", given.pop("max_new_tokens"))
    refuse_unsupported({"repetition_penalty=1.0": given.pop("repetition_penalty", 1) == 1})
    refuse_unsupported({f"no {name!r} in sampling_params": name in REQUEST_KEYS for name in given})
    # In a later turn, the prompt has already used some of the response's budget.
    left = config.response_length + min(0, config.prompt_length - prompt_length)
    defaults = {
        "max_tokens": max(1, left),
        "ignore_eos": config.ignore_eos,
        "seed": seed,
        "filtered_logprobs": config.logprobs_mode == "processed_logprobs",
    }
    return SamplingParams(**defaults | given)


def server_name(replica: int) -> str:
    return f"rollout_engine_{replica}"


def options(config: Any) -> dict[str, Any]:
    return dict((config.engine_kwargs or {}).get(NAME) or {})
