"""Exact mode refuses by name what it cannot keep exact. tests/gpu/test_exact.py has the equal bits."""

import pytest

from rollout import Engine, RolloutError
from rollout.cli.main import main


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ({}, {"device": "cpu"}, "a CPU"),
        ({}, {"dtype": "float16"}, "dtype=float16"),
        ({}, {"quantization": "fp8"}, "FP8 weights"),
        ({}, {"kv_cache_dtype": "fp8"}, "kv_cache_dtype=fp8"),
        ({}, {"backend": "reference"}, "backend=reference"),
        ({"architecture": "qwen3_moe"}, {}, "the architecture qwen3_moe"),
        ({"architecture": "qwen3_next"}, {}, "the architecture qwen3_next"),
        ({"head_dim": 16}, {}, "a head size of 16"),
    ],
)
def test_the_engine_refuses(tiny, model, options, cause):
    with pytest.raises(RolloutError, match=f"exact=true cannot give equal bits with .*{cause}"):
        Engine(tiny(**model), exact=True, **options)


@pytest.mark.parametrize(
    "setting",
    [
        "lora.rank=4",
        "partial.extra_prompts=2",
        "guard.logprob_gap=0.1",
        "trainer.class_path=tests.policy.plain.PlainTrainer",
    ],
)
def test_a_run_refuses(tiny, tmp_path, capsys, setting):
    settings = [f"model.path={tiny(tokenizer=True)}", f"output_dir={tmp_path}", "exact=true", setting]
    assert main(["train", *settings]) == 2
    assert f"equal bits with {setting.partition('=')[0]}" in capsys.readouterr().err
