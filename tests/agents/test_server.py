"""The real `openai` client, and plain HTTP, against the real server."""

import asyncio
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import torch

from rollout import SamplingParams
from rollout.cli.main import main
from tests.agents.scripted import GREETING, TWELVE, ids_of
from tests.agents.servers import command, serving, wait_until
from tests.models import EOS, leaked_pages, load_reference, random_prompts, reference_logits

HI = [{"role": "user", "content": "hi"}]
TOOLS = [{"type": "function", "function": {"name": "calculator", "parameters": {"type": "object"}}}]
LONG = {"prompt": [1, 2, 3], "max_tokens": 1000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(scripted):
    limits = ["max_body_mib=0.5", "max_queued_samples=300", "engine.prefill_chunk_tokens=48"]
    with serving(scripted, *limits, "engine.max_batch_size=32") as running:
        yield running


@pytest.fixture(autouse=True)
def nothing_is_left_behind(server):
    yield
    wait_until(lambda: server.service.queued_samples == 0 and not server.engine.has_requests)
    assert leaked_pages(server.engine) == 0


def chat(server, stream, **options):
    options = {"model": "m", "temperature": 0, "messages": HI} | options
    if not stream:
        return server.client.chat.completions.create(**options)
    with server.client.chat.completions.stream(**options, stream_options={"include_usage": True}) as events:
        return events.get_final_completion()


@pytest.mark.parametrize("stream", [False, True])
def test_chat_splits_reasoning_from_content(server, stream, monkeypatch):
    monkeypatch.setattr("rollout.engine.step_loop.PROGRESS_SECONDS", 0)  # so that characters are cut in two
    answer = chat(server, stream, n=2, logprobs=True, top_logprobs=2)
    assert answer.usage.completion_tokens == 2 * (len(ids_of(GREETING)) + 1)
    for choice in answer.choices:
        message, scored = choice.message, choice.logprobs.content
        assert (message.reasoning_content, message.content, choice.finish_reason) == (
            "é?",
            "Hi, 世界. Bye",
            "stop",
        )
        assert len(scored) == len(ids_of(GREETING)) + 1
        assert [each.top_logprobs[0].logprob for each in scored] == pytest.approx(
            [each.logprob for each in scored], abs=1e-5
        )
    assert chat(server, stream, stop=". By").choices[0].message.content == "Hi, 世界"


@pytest.mark.parametrize("stream", [False, True])
def test_tool_calls(server, stream):
    messages = [{"role": "user", "content": [{"type": "text", "text": "sum"}]}]
    [choice] = chat(server, stream, messages=messages, tools=TOOLS).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == (
        "tool_calls",
        "So.",
        "calculator",
    )
    assert json.loads(call.function.arguments) == {"expression": "12*3"}
    messages += [choice.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "36"}]
    later = server.client.chat.completions.create(
        model="m",
        messages=messages,
        tools=TOOLS,
        max_completion_tokens=1,
        extra_body={"return_token_ids": True},
    )
    assert server.engine.codec.tokenizer.decode(later.prompt_token_ids).endswith(
        'So.\n<tool_call>\n{"name": "calculator", "arguments": {"expression": "12*3"}}\n</tool_call>'
        "</s>|<s>tool:36</s>|<s>assistant:"
    )


def test_completions_equal_the_engines_streamed_or_not(server):
    prompts, options = (
        random_prompts([4, 60]),
        {"n": 2, "max_tokens": 40, "seed": 3, "temperature": 2.0, "stop": ["ab"]},
    )
    expected = [
        sample
        for group in server.engine.generate(prompts, SamplingParams(**options))
        for sample in group.samples
    ]
    options |= {"model": "m", "prompt": prompts, "logprobs": 0, "extra_body": {"return_token_ids": True}}
    whole = server.client.completions.create(**options).choices
    parts = [
        each for chunk in server.client.completions.create(**options, stream=True) for each in chunk.choices
    ]
    assert len(parts) > len(whole)
    for index, sample in enumerate(expected):
        for own in ([whole[index]], [each for each in parts if each.index == index]):
            assert "".join(each.text for each in own) == sample.text
            assert [token for each in own for token in each.token_ids] == sample.token_ids
            logprobs = [logprob for each in own for logprob in each.logprobs.token_logprobs]
            assert logprobs == pytest.approx(sample.logprobs, abs=1e-4)
            assert [each.finish_reason for each in own if each.finish_reason] == [sample.finish_reason]
    repeated = server.client.completions.create(**options | {"prompt": [prompts[0]] * 2})
    assert len({each.text for each in repeated.choices}) == 4


