"""Settings as a program gives them, and the refusals that name a key and its limit."""

import json
import math
import re
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest

from rollout import RolloutError
from rollout.cli.settings import load_config
from rollout.config import CONFIG_FOLDER, EvalConfig, PolicyConfig, TrainConfig, from_settings


@pytest.mark.parametrize("name", sorted(path.stem for path in (CONFIG_FOLDER / "algorithm").iterdir()))
def test_a_preset_is_the_command_lines(name):
    settings = {"output_dir": "run", "algorithm": name}
    if name == "distillation":
        settings["teacher.path"] = "teacher"
    config = from_settings(TrainConfig, settings)
    assert config.algorithm.name == name
    assert config == load_config("train", TrainConfig, [f"{key}={value}" for key, value in settings.items()])
    assert from_settings(TrainConfig, asdict(config)) == config


def test_keys_are_dotted_or_nested_and_values_become_plain():
    options = {"clip": {"low": np.float32(0.5)}}
    settings = {
        "algorithm.clip_high": 1,
        "algorithm.options.clip.high": 2,
        "algorithm.options": options,
        "algorithm": "dapo",
        "model": {"path": Path("models/a")},
        "seed": np.int64(2**62 + 1),
        "trainer": {"betas": (0.5, np.float32(0.75)), "offload": np.True_},
        "sampling.stop": "\n",
        "teacher.path": "for/a/loss/function",
    }
    config = from_settings(PolicyConfig, settings)
    stored = json.loads(json.dumps(asdict(config)))
    assert stored == asdict(config)
    assert (config.algorithm.clip_high, config.algorithm.dynamic_sampling) == (1, True)
    assert config.algorithm.options == {"clip": {"low": 0.5, "high": 2}}
    assert options == {"clip": {"low": 0.5}}
    assert (config.model.path, config.seed, config.sampling.stop) == ("models/a", 2**62 + 1, ["\n"])
    assert (config.trainer.betas, config.trainer.offload) == ([0.5, 0.75], True)


def test_a_section_keeps_its_commands_other_defaults():
    assert from_settings(TrainConfig, {"sampling.top_k": 5}).sampling.n == 8
    assert from_settings(PolicyConfig, {"sampling.top_k": 5}).sampling.n == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora.rnak": 1}, "Unknown config key 'lora.rnak'. Did you mean lora.rank?"),
        ({"learning_rate": 1}, "Did you mean trainer.learning_rate?"),
        ({"model": "x"}, "Did you mean model.path?"),
        ({"data": {"train": "a.jsonl"}}, "Only `rollout train` reads data.train."),
        ({"reward": "math"}, "Only `rollout train` reads reward."),
        ({"algorithm": "dpo"}, "algorithm must be one of cispo, dapo, "),
        ({"algorithm": None}, "algorithm must be one of cispo, dapo, "),
        ({"lora.rank": 1, "lora": {"rank": 2}}, "lora.rank twice"),
        ({"algorithm.options.a": 1, "algorithm.options.a.b": 2}, "algorithm.options.a.b cannot be set"),
        (["lora.rank=1"], "Settings must map keys to values"),
        ({"lora.rank": True}, "lora.rank must be an integer of at least 0, not True."),
        ({"lora.rank": 1.5}, "lora.rank must be an integer of at least 0, not 1.5."),
        ({"seed": 2**63}, f"seed must be an integer from 0 to {2**63 - 1}, not {2**63}."),
        ({"sleep_level": True}, "sleep_level must be an integer from 1 to 2, not True."),
        ({"algorithm.clip_low": True}, "algorithm.clip_low must be a number from 0 to 1, not True."),
        ({"algorithm.kl_coef": math.inf}, "algorithm.kl_coef must be a number of at least 0, not inf."),
        ({"algorithm.kl_coef": 10**400}, "algorithm.kl_coef must be a number of at least 0, not 1000"),
        ({"trainer.learning_rate": math.nan}, "must be a number of at least 0, or null, not nan."),
        ({"trainer.betas": [0.9, 1]}, "each item is a number from 0 to 0.999999, not [0.9, 1]."),
        ({"exact": "false"}, "exact must be true or false, not 'false'."),
        ({"model.path": 7}, "model.path must be text, not 7."),
        ({"model.dtype": "int8"}, "model.dtype must be one of auto, bfloat16, "),
        ({"engine.page_size": 8}, "engine.page_size must be one of 16, 32, 64, not 8."),
        ({"engine.quantization": "int8"}, "engine.quantization must be one of null, fp8, int4, not 'int8'."),
        ({"algorithm.options": [1]}, "algorithm.options must be a mapping of names to values, not [1]."),
        ({"workers": 3, "tensor_parallel": 2}, "must be a multiple of tensor_parallel=2"),
    ],
)
def test_a_refusal_names_the_key_and_its_limit(settings, message):
    with pytest.raises(RolloutError, match=re.escape(message)):
        from_settings(PolicyConfig, settings)


def test_a_replaced_value_is_checked_too():
    config = TrainConfig()
    with pytest.raises(RolloutError, match=r"^trainer\.memory_gib must be a number of at least 0\.001"):
        replace(config.trainer, memory_gib=0)
    with pytest.raises(RolloutError, match=r"^validation must be ValidationConfig"):
        replace(config, validation=config.checkpoint)


def test_sft_has_a_reward_only_if_one_is_named():
    config = from_settings(TrainConfig, {"algorithm": "sft", "sampling.n": 1})
    assert (config.algorithm.is_supervised, config.reward) == (True, [])
    named = from_settings(TrainConfig, {"algorithm": "sft", "reward": "math", "validation.n": 4})
    assert (named.reward, TrainConfig().reward) == (["math"], ["gsm8k"])
    with pytest.raises(RolloutError, match="algorithm=sft has none"):
        from_settings(EvalConfig, {"algorithm": "sft"})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("teacher.path", "teacher"),
        ("algorithm.kl_coef", 0.1),
        ("algorithm.advantage", "gae"),
        ("algorithm.dynamic_sampling", True),
        ("algorithm.clip_high", 0.3),
        ("partial.extra_prompts", 1),
        ("episodes.tools", ["calculator"]),
        ("trainer.routing_replay", True),
        ("guard.logprob_gap", 0.1),
        ("validation.n", 4),
    ],
)
def test_sft_refuses_what_it_would_ignore(key, value):
    with pytest.raises(RolloutError, match=re.escape(key)):
        from_settings(TrainConfig, {"algorithm": "sft", key: value})
