"""The names in TRL that the adapter rests on, and that TRL does not promise to keep."""

from collections.abc import Iterator
from functools import wraps
from types import SimpleNamespace
from typing import Any

import torch
from trl.generation.vllm_generation import VLLMGeneration
from trl.trainer import grpo_trainer

from trainer_adapters.shared.support import require_names

require_names("trl", grpo_trainer, ["VLLMGeneration"])
require_names("trl", grpo_trainer.GRPOTrainer, ["_tool_call_loop"])
require_names("trl", VLLMGeneration, ["_init_vllm", "_iter_named_params", "sync_weights", "generate"])


class Generation(VLLMGeneration):
    """TRL's vLLM back end, without vLLM. Its constructor keeps each argument as an attribute."""

    def start(self) -> Any:
        """Returns the engine."""
        raise NotImplementedError

    def help_others_finish(self) -> None:
        """Called when this process has made its last tool turn, while others may have more."""
        raise NotImplementedError

    def has_sharded_weights(self) -> bool:
        return bool(self._dist.is_fsdp or self._dist.is_zero3)

    def trainer_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Gathered from any shards, with LoRA merged until the last has been read."""
        return self._iter_named_params()

    def _init_vllm(self) -> None:
        # TRL's tool loop reads `max_model_len` from here.
        self.llm = SimpleNamespace(llm_engine=SimpleNamespace(model_config=self.start()))


_tool_call_loop = grpo_trainer.GRPOTrainer._tool_call_loop


@wraps(_tool_call_loop)
def _tool_call_loop_in_step(trainer: Any, *arguments: Any, **keywords: Any) -> Any:
    """TRL lets each process leave the loop as soon as its own samples call no more tools."""
    result = _tool_call_loop(trainer, *arguments, **keywords)
    if isinstance(generation := getattr(trainer, "vllm_generation", None), Generation):
        generation.help_others_finish()
    return result


def replace_vllm(generation: type[Generation]) -> None:
    grpo_trainer.VLLMGeneration = generation
    grpo_trainer.GRPOTrainer._tool_call_loop = _tool_call_loop_in_step
