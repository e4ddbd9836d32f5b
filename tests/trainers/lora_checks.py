"""Tests of peft itself. TRL's and ms-swift's suites both import them, as each has another release."""

import copy
import inspect
from contextlib import nullcontext

import pytest
import torch
from peft import LoraConfig, get_peft_model

from rollout import RolloutError
from rollout.weights.tensor_names import checkpoint_name
from tests.models import load_reference
from tests.trainers.common import frozen_weights, has_nested_adapters
from trainer_adapters.shared import peft_internals
from trainer_adapters.shared.lora import choose_unmerged
from trainer_adapters.shared.merging import FrozenBase

__all__ = [
    "test_a_merge_that_fails_midway_leaves_the_base_as_it_was",
    "test_an_adapter_on_tied_weights_is_refused",
    "test_an_adapter_that_has_to_be_merged_says_why",
    "test_merging_gives_what_peft_gives_and_unmerging_is_exact",
    "test_peft_has_what_we_rest_on",
]

EXPERTS = {"target_modules": "all-linear"}
DORA = {"target_modules": ["q_proj"], "use_dora": True}
EMBEDDINGS = {"target_modules": ["embed_tokens", "lm_head"]}
BIASES = {"target_modules": ["q_proj"], "lora_bias": True}


def with_adapters(folder, settings, dtype=torch.float32):
    model = get_peft_model(load_reference(folder, dtype), LoraConfig(r=4, lora_alpha=12, **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(0, 0.1)
    return model


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_peft_has_what_we_rest_on(tiny):
    model = with_adapters(tiny("llama"), {"target_modules": ["q_proj"]})
    name, layer = next(iter(peft_internals.adapter_layers(model).items()))
    assert name.endswith("layers.0.self_attn.q_proj")
    assert list(inspect.signature(layer.unmerge).parameters) == []
    assert peft_internals.is_plain_linear_lora(layer)

    weight, _bias = peft_internals.wrapped_parameters(layer)
    (_, down, one), (_, up, scale) = peft_internals.active_factors(layer)
    assert (one, scale) == (1, 3)
    expected = weight + 3 * up.weight @ down.weight
    layer.merge()
    assert peft_internals.is_merged(layer)
    torch.testing.assert_close(weight, expected)

    names = filter(peft_internals.is_of_base, model.state_dict())
    assert set(map(checkpoint_name, names)) == set(load_reference(tiny("llama")).state_dict())


@pytest.mark.parametrize(
    ("settings", "options", "reason"),
    [
        (DORA, {}, "use_dora"),
        (BIASES, {}, "lora_bias"),
        (EMBEDDINGS, {}, "embed_tokens"),
        ({"target_modules": ["q_proj", "lm_head"]}, {}, "lm_head"),
        ({"target_modules": ["q_proj"], "modules_to_save": ["norm"]}, {}, "modules_to_save"),
        ({"target_modules": ["q_proj"], "bias": "all"}, {}, "bias='all'"),
        ({"target_modules": ["q_proj"]}, {"exact": True}, "Exact mode"),
    ],
)
def test_an_adapter_that_has_to_be_merged_says_why(tiny, settings, options, reason, caplog):
    assert choose_unmerged(with_adapters(tiny("llama"), settings), options, nullcontext, True) is None
    [message] = [each for each in caplog.messages if "Each sync merges the adapter" in each]
    assert reason in message


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [("qwen3_moe", EXPERTS), ("llama", DORA), ("llama", EMBEDDINGS), ("llama", BIASES)],
)
def test_merging_gives_what_peft_gives_and_unmerging_is_exact(tiny, architecture, settings, dtype):
    model = with_adapters(tiny(architecture), settings, dtype)
    assert has_nested_adapters(model) == (settings is EXPERTS)
    assert not all(map(peft_internals.is_plain_linear_lora, peft_internals.adapter_layers(model).values()))
    before, merged_once = frozen_weights(model), copy.deepcopy(model)
    merged_once.merge_adapter()
    FrozenBase(model)
    for _ in range(10):
        model.merge_adapter()
        assert_identical(frozen_weights(model), frozen_weights(merged_once))
        model.unmerge_adapter()
        assert_identical(frozen_weights(model), before)


def test_a_merge_that_fails_midway_leaves_the_base_as_it_was(tiny):
    model = with_adapters(tiny("qwen3_moe"), EXPERTS, torch.bfloat16)
    before, layers = frozen_weights(model), list(peft_internals.adapter_layers(model).values())
    FrozenBase(model)
    layers[-1].lora_A["default"].weight.data.fill_(torch.nan)
    with pytest.raises(ValueError, match="NaNs"):
        model.merge_adapter(safe_merge=True)
    assert_identical(frozen_weights(model), before)
    assert not any(map(peft_internals.is_merged, layers))


@pytest.mark.parametrize("target", ["embed_tokens", "lm_head"])
def test_an_adapter_on_tied_weights_is_refused(tiny, target):
    model = with_adapters(tiny("qwen3"), {"target_modules": [target]})
    with pytest.raises(RolloutError, match=f"{target} has an adapter, and the model ties"):
        FrozenBase(model)
    tokens = torch.arange(8)[None]
    trained = model(tokens).logits
    model.merge_adapter()
    assert (model(tokens).logits - trained).abs().max() > 0.1  # which is why
