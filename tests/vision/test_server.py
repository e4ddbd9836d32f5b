"""Images through the real `openai` and `anthropic` clients."""

import socket

import anthropic
import openai
import pytest
import torch

from tests.agents.servers import serving
from tests.vision.families import TALL, WIDE, chat, data_url

ASKED = chat(WIDE, "Which?")


@pytest.fixture(scope="module")
def server(seeing):
    with serving(seeing(), "sampling.temperature=0", "engine.kv_cache_tokens=2048") as running:
        yield running


def ask(server, url, role="user"):
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Which?"}]
    return server.client.chat.completions.create(
        model="m",
        messages=[{"role": role, "content": content}],
        max_tokens=6,
        logprobs=True,
        extra_body={"return_token_ids": True},
    )


def assert_sees(server, reference, image):
    answer = ask(server, data_url(image))
    [choice], messages = answer.choices, chat(image, "Which?")
    assert answer.prompt_token_ids == reference.prompt_ids(messages)
    found = torch.tensor([each.logprob for each in choice.logprobs.content])
    torch.testing.assert_close(
        found, reference.logprobs(messages, choice.token_ids).detach(), atol=1e-4, rtol=0
    )
    return answer


def test_the_three_apis_give_the_same(server, reference):
    answer = assert_sees(server, reference(), WIDE)
    expected = answer.choices[0].message.content, answer.usage.prompt_tokens
    assert assert_sees(server, reference(), TALL).choices[0].message.content != expected[0]

    content = [{"type": "input_image", "image_url": data_url(WIDE)}, {"type": "input_text", "text": "Which?"}]
    response = server.client.responses.create(
        model="m", input=[{"role": "user", "content": content}], max_output_tokens=6
    )
    assert (response.output_text, response.usage.input_tokens) == expected

    source = {"type": "base64", "media_type": "image/png", "data": data_url(WIDE).partition(",")[2]}
    content = [{"type": "image", "source": source}, {"type": "text", "text": "Which?"}]
    request = {"model": "m", "messages": [{"role": "user", "content": content}]}
    http = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, http_client=http) as client:
        message = client.messages.create(max_tokens=6, **request)
        assert (message.content[0].text, client.messages.count_tokens(**request).input_tokens) == expected


def test_no_url_is_fetched_and_no_file_is_opened(server, reference, tmp_path):
    WIDE.save(tmp_path / "own.png")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/own.png"
        for url in (address, str(tmp_path / "own.png"), (tmp_path / "own.png").as_uri()):
            with pytest.raises(openai.BadRequestError, match="is no data URL"):
                ask(server, url)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    beside_text = {"role": "user", "content": "Which?", "images": [str(tmp_path / "own.png")]}
    answer = server.http.post(
        "/v1/chat/completions", json={"model": "m", "messages": [beside_text], "max_tokens": 1}
    )
    assert answer.json()["usage"]["prompt_tokens"] == len(reference().prompt_ids(chat("Which?")))


def test_bad_images_are_refused(server, tiny):
    with pytest.raises(openai.BadRequestError, match="damaged"):
        ask(server, data_url(WIDE)[:122])
    with pytest.raises(openai.BadRequestError, match="role 'system' cannot have an image"):
        ask(server, data_url(WIDE), "system")
    with pytest.raises(openai.BadRequestError, match="1 image placeholders"):
        server.client.chat.completions.create(model="m", messages=chat("<|image_pad|>?"))
    with (
        serving(tiny(tokenizer=True)) as blind,
        pytest.raises(openai.BadRequestError, match="cannot be given"),
    ):
        ask(blind, data_url(WIDE))


def test_an_update_from_a_folder_brings_its_tower(seeing, reference):
    with serving(seeing(), "sampling.temperature=0") as server:
        assert_sees(server, reference(), WIDE)
        server.http.post("/update_weights", json={"path": str(seeing("qwen3_vl", 1))}).raise_for_status()
        assert_sees(server, reference("qwen3_vl", 1), WIDE)
