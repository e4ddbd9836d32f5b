"""The real `openai` and `anthropic` clients against the Responses and Messages routes."""

import json
import re

import anthropic
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from openai.types.responses.response_create_params import ResponseCreateParamsBase
from pydantic import TypeAdapter

from rollout.server.callers import Caller
from tests.agents.scripted import GREETING, ids_of
from tests.agents.servers import serving, wait_until

HI = [{"role": "user", "content": "hi"}]
SUM = [{"role": "user", "content": "sum"}]
SCHEMA = {"type": "object", "properties": {"expression": {"type": "string"}}}
FUNCTION = {"name": "calculator", "description": "Adds.", "parameters": SCHEMA}
RESPONSES_TOOLS = [{"type": "function", **FUNCTION}]
CACHED = {"cache_control": {"type": "ephemeral"}}
MESSAGES_TOOLS = [{"name": "calculator", "description": "Adds.", "input_schema": SCHEMA, **CACHED}]
THINKING = {"type": "adaptive"}
streamed_or_not = pytest.mark.parametrize("stream", [False, pytest.param(True, marks=pytest.mark.thorough)])


@pytest.fixture(scope="module")
def server(scripted):
    settings = ["api_key=none", "sampling.temperature=0", "max_body_mib=0.5", "engine.kv_cache_tokens=4096"]
    with serving(scripted, *settings) as running:
        http = anthropic.DefaultHttpxClient(trust_env=False)
        with anthropic.Anthropic(
            base_url=running.url, api_key="none", max_retries=0, http_client=http
        ) as client:
            running.anthropic = client
            running.http.headers["x-api-key"] = "none"
            yield running


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Those whose answers the client got."""
    answered = []
    monkeypatch.setattr("rollout.engine.step_loop.PROGRESS_SECONDS", 0)
    monkeypatch.setattr(Caller, "answered", lambda _, call, group, replies: answered.append((call, replies)))
    return answered


def last_call(server, calls):
    server.http.get("/health")  # the event loop has then got past the answer
    return calls[-1][0]


def respond(server, stream, **options):
    if not stream:
        return server.client.responses.create(model="m", **options)
    with server.client.responses.stream(model="m", **options) as events:
        text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
        response = events.get_final_response()
    assert text == response.output_text
    return response


def message(server, stream=False, **options):
    options = {"model": "m", "max_tokens": 4096, "messages": HI} | options
    if not stream:
        return server.anthropic.messages.create(**options)
    with server.anthropic.messages.stream(**options) as events:
        return events.get_final_message()


def events_of(server, path, **body):
    text = server.http.post(path, json=body | {"stream": True}).raise_for_status().text
    return [json.loads(data) for data in re.findall("^data: (.*)", text, re.MULTILINE)]


@streamed_or_not
def test_a_response_has_reasoning_text_and_usage(server, stream):
    response = respond(server, stream, input="hi", max_output_tokens=4096, metadata={"run": "1"})
    assert (response.output[0].content[0].text, response.output_text) == ("é?", "Hi, 世界. Bye")
    assert (response.status, response.metadata) == ("completed", {"run": "1"})
    assert response.usage.output_tokens == len(ids_of(GREETING)) + 1
    assert response.usage.output_tokens_details.reasoning_tokens == len(ids_of("<think>é?"))


@streamed_or_not
def test_a_message_shows_thinking_if_asked_and_says_why_it_stopped(server, stream):
    answer = message(server, stream, thinking=THINKING)
    assert (answer.content[0].thinking, answer.content[1].text) == ("é?", "Hi, 世界. Bye")
    assert (answer.stop_reason, answer.usage.output_tokens) == ("end_turn", len(ids_of(GREETING)) + 1)
    assert (
        answer.usage.input_tokens
        == server.anthropic.messages.count_tokens(model="m", messages=HI).input_tokens
    )
    answer = message(server, stream, stop_sequences=["never", ". By"])
    assert (answer.content[0].text, answer.stop_reason, answer.stop_sequence) == (
        "Hi, 世界",
        "stop_sequence",
        ". By",
    )
    answer = message(server, stream, max_tokens=2)
    assert answer.stop_reason == "max_tokens"


def test_a_prefill_is_continued(server):
    begun = {"role": "assistant", "content": GREETING.removesuffix(" Bye")}
    assert message(server, messages=[*HI, begun]).content[0].text == " Bye"


@pytest.mark.thorough
@streamed_or_not
def test_a_tool_loop_is_the_same_call_in_each_api(server, stream, calls):
    def last():
        call = last_call(server, calls)
        return json.loads(re.sub(r"call_[0-9a-f]+", "ID", json.dumps([call.messages, call.tools])))

    options = {"model": "m", "tools": [{"type": "function", "function": FUNCTION}]}
    reply = server.client.chat.completions.create(messages=SUM, **options).choices[0].message
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "36"}
    server.client.chat.completions.create(messages=[*SUM, reply, result], max_tokens=1, **options)
    expected = last()
    assert calls[1][0].messages[1] == calls[0][1][0].as_message()
    assert expected[0][1]["reasoning_content"] == "hm"

    first = respond(server, stream, input=SUM, tools=RESPONSES_TOOLS, include=["reasoning.encrypted_content"])
    thought, said, call = first.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "36"}
    opaque = {"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content}
    for chat in (
        {"input": [*SUM, thought, said, call, result]},
        {"input": [*SUM, opaque, said, call, result]},
        {"input": [result], "previous_response_id": first.id},
    ):
        later = respond(server, False, tools=RESPONSES_TOOLS, max_output_tokens=1, **chat)
        assert (later.status, later.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert last() == expected

    display = {"display": "omitted"} if stream else {}
    first = message(server, stream, messages=SUM, tools=MESSAGES_TOOLS, thinking=THINKING | display)
    assert (first.stop_reason, first.content[0].thinking) == ("tool_use", "" if display else "hm")
    result = {"type": "tool_result", "tool_use_id": first.content[2].id, "content": "36", **CACHED}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    message(server, messages=SUM + turns, tools=MESSAGES_TOOLS, max_tokens=1)
    assert last() == expected


@pytest.mark.thorough
@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_own_tool_runner_gets_through(server, stream, calls):
    @anthropic.beta_tool
    def calculator(expression: str) -> str:
        """Adds."""
        return f"got {expression}"

    options = {"model": "m", "max_tokens": 200, "messages": SUM, "max_iterations": 2, "stream": stream}
    server.anthropic.beta.messages.tool_runner(tools=[calculator], **options).until_done()
    assert last_call(server, calls).messages[-1]["content"] == "got 12*3"


@pytest.mark.thorough
def test_answers_and_events_fit_the_clients_types(server):
    body = {"input": "sum", "tools": RESPONSES_TOOLS}
    events = [
        *map(TypeAdapter(ResponseStreamEvent).validate_python, events_of(server, "/v1/responses", **body))
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[
        -1
    ].response.output
    assert len(Response.model_validate(server.http.post("/v1/responses", json=body).json()).output) == 3
    body = {"messages": SUM, "tools": MESSAGES_TOOLS, "thinking": THINKING}
    adapter = TypeAdapter(anthropic.types.RawMessageStreamEvent)
    events = [*map(adapter.validate_python, events_of(server, "/v1/messages", **body))]
    assert [event.index for event in events if event.type == "content_block_stop"] == [0, 1, 2]
    assert (
        len(
            anthropic.types.Message.model_validate(server.http.post("/v1/messages", json=body).json()).content
        )
        == 3
    )


def test_system_blocks_and_failed_tools_reach_the_model(server, calls):
    system = [
        {"type": "text", "text": text, **CACHED} for text in ("x-anthropic-billing-header: 1", "A", "B")
    ]
    use = {"type": "tool_use", "id": "1", "name": "calculator", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": system[1:2], "is_error": True}
    turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result, system[2]]}]
    message(server, system=system, messages=HI + turns, metadata={"user_id": "u"}, max_tokens=1)
    assert [each["content"] for each in last_call(server, calls).messages] == [
        "A\n\nB",
        "hi",
        "",
        "Error: A",
        "B",
    ]
    chat = [{"role": "developer", "content": "B"}, *HI]
    first = respond(server, False, instructions="A", input=chat, max_output_tokens=1)
    assert last_call(server, calls).messages[0] == {"role": "system", "content": "A\n\nB"}
    respond(server, False, previous_response_id=first.id, input="hi", max_output_tokens=1)
    assert last_call(server, calls).messages[0] == {"role": "system", "content": "B"}


def test_stored_responses_are_bounded_and_private_to_a_key(server, monkeypatch):
    def is_kept(response):
        body = {"input": "hi", "max_output_tokens": 1, "store": False, "previous_response_id": response.id}
        answer = server.http.post("/v1/responses", json=body)
        assert answer.is_success or answer.json()["error"]["code"] == "previous_response_not_found"
        return answer.is_success

    monkeypatch.setattr("rollout.server.stored_responses.MAX_STORED_BYTES", 1000)
    made = [
        respond(server, False, input="a" * 300, max_output_tokens=1, store=store)
        for store in (True, True, None, False)
    ]
    assert [*map(is_kept, made)] == [False, True, True, False]
    monkeypatch.setattr("rollout.server.routes.Routes.identify", lambda *_: Caller())
    assert not is_kept(made[2])


def test_every_parameter_of_the_clients_may_be_null(server):
    for path, parameters, body in (
        ("/v1/responses", ResponseCreateParamsBase, {"input": "hi", "max_output_tokens": 1}),
        (
            "/v1/messages",
            anthropic.types.message_create_params.MessageCreateParamsBase,
            {"messages": HI, "max_tokens": 1},
        ),
    ):
        assert server.http.post(path, json=dict.fromkeys(parameters.__annotations__) | body).is_success


def test_what_cannot_be_done_is_refused_by_name(server):
    for changes, named in (
        ({"input": [{"type": "item_reference", "id": "1"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "content"),
        ({"input": [{"type": "reasoning", "encrypted_content": "gAAA"}]}, "encrypted"),
        ({"input": []}, "1 to 4096 messages"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type"),
        ({"conversation": "c"}, "conversation"),
        ({"background": True}, "background"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"reasoning": {"effort": "high"}}, "reasoning.effort"),
        ({"text": {"verbosity": "low"}}, "text.verbosity"),
        ({"input": "a" * 1024}, "context_length_exceeded"),
    ):
        with pytest.raises(openai.BadRequestError) as refusal:
            respond(server, False, **{"input": "hi"} | changes)
        assert named in refusal.value.response.text
    for changes, status, named in (
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, 400, "image.source"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, 400, "tools.0.type"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, 400, "thinking: "),
        ({"container": "c"}, 400, "container"),
        ({"system": "a" * 1024}, 400, "prompt is too long"),
        ({"system": "a" * 100_000}, 400, "prompt is too long"),
        (
            {"extra_headers": {"Authorization": "Bearer wrong", "x-api-key": "wrong"}},
            401,
            "authentication_error",
        ),
        ({"model": "other"}, 404, "not_found_error"),
    ):
        with pytest.raises(anthropic.APIStatusError, match=named) as refusal:
            message(server, True, **changes)
        assert (refusal.value.status_code, refusal.value.body["type"]) == (status, "error")
    assert (
        server.http.post("/v1/messages", content=b" " * 10**6).json()["error"]["type"] == "request_too_large"
    )


def test_a_stream_that_is_cut_off_is_no_answer(server, monkeypatch, calls):
    def endless(_, call):
        call.sampling["ignore_eos"] = True
        return call

    abandoned = []
    monkeypatch.setattr(Caller, "adapt", endless)
    monkeypatch.setattr(Caller, "abandoned", lambda _, call: abandoned.append(call))
    for start, error in (
        (lambda: server.client.responses.create(model="m", input="hi", stream=True), openai.APIError),
        (
            lambda: server.anthropic.messages.create(model="m", messages=HI, max_tokens=4096, stream=True),
            anthropic.APIError,
        ),
    ):
        start().close()
        wait_until(lambda: server.service.queued_samples == 0 and not server.engine.has_requests)
        with start() as events:
            server.http.post("/sleep")
            server.http.post("/wake_up")
            with pytest.raises(error, match="went to sleep"):
                list(events)
    assert (len(abandoned), calls) == (2, [])
