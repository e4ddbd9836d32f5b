"""4-bit weights: their values, an engine that holds them, and what is refused."""

import pytest
import torch
from safetensors.torch import load_file

from rollout import Engine, Policy, RolloutError, SamplingParams
from rollout.ops.quantization import quantise, round_trip
from tests.engine.buckets import send_through_buckets
from tests.models import load_reference, logprob_errors, random_prompts, rounded_like, save_fp8_checkpoint

PROMPTS = random_prompts([5, 17])
PARAMS = SamplingParams(n=2, max_tokens=4, ignore_eos=True, seed=0)


@pytest.mark.parametrize(("width", "group"), [(576, 64), (96, 32), (40, 8)])
def test_each_value_stays_within_half_a_step_of_its_group(width, group):
    weight = torch.randn(2, 6, width, generator=torch.Generator().manual_seed(0))
    weight *= torch.logspace(-6, 4, 6)[:, None]
    weight[0, 0], weight[0, 1], weight[0, 2] = 0, 3, -weight[0, 2].abs()
    groups = weight.unflatten(-1, (-1, group))
    step = (groups.amax(-1).clamp(min=0) - groups.amin(-1).clamp(max=0)) / 15
    error = (round_trip(weight, "int4") - weight).abs().view_as(groups).amax(-1)
    assert (error <= step * (0.5 + 15 / 256)).all()  # the scale is rounded to bf16
    values, scales, _ = quantise(weight, "int4")
    assert 8 * (values.nbytes + scales.nbytes) == weight.numel() * (4 + 32 / group)


@pytest.mark.parametrize("architecture", ["qwen2", pytest.param("qwen3_next", marks=pytest.mark.thorough)])
def test_an_update_is_quantised_on_its_way_in(tiny, architecture):
    trained = load_reference(tiny(architecture, seed=1))
    engine = Engine(tiny(architecture), device="cpu", quantization="int4", load_format="dummy")
    sent = send_through_buckets(trained, engine, bucket_bytes=50_000)
    assert engine.weight_checksums() == sent

    groups = engine.generate(PROMPTS, PARAMS)
    assert logprob_errors(trained, groups).mean() > 1e-2
    assert logprob_errors(rounded_like(engine, trained), groups).max() < 1e-3


def test_what_cannot_be_held_in_4_bits_is_refused(tiny, tmp_path):
    save_fp8_checkpoint(tiny(), tmp_path / "fp8")
    for folder, options, message in (
        (tmp_path / "fp8", {}, "stored in FP8, and quantization=int4"),
        (tiny("gpt_oss"), {}, "gpt-oss's experts .* int4"),
        (tiny(), {"implementation": "transformers"}, "general path.*int4"),
        (tiny(), {"exact": True}, "exact=true.*int4 weights"),
        (tiny(intermediate_size=100), {}, "down_proj.weight has 100 inputs, and int4 needs a multiple of 8"),
    ):
        with pytest.raises(RolloutError, match=message):
            Engine(folder, device="cpu", quantization="int4", **options)
    engine = Engine(tiny(), device="cpu", quantization="int4")
    with pytest.raises(RolloutError, match="Send unquantized"):
        engine.update_weights(load_file(tmp_path / "fp8/model.safetensors"))
    with pytest.raises(RolloutError, match="int4 needs LoRA"):
        Policy(tiny(), {"engine.quantization": "int4"})
