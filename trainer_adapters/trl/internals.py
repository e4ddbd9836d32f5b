"""The names in TRL that the adapter rests on, and that TRL does not promise to keep."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from transformers import core_model_loading
from trl.generation.vllm_generation import VLLMGeneration
from trl.trainer import grpo_trainer

from rollout import RolloutError
from trainer_adapters.shared.shards import reshard
from trainer_adapters.shared.support import require_names

require_names("transformers", core_model_loading, ["revert_weight_conversion"])
require_names("trl", grpo_trainer, ["VLLMGeneration"])
require_names("trl", grpo_trainer.GRPOTrainer, ["_generate"])
require_names("trl", VLLMGeneration, ["_init_vllm", "_iter_named_params", "sync_weights", "generate"])


class Generation(VLLMGeneration):
    """TRL's vLLM back end, without vLLM. Its constructor keeps each argument as an attribute."""

    def start(self) -> Any:
        """Returns the engine."""
        raise NotImplementedError

    def sleep(self) -> None:
        """Called when a rollout has made its last turn, and maybe more than once."""
        raise NotImplementedError

    def is_under_fsdp1(self) -> bool:
        return bool(self._dist.fsdp_version == 1)

    def zero3_gather(self, parameters: list[torch.nn.Parameter]) -> AbstractContextManager[object]:
        return self._dist.gather_params(parameters)

    @contextmanager
    def trainer_weights(self) -> Iterator[Iterable[tuple[str, torch.Tensor]]]:
        """Gathered from any shards, with any adapter merged into copies, and under the modules' own names.

        For vLLM's sake TRL would convert them to the names in the model's files, which differ for Mixtral.
        """
        reshard(self.model)  # under FSDP2, TRL can read only shards
        with (
            patch.object(core_model_loading, "revert_weight_conversion", lambda _model, tensors: tensors),
            # TRL never calls the head, so torch 2.11 takes its group to be in mid-pass, and keeps it whole.
            patch.object(torch.Tensor, "full_tensor", torch.Tensor.detach, create=True),
        ):
            yield self._iter_named_params()

    def _init_vllm(self) -> None:
        # TRL's tool loop reads `max_model_len` from here.
        self.llm = SimpleNamespace(llm_engine=SimpleNamespace(model_config=self.start()))


_generate = grpo_trainer.GRPOTrainer._generate


@wraps(_generate)
def _generate_then_sleep(trainer: Any, *arguments: Any, **keywords: Any) -> Any:
    """TRL 1.20 does not tell its back end that a rollout has ended."""
    result = _generate(trainer, *arguments, **keywords)
    if isinstance(generation := getattr(trainer, "vllm_generation", None), Generation):
        generation.sleep()
    return result


def _refuse_other_trainers(self: VLLMGeneration) -> None:
    raise RolloutError(
        "use_rollout_engine() serves only GRPOTrainer and its subclasses, and this trainer would start vLLM. "
        "Set use_vllm=False, or leave out the call to use vLLM itself."
    )


def replace_vllm(generation: type[Generation]) -> None:
    grpo_trainer.VLLMGeneration = generation
    grpo_trainer.GRPOTrainer._generate = _generate_then_sleep
    VLLMGeneration._init_vllm = _refuse_other_trainers
