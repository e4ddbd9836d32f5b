"""The engine against transformers."""

import pytest
import torch

from rollout import Engine, SamplingParams
from tests.models import (
    ARCHITECTURES,
    assert_as_accurate_as_transformers,
    load_reference,
    logprob_errors,
    random_prompts,
)

# On both sides of the edges of pages (16, 32, 64) and of 48-token prefill chunks.
EDGE_LENGTHS = [1, 2, 15, 16, 17, 18, 32, 33, 48, 49, 50, 64, 65, 66, 130]


def transformers_greedy(model, prompt_ids, count):
    ids = torch.tensor([prompt_ids])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count)
    return output[0, len(prompt_ids) :].tolist()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_greedy_tokens_equal_transformers(tiny, architecture):
    reference = load_reference(tiny(architecture))
    engine = Engine(tiny(architecture), device="cpu", prefill_chunk_tokens=48)
    groups = engine.generate(random_prompts(EDGE_LENGTHS), SamplingParams(temperature=0, max_tokens=20))
    for group in groups:
        assert group.samples[0].token_ids == transformers_greedy(reference, group.prompt_ids, 20)
    assert logprob_errors(reference, groups).max() < 1e-3


@pytest.mark.parametrize(
    "page_size", [16, *(pytest.param(size, marks=pytest.mark.thorough) for size in (32, 64))]
)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_sampled_logprobs_match_cold_and_cached(tiny, architecture, page_size):
    reference = load_reference(tiny(architecture))
    options = {"page_size": page_size, "prefill_chunk_tokens": 48, "kv_cache_tokens": 8192}
    engine = Engine(tiny(architecture), device="cpu", poison_on_wake=True, **options)
    engine.sleep()
    engine.wake_up()  # any read of KV that was never written is now NaN
    for seed in (0, 1):
        params = SamplingParams(n=2, temperature=0.7, top_p=0.9, max_tokens=20, ignore_eos=True, seed=seed)
        groups = engine.generate(random_prompts(EDGE_LENGTHS), params)
        assert {sample.finish_reason for group in groups for sample in group.samples} == {"length"}
        assert logprob_errors(reference, groups, 0.7).max() < 1e-3
    assert engine.counters.cached_tokens > 0


@pytest.mark.thorough
def test_smollm2_matches_transformers(smollm2):
    reference = load_reference(smollm2)
    engine = Engine(smollm2, device="cpu", max_model_len=256)
    prompts = ["The capital of France is", [{"role": "user", "content": "Name three fruits."}]]
    for group in engine.generate(prompts, SamplingParams(temperature=0, max_tokens=24)):
        assert group.samples[0].token_ids == transformers_greedy(reference, group.prompt_ids, 24)
    groups = engine.generate(prompts, SamplingParams(n=3, temperature=0.8, max_tokens=24, seed=0))
    assert logprob_errors(reference, groups, 0.8).max() < 1e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "architecture",
    ["llama3", "qwen2", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5", "mistral", "gemma3", "gpt_oss"],
)
@pytest.mark.thorough
def test_half_precision_is_as_accurate_as_transformers(tiny, device, architecture, dtype):
    engine = Engine(
        tiny(architecture), device=device, dtype=dtype, max_batch_size=32, prefill_chunk_tokens=48
    )
    groups = engine.generate(random_prompts(EDGE_LENGTHS), SamplingParams(n=2, max_tokens=20, seed=0))
    assert_as_accurate_as_transformers(tiny(architecture), groups, dtype, device)


def test_sharded_checkpoint_loads(tiny):
    folder = tiny("llama", shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    groups = Engine(folder, device="cpu").generate(random_prompts([20]), SamplingParams(max_tokens=8))
    assert logprob_errors(load_reference(folder), groups).max() < 1e-3
