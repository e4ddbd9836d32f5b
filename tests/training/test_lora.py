"""The trainer's adapter against peft's, and against the engine that shares its base."""

import pytest
import torch

from rollout import Engine, SamplingParams, TokenSequence
from rollout.models.registry import QUANTIZATIONS
from tests.adapters import factors_of, save_adapter
from tests.models import load_reference, random_prompts
from tests.training.conftest import ScoredGroup, groups_from
from tests.training.test_gradients import (
    SETTINGS,
    plain_gradients,
    set_passes,
    train_and_keep_gradients,
    uneven_groups,
)

thorough = pytest.mark.thorough


@pytest.fixture
def sharded(request, monkeypatch):
    """As with tensor parallel, but on one rank."""
    if request.param:
        monkeypatch.setattr("rollout.training.trainer.load_frozen_base", lambda *_, **__: None)
        monkeypatch.setattr("rollout.training.networks._needs_fsdp", lambda *_: True)
    return request.param


def peft_gradients(model, groups):
    """Under the trainer's names. A parameter that no token reached has a gradient of zero."""
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    gradients = plain_gradients(model, groups)
    return {name.removeprefix("base_model.model."): gradients[name].clone() for name in factors_of(model)}


def engine_beside(trainer, device):
    rank, config = trainer.settled(), trainer.config
    small = {"max_model_len": 128, "max_batch_size": 16, "kv_cache_tokens": 2048}
    # A process cannot open its own CUDA handle.
    base = rank.shared_base() if device == "cpu" else None
    keywords = config.engine_keywords(device=device, adapter=rank.adapter(), shared_base=base, **small)
    engine = Engine(config.model.path, **keywords)
    engine.update_weights(trainer.named_weights())
    return engine


@pytest.mark.parametrize(
    ("architecture", "sharded"),
    [
        ("qwen3_moe", False),
        *(
            pytest.param(name, False, marks=thorough)
            for name in ("llama", "gemma3", "gpt_oss", "qwen3_5_moe")
        ),
        pytest.param("qwen3_next", True, marks=thorough),
    ],
    indirect=["sharded"],
)
def test_gradients_are_pefts(build, tiny, tmp_path, monkeypatch, architecture, sharded):
    model = save_adapter(folder := tiny(architecture), tmp_path)
    set_passes(monkeypatch, recomputed_layers=1)
    trainer = build(f"model.path={folder}", f"lora.path={tmp_path}", *SETTINGS)
    assert trainer.trainer.network.is_sharded == sharded
    groups = uneven_groups(model)
    metrics, found = train_and_keep_gradients(trainer, groups)
    assert metrics["mismatch/logprob_abs_max"] < 1e-4
    torch.testing.assert_close(found, peft_gradients(model, groups), rtol=1e-3, atol=1e-6)
    assert not any(each.grad is not None for each in trainer.trainer.network.parameters())


@thorough
@pytest.mark.parametrize(
    ("architecture", "settings", "sharded"),
    [
        ("qwen2", {}, False),
        (
            "qwen3",
            {"target_modules": ["q_proj", "v_proj", "up_proj"], "rank_pattern": {"v_proj": 7}},
            True,
        ),
    ],
    indirect=["sharded"],
)
def test_fused_gradients_are_pefts(
    build, tiny, tmp_path, device, fused_dtype, monkeypatch, architecture, settings, sharded
):
    model = save_adapter(folder := tiny(architecture), tmp_path, **settings)
    set_passes(monkeypatch, recomputed_layers=1)
    paths = [f"model.path={folder}", f"lora.path={tmp_path}", f"model.dtype={fused_dtype}"]
    trainer = build(*paths, *SETTINGS)
    assert trainer.trainer.network.is_fused
    groups = uneven_groups(model, short=device == "cpu")
    _, found = train_and_keep_gradients(trainer, groups)
    expected = peft_gradients(model, groups)
    if fused_dtype == "float32":
        return torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)
    rounded = peft_gradients(model.to(device, torch.bfloat16), groups)
    for name, exact in expected.items():
        assert (found[name] - exact).norm() <= 1.5 * (rounded[name] - exact).norm(), name


def test_the_reference_is_the_adapter_that_the_run_began_with(build, tiny, tmp_path):
    model = save_adapter(tiny(), tmp_path)
    trainer = build(f"lora.path={tmp_path}", "algorithm.kl_coef=0.1")
    [group, *_] = groups = groups_from(model)
    assert trainer.train(groups)["train/kl"] < 1e-7
    sequence = TokenSequence.from_sample(group.prompt_ids, sample := group.samples[1])
    [reference], [policy] = (trainer.logprobs([sequence], role) for role in ("reference", "policy"))
    assert reference.tolist() == pytest.approx(sample.logprobs, abs=1e-4)
    assert (policy - reference).abs().max() > 1e-2


@thorough
@pytest.mark.parametrize("load_format", ["safetensors", "dummy"])
@pytest.mark.parametrize("sharded", [False, True], indirect=True)
@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_both_sides_compute_with_the_same_base(build, tiny, device, quantization, sharded, load_format):
    folder, dtype = tiny("qwen3_moe", moe_intermediate_size=64), "float32" if device == "cpu" else "bfloat16"
    settings = [
        f"model.path={folder}",
        f"model.load_format={load_format}",
        f"model.dtype={dtype}",
        "lora.rank=4",
    ]
    trainer = build(*settings, f"engine.quantization={quantization or 'null'}", "algorithm=ppo")
    with engine_beside(trainer, device) as engine:
        base = {name: value for name, value in engine.weight_checksums().items() if "adapter" not in name}
        for seed in range(2):
            groups = engine.generate(
                random_prompts([3, 20] * 2), SamplingParams(n=2, max_tokens=8, seed=seed)
            )
            scored = [ScoredGroup(group.prompt_ids, group.samples, [0.0, 1.0]) for group in groups]
            gap = trainer.train(scored)["mismatch/logprob_abs_mean"]
            assert gap < (1e-5 if device == "cpu" else 0.05)
            before = engine.weight_checksums()
            engine.update_weights(trainer.named_weights())
            assert base.items() <= engine.weight_checksums().items() != before.items()


def test_the_critic_reads_the_policys_base(build, tiny):
    models = build("lora.rank=4", "algorithm=ppo").rank.models
    frozen = [each for role in models for each in models[role].network.parameters() if not each.requires_grad]
    assert len({each.untyped_storage().data_ptr() for each in frozen}) == 1
    assert models["policy"].network.base.bytes.nbytes < 1.1 * sum(
        each.nbytes for each in load_reference(tiny()).parameters()
    )
