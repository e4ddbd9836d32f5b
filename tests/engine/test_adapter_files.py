"""Adapters as peft saves them: what runs as a model, and what is refused by name."""

import json
import shutil

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import GenerationConfig

from rollout import Engine, RolloutError, SamplingParams
from tests.adapters import edit_settings, save_adapter
from tests.models import byte_tokenizer, load_reference, logprob_errors, random_prompts, save_with_vision

SMALL = {"device": "cpu", "max_model_len": 32, "max_batch_size": 2, "kv_cache_tokens": 64}
FILE = "adapter_model.safetensors"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
thorough = pytest.mark.thorough


def assert_generates_as(reference, model, **keywords):
    with Engine(model, **SMALL, **keywords) as engine:
        groups = engine.generate(random_prompts([9]), SamplingParams(max_tokens=4, ignore_eos=True))
    assert logprob_errors(reference, groups).max() < 2e-4


@pytest.fixture(scope="module")
def original(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return folder, save_adapter(tiny(tokenizer=True), folder)


@pytest.fixture
def adapter(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "adapter")


def test_its_folder_is_a_model_until_the_base_moves(original, adapter, tiny, tmp_path, caplog):
    assert_generates_as(original[1], adapter)
    edit_settings(adapter, base_model_name_or_path=str(tmp_path / "gone"))
    with pytest.raises(RolloutError, match=r"adapter for .*gone.*lora.path=ADAPTER.*does not exist"):
        Engine(adapter, **SMALL)
    assert_generates_as(original[1], tiny(tokenizer=True), adapter=adapter)
    assert "was made for" in caplog.text
    with pytest.raises(RolloutError, match="only one can be run"):
        Engine(original[0], adapter=adapter, **SMALL)


def test_weights_beside_it_are_its_base_as_in_transformers(adapter, tiny):
    shutil.copytree(tiny(seed=1), adapter, dirs_exist_ok=True)
    assert_generates_as(load_reference(adapter), adapter)


@thorough
def test_its_tokenizer_template_and_generation_config_count(adapter):
    def codec():
        with Engine(adapter, **SMALL) as engine:
            return engine.codec

    assert 7 not in codec().eos_ids
    (adapter / "chat_template.jinja").write_text("A{{ messages[0].content }}")
    assert codec().template_source.startswith("A")
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(adapter)
    GenerationConfig(eos_token_id=[7]).save_pretrained(adapter)
    assert "<new>" in codec().tokenizer.get_vocab()
    assert 7 in codec().eos_ids


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"lora_bias": True}, "lora_bias=True"),
        ({"bias": "lora_only"}, "bias='lora_only'"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"layer_replication": [[0, 1], [0, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"use_tomorrows_variant": True}, "use_tomorrows_variant"),
        *(
            ({"init_lora_weights": name}, f"{name}.*changes the base")
            for name in ("pissa_niter_4", "OLoRA", "loftq", "corda", "lora_ga")
        ),
        ({"task_type": "SEQ_CLS"}, "task_type is 'SEQ_CLS'"),
        ({"r": 8}, "at rank 8"),
        ({"lora_alpha": None}, "lora_alpha must be a number"),
        ({"alpha_pattern": {"(": 2}}, "alpha_pattern must map"),
        ({"base_model_name_or_path": None}, "names no base"),
    ],
)
def test_a_setting_beyond_plain_lora_is_named(adapter, changes, message):
    edit_settings(adapter, **changes)
    with pytest.raises(RolloutError, match=message):
        Engine(adapter, **SMALL)


def test_unsound_files_are_named(adapter, tiny):
    def assert_refused(message):
        with pytest.raises(RolloutError, match=message):
            Engine(adapter, **SMALL)

    with pytest.raises(RolloutError, match="for another model"):
        Engine(tiny(intermediate_size=96), adapter=adapter, **SMALL)
    tensors = {name: tensor.clone() for name, tensor in load_file(adapter / FILE).items()}
    name = f"{QUERY}.lora_B.weight"
    for message, changed in {
        "NaN": tensors | {name: tensors[name] * torch.nan},
        "lacks .*q_proj.lora_B": {key: value for key, value in tensors.items() if key != name},
        "dtype torch.int8": tensors | {name: tensors[name].to(torch.int8)},
        "no factors": {},
    }.items():
        save_file(changed, adapter / FILE)
        assert_refused(message)
    (adapter / FILE).write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    assert_refused("is damaged")
    (adapter / FILE).rename(adapter / "adapter_model.bin")
    assert_refused("is a pickle")


@thorough
def test_what_peft_saves_of_other_kinds_is_named(tiny, tmp_path):
    base = tiny(tie_word_embeddings=False)
    for target in ("embed_tokens", "lm_head"):
        save_adapter(base, tmp_path / target, target_modules=["q_proj", target])
    ia3 = IA3Config(target_modules=["k_proj"], feedforward_modules=[])
    get_peft_model(load_reference(base), ia3).save_pretrained(tmp_path / "IA3")
    for name in ("embed_tokens", "lm_head", "IA3"):
        with pytest.raises(RolloutError, match=f"cannot be used.*{name}"):
            Engine(tmp_path / name, **SMALL)


@thorough
def test_experts_in_earlier_forms_are_named_and_one_matrix_alone_runs(tiny, tmp_path):
    for matrix in ("gate_up_proj", "down_proj"):
        model = save_adapter(tiny("qwen3_moe"), tmp_path, target_parameters=[f"experts.{matrix}"])
        assert_generates_as(model, tmp_path)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / FILE).items()}
    a, b = (next(name for name in tensors if f"experts.lora_{part}" in name) for part in "AB")
    for message, changed in {
        "transposed": tensors | {a: tensors[b].T.contiguous(), b: tensors[a].T.contiguous()},
        "one by one": {
            name.replace("experts.", "experts.0.up_proj."): each for name, each in tensors.items()
        },
    }.items():
        save_file(changed, tmp_path / FILE)
        with pytest.raises(RolloutError, match=message):
            Engine(tmp_path, **SMALL)


@thorough
def test_patterns_match_the_names_of_a_model_with_vision(tiny, tmp_path):
    whole = save_with_vision(tiny("qwen3_5"), "qwen3_5", tmp_path / "base")
    patterns = {r"^model\.language_model\.layers\.0\.mlp\.up_proj": 40, r"^model\.layers\.1\.mlp\.up_proj": 1}
    config = LoraConfig(target_modules=["up_proj"], init_lora_weights=False, alpha_pattern=patterns)
    (model := get_peft_model(whole, config).eval()).save_pretrained(tmp_path / "adapter")
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["alpha_pattern"] == patterns
    assert_generates_as(model, tmp_path / "base", adapter=tmp_path / "adapter")
