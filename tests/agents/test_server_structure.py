"""Structured output through the real `openai` client."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from tests.agents.servers import serving, wait_until
from tests.schemas import Cat, Closed, Dog, Short

pytestmark = pytest.mark.thorough

HI = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "seed": 0, "max_tokens": 400}
PETS = [openai.pydantic_function_tool(each) for each in (Cat, Dog)]


class Calculation(Closed):
    expression: Short


@pytest.fixture(scope="module")
def server(scripted):
    with serving(scripted) as running:
        yield running


def test_content_fits_its_format_streamed_or_not(server):
    completions = server.client.chat.completions
    [choice] = completions.parse(**HI, response_format=Dog).choices
    assert isinstance(choice.message.parsed, Dog) and choice.finish_reason == "stop"
    with completions.stream(**HI, response_format=Dog) as stream:
        assert stream.get_final_completion().choices[0].message.content == choice.message.content
    with pytest.raises(openai.LengthFinishReasonError):
        completions.parse(**HI | {"max_tokens": 4}, response_format=Dog)
    [choice] = completions.create(**HI | {"max_tokens": 40}, response_format={"type": "json_object"}).choices
    assert choice.message.content.lstrip().startswith("{")


def test_a_required_or_named_tool_is_called(server):
    parse = server.client.chat.completions.parse
    required = parse(**HI, n=2, tools=PETS, tool_choice="required", parallel_tool_calls=False)
    named = parse(**HI, n=2, tools=PETS, tool_choice={"type": "function", "function": {"name": "Dog"}})
    for answer, kinds in ((required, (Cat, Dog)), (named, Dog)):
        for choice in answer.choices:
            [call] = choice.message.tool_calls
            assert isinstance(call.function.parsed_arguments, kinds)
            assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)


def test_responses_and_messages_are_constrained_too(server):
    parse, body = server.client.responses.parse, {"model": "m", "input": "hi", "temperature": 0}
    assert isinstance(parse(**body, text_format=Dog).output_parsed, Dog)
    named = parse(**body, tools=PETS, tool_choice={"type": "function", "name": "Dog"})
    assert isinstance(named.output[-1].parsed_arguments, Dog)
    http = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=server.url, api_key="none", http_client=http) as client:
        body = {"model": "m", "messages": HI["messages"], "max_tokens": 400, "extra_body": {"temperature": 0}}
        schema = Dog.model_json_schema()
        answer = client.messages.create(
            **body, output_config={"format": {"type": "json_schema", "schema": schema}}
        )
        assert Dog.model_validate_json(answer.content[0].text)
        tools = [{"name": "Dog", "input_schema": schema, "strict": True}]
        answer = client.messages.create(
            **body, tools=tools, tool_choice={"type": "any", "disable_parallel_tool_use": True}
        )
        assert answer.stop_reason == "tool_use" and Dog.model_validate(answer.content[0].input)


def test_a_reply_that_fits_a_strict_tool_is_left_as_it_is(server):
    body = HI | {"messages": [{"role": "user", "content": "sum"}], "temperature": 0, "return_token_ids": True}
    strict = openai.pydantic_function_tool(Calculation, name="calculator")
    loose = {"type": "function", "function": {"name": "calculator"}}
    held, free = (
        server.http.post("/v1/chat/completions", json=body | {"tools": [tool]}).json()["choices"][0]
        for tool in (strict, loose)
    )
    assert held["token_ids"] == free["token_ids"]
    assert json.loads(held["message"]["tool_calls"][0]["function"]["arguments"]) == {"expression": "12*3"}


def test_a_bad_schema_is_refused_by_name_and_holds_up_no_other_request(server, monkeypatch):
    monkeypatch.setattr("rollout.grammar.check.COMPILE_SECONDS", 1)

    def post(**fields):
        return server.http.post("/v1/chat/completions", json=HI | fields)

    def format_of(schema):
        return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}

    slow = format_of({"patternProperties": {f"^p{number}x": {} for number in range(900)}})
    with ThreadPoolExecutor() as pool:
        refused = pool.submit(post, response_format=slow)
        wait_until(lambda: server.service.queued_samples)
        assert post(max_tokens=2).is_success and not refused.done()
    tool = {"type": "function", "function": {"name": "f", "strict": True, "parameters": {"not": {}}}}
    unknown = {"type": "function", "function": {"name": "Fish"}}
    for response, name, cause in (
        (refused.result(), "response_format", "more than 1 s"),
        (post(tools=[tool]), "tools", "Unimplemented keys"),
        (post(tools=PETS, tool_choice=unknown), "tool_choice", "not among"),
    ):
        error = response.json()["error"]
        assert (response.status_code, error["param"]) == (400, name) and cause in error["message"]
