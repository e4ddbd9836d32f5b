"""What the server accepts, what it refuses, and that a refusal changes nothing."""

import json
import shutil
import socket
import tracemalloc
from contextlib import contextmanager

import pytest
import torch
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase as CompletionParams
from safetensors.torch import load_file, save_file

from rollout import Engine, RolloutError
from rollout.engine.text import TextCodec
from rollout.models.registry import read_config
from rollout.server.checkpoints import read_checkpoint
from rollout.server.errors import ApiError
from rollout.server.limits import require_few_values
from tests.agents.servers import serving, wait_until
from tests.engine.tokenizer_kinds import byte_level_tokenizer
from tests.models import leaked_pages, save_fp8_checkpoint

HI = [{"role": "user", "content": "hi"}]
CHAT = {"messages": HI, "max_tokens": 4, "seed": 1}
COMPLETION = {"prompt": "hi", "max_tokens": 4, "seed": 1}
TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny("qwen3", tokenizer=True)


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "client_timeout_seconds=2", "engine.kv_cache_tokens=32768") as running:
        yield running


def post(server, body):
    return server.http.post("/v1/chat/completions" if "messages" in body else "/v1/completions", json=body)


def choices(server, body):
    return post(server, body).raise_for_status().json()["choices"]


@pytest.mark.parametrize(("body", "parameters"), [(CHAT, ChatParams), (COMPLETION, CompletionParams)])
def test_every_parameter_of_the_openai_client_may_be_null(server, body, parameters):
    assert choices(server, dict.fromkeys(parameters.__annotations__) | body) == choices(server, body)


def test_parameters_that_change_no_result_are_accepted(server):
    shared = {"user": "u", "logit_bias": {"5": 0}, "min_tokens": 0, "skip_special_tokens": True}
    shared |= {"stream_options": {"include_obfuscation": False}, "n": 2}
    chat = {"store": True, "metadata": {"run": "1"}, "service_tier": "auto", "safety_identifier": "u"}
    chat |= {"prompt_cache_key": "k", "prompt_cache_retention": "24h", "modalities": ["text"], "tools": []}
    chat |= {"parallel_tool_calls": False, "prediction": {"type": "content", "content": "a"}}
    for body, more in ((CHAT, chat), (COMPLETION, {"best_of": 2, "suffix": ""})):
        assert choices(server, body | shared | more) == choices(server, body | {"n": 2})


@pytest.mark.parametrize(
    "changes",
    [
        {"reasoning_effort": "high"},
        {"verbosity": "low"},
        {"modalities": ["audio"]},
        {"web_search_options": {}},
        {"functions": [{"name": "f"}]},
        {"logit_bias": {"5": 1}},
        {"min_tokens": 2},
        {"best_of": 3},
    ],
)
def test_parameters_that_would_change_the_result_are_refused_by_name(server, changes):
    response = post(server, CHAT | changes)
    assert (response.status_code, response.json()["error"]["param"]) == (400, next(iter(changes)))


def past_call(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


COSTLY = {
    "floats": (lambda: {"prompt": [0.5] * 400_000}, "100,000 values"),
    "fewer floats": (lambda: {"prompt": [0.5] * 90_000}, "prompt"),
    "lists": (lambda: {"prompt": [[]] * 400_000}, "100,000 values"),
    "ids": (lambda: {"prompt": [1] * 2_000_002}, "2,000,000 token ids"),
    "nesting": (lambda: CHAT | {"metadata": {"a": json.loads("[" * 250 + "]" * 250)}}, "recursion limit"),
    "messages": (lambda: {"messages": HI * 4097}, "at most 4096"),
    "tools": (lambda: CHAT | {"tools": [TOOL] * 513}, "at most 512"),
    "stops": (lambda: CHAT | {"stop": ["a"] * 257}, "at most 256"),
    "stop ids": (lambda: COMPLETION | {"stop_token_ids": [1] * 500_000}, "at most 256"),
    "entries": (lambda: CHAT | {"logit_bias": dict.fromkeys(range(1025), 1)}, "at most 1024"),
    "arguments": (lambda: {"messages": [past_call(json.dumps([[]] * 60_000))] * 2}, "100,000 values"),
    "echo": (lambda: {"prompt": [1] * 400, "echo": True, "logprobs": 20, "n": 100}, "max_logprobs"),
    "echoes": (lambda: {"prompt": [[1] * 400] * 100, "echo": True, "logprobs": 20}, "max_logprobs"),
    "alternatives": (
        lambda: CHAT | {"logprobs": True, "top_logprobs": 20, "n": 100, "max_tokens": 400},
        "max_logprobs",
    ),
}


@pytest.mark.parametrize("name", COSTLY)
def test_costly_requests_are_refused_before_any_work(server, name):
    build, message = COSTLY[name]
    before, response = server.engine.counters, post(server, build())
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]
    assert (server.engine.counters, server.service.queued_samples) == (before, 0)