@pytest.mark.parametrize("max_tokens", [0, 1, 3])
def test_echo_scores_the_prompt_as_transformers_does_even_when_it_is_cached(server, scripted, max_tokens):
    [prompt] = random_prompts([110])
    options = {"model": "m", "echo": True, "logprobs": 1, "temperature": 0, "max_tokens": max_tokens}
    answer = server.client.completions.create(
        prompt=[prompt, prompt[:1]], extra_body={"return_token_ids": True}, **options
    )
    for choice in answer.choices:
        ids = choice.prompt_token_ids + choice.token_ids
        assert len(choice.token_ids) == max_tokens or choice.token_ids[-1] == EOS
        assert (choice.logprobs.token_logprobs[0], choice.logprobs.top_logprobs[0]) == (None, None)
        exact = reference_logits(load_reference(scripted), ids[:1], [*ids[1:], 0]).log_softmax(-1)[:-1]
        assert choice.logprobs.token_logprobs[1:] == pytest.approx(
            exact[range(len(exact)), ids[1:]].tolist(), abs=1e-3
        )
        tops = [max(each.values()) for each in choice.logprobs.top_logprobs[1:]]
        assert tops == pytest.approx(exact[:, : TWELVE + 1].amax(1).tolist(), abs=1e-3)


BAD = [
    (b"{", 400, "Invalid JSON"),
    (b"[" * 10**5, 400, "JSON"),
    (b'{"prompt": "\\ud800"}', 400, "JSON"),
    (b'{"prompt": "a", "temperature": NaN}', 400, "temperature"),
    (b" " * 10**6, 413, "max_body_mib=0.5"),
    ({}, 400, "prompt"),
    ({"prompt": []}, 400, "empty"),
    ({"prompt": [[1], [999]]}, 400, "from 0 to 319"),
    ({"prompt": [[1], [2]], "stop_token_ids": [999]}, 400, "stop_token_ids"),
    ({"prompt": "a", "max_tokens": "5"}, 400, "max_tokens"),
    ({"prompt": "a", "max_tokens": 1024}, 400, "context length of 1024"),
    ({"prompt": "a", "n": 10**9}, 400, "may have 300 samples"),
    ({"prompt": "a", "n": 0}, 400, "n must be"),
    ({"prompt": "a", "logprobs": 21}, 400, "logprobs"),
    ({"prompt": "a", "presence_penalty": 1}, 400, "presence_penalty"),
    ({"prompt": "a", "guided_regex": "a"}, 400, "guided_regex: This server has no such parameter"),
    ({"prompt": "a", "model": "other"}, 404, "only the model 'm'"),
    ({"messages": HI, "tool_choice": "required"}, 400, "tool_choice"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "content"),
    ({"messages": HI, "chat_template_kwargs": {"chat_template": "a"}}, 400, "may not set chat_template"),
]


def test_bad_requests_get_openais_errors_and_disturb_no_other(server):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(server.http.post, "/v1/completions", json=LONG | {"max_tokens": 300})
        for body, status, message in BAD:
            path = (
                "/v1/chat/completions" if isinstance(body, dict) and "messages" in body else "/v1/completions"
            )
            response = server.http.post(path, content=body if isinstance(body, bytes) else json.dumps(body))
            error = response.json()["error"]
            assert (response.status_code, set(error)) == (status, {"message", "type", "param", "code"})
            assert message in error["message"]
    assert running.result().json()["usage"]["completion_tokens"] == 300
    for path, body in (
        ("/sleep?level=3", None),
        ("/sleep", {"level": 2}),
        ("/wake_up?tags=all", None),
        ("/nothing", None),
    ):
        assert server.http.post(path, json=body).json()["error"]["type"] in (
            "invalid_request_error",
            "not_found_error",
        )
    assert not server.engine.is_sleeping


def test_a_full_queue_refuses_and_hanging_up_frees_it(server):
    with server.http.stream("POST", "/v1/completions", json=LONG | {"n": 300, "stream": True}):
        with pytest.raises(openai.RateLimitError):
            chat(server, False)
        before = server.engine.counters.decode_steps
    wait_until(lambda: not server.engine.has_requests)
    assert server.engine.counters.decode_steps - before < 1000


@pytest.mark.parametrize(("mode", "status"), [("abort", 503), ("wait", 200), ("keep", 200)])
def test_what_a_sleep_does_to_a_running_request(server, mode, status):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(server.http.post, "/v1/completions", json=LONG | {"max_tokens": 500})
        wait_until(lambda: server.engine.has_requests)
        assert server.http.post("/sleep", params={"mode": mode}).is_success
        assert server.http.get("/is_sleeping").json() == {"is_sleeping": True}
        assert server.engine.has_requests == (mode == "keep")
        assert server.http.post("/v1/completions", json=LONG).status_code == 503
        server.http.post("/wake_up")
    assert running.result().status_code == status


