"""`rollout train --dry-run`: the memory plan, from the config alone."""

from dataclasses import replace
from typing import Any

import torch

from rollout.config import TrainConfig
from rollout.controller.pinned_models import PinnedModels
from rollout.controller.task import max_tokens_of
from rollout.errors import RolloutError
from rollout.models.registry import read_config
from rollout.models.rotary import context_length
from rollout.policy.checks import check_trainer
from rollout.policy.gpu_plan import GIB, Gpu, GpuPlan, PolicyUse, measure_gpu
from rollout.policy.gpu_plan_text import choices_of, shortfall_of, table_of
from rollout.weights.files import find_model

# No data is read, so these stand in where data.max_prompt_tokens and engine.max_model_len are null.
PROMPT_TOKENS, SUPERVISED_TOKENS = 512, 2048


def dry_run(config: TrainConfig) -> None:
    gpu = _gpu_of(config)
    config = PinnedModels().pin(config)
    model = read_config(find_model(config.model.path, weights=False))
    check_trainer(config, model)
    length, origin = _longest_sequence(config, model)
    config = replace(config, engine=replace(config.engine, max_model_len=length))
    generates = not config.algorithm.is_supervised or bool(config.all_rewards)
    plan = GpuPlan(PolicyUse(config, generates, length), gpu)
    print(f"Planned for sequences of up to {length:,} tokens: {origin}.")
    if plan.needs.has_own_trainer:
        print("What your own trainer takes is not known, and is left out.")
    elif plan.needs.is_rough:
        print("For this model and these settings, activations and working memory are rough estimates.")
    if config.has_reward_models:
        print("The reward models take their own turns on the GPU, and are left out.")
    if not plan.fits:
        raise RolloutError(shortfall_of(plan))
    print("", table_of(plan), "", *choices_of(plan), "It fits.", sep="\n")


def _gpu_of(config: TrainConfig) -> Gpu:
    if config.gpu_memory_gib is not None:
        size = int(config.gpu_memory_gib * GIB)
        return Gpu(size, size)
    if not torch.cuda.is_available():
        raise RolloutError("There is no GPU to measure. Say how much each one has, as in gpu_memory_gib=23.")
    return measure_gpu(torch.device("cuda"))


def _longest_sequence(config: TrainConfig, model: Any) -> tuple[int, str]:
    """With its prompt, and how that is known."""
    context = context_length(model, config.engine.max_model_len, "engine.max_model_len")
    if config.engine.max_model_len:
        return context, "engine.max_model_len"
    if config.algorithm.is_supervised:
        return min(context, SUPERVISED_TOKENS), "a guess, which engine.max_model_len replaces"
    sample = max(max_tokens_of(config), config.validation.max_tokens or 0)
    if sample >= context:
        raise RolloutError(
            f"Samples of {sample} tokens leave no room for a prompt in the model's context of {context}. "
            "Lower sampling.max_tokens or validation.max_tokens."
        )
    prompt = min(config.data.max_prompt_tokens or PROMPT_TOKENS, context - sample)
    guess = "" if config.data.max_prompt_tokens else " (a guess, which data.max_prompt_tokens replaces)"
    return prompt + sample, f"a sample of {sample:,} and a prompt of {prompt:,}{guess}"
