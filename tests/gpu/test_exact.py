"""Exact mode: a sample's bits depend on nothing but its own text, and the trainer has the same."""

import pytest

from rollout import Engine, RolloutError, SamplingParams
from rollout.ops import decode_shapes
from rollout.training import networks
from tests.jobs import train
from tests.models import assert_as_accurate_as_transformers, drawn, random_prompts
from tests.training.conftest import ScoredGroup, build  # noqa: F401

pytestmark = pytest.mark.gpu
# Wide enough that cuBLAS would split its sums.
WIDE = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 1024,
}


def one_sample_in_each_setting(model, exact):
    """It runs past the end of the first split of keys."""
    [prompt], others = random_prompts([480], seed=1), random_prompts(range(20, 272, 4))
    params = SamplingParams(n=8, max_tokens=100, ignore_eos=True, seed=0)
    alone = SamplingParams(max_tokens=100, ignore_eos=True, seed=0)
    results = {}
    with Engine(model, exact=exact, max_model_len=640, poison_on_wake=True) as engine:
        results["alone"] = engine.generate([prompt], alone)
        results["from a cached prefix"] = engine.generate([prompt], alone)
        assert engine.counters.cached_tokens > 0
        engine.reset_prefix_cache()
        results["in a batch of 512"] = engine.generate([*others, prompt], params)[-1:]
        request = engine.submit(prompt, params)
        for _ in range(40):
            engine.step()
        engine.sleep(1)
        engine.wake_up()
        while request not in (ended := engine.step()):
            pass
        results["after a sleep"] = [ended[request]]
    small = {"kv_cache_tokens": 800, "max_batch_size": 8, "prefill_chunk_tokens": 50, "page_size": 32}
    with Engine(model, exact=exact, max_model_len=640, **small) as engine:
        preempted = engine.generate([prompt], params)
        assert engine.counters.preemptions > 0
    first = {name: drawn(groups)[0][0] for name, groups in results.items()}
    differing = {name for name, sample in first.items() if sample != first["alone"]}
    if drawn(preempted) != drawn(results["in a batch of 512"]):  # all eight, as the first is never preempted
        differing.add("after a preemption")
    if drawn(results["after a sleep"]) != drawn(results["in a batch of 512"]):
        differing.add("after a sleep")
    return differing


@pytest.mark.parametrize("real", [False, True])
@pytest.mark.parametrize("exact", [True, False])
def test_a_sample_is_the_same_in_any_setting_only_in_exact_mode(tiny, smollm2, monkeypatch, real, exact):
    monkeypatch.setattr(decode_shapes, "REREAD_BYTES_PER_SECOND", 1)  # any shared page is worth grouping
    differing = one_sample_in_each_setting(smollm2 if real else tiny(**WIDE), exact)
    if exact:
        assert differing == set()
    else:
        assert {"in a batch of 512", "after a preemption"} <= differing


@pytest.mark.parametrize(
    ("architecture", "changes", "sharded"),
    [("llama", {}, False), ("qwen2", {}, True), ("qwen3", WIDE, False), ("qwen3", WIDE, True)],
)
def test_the_trainer_has_the_engines_bits(build, tiny, device, monkeypatch, architecture, changes, sharded):  # noqa: F811
    if device == "cpu":
        pytest.skip("exact mode needs a GPU")
    monkeypatch.setattr(networks, "_needs_fsdp", lambda *_: sharded)
    monkeypatch.setattr(decode_shapes, "REREAD_BYTES_PER_SECOND", 1)
    folder = tiny(architecture, **{"max_position_embeddings": 1024} | changes)
    settings = [f"model.path={folder}", "model.dtype=bfloat16", "exact=true", "sampling.temperature=0.7"]
    trainer = build(*settings, "trainer.micro_batch_tokens=null", "trainer.learning_rate=1e-4")
    params = [SamplingParams(n=5, max_tokens=length, temperature=0.7, top_k=50) for length in (1, 70, 150, 9)]

    def scored(groups):
        return [ScoredGroup(each.prompt_ids, each.samples, [0, 1, 0, 0, 1]) for each in groups]

    with Engine(folder, exact=True, max_batch_size=32, max_model_len=1024) as engine:
        groups = engine.generate(random_prompts([1, 600, 450, 131]), params)
        assert_as_accurate_as_transformers(
            folder,
            engine.generate(random_prompts([3, 200]), SamplingParams(n=8, max_tokens=70)),
            engine.dtype,
            "cuda",
        )
        assert trainer.train(scored(groups))["mismatch/logprob_abs_max"] == 0
        engine.update_weights(trainer.named_weights())
        groups = engine.generate(random_prompts([2]), SamplingParams(n=5, max_tokens=2, temperature=0.7))
    groups[0].samples[0].logprobs[0] += 1e-5
    with pytest.raises(RolloutError, match=r"With exact=true.*differ by up to"):
        trainer.train(scored(groups))
    groups[0].samples[0].logprobs[0] -= 1e-5
    assert trainer.train(scored(groups))["mismatch/logprob_abs_max"] == 0


def test_ten_steps_on_smollm2_have_no_gap(smollm2, tmp_path):
    rows = train(tmp_path, f"model.path={smollm2}", "exact=true", "steps=10")
    assert [row["mismatch/logprob_abs_max"] for row in rows[1:]] == [0.0] * 10
    assert rows[-1]["val/reward/mean"] >= rows[0]["val/reward/mean"] + 0.2
