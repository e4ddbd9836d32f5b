"""Experts and recurrent layers through the engine's whole life, against transformers."""

import random

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from rollout import Engine, RolloutError, SamplingParams
from rollout.ops.reference import ReferenceOps
from rollout.weights.layout import SentChecksums
from tests.engine.test_parity import EDGE_LENGTHS
from tests.models import (
    drawn,
    leaked_pages,
    load_reference,
    logprob_errors,
    random_prompts,
    run_to_end,
    save_with_vision,
)

NEW = ["qwen3_moe", "qwen3_next", "qwen3_5", "qwen3_5_moe"]
PARAMS = SamplingParams(n=8, max_tokens=5, ignore_eos=True, seed=0)


def poisoned(folder, device="cpu", **options):
    engine = Engine(folder, device=device, poison_on_wake=True, **{"kv_cache_tokens": 8192} | options)
    engine.sleep()
    engine.wake_up()
    return engine


@pytest.mark.parametrize("architecture", NEW)
@pytest.mark.thorough
def test_groups_match_after_a_poisoned_sleep_and_an_update(tiny, architecture):
    engine, other = (
        poisoned(tiny(architecture), prefill_chunk_tokens=48),
        load_reference(tiny(architecture, seed=1)),
    )
    prompts = random_prompts([1, 16, 17, 49, 50])
    engine.generate(prompts, PARAMS)
    engine.sleep(2)
    engine.wake_up()
    engine.update_weights(other.named_parameters())
    for cached in (0, 16 + 48 + 48):
        before = engine.counters.cached_tokens
        assert logprob_errors(other, engine.generate(prompts, PARAMS)).max() < 1e-3
        assert engine.counters.cached_tokens - before == cached


@pytest.mark.parametrize("page_size", [16, 32, 64])
@pytest.mark.parametrize("architecture", [*NEW, "gemma3", "gpt_oss"])
@pytest.mark.thorough
def test_both_sleep_levels_change_nothing(tiny, device, architecture, page_size):
    with poisoned(tiny(architecture), device, page_size=page_size, max_batch_size=16) as engine:
        prompts = random_prompts([1, 70])
        expected = drawn(engine.generate(prompts, PARAMS))
        for level in (1, 2):
            engine.sleep(level)
            engine.wake_up()
            if level == 2:
                engine.update_weights(load_file(tiny(architecture) / "model.safetensors"))
            assert drawn(engine.generate(prompts, PARAMS)) == expected
        assert engine.audit() == []
        assert all(each.passed for each in engine.kernel_results())


def test_a_shared_beginning_is_reused_from_the_third_prompt_on(tiny):
    engine, [shared, *ends] = poisoned(tiny("qwen3_5")), random_prompts([40, 30, 30, 30])
    groups = engine.generate([shared + end for end in ends], PARAMS)
    assert engine.counters.cached_tokens == 32
    assert logprob_errors(load_reference(tiny("qwen3_5")), groups).max() < 1e-3


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.thorough
def test_no_state_leaks_when_slots_snapshots_and_pages_run_short(tiny, seed):
    rng, stems = random.Random(seed), random_prompts([130] * 3)
    options = {"max_batch_size": 6, "kv_cache_tokens": 256, "max_model_len": 200}
    engine, ended = poisoned(tiny("qwen3_5"), prefill_chunk_tokens=rng.choice([24, 400]), **options), {}
    for _ in range(30):
        prompt = rng.choice(stems)[: rng.choice(EDGE_LENGTHS)] + [7] * rng.randrange(2)
        request = engine.submit(
            prompt, SamplingParams(n=rng.randint(1, 3), max_tokens=rng.randint(1, 36), seed=0)
        )
        for _ in range(rng.choice([0, 0, 1, 5])):
            ended |= engine.step()
        rng.choice([lambda request=request: engine.abort(request), engine.reset_prefix_cache, *[int] * 10])()
    ended |= run_to_end(engine)
    groups = [group for group in ended.values() if all(each.token_ids for each in group.samples)]
    assert "error" not in {sample.finish_reason for group in ended.values() for sample in group.samples}
    assert logprob_errors(load_reference(tiny("qwen3_5")), groups).max() < 1e-3
    assert (len(ended), leaked_pages(engine)) == (30, 0)


def test_experts_may_come_fused_or_one_by_one(tiny):
    folder = tiny("qwen3_moe", seed=1)
    one_by_one, fused = load_file(folder / "model.safetensors"), load_reference(folder).state_dict()
    engine, name = Engine(tiny("qwen3_moe"), device="cpu"), "model.layers.0.mlp.experts.7.up_proj.weight"
    for weights in (dict(reversed(one_by_one.items())), fused):
        sent = SentChecksums(engine.layout)
        engine.update_weights(sent.passing(weights.items()))
        assert engine.weight_checksums() == sent.result() == Engine(folder, device="cpu").weight_checksums()
    for weights, message in (
        (fused | {name: one_by_one[name]}, "gate_up_proj twice"),
        (
            {key: each for key, each in one_by_one.items() if key != name},
            "lack model.layers.0.mlp.experts.gate_up",
        ),
        (one_by_one | {name.replace(".7.", ".8."): one_by_one[name]}, "unknown tensor"),
    ):
        with pytest.raises(RolloutError, match=message):
            engine.update_weights(weights)
        assert engine.is_ready


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe"])
def test_the_text_model_of_a_checkpoint_with_vision_runs(tiny, tmp_path, kind):
    whole = save_with_vision(tiny(kind), kind, tmp_path)
    groups = Engine(tmp_path, device="cpu").generate(random_prompts([20]), PARAMS)
    with torch.no_grad():
        assert logprob_errors(whole, groups).max() < 1e-3


def test_random_weights_spread_a_groups_tokens_over_the_experts(tmp_path, monkeypatch):
    """The benchmark's floor counts on it."""
    sizes = {"hidden_size": 1024, "num_hidden_layers": 8, "num_attention_heads": 8, "num_key_value_heads": 8}
    config = AutoConfig.for_model("qwen3_moe", vocab_size=1000, moe_intermediate_size=8, **sizes)
    config.save_pretrained(tmp_path)
    chosen = []

    def record(self, hidden, scores, *_, **__):
        chosen.append(scores.topk(8).indices.unique())
        return torch.zeros_like(hidden)

    monkeypatch.setattr(ReferenceOps, "experts", record)
    Engine(tmp_path, device="cpu", load_format="dummy", max_model_len=64).generate(
        random_prompts([40]), PARAMS
    )
    evenly = config.num_experts * (1 - (1 - 8 / config.num_experts) ** PARAMS.n)
    assert len(chosen[-1]) > 0.85 * evenly
