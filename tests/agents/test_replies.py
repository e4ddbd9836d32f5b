import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollout.chat.replies import Reply, ToolCall, split_reply
from rollout.chat.templates import ChatFormat
from rollout.engine.text import TextCodec
from rollout.models.registry import read_config
from rollout.tasks.episodes.calculator import calculator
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
        TAGGED,
    ],
)
def test_each_call_format(call):
    text = f"<think>\nwhy\n</think>\n\nWait.\n<tool_call>\n{call}\n</tool_call>\n<tool_call>{call}"
    assert split_reply(text, TOOLS) == Reply("why", "Wait.", [ToolCall("f", {"s": "007", "n": [1, 2]})] * 2)


def test_a_call_that_is_only_thought_of_is_not_made():
    text = '<tool_call>{"name": "f"}</tool_call>'
    assert split_reply(f"{text}</think>No.", TOOLS, is_thinking=True) == Reply(text, "No.", [])


@pytest.mark.parametrize(
    "call", ["{", "[]", '{"name": 1}', '{"name": "f", "arguments": 3}', "[" * 10**5, "1" * 9999]
)
def test_a_broken_call_stays_in_the_content(call):
    reply = split_reply(text := f"<tool_call>{call}</tool_call>", TOOLS)
    assert reply.content == text
    assert "tool call" in reply.calls[0].problem


PIECES = ["<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "f"}', " ", "\n", "<", "a"]


@given(
    st.lists(st.sampled_from(PIECES), max_size=8).map("".join), st.booleans(), st.sampled_from([TOOLS, []])
)
def test_what_is_streamed_is_never_taken_back(text, is_thinking, tools):
    later = split_reply(text, tools, is_thinking)
    for end in reversed(range(len(text) + 1)):
        earlier = split_reply(text[:end], tools, is_thinking, is_whole=False)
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
