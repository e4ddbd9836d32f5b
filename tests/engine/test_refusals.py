import json
import shutil

import pytest

from rollout import Engine, RolloutError, SamplingParams


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("llama", shard_size="100KB"), tmp_path / "model")


@pytest.fixture(scope="module")
def engine(tiny):
    return Engine(tiny(), device="cpu", max_model_len=64)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "spiral"}, "Unsupported architecture 'spiral'.*transformers lacks it"),
        ({"model_type": "spiral", "auto_map": {"AutoConfig": "code.Config"}}, "own code is never run"),
        ({"model_type": "t5", "architectures": []}, "'t5'.*no causal language model"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "Unsupported architecture"),
        ({"quantization_config": {"quant_method": "awq"}}, "unquantized"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "spiral"),
        ({"intermediate_size": 256}, "has shape"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
    ],
)
def test_a_config_that_cannot_be_run_exactly(folder, changes, message):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(RolloutError, match=message):
        Engine(folder, device="cpu")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "gelu"}, "hidden_act must be one of silu"),
        ({"layer_types": ["sliding_attention", "full_attention"]}, "sliding_attention, which llama lacks"),
        ({"model_type": "granite"}, "native path lacks 'granite'"),
    ],
)
def test_a_config_that_only_the_general_path_can_run(folder, changes, message):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(RolloutError, match=message):
        Engine(folder, device="cpu", implementation="native")
    assert Engine(folder, device="cpu").implementation == "transformers"


@pytest.mark.parametrize("pattern", ["config.json", "*.index.json", "model-00002-*"])
@pytest.mark.parametrize("damage", ["delete", "truncate"])
def test_a_missing_or_damaged_file_is_named(folder, pattern, damage):
    [path] = folder.glob(pattern)
    path.unlink() if damage == "delete" else path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(RolloutError, match=path.name):
        Engine(folder, device="cpu")


def test_a_missing_folder(tmp_path):
    with pytest.raises(RolloutError, match="does not exist"):
        Engine(tmp_path / "absent")


def test_dummy_weights_need_only_a_config(folder):
    for path in folder.glob("model*"):
        path.unlink()
    [group] = Engine(folder, device="cpu", load_format="dummy").generate([[1]], SamplingParams(max_tokens=1))
    assert len(group.samples[0].logprobs) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache_tokens": 100}, "Too little KV memory.*kv_cache_tokens to 512, or lower max_model_len"),
        ({"kv_cache_tokens": 10**15}, "more than this machine"),
        ({"max_model_len": 513}, "max_model_len.*512"),
        ({"page_size": 24}, "16, 32, 64"),
        ({"page_size": 16.0}, "page_size"),
        ({"dtype": "int8"}, "dtype"),
        ({"device": "tpu"}, "device"),
        ({"device": "cuda:99"}, "GPUs"),
        ({"backend": "flashinfer"}, "needs a CUDA device"),
        ({"load_format": "pickle"}, "load_format"),
        ({"implementation": "vllm"}, "implementation must be one of auto, native, transformers"),
        ({"implementation": "transformers", "quantization": "fp8"}, "general path.*no FP8 weights"),
        ({"implementation": "transformers", "exact": True}, "exact=true.*the general path"),
    ],
)
def test_bad_engine_options(tiny, options, message):
    with pytest.raises(RolloutError, match=message):
        Engine(tiny(), **{"device": "cpu"} | options)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([1] * 64, "64 tokens.*context length of 64.*max_model_len"),
        ([], "empty"),
        ([320], "0 to 319"),
        ([-1], "0 to 319"),
        ([2**40], "0 to 319"),
        ([1.5], "integers"),
        (7, "not a int"),
        ("text", "needs a tokenizer"),
    ],
)
def test_a_bad_prompt_is_named_and_nothing_runs(engine, prompt, message):
    with pytest.raises(RolloutError, match=rf"prompts\[1\].*{message}"):
        engine.generate([[1, 2], prompt])
    assert not engine.has_requests
    assert engine.counters.prefilled_tokens == 0


@pytest.mark.parametrize(
    "options",
    [
        {"n": 0},
        {"n": 10**9},
        {"n": 2.0},
        {"max_tokens": 10**9},
        {"temperature": float("nan")},
        {"temperature": -1},
        {"top_p": 0},
        {"top_k": -2},
        {"min_p": 2},
        {"seed": "a"},
        {"stop": [""]},
        {"stop_token_ids": 3},
    ],
)
def test_bad_sampling_params(options):
    with pytest.raises(RolloutError, match=next(iter(options))):
        SamplingParams(**options)


def test_bad_calls(engine):
    calls = {
        "list of prompts": lambda: engine.generate("text"),
        "2 params for 1 prompts": lambda: engine.generate([[1]], [SamplingParams()] * 2),
        "must be a SamplingParams": lambda: engine.generate([[1]], {"n": 2}),
        "stop_token_ids": lambda: engine.submit([1], SamplingParams(stop_token_ids=[320])),
        "sleep level": lambda: engine.sleep(3),
        "weights, kv_cache": lambda: engine.wake_up(["kv"]),
    }
    for message, call in calls.items():
        with pytest.raises(RolloutError, match=message):
            call()
