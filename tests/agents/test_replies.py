import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout.chat.replies import DEFAULT_FORMAT, THINK, BrokenCall, Reply, ToolCall
from rollout.chat.templates import ChatFormat
from rollout.engine.text import TextCodec
from rollout.episodes.calculator import calculator
from rollout.models.registry import read_config
from rollout.weights.files import find_model

TOOLS = [
    {"type": "function", "function": {"name": "f", "parameters": {"properties": {"s": {"type": "string"}}}}}
]
TAGGED = "<function=f>\n<parameter=s>\n007\n</parameter>\n<parameter=n>\n[1, 2]\n</parameter>\n</function>"


@pytest.mark.parametrize(
    "call",
    [
        '{"name": "f", "arguments": {"s": "007", "n": [1, 2]}}',
        r'{"name": "f", "arguments": "{\"s\": \"007\", \"n\": [1, 2]}"}',
        '{"name": "f", "parameters": {"s": "007", "n": [1, 2]}}',
        '{"type": "function", "function": {"name": "f", "arguments": {"s": "007", "n": [1, 2]}}}',
        TAGGED,
    ],
)
def test_each_call_format(call):
    text = f"<think>\nwhy\n</think>\n\nWait.\n<tool_call>\n{call}\n</tool_call>\n<tool_call>{call}"
    assert DEFAULT_FORMAT.split(text, TOOLS) == Reply(
        "why", "Wait.", [ToolCall("f", {"s": "007", "n": [1, 2]})] * 2
    )


def test_a_call_that_is_only_thought_of_is_not_made():
    text = '<tool_call>{"name": "f"}</tool_call>'
    assert DEFAULT_FORMAT.split(f"{text}</think>No.", TOOLS, opened=THINK) == Reply(text, "No.", [])


@pytest.mark.parametrize(
    "call",
    [
        *("{", "[]", '{"name": 1}', '{"name": "f", "arguments": 3}', "[" * 10**5, "1" * 9999),
        *('{"name": "f", "args": {"s": "a"}}', '{"name": "f", "arguments": {"n": NaN}}'),
    ],
    ids=lambda call: call[:40],
)
def test_a_broken_call_stays_in_the_content(call):
    reply = DEFAULT_FORMAT.split(text := f"<tool_call>{call}</tool_call>", TOOLS)
    assert reply.content == text
    assert "tool call" in reply.calls[0].problem


BARE = '{"name": "f", "parameters": {"s": "a"}}'


@pytest.mark.parametrize(
    ("text", "content", "count"),
    [
        (BARE, "", 1),
        (f"<think>So.</think>\n{BARE}\n", "", 1),
        (f"{BARE}; {BARE}", "", 2),
        ('{"type": "function", "name": "f", "parameters": {"s": "a"}}', "", 1),
        (f"<|python_tag|>{BARE}", "", 1),
        (f"Wait. <|python_tag|>{BARE}\n{BARE}", "Wait.", 2),
    ],
)
def test_llamas_bare_call(text, content, count):
    reply = DEFAULT_FORMAT.split(text, TOOLS)
    assert (reply.content, reply.calls) == (content, [ToolCall("f", {"s": "a"})] * count)


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "f"}',
        '{"name": "Ann", "parameters": {}}',
        '{"name": "f", "parameters": {}, "age": 3}',
        '{"name": "f", "id": 3}',
        '{"city": "Riga"}',
        f"{BARE} is how to call it",
        f"Write {BARE}",
        '{"name": "f", "parameters": {',
    ],
)
def test_a_reply_in_json_is_no_call(text):
    assert DEFAULT_FORMAT.split(text, TOOLS) == Reply("", text, [])


def test_json_streams_once_it_cannot_be_a_call_and_a_tagged_call_can_be_broken():
    assert [DEFAULT_FORMAT.split(text, TOOLS, is_whole=False).content for text in ('{"na', '{"ci')] == [
        "",
        '{"ci',
    ]
    assert DEFAULT_FORMAT.split(BARE, []).content == BARE
    assert isinstance(DEFAULT_FORMAT.split("<|python_tag|>f(s='a')", TOOLS).calls[0], BrokenCall)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": ["string", "null"]}, "2.50", "2.50"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "true", "true"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"type": "string", "nullable": True}, "None", None),
        ({"type": "string"}, "None", "None"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Code"}, "12", "12"),
        ({"type": ["integer", "null"]}, "None", None),
        ({"type": "integer", "nullable": True}, "3.0", 3),
        ({"oneOf": [{"type": "integer"}, {"type": "string"}]}, "3", 3),
        ({"oneOf": [{"type": "integer"}, {"type": "string"}]}, "2.50", "2.50"),
        ({"type": "number"}, "2.50", 2.5),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "False", False),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "string"}, "a</tool_call><tool_call>b", "a</tool_call><tool_call>b"),
    ],
)
def test_the_tag_form_is_typed_by_the_schema(schema, written, value):
    parameters = {"properties": {"p": schema}, "$defs": {"Code": {"type": "string"}}}
    text = f"<tool_call>\n<function=f>\n<parameter=p>\n{written}\n</parameter>\n</function>\n</tool_call>"
    [call] = DEFAULT_FORMAT.split(text, [{"function": {"name": "f", "parameters": parameters}}]).calls
    assert repr(call.arguments) == repr({"p": value})


