"""Refuses what a policy cannot do, before any model loads."""

from collections.abc import Mapping
from typing import Any

from rollout.config import PolicyConfig
from rollout.config.keys import flattened
from rollout.engine.exactness import refuse_inexact
from rollout.engine.text import TextCodec
from rollout.errors import RolloutError, list_some, prefixed_errors
from rollout.models.description import chosen_share_of
from rollout.models.registry import build_model, native_obstacle, read_config
from rollout.models.rotary import longest_context
from rollout.models.sharding import TensorRanks
from rollout.policy.images import trainers_processor
from rollout.training.adapter_choice import first_adapter
from rollout.training.building import new_adapter_settings
from rollout.training.filters import require_filter_support
from rollout.training.interface import load_trainer_class
from rollout.training.trainer import NativeTrainer
from rollout.weights.adapter_base import require_same_base
from rollout.weights.files import find_adapter, find_model, weight_files

LOOP_SETTINGS = (
    "advantage",
    "updates_per_step",
    "epochs_per_step",
    "dynamic_sampling",
    "dynamic_sampling_reward",
    "max_sampling_rounds",
    "overlong_buffer",
    "overlong_penalty",
    "mask_truncated",
    "gamma",
    "gae_lambda",
    "critic_warmup_steps",
    "kl_in",
)


def refuse_loop_settings(settings: Mapping[str, Any]) -> None:
    given = dict(flattened(settings))
    for name in LOOP_SETTINGS:
        # This advantage also asks for a critic.
        if f"algorithm.{name}" in given and given[f"algorithm.{name}"] != "gae":
            raise RolloutError(f"Only the loop of `rollout train` reads algorithm.{name}. Leave it out.")


def check_policy(config: PolicyConfig) -> None:
    folder = find_model(config.model.path, weights=False)
    model_config, engine = read_config(folder), config.engine
    build_model(model_config, TensorRanks(config.tensor_parallel), engine.quantization, engine.implementation)
    check_trainer(config, model_config)
    if config.other_models:
        check_other_models(config, config.text_codec(), engine.max_model_len or 0)
    if config.model.load_format != "dummy":
        weight_files(find_model(config.model.path, weights=True))
    check_adapter(config, model_config)


def check_adapter(config: PolicyConfig, model_config: Any) -> None:
    if config.lora.path is None:
        return
    built = build_model(model_config, implementation=config.engine.implementation)
    first_adapter(config.lora, built.parameters.adaptable)
    if config.model.load_format != "dummy":
        require_same_base(find_adapter(config.lora.path), find_model(config.model.path, weights=True))


def check_trainer(config: PolicyConfig, model_config: Any) -> None:
    setting = f"trainer.class_path={config.trainer.class_path}"
    trainer_class, kind = load_trainer_class(config.trainer.class_path), model_config.model_type
    if config.exact:
        refuse_inexact({setting: not trainer_class.supports_exact})
    if config.engine.images or not config.trainer.freeze_vision_tower:
        trainers_processor(config)
    if config.engine.quantization == "int4" and not config.runs_adapter:
        raise RolloutError(
            "engine.quantization=int4 needs LoRA on the built-in trainer, which then computes with the same "
            "4-bit values. Any other trainer's log-probs would be too far from the engine's to train on. "
            "Set lora.rank, or use engine.quantization=fp8."
        )
    if config.lora.path is not None and not issubclass(trainer_class, NativeTrainer):
        raise RolloutError(
            f"{setting} cannot start from the adapter {config.lora.path}. Merge that with `rollout export`, "
            "and give the result as model.path."
        )
    if (
        config.sampling.params().filters
        and config.algorithm.correct_filters
        and not config.algorithm.is_supervised
    ):
        require_filter_support(trainer_class)
    if not config.trainer.routing_replay:
        return
    if config.engine.implementation == "transformers" or native_obstacle(model_config):
        raise RolloutError(
            f"trainer.routing_replay needs the engine's own layers to record the experts, and this "
            f"{kind} model would run on transformers'. Set trainer.routing_replay=false."
        )
    if not chosen_share_of(model_config):
        raise RolloutError(
            f"trainer.routing_replay is for a mixture of experts, and this {kind} model has no experts. "
            "Set trainer.routing_replay=false."
        )
    if not trainer_class.supports_routing_replay:
        raise RolloutError(f"For trainer.routing_replay, {setting} needs supports_routing_replay = True.")


def check_other_models(config: PolicyConfig, text: TextCodec, context_length: int) -> dict[str, TextCodec]:
    """`text` is the policy's. Returns theirs, by section."""
    codecs = {}
    for name, path in config.other_models.items():
        with prefixed_errors(f"{name}.path={path} cannot be used. "):
            folder = find_model(path, weights=False)
            model_config = read_config(folder, as_critic=name == "critic")
            codecs[name] = TextCodec(folder, model_config)
            _require_same_ids(codecs[name], text)
            if (longest := longest_context(model_config)) < context_length:
                raise RolloutError(
                    f"It reads at most {longest} tokens, and a prompt with its "
                    f"reply may have {context_length}. Lower sampling.max_tokens or data.max_prompt_tokens."
                )
            if name == "critic" and config.lora.is_on:
                _check_critics_adapter(config, model_config)
            if name != "teacher" or config.teacher.load_format != "dummy":
                weight_files(find_model(path, weights=True))
    return codecs


def _check_critics_adapter(config: PolicyConfig, model_config: Any) -> None:
    if not config.lora.rank:
        raise RolloutError(
            f"The critic gets a new adapter on it. Set lora.rank, to that of {config.lora.path}."
        )
    first_adapter(new_adapter_settings(config.lora), build_model(model_config).parameters.adaptable)


def _require_same_ids(other: TextCodec, policy: TextCodec) -> None:
    if policy.tokenizer is not None:
        if other.tokenizer is None:
            raise RolloutError("It has no tokenizer to compare with the model's. Add its files.")
        theirs, ours = other.tokenizer.get_vocab(), policy.tokenizer.get_vocab().items()
        if differing := [repr(token) for token, token_id in ours if theirs.get(token) != token_id]:
            raise RolloutError(
                f"It needs the same tokenizer, but has no id, or another, for {list_some(sorted(differing))}."
            )
    if other.vocab_size < policy.vocab_limit:
        raise RolloutError(f"It scores {other.vocab_size} tokens, and the model draws {policy.vocab_limit}.")
