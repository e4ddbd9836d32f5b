"""An unmerged adapter in the engine, against peft."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rollout import Engine, RolloutError, SamplingParams
from rollout.models.registry import build_model, read_config
from rollout.weights.frozen_base import FrozenBase
from rollout.weights.layout import SentChecksums
from tests.adapters import factors_of, save_adapter
from tests.models import drawn, load_reference, logprob_errors, random_prompts

PROMPTS = random_prompts([1, 17, 50])
PARAMS = SamplingParams(n=2, max_tokens=6, ignore_eos=True, seed=0)
SMALL = {"max_model_len": 128, "max_batch_size": 16, "kv_cache_tokens": 2048, "poison_on_wake": True}
FAMILIES = ["llama", "qwen2", "mistral", "gemma3", "gpt_oss", "qwen3_next", "qwen3_5", "qwen3_5_moe"]
thorough = pytest.mark.thorough


def assert_follows(model, base, groups, device):
    """On a GPU, rounding is all that may be left of the adapter's effect."""
    errors, effect = logprob_errors(model, groups), logprob_errors(load_reference(base), groups)
    assert effect.mean() > 0.1
    assert errors.max() < 2e-4 if device == "cpu" else errors.median() < effect.median() / 8


@pytest.mark.parametrize(
    "architecture", ["qwen3", "qwen3_moe", *(pytest.param(name, marks=thorough) for name in FAMILIES)]
)
def test_each_family_matches_peft(tiny, tmp_path, device, architecture):
    model = save_adapter(base := tiny(architecture), tmp_path)
    with Engine(base, adapter=tmp_path, device=device, **SMALL) as engine:
        assert_follows(model, base, engine.generate(PROMPTS, PARAMS), device)
        assert (engine.weight_version, engine.audit()) == (0, [])


@thorough
@pytest.mark.parametrize("kind", ["gpt2", "phi3", "mixtral", "olmo2"])
def test_the_general_path_matches_peft(tmp_path, device, kind):
    sizes = {"hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"vocab_size": 320, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    config = AutoConfig.for_model(kind, **sizes, **ids, num_key_value_heads=2, initializer_range=0.1)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(base := tmp_path / "base")
    model = save_adapter(base, tmp_path / "adapter", fan_in_fan_out=kind == "gpt2")
    with Engine(base, adapter=tmp_path / "adapter", device=device, **SMALL) as engine:
        assert engine.implementation == "transformers"
        assert_follows(model, base, engine.generate(PROMPTS, PARAMS), device)


def test_ranks_and_scales_may_differ_and_a_stack_may_be_partly_adapted(tiny, tmp_path, device):
    patterns = {"rank_pattern": {"v_proj": 20}, "alpha_pattern": {"up_proj": 30}, "use_rslora": True}
    model = save_adapter(tiny(), tmp_path, target_modules=["q_proj", "v_proj", "up_proj"], **patterns)
    with Engine(tiny(), adapter=tmp_path, device=device, speculation=2, **SMALL) as engine:
        engine.sleep(2)
        engine.wake_up()
        engine.update_weights(factors_of(model))
        assert_follows(model, tiny(), engine.generate(PROMPTS, PARAMS), device)


@pytest.mark.parametrize("quantization", [None, "fp8", "int4"])
def test_an_update_brings_only_the_adapter_and_no_sleep_loses_the_base(tiny, tmp_path, device, quantization):
    save_adapter(tiny(), tmp_path / "first")
    second = save_adapter(tiny(), tmp_path / "second", seed=1)
    options = {"device": device, "quantization": quantization, **SMALL}
    with Engine(tiny(), adapter=tmp_path / "second", **options) as engine:
        expected, checksums = drawn(engine.generate(PROMPTS, PARAMS)), engine.weight_checksums()
    with Engine(tiny(), adapter=tmp_path / "first", **options) as engine:
        assert drawn(engine.generate(PROMPTS, PARAMS)) != expected
        engine.sleep(2)
        engine.wake_up()
        with pytest.raises(RolloutError, match="level 2"):
            engine.generate(PROMPTS, PARAMS)
        sent = SentChecksums(engine.layout)
        assert engine.update_weights(sent.passing(factors_of(second).items())) == 1
        engine.sleep(1)
        engine.wake_up()
        assert sent.result().items() < engine.weight_checksums().items() == checksums.items()
        assert drawn(engine.generate(PROMPTS, PARAMS)) == expected


def test_an_update_that_does_not_fit_the_adapter_is_refused(tiny, tmp_path):
    model = save_adapter(tiny(), tmp_path, target_modules=["q_proj", "o_proj"])
    factors, base = factors_of(model), dict(load_reference(tiny()).named_parameters())
    name = next(iter(factors))
    with Engine(tiny(), adapter=tmp_path, device="cpu", **SMALL) as engine:
        expected = drawn(engine.generate(PROMPTS, PARAMS))
        for wrong, message in (
            (base, "The weights lack .*adapter"),  # as a merged model would be
            (dict(list(factors.items())[1:]), "lack .*q_proj"),
            (factors | {name: torch.zeros(8, 64)}, r"needs \(4, 64\)"),
            (factors | {name.replace("q_proj", "k_proj"): factors[name]}, "same factors"),
            (factors | dict(list(base.items())[:3]), "The weights lack"),
        ):
            with pytest.raises(RolloutError, match=message):
                engine.update_weights(wrong)
        engine.reset_prefix_cache()
        assert drawn(engine.generate(PROMPTS, PARAMS)) == expected

        engine.begin_update().write("model.norm.weight", torch.zeros(64))
        with pytest.raises(RolloutError, match="left the base half written"):
            engine.update_weights(factors)
        engine.update_weights(model.named_parameters())
        assert drawn(engine.generate(PROMPTS, PARAMS)) == expected


def test_a_shared_base_is_read_where_it_lies_and_never_written(tiny, tmp_path):
    model, config = save_adapter(tiny(), tmp_path), read_config(tiny())
    base = FrozenBase(build_model(config).parameters, torch.float32, torch.device("cpu"), shared=True)
    base.load(tiny(), config, "safetensors")
    before = base.bytes.clone()
    with Engine(tiny(), adapter=tmp_path, shared_base=base.handle, device="cpu", **SMALL) as engine:
        with pytest.raises(RolloutError, match="shares its base"):
            engine.update_weights(model.named_parameters())
        engine.sleep(2)
        engine.wake_up()
        engine.update_weights(factors_of(model))
        assert_follows(model, tiny(), engine.generate(PROMPTS, PARAMS), "cpu")
        assert (engine.audit(), torch.equal(base.bytes, before)) == ([], True)
        checksums = engine.weight_checksums()
        base.parameters.targets["model.norm.weight"].zero_()
        assert engine.weight_checksums() != checksums
