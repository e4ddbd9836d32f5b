"""Models that only the engine's general path runs, each chosen for an assumption that it breaks."""

import pytest
import torch
from peft import PeftModel

from rollout import Engine, Policy, RolloutError, SamplingParams
from tests.models import load_reference
from tests.training.conftest import ScoredGroup, groups_from
from tests.training.test_gradients import (
    SETTINGS,
    eager_reference,
    plain_gradients,
    set_passes,
    train_and_keep_gradients,
    uneven_groups,
)

MODELS = {
    # Other names throughout, learnt positions, Conv1D, and three kinds of dropout.
    "gpt2": {"head_dim": 16, "sliding_window": None},
    # A bias in the head.
    "phi": {"resid_pdrop": 0.5, "embd_pdrop": 0.5, "sliding_window": None},
    # Scaled logits.
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.2, "sliding_window": None},
    # Caps on scores and logits, and a window in every other layer.
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0},
    # A window that only its mask has, and a router that adds noise in training.
    "phimoe": {"num_local_experts": 4, "input_jitter_noise": 0.5, "lm_head_bias": True},
    # A router's bias in a buffer, and keys that are longer than the values.
    "deepseek_v3": {
        "sliding_window": None,
        "num_key_value_heads": 4,
        "head_dim": 8,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "n_group": 2,
        "topk_group": 1,
        "moe_intermediate_size": 32,
    },
}
MLP = ("gate_proj", "up_proj", "down_proj")


@pytest.fixture
def general(tiny):
    return lambda model_type: tiny("mistral", model_type=model_type, **MODELS[model_type])


@pytest.mark.parametrize("model_type", MODELS)
def test_logprobs_and_gradients_are_those_of_transformers(build, general, monkeypatch, model_type):
    folder = general(model_type)
    set_passes(monkeypatch, recomputed_layers=2)
    groups = uneven_groups(eager_reference(folder))
    metrics, found = train_and_keep_gradients(build(f"model.path={folder}", *SETTINGS), groups)
    assert metrics["mismatch/logprob_abs_max"] < 1e-4
    torch.testing.assert_close(found, plain_gradients(eager_reference(folder), groups), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("model_type", ["gpt2", "gemma2", "deepseek_v3"])
def test_bfloat16_stays_close(build, general, model_type):
    folder = general(model_type)
    trainer = build(f"model.path={folder}", "model.dtype=bfloat16")
    assert trainer.train(groups_from(eager_reference(folder)))["mismatch/logprob_abs_mean"] < 0.05


def test_a_buffer_is_read_from_the_checkpoint(build, general, tmp_path):
    model = load_reference(general("deepseek_v3"))
    model.model.layers[1].mlp.gate.e_score_correction_bias.copy_(torch.linspace(-1, 1, 8))
    model.save_pretrained(tmp_path)
    assert build(f"model.path={tmp_path}").train(groups_from(model))["mismatch/logprob_abs_max"] < 1e-4


def test_random_weights_have_the_buffers_of_the_engines(build, general):
    folder = general("deepseek_v3")
    trainer = build(f"model.path={folder}", "model.load_format=dummy")
    engine = Engine(folder, device="cpu", load_format="dummy")
    engine.update_weights(trainer.named_weights())
    [group] = engine.generate([[1, 2, 3]], SamplingParams(n=2, max_tokens=6, seed=0))
    metrics = trainer.train([ScoredGroup(group.prompt_ids, group.samples, [0.0, 1.0])])
    assert metrics["mismatch/logprob_abs_max"] < 1e-4


@pytest.mark.parametrize(
    ("model_type", "adapted"),
    [
        ("gpt2", {"c_attn", "c_proj", "c_fc"}),
        (
            "deepseek_v3",
            {"q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj", *MLP, "experts"},
        ),
    ],
)
@pytest.mark.thorough
def test_ppo_with_lora_syncs_saves_and_resumes(build, general, tmp_path, model_type, adapted):
    folder = general(model_type)
    settings = [f"model.path={folder}", "lora.rank=4", "algorithm=ppo", "algorithm.kl_coef=0.1"]
    first, second, base = build(*settings), build(*settings), load_reference(folder)
    first.train(groups_from(base))
    first.save(tmp_path)
    second.load(tmp_path)
    engine = Engine(folder, device="cpu", adapter=second.rank.adapter())
    engine.update_weights(second.named_weights())
    assert engine.weight_checksums() == Engine(tmp_path, device="cpu").weight_checksums()
    merged = PeftModel.from_pretrained(load_reference(folder), tmp_path).merge_and_unload().state_dict()
    moved = {
        name.split(".")[-2] for name, value in base.state_dict().items() if not value.equal(merged[name])
    }
    assert moved == adapted
    groups = groups_from(load_reference(tmp_path), seed=1)
    expected = first.train(groups)
    assert second.train(groups) == pytest.approx(expected, rel=1e-5, abs=1e-7)
    assert expected["mismatch/logprob_abs_max"] < 1e-4


def test_lora_names_the_targets_that_a_model_has(build, general):
    with pytest.raises(RolloutError, match=r"lora.targets names \['q_proj'\].*c_attn"):
        build(f"model.path={general('gpt2')}", "lora.rank=4", "lora.targets=[q_proj]")


def test_routing_replay_is_refused_on_the_general_path(tiny, general):
    for folder, implementation in ((general("phimoe"), "auto"), (tiny("qwen3_moe"), "transformers")):
        with pytest.raises(RolloutError, match="routing_replay needs the engine's own layers"):
            Policy(folder, {"trainer.routing_replay": True, "engine.implementation": implementation})
