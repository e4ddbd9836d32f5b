"""The names in TRL that the adapter rests on, and that TRL does not promise to keep."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from trl.generation.vllm_generation import VLLMGeneration
from trl.trainer import grpo_trainer

from trainer_adapters.shared.support import require_names

require_names("trl", grpo_trainer, ["VLLMGeneration"])
require_names("trl", VLLMGeneration, ["_init_vllm", "_iter_named_params", "sync_weights", "generate"])


class Generation(VLLMGeneration):
    """TRL's vLLM back end, without vLLM. Its constructor keeps each argument as an attribute."""

    def start(self) -> Any:
        """Returns the engine."""
        raise NotImplementedError

    def trainer_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Gathered from any shards, with LoRA merged until the last has been read."""
        return self._iter_named_params()

    def _init_vllm(self) -> None:
        # TRL's tool loop reads `max_model_len` from here.
        self.llm = SimpleNamespace(llm_engine=SimpleNamespace(model_config=self.start()))


def replace_vllm(generation: type[Generation]) -> None:
    grpo_trainer.VLLMGeneration = generation
