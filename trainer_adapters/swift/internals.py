"""The names in ms-swift that the adapter rests on, and that ms-swift does not promise to keep."""

from collections.abc import Callable
from typing import Any

import torch
from swift.infer_engine import InferEngine
from swift.rlhf_trainers import rollout_mixin, utils

from trainer_adapters.shared.support import require_names

require_names(
    "ms-swift",
    rollout_mixin,
    ["RolloutTrainerMixin", "is_vllm_available", "check_vllm_version_ge", "aggressive_empty_cache"],
)
require_names("ms-swift", utils, ["aggressive_empty_cache", "get_gather_if_zero3_context"])
require_names(
    "ms-swift",
    rollout_mixin.RolloutTrainerMixin,
    ["_prepare_vllm", "_prepare_vllm_engine", "_move_full_model_to_vllm", "_reset_vllm_cache"],
)
require_names(
    "ms-swift", InferEngine, ["_get_stop_words", "_get_stop_token_ids", "_get_toolcall", "_get_usage_info"]
)


class BaseEngine(InferEngine):
    def stop_texts(self, stop_words: list[Any]) -> list[str]:
        return self._get_stop_words(stop_words)

    def stop_token_ids(self, stop_words: list[Any]) -> list[int]:
        return self._get_stop_token_ids(stop_words)

    def tool_calls(self, text: str, template_inputs: Any) -> Any:
        return self._get_toolcall(text, template_inputs=template_inputs)

    def usage(self, prompt_tokens: int, generated_tokens: int) -> Any:
        return self._get_usage_info(prompt_tokens, generated_tokens)


def uses_fsdp2(trainer: Any) -> bool:
    return bool(trainer._is_fsdp2)


def zero3_gather(trainer: Any) -> Any:
    return utils.get_gather_if_zero3_context(trainer)


def tensor_parallel_group(trainer: Any) -> Any:
    """ms-swift gathers requests over it before each call, and takes each process's share of the results."""
    return trainer.tp_group if trainer.args.vllm_tensor_parallel_size > 1 else None


def replace_vllm(check: Callable[[Any], None], build_engine: Callable[[Any], BaseEngine]) -> None:
    """ms-swift has no registry of engines. Both functions take its trainer."""
    mixin = rollout_mixin.RolloutTrainerMixin
    prepare, send_weights = mixin._prepare_vllm, mixin._move_full_model_to_vllm

    def check_and_prepare(trainer: Any) -> None:
        check(trainer)
        prepare(trainer)

    def send_adapter_or_weights(trainer: Any) -> None:
        """ms-swift's own unmerged sync merges all the same, and sends the base after every level 2 sleep."""
        if lora := trainer.engine.lora:
            lora.send_to(trainer.engine.rollout)
        else:
            send_weights(trainer)

    mixin._prepare_vllm = check_and_prepare
    mixin._move_full_model_to_vllm = send_adapter_or_weights
    mixin._prepare_vllm_engine = lambda trainer: build_engine(trainer)
    rollout_mixin.is_vllm_available = lambda: True
    # If this were false, importance sampling and its metrics would be turned off without a word.
    rollout_mixin.check_vllm_version_ge = lambda _version: True
    if not torch.cuda.is_available():  # it asks the CPU for statistics that only a GPU has
        for module in (rollout_mixin, utils):
            module.aggressive_empty_cache = lambda *_, **__: None