def test_values_are_counted_outside_strings_and_without_building_them():
    require_few_values([json.dumps({"prompt": '[1.5, "e"], \\' * 200_000, "stop": "\\"}).encode()])
    body = json.dumps({"stop": "\\", "prompt": [[]] * 1_000_000}).encode()
    tracemalloc.start()
    try:
        with pytest.raises(ApiError):
            require_few_values([body])
        assert tracemalloc.get_traced_memory()[1] < 4 * len(body)
    finally:
        tracemalloc.stop()


def test_limits_on_the_answer_follow_the_settings(folder):
    with serving(
        folder, "max_logprobs=100", "max_queued_samples=20000", "engine.kv_cache_tokens=1024"
    ) as server:
        body = {"messages": HI, "logprobs": True, "top_logprobs": 5, "n": 2, "ignore_eos": True}
        assert post(server, body).json()["usage"]["completion_tokens"] == 20  # the default is what fits
        assert post(server, body | {"max_tokens": 11}).status_code == 400
        assert "would repeat" in post(server, {"prompt": [1] * 400, "echo": True, "n": 10_001}).text


def test_a_text_far_past_the_context_is_refused_before_it_is_all_tokenized(tiny):
    folder = tiny("qwen3", tokenizer=True, max_position_embeddings=40_000)
    codec = TextCodec(folder, read_config(folder), most_tokens=40_000)
    assert len(codec.encode("a" * 41_000)) == 41_001
    with pytest.raises(RolloutError, match="far past the context"):
        codec.encode("a" * 1_000_000)


@contextmanager
def sent(server, body, length):
    """A client that has sent this much, and reads nothing unless the test does."""
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.settimeout(120)
        client.connect(("127.0.0.1", server.http.base_url.port))
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n"
        client.sendall(head.encode() + body)
        yield client


@pytest.mark.parametrize(("length", "status"), [(10**10, b"413"), (100, b"408")])
def test_a_body_that_is_too_long_or_never_comes_is_not_waited_for(server, length, status):
    with sent(server, b"{", length) as client, client.makefile("rb") as response:
        assert response.readline().split()[1] == status


@pytest.mark.parametrize("seconds", [0.2, 3600])
@pytest.mark.thorough
def test_a_client_that_stops_reading_loses_its_places(folder, seconds, caplog):
    """When the time is up or when the engine has finished, whichever is first."""
    body = {"prompt": [1], "n": 64, "max_tokens": 200, "logprobs": 20, "ignore_eos": True, "stream": True}
    content = json.dumps(body).encode()
    with (
        serving(folder, f"client_timeout_seconds={seconds}", "engine.kv_cache_tokens=16384") as server,
        sent(server, content, len(content)),
    ):
        wait_until(lambda: server.engine.counters.decode_steps > 0)
        wait_until(lambda: server.service.queued_samples == 0 and not server.engine.has_requests)
        assert leaked_pages(server.engine) == 0
        if seconds < 1:
            wait_until(lambda: "read nothing for 0.2 s" in caplog.text and not server.service._jobs)
        else:
            assert server.service._jobs  # its answer is still waiting to be read
        assert choices(server, COMPLETION)


