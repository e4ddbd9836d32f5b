"""Tokens to text in the server's answers, with tokenizers whose tokens split characters."""

import itertools
import json

import pytest
import torch

from tests.agents.servers import serving
from tests.engine.tokenizer_kinds import KINDS, TEMPLATE
from tests.models import byte_tokenizer, load_reference, save_tiny_model

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module", params=KINDS)
def server(request, tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp(request.param), "llama")
    tokenizer = KINDS[request.param]()
    tokenizer.save_pretrained(folder)
    with serving(folder, "engine.kv_cache_tokens=8192") as running:
        running.tokenizer = tokenizer
        yield running


@pytest.fixture(autouse=True)
def a_part_for_every_token(monkeypatch):
    monkeypatch.setattr("rollout.engine.step_loop.PROGRESS_SECONDS", 0)


def complete(server, **body):
    return server.http.post("/v1/completions", json=body).raise_for_status().json()["choices"]


def streamed(server, path, **body):
    response = server.http.post(path, json=body | {"stream": True}).raise_for_status()
    *events, done = (line.removeprefix("data: ") for line in response.text.split("\n\n") if line)
    assert done == "[DONE]"
    return [json.loads(event)["choices"][0] for event in events]


@pytest.mark.parametrize("stop", [[], [" the", "at", "界a", "\n"]])
@pytest.mark.parametrize("logprobs", [None, 1])
def test_prompt_plus_text_is_the_decoded_whole_streamed_or_not(server, stop, logprobs):
    body = {"prompt": "the cat", "n": 60, "max_tokens": 24, "temperature": 3.0, "seed": 5, "stop": stop}
    body |= {"logprobs": logprobs, "return_token_ids": True, "ignore_eos": True}
    parts = streamed(server, "/v1/completions", **body)
    for choice in complete(server, **body):
        ids = choice["prompt_token_ids"] + choice["token_ids"]
        added = server.tokenizer.decode(ids, skip_special_tokens=True).removeprefix("the cat")
        assert (
            choice["text"]
            == added[: min((added.index(mark) for mark in stop if mark in added), default=None)]
        )
        own = [part for part in parts if part["index"] == choice["index"]]
        assert "".join(part["text"] for part in own) == choice["text"]
        assert [token for part in own for token in part["token_ids"]] == choice["token_ids"]
        if logprobs:
            offsets = [offset for part in own for offset in part["logprobs"]["text_offset"]]
            assert offsets == choice["logprobs"]["text_offset"]
            assert max(offsets) <= len(choice["text"])


@pytest.mark.parametrize("as_ids", [False, True])
@pytest.mark.parametrize("prompt", ["a语 cat", "the 😀é你好 hat", "a\nßß."])
def test_offsets_count_characters(server, prompt, as_ids):
    ids = server.tokenizer.encode(prompt, add_special_tokens=False)
    [choice] = complete(server, prompt=ids if as_ids else prompt, echo=True, logprobs=0, max_tokens=0)
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert (choice["text"], offsets[0]) == (prompt, 0)
    assert any(token.startswith("bytes:\\x") for token in tokens)
    spellings = [
        bytes.fromhex(token[6:].replace("\\x", "")) if token.startswith("bytes:") else token.encode()
        for token in tokens[-len(ids) :]
    ]
    spellings[0] = spellings[0].lstrip()
    assert b"".join(spellings) == prompt.encode()
    starts = itertools.accumulate(map(len, spellings[:-1]), initial=0)
    assert offsets[-len(ids) :] == [len(prompt.encode()[:start].decode(errors="ignore")) for start in starts]


def save_reciting_model(folder, tokenizer, script):
    """After each token of the script, which has no repeats, it writes the next."""
    model = load_reference(save_tiny_model(folder, "llama"))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        model.model.norm.weight.fill_(1)
        for axis, (token, following) in enumerate(itertools.pairwise(script)):
            model.model.embed_tokens.weight[token, axis] = 1
            model.lm_head.weight[following, axis] = 5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_a_chats_bytes_add_up_to_its_content(kind, tmp_path):
    tokenizer = KINDS[kind]()
    script = tokenizer.encode("s语😀 cat</s>", add_special_tokens=False)
    script = script[script.index(tokenizer.convert_tokens_to_ids("s")) :]
    body = {
        "messages": [{"role": "user", "content": "s"}],
        "temperature": 0,
        "logprobs": True,
        "top_logprobs": 3,
    }
    with serving(save_reciting_model(tmp_path, tokenizer, script), "engine.kv_cache_tokens=1024") as server:
        [whole] = server.client.chat.completions.create(model="m", **body).choices
        parts = streamed(server, "/v1/chat/completions", **body)
    assert whole.message.content == "".join(part["delta"]["content"] for part in parts) == "语😀 cat"
    scored = whole.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in scored) == "语😀 cat</s>".encode()
    assert scored[0].token == "\\xe8"
    assert all(other.bytes for entry in scored for other in entry.top_logprobs)
    in_parts = [entry["bytes"] for part in parts[1:] for entry in part["logprobs"]["content"]]
    assert in_parts == [entry.bytes for entry in scored]


@pytest.mark.parametrize("template_thinks", [False, True])
@pytest.mark.parametrize("special", [False, True])
def test_reasoning_and_calls_are_read_whether_or_not_their_tags_are_special(
    special, template_thinks, tmp_path
):
    tokenizer, call = byte_tokenizer(), '{"name":"add","arguments":{"a":1}}'
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"], special_tokens=special)
    tokenizer.add_tokens([call])
    tokenizer.chat_template = TEMPLATE + ("<think>" if template_thinks else "")
    script = tokenizer.encode(
        f"?<think>hm</think>So<tool_call>{call}</tool_call></s>", add_special_tokens=False
    )
    body = {"model": "m", "messages": [{"role": "user", "content": "?"}], "temperature": 0, "tools": TOOLS}
    with serving(save_reciting_model(tmp_path, tokenizer, script), "engine.kv_cache_tokens=1024") as server:
        with server.client.chat.completions.stream(**body) as events:
            answers = [events.get_final_completion(), server.client.chat.completions.create(**body)]
        answers.append(server.client.chat.completions.create(**body, stop="</tool_call>"))
    for answer in answers:
        message = answer.choices[0].message
        assert (message.reasoning_content, message.content) == ("hm", "So")
        assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == [
            ("add", '{"a": 1}')
        ]
