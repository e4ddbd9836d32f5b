"""FP8 weights, from checkpoints and from updates, and the FP8 KV cache."""

import pytest
import torch
from safetensors.torch import load_file

from rollout import Engine, RolloutError, SamplingParams
from rollout.ops import fp8, selection
from tests.engine.buckets import send_through_buckets
from tests.jobs import tiny_job, train
from tests.models import (
    RoundingCache,
    drawn,
    load_reference,
    logprob_errors,
    random_prompts,
    rounded_like,
    save_fp8_checkpoint,
)

PROMPTS = random_prompts([5, 17, 70])
PARAMS = SamplingParams(n=4, max_tokens=6, ignore_eos=True, seed=0)
RAGGED = {"hidden_size": 192, "intermediate_size": 320}  # neither is a whole number of blocks


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_moe"])
def test_a_block_scaled_checkpoint_computes_exactly_its_values(tiny, tmp_path, architecture):
    plain = save_fp8_checkpoint(tiny(architecture, **RAGGED), tmp_path / "fp8")
    engine = Engine(tmp_path / "fp8", device="cpu")
    assert logprob_errors(plain, engine.generate(PROMPTS, PARAMS)).max() < 1e-3

    stored = load_file(tmp_path / "fp8/model.safetensors")
    with pytest.raises(RolloutError, match=r"lack .*scale_inv"):
        engine.update_weights({name: each for name, each in stored.items() if "scale" not in name})
    with pytest.raises(RolloutError, match=r"unknown tensor|unquantized"):
        Engine(tiny(architecture, **RAGGED), device="cpu").update_weights(stored)


def test_quantising_keeps_each_value_within_half_a_step():
    weight = (
        torch.randn(6, 300, generator=torch.Generator().manual_seed(0)) * torch.logspace(-6, 4, 6)[:, None]
    )
    weight[0, :128] = 0
    error = (fp8.dequantise(*fp8.quantise(weight)) - weight).abs()
    assert (error <= weight.abs() / 16 + weight.abs().amax(1, keepdim=True) / 448 / 1000).all()


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe", "qwen3_next"])
def test_an_update_is_quantised_on_its_way_in(tiny, architecture):
    trained = load_reference(tiny(architecture, seed=1, **RAGGED))
    engine = Engine(tiny(architecture, **RAGGED), device="cpu", quantization="fp8")
    sent = send_through_buckets(trained, engine, bucket_bytes=5000)
    assert engine.weight_checksums() == sent

    groups = engine.generate(PROMPTS, PARAMS)
    assert logprob_errors(trained, groups).mean() > 1e-3
    assert logprob_errors(rounded_like(engine, trained), groups).max() < 1e-3


@torch.no_grad()
def test_the_fp8_cache_equals_transformers_with_its_kv_rounded(tiny):
    model, engine = load_reference(tiny()), Engine(tiny(), device="cpu", kv_cache_dtype="fp8")
    errors = []
    for group in engine.generate(PROMPTS, PARAMS):
        for sample in group.samples:
            ids = torch.tensor([group.prompt_ids + sample.token_ids[:-1]])
            logprobs = model(ids, past_key_values=RoundingCache()).logits[0, -6:].log_softmax(-1)
            errors.append(logprobs[range(6), sample.token_ids] - torch.tensor(sample.logprobs))
    # The median, since a value that lies on a tie can be rounded either way.
    assert torch.cat(errors).abs().median() < 1e-5


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5_moe"])
def test_scales_survive_both_sleep_levels(tiny, device, architecture):
    options = {"quantization": "fp8", "kv_cache_dtype": "fp8", "poison_on_wake": True, "max_batch_size": 16}
    with Engine(tiny(architecture), device=device, **options) as engine:
        expected = drawn(engine.generate(PROMPTS, PARAMS))
        for level in (1, 2):
            engine.sleep(level)
            engine.wake_up()
            if level == 2:
                engine.update_weights(load_reference(tiny(architecture)).named_parameters())
            assert drawn(engine.generate(PROMPTS, PARAMS)) == expected
        assert engine.audit() == []
        assert all(each.passed for each in engine.kernel_results())


@pytest.mark.thorough
def test_a_training_step_with_fp8_rollouts_from_a_bf16_trainer(tiny, device, tmp_path):
    job = [*tiny_job(tiny, tmp_path / "rows.jsonl"), f"model.path={tiny('qwen3_moe', tokenizer=True)}"]
    job += [
        "engine.quantization=fp8",
        "engine.kv_cache_dtype=fp8",
        "model.dtype=bfloat16",
        "sync.bucket_mib=0.1",
    ]
    if device == "cuda":  # the fixture's choice does not reach another process
        job += [f"engine.backend={selection.DEFAULT_GPU_BACKEND}"]
    rows = train(tmp_path / "run", *job, f"device={device}", "steps=2")
    assert all(0.01 < row["mismatch/logprob_abs_mean"] < 0.3 for row in rows[1:])
    assert rows[1]["train/grad_norm"] > 0