def test_level_2_and_an_update_from_a_folder(server, scripted, tiny, tmp_path):
    def text():
        return chat(server, False, max_tokens=30).choices[0].message.content

    def update(folder):
        return server.http.post("/update_weights", json={"path": str(folder)})

    expected = text()
    for wrong in (tmp_path, tiny("llama")):
        assert (update(wrong).status_code, text()) == (400, expected)
    server.http.post("/sleep?level=2")
    server.http.post("/wake_up?tags=weights&tags=kv_cache")
    with pytest.raises(openai.InternalServerError, match="no valid weights"):
        text()
    assert update(tiny()).json() == {"weight_version": 1}
    assert text() != expected

    broken = load_reference(tiny())
    broken.model.norm.weight.data[0] = torch.nan
    server.engine.update_weights(broken.state_dict())  # the route would refuse it
    with pytest.raises(openai.InternalServerError, match="not finite"):
        text()
    update(scripted)
    assert server.http.post("/reset_prefix_cache").is_success
    assert (text(), server.client.models.list().data[0].weight_version) == (expected, 3)


@pytest.mark.thorough
def test_256_clients_with_a_sleep_in_the_middle(server):
    prompts = random_prompts([20] * 256)
    options = {"max_tokens": 48, "temperature": 0, "ignore_eos": True}
    expected = [
        group.samples[0].token_ids for group in server.engine.generate(prompts, SamplingParams(**options))
    ]
    outcomes = Counter()

    async def client(http, index):
        body = options | {"prompt": prompts[index], "stream": index % 2 == 1, "return_token_ids": True}
        while True:
            async with http.stream("POST", "/v1/completions", json=body) as response:
                if index % 8 == 1:
                    return outcomes.update(["hung up"])
                lines = [line.removeprefix("data: ") async for line in response.aiter_lines() if line]
            assert lines.count("[DONE]") == (body["stream"] and response.status_code == 200)
            events = [json.loads(line) for line in lines if line != "[DONE]"]
            endings = [each for each in events if "error" in each or each["choices"][0]["finish_reason"]]
            assert endings == events[-1:]
            if "error" not in endings[0]:
                assert [token for each in events for token in each["choices"][0]["token_ids"]] == expected[
                    index
                ]
                return outcomes.update(["answered"])
            assert endings[0]["error"]["code"] == "engine_unavailable"
            outcomes["turned away"] += 1
            await asyncio.sleep(0.5)

    async def crowd():
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx.AsyncClient(
            base_url=server.url, limits=limits, timeout=120, trust_env=False
        ) as http:
            tasks = [asyncio.create_task(client(http, index)) for index in range(256)]
            while outcomes["answered"] < 10:
                await asyncio.sleep(0.01)
            outcomes["hung up"] += sum(task.cancel() for task in tasks[-64::8])  # while they wait
            await http.post("/sleep")
            await asyncio.sleep(0.6)
            await http.post("/wake_up")
            for result in await asyncio.gather(*tasks, return_exceptions=True):
                if isinstance(result, Exception):
                    raise result

    asyncio.run(crowd())
    assert outcomes["answered"] + outcomes["hung up"] == 256
    assert outcomes["hung up"] > 32
    assert outcomes["turned away"] > 0


def test_without_a_key_it_is_for_this_machine_only(server, capsys):
    for headers in ({"Origin": "null"}, {"Host": "pages.invalid"}):
        assert server.http.post("/sleep", headers=headers).status_code == 403
    assert main(["serve", "host=0.0.0.0"]) == 2
    assert "needs a key" in capsys.readouterr().err


@pytest.mark.thorough
def test_the_command_with_a_key_that_covers_every_route(scripted, monkeypatch):
    monkeypatch.setenv("ROLLOUT_API_KEY", "123")
    with (
        command(f"model.path={scripted}") as url,
        httpx.Client(base_url=url, trust_env=False, timeout=60) as http,
    ):
        assert http.get("/health").is_success
        for path in (
            "sleep",
            "wake_up",
            "reset_prefix_cache",
            "update_weights",
            "v1/completions",
            "v1/chat/completions",
        ):
            assert http.post(path, headers={"Authorization": "Bearer 12"}).status_code == 401
        assert {http.get(path).status_code for path in ("is_sleeping", "v1/models")} == {401}
        assert openai.OpenAI(base_url=f"{url}/v1", api_key="123").models.list().data[0].id == str(scripted)


def test_a_client_cannot_turn_the_generation_prompt_off(server):
    body = {
        "messages": [{"role": "user", "content": "hi"}],
        "chat_template_kwargs": {"add_generation_prompt": False},
    }
    response = server.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 400
    assert "may not set add_generation_prompt" in response.text