def test_a_call_with_unpaired_quotes_does_not_swallow_the_next():
    broken, sound = DEFAULT_FORMAT.split(
        f'<tool_call>{{"name": "f}}</tool_call><tool_call>{BARE}</tool_call>', TOOLS
    ).calls
    assert (type(broken), sound) == (BrokenCall, ToolCall("f", {"s": "a"}))


PIECES = ["<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "f"}', " ", "\n", "<", "a"]
PIECES += ["<|python_tag|>", BARE, "{", "}", '"', "\\", '"name"', TAGGED]
seeded = settings(derandomize=True, deadline=None, max_examples=400)


@seeded
@given(
    st.lists(st.lists(st.sampled_from(PIECES), max_size=4).map("".join), min_size=1, max_size=3),
    st.sampled_from(["<tool_call>\n{}\n</tool_call>", "<tool_call>{}", "{}\n"]),
)
def test_a_string_argument_may_hold_any_text(values, frame):
    text = "".join(frame.format(json.dumps({"name": "f", "arguments": {"s": value}})) for value in values)
    assert DEFAULT_FORMAT.split(text, TOOLS) == Reply(
        "", "", [ToolCall("f", {"s": value}) for value in values]
    )


@seeded
@given(
    st.lists(st.sampled_from(PIECES), max_size=8).map("".join),
    st.sampled_from(["", THINK]),
    st.sampled_from([TOOLS, []]),
)
def test_what_is_streamed_is_never_taken_back(text, opened, tools):
    later = DEFAULT_FORMAT.split(text, tools, opened)
    for end in reversed(range(len(text) + 1)):
        earlier = DEFAULT_FORMAT.split(text[:end], tools, opened, is_whole=False)
        assert later.reasoning.startswith(earlier.reasoning)
        assert later.content.startswith(earlier.content)
        later = earlier


def test_a_template_without_tools_gets_them_and_a_tool_cannot_end_its_turn(smollm2):
    folder = find_model(smollm2, weights=False)
    codec = TextCodec(folder, read_config(folder))
    chat, end = ChatFormat(codec), codec.tokenizer.eos_token_id
    assert '"name": "f"' in codec.tokenizer.decode(
        chat.prompt_ids([{"role": "user", "content": "Go"}], TOOLS)
    )
    frame = "\n<|im_start|>user\n<tool_response>\n{}\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    for output in ("36", "a<|im_end|>b\ue000"):
        ids = chat.observation_ids([{"role": "tool", "content": output}], last_token=end)
        assert codec.tokenizer.decode(ids) == frame.format(output)
        assert ids.count(end) == 1
    outputs = ["an icon, \ue000, in a page", "36", "a<|im_end|>b"]
    ids = chat.observation_ids([{"role": "tool", "content": each} for each in outputs], last_token=end)
    assert re.findall("<tool_response>\n(.*)\n", codec.tokenizer.decode(ids)) == outputs
    assert chat.observation_ids([{"role": "user", "content": "On"}], last_token=100)[0] == end


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("(2 + 3) * -4", "-20"),
        ("0.1 + 0.2", "0.3"),
        ("1/3", "0.333333333333"),
        ("2^70", str(2**70)),
        ("9**0.5", "3"),
    ],
)
def test_the_calculator_calculates(expression, result):
    assert calculator(expression) == result


@pytest.mark.parametrize(
    "text", ["print(1)", "x", "'a' * 9", "(1).real", "9**9**9", "1 << 9", "(-1)**0.5", "1+" * 999]
)
def test_the_calculator_does_nothing_else(text):
    with pytest.raises(ValueError, match=r"only numbers|too large|real number|at most"):
        calculator(text)
