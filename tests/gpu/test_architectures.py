"""Experts, recurrent layers and FP8 on the GPU's kernels, at the head sizes of the real models."""

import pytest
import torch

from benchmarks import model_survey
from rollout import Engine, SamplingParams
from rollout.ops import decode_shapes
from tests.engine.test_parity import EDGE_LENGTHS
from tests.gpu.test_engine import record_shapes
from tests.jobs import tiny_job, train
from tests.models import (
    assert_as_accurate_as_transformers,
    load_reference,
    random_prompts,
    save_fp8_checkpoint,
)

pytestmark = pytest.mark.gpu
PARAMS = SamplingParams(n=8, max_tokens=12, ignore_eos=True, seed=0)
OPTIONS = {"max_batch_size": 32, "prefill_chunk_tokens": 112, "poison_on_wake": True}
REAL_HYBRID_HEADS = {
    "head_dim": 256,
    "num_attention_heads": 16,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


@pytest.fixture(autouse=True)
def any_shared_page_is_worth_grouping(monkeypatch):
    monkeypatch.setattr(decode_shapes, "REREAD_BYTES_PER_SECOND", 1)


# Rounding can send a token to another expert, here or in transformers, which moves its log-prob by 1 or 2.
# So the largest error is compared where no such choice is made, and the 95th percentile elsewhere.
@pytest.mark.parametrize(
    ("architecture", "changes", "quantile"),
    [
        ("qwen3_next", REAL_HYBRID_HEADS | {"num_experts_per_tok": 8}, 1.0),
        ("qwen3_moe", {"head_dim": 128}, 0.95),
        ("qwen3_5", {}, 1.0),
        ("qwen3_5_moe", {}, 0.95),
        ("qwen3_5_moe", {"num_experts_per_tok": 8}, 1.0),
    ],
)
def test_groups_are_accurate_after_a_poisoned_sleep_and_an_update(tiny, architecture, changes, quantile):
    other, prompts = tiny(architecture, seed=1, **changes), random_prompts(EDGE_LENGTHS)
    with Engine(tiny(architecture, **changes), kv_cache_tokens=8192, **OPTIONS) as engine:
        engine.generate(prompts, PARAMS)
        engine.sleep(2)
        engine.wake_up()
        engine.update_weights(load_reference(other).named_parameters())
        cold, cached_before = engine.generate(prompts[-6:], PARAMS), engine.counters.cached_tokens
        warm = engine.generate(prompts[::-1], PARAMS)
        assert engine.counters.cached_tokens > cached_before
    for groups in (cold, warm):
        assert_as_accurate_as_transformers(other, groups, torch.bfloat16, "cuda", quantile=quantile)


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_moe"])
def test_a_block_scaled_checkpoint_is_accurate(tiny, tmp_path, architecture):
    source = tiny(architecture, hidden_size=192, intermediate_size=320)
    save_fp8_checkpoint(source, tmp_path / "fp8").save_pretrained(tmp_path / "plain")
    with Engine(tmp_path / "fp8", **OPTIONS) as engine:
        groups = engine.generate(random_prompts(EDGE_LENGTHS), PARAMS)
    assert_as_accurate_as_transformers(tmp_path / "plain", groups, torch.bfloat16, "cuda")


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_the_fp8_cache_is_as_accurate_as_transformers_with_its_kv_rounded(
    tiny, monkeypatch, head_dim, grouped
):
    folder = tiny(head_dim=head_dim)
    with Engine(folder, kv_cache_dtype="fp8", group_attention=grouped, **OPTIONS) as engine:
        engine.sleep()
        engine.wake_up()
        shapes = record_shapes(engine, monkeypatch)
        groups = engine.generate(random_prompts([*EDGE_LENGTHS, 450]), PARAMS)
    assert any(shape.grouped for shape in shapes) == grouped
    assert_as_accurate_as_transformers(folder, groups, torch.bfloat16, "cuda", fp8_cache=True)


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [("qwen3_moe", {}), ("qwen3_next", {"num_experts_per_tok": 8}), ("qwen3_5", {})],
)
def test_training_steps(tiny, tmp_path, architecture, changes):
    job = [
        *tiny_job(tiny, tmp_path / "rows.jsonl"),
        f"model.path={tiny(architecture, tokenizer=True, **changes)}",
    ]
    rows = train(tmp_path / "run", *job, "prompts_per_step=4", "steps=2", "trainer.learning_rate=1e-4")
    assert max(row["train/grad_norm"] for row in rows[1:]) > 0
    assert max(row["mismatch/logprob_abs_mean"] for row in rows[1:]) < 0.05


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_wide_heads_are_accurate(tiny, tmp_path, family):
    folder = tiny("gemma3", head_dim=256)
    if family == "gemma4":
        model = model_survey.tiny_model("gemma4_text", head_dim=256, global_head_dim=512)
        model.bfloat16().save_pretrained(folder := tmp_path)
    with Engine(folder, **OPTIONS) as engine:
        groups = engine.generate(random_prompts(EDGE_LENGTHS), PARAMS)
    assert_as_accurate_as_transformers(folder, groups, torch.bfloat16, "cuda")