def changed_copy(source, folder, config=None, tensors=None):
    shutil.copytree(source, folder)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | (config or {})))
    stored = load_file(source / "model.safetensors")
    stored = {name: tensor * 2 for name, tensor in stored.items()}  # so that a partial write would show
    save_file(stored | (tensors or {}), folder / "model.safetensors")
    return folder


def assert_refused_without_effect(server, path, message):
    def state():
        return server.engine.weight_version, server.engine.weight_checksums(), choices(server, COMPLETION)

    before, response = state(), server.http.post("/update_weights", json={"path": str(path)})
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]
    assert state() == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tensors": {"model.norm.weight": torch.full([64], torch.nan)}}, "NaN or infinite"),
        ({"tensors": {"model.norm.weight": torch.full([64], -torch.inf)}}, "NaN or infinite"),
        ({"tensors": {"model.norm.weight": torch.full([64], 1e300, dtype=torch.float64)}}, "torch.float32"),
        ({"tensors": {"lm_head.weight": torch.zeros(320, 64)}}, "ties them"),
        ({"config": {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}}, "rope_theta"),
        (
            {"config": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}},
            "linear",
        ),
        ({"config": {"rms_norm_eps": 0.01}}, "rms_norm_eps=0.01"),
        ({"config": {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 32}}, "heads=8"),
        ({"config": {"hidden_act": "gelu"}}, "hidden_act"),
        ({"config": {"architectures": 5}}, "Cannot read"),
    ],
)
def test_a_wrong_checkpoint_changes_nothing(server, folder, tmp_path, changes, message):
    assert_refused_without_effect(server, changed_copy(folder, tmp_path / "new", **changes), message)


def test_nor_does_one_with_other_tokens_or_a_broken_index(server, folder, tmp_path):
    new = changed_copy(folder, tmp_path / "new")
    (new / "model.safetensors").unlink()
    (new / "model.safetensors.index.json").write_text('{"weight_map": [1]}')
    assert_refused_without_effect(server, new, "Cannot read")
    byte_level_tokenizer().save_pretrained(new)
    assert_refused_without_effect(server, new, "tokenizer")
    (new / "generation_config.json").write_text('{"eos_token_id": [5]}')
    assert_refused_without_effect(server, new, "eos_token_id")


@pytest.mark.parametrize("path", ["~nobody/x", "~no-such-user/x", "a\0b", "~\0", "x" * 300, "x/" * 3000, ""])
def test_nor_does_a_bad_path(server, path):
    assert_refused_without_effect(server, path, "")


def test_settings_that_affect_no_result_may_differ(folder, tmp_path):
    config = {"use_cache": False, "dtype": "bfloat16", "attention_dropout": 0.1, "pad_token_id": 3, "note": 1}
    new = changed_copy(folder, tmp_path / "new", config)
    with serving(folder, "engine.kv_cache_tokens=1024") as server:
        assert server.http.post("/update_weights", json={"path": str(new)}).json() == {"weight_version": 1}


@pytest.mark.parametrize(
    ("architecture", "setting"), [("qwen3_moe", "norm_topk_prob"), ("qwen3_next", "num_experts_per_tok")]
)
def test_an_architectures_own_settings_are_compared(tiny, architecture, setting, tmp_path):
    source = tiny(architecture)
    new = changed_copy(source, tmp_path / "new", {setting: {"norm_topk_prob": True}.get(setting, 2)})
    with Engine(source, device="cpu", kv_cache_tokens=1024) as engine:
        assert engine.update_weights(read_checkpoint(source, engine)) == 1
        with pytest.raises(RolloutError, match=setting):
            read_checkpoint(new, engine)


def test_an_fp8_engine_takes_plain_and_fp8_checkpoints(folder, tmp_path):
    save_fp8_checkpoint(folder, tmp_path / "fp8")
    with Engine(tmp_path / "fp8", device="cpu", kv_cache_tokens=1024) as engine:
        for version, source in enumerate((folder, tmp_path / "fp8"), 1):
            assert engine.update_weights(read_checkpoint(source, engine)) == version
