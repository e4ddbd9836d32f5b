"""Replies in the formats of Mistral, gpt-oss and Gemma 3, as text."""

import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout.chat.gemma import Gemma
from rollout.chat.harmony import Harmony
from rollout.chat.mistral import Mistral
from rollout.chat.replies import DEFAULT_FORMAT, BrokenCall, Reply, ToolCall
from rollout.rewards.built_in import exact, gsm8k

MISTRAL, HARMONY, GEMMA = Mistral(), Harmony(), Gemma()
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("f", "get-time")]
F, TIME = ToolCall("f", {"x": 1}), ToolCall("get-time", {})
NEXT = "<|end|><|start|>assistant"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
TO_F = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>"
JSON_F = '{"name": "f", "parameters": {"x": 1}}'

READINGS = [
    (MISTRAL, '[TOOL_CALLS] [{"name": "f", "arguments": {"x": 1}}, {"name": "get-time"}]', "", "", [F, TIME]),
    (MISTRAL, '[TOOL_CALLS]f[ARGS]{"x": 1}[TOOL_CALLS]get-time[ARGS]{}', "", "", [F, TIME]),
    (MISTRAL, '[THINK]a[/THINK]So.[TOOL_CALLS]f[CALL_ID]abcDEF123[ARGS]{"x": 1}', "a", "So.", [F]),
    (MISTRAL, '<think>a</think>[TOOL_CALLS]f[ARGS]{"x": 1}', "a", "", [F]),
    (MISTRAL, "[THINK][TOOL_CALLS]f[ARGS]{}[/THINK]No.", "[TOOL_CALLS]f[ARGS]{}", "No.", []),
    (MISTRAL, '[TOOL_CALLS]f[ARGS]{"x": "[TOOL_CALLS]"}', "", "", [ToolCall("f", {"x": "[TOOL_CALLS]"})]),
    (MISTRAL, f"<tool_call>{JSON_F}</tool_call>", "", "", [F]),
    (HARMONY, f"{ANALYSIS}a{NEXT}{ANALYSIS}b{NEXT}{FINAL}Hi.<|return|>", "a\n\nb", "Hi.", []),
    (HARMONY, f'{ANALYSIS}a{NEXT}{TO_F}{{"x": 1}}<|call|>', "a", "", [F]),
    (HARMONY, ' to=functions.f<|channel|>commentary json<|message|>{"x": 1}', "", "", [F]),
    (HARMONY, f"{ANALYSIS}a{NEXT} to=functions.get-time{ANALYSIS}", "a", "", [TIME]),
    (HARMONY, f'<|channel|>commentary<|message|>Wait.{NEXT}{TO_F}{{"x": 1}}', "", "Wait.", [F]),
    (HARMONY, f"<|channel|>final <|constrain|>json<|message|>{JSON_F}", "", JSON_F, []),
    (HARMONY, f"{ANALYSIS}use to=functions.f{FINAL}Hi.", "use to=functions.f", "Hi.", []),
    (HARMONY, f"{ANALYSIS}a{NEXT}<|channel|>fin", "a", "", []),
    (HARMONY, f"{FINAL}Hi.<|end|><|start|>user<|message|>Bye.", "Bye.", "Hi.", []),
    (GEMMA, JSON_F, "", "", [F]),
    (GEMMA, f'```json\n[{JSON_F}, {{"name": "get-time", "parameters": {{}}}}]\n```\n', "", "", [F, TIME]),
    (GEMMA, "[f(x=1), get-time()]\n", "", "", [F, TIME]),
    (GEMMA, "So.\n```tool_code\nprint(f(x=1))  # first\nget-time()\n```", "", "So.", [F, TIME]),
    (GEMMA, "```tool_code\nf(from='```', x=[-.5, (1,), {'a': None}, true], s='''a\n\\tb''')", "", "",
     [ToolCall("f", {"from": "```", "x": [-0.5, [1], {"a": None}, True], "s": "a\n\tb"})]),
]  # fmt: skip


@pytest.mark.parametrize(("reply_format", "text", "reasoning", "content", "calls"), READINGS)
def test_a_reply_is_read_in_its_own_format(reply_format, text, reasoning, content, calls):
    assert reply_format.split(text, TOOLS) == Reply(reasoning, content, calls)


@pytest.mark.parametrize(
    "text",
    [
        '[THINK]a[/THINK][TOOL_CALLS]f[ARGS]{"x": 1}',
        f"{ANALYSIS}a{NEXT}{TO_F}{{}}",
        "```tool_code\nf(x=1)\n```",
        "[f(x=1)]",
    ],
)
def test_another_model_may_quote_a_format(text):
    assert DEFAULT_FORMAT.split(text, TOOLS) == DEFAULT_FORMAT.graded_part(text) == Reply("", text, [])


@pytest.mark.parametrize(
    "text",
    ["[1, 2]", "[]", "[f(1)]", "[g(x=1)]", "[f(x=1)] is how.", '[{"name": "f"}]', "```python\nf(x=1)\n```"],
)
def test_what_only_looks_like_a_call_is_gemmas_reply(text):
    assert GEMMA.split(text, TOOLS) == Reply("", text, [])


@pytest.mark.parametrize(
    ("reply_format", "text", "kept", "problem"),
    [
        (MISTRAL, '[TOOL_CALLS]f[ARGS]{"x":', None, "not valid JSON"),
        (MISTRAL, "[TOOL_CALLS]f[ARGS][1]", None, "must be a JSON object"),
        (MISTRAL, '[TOOL_CALLS][{"name": "f"}, {"x": 1}]', None, 'with a "name"'),
        (MISTRAL, "[TOOL_CALLS][]", None, "must come before"),
        (HARMONY, f'{TO_F}{{"x": ', 'to=functions.f {"x":', "not valid JSON"),
        (HARMONY, f"{TO_F}[1]", "to=functions.f [1]", "must be a JSON object"),
        (HARMONY, f" to=python{ANALYSIS}print(36)", "", "must go to functions.NAME"),
        (GEMMA, "```tool_code\nf(1)\n```", None, "expected parameter=value"),
        (GEMMA, "```tool_code\nf(x=open('a'))\n```", None, "expected a literal value"),
        (GEMMA, "```tool_code\nf(x=1+1)\n```", None, "expected ')'"),
        (GEMMA, "```tool_code\nf(x=1, x=2)\n```", None, "twice"),
        (GEMMA, "```tool_code\nf(x=1e999)\n```", None, "too large"),
        (GEMMA, "```tool_code\nf(x=007)\n```", None, "'007'"),
        (GEMMA, "```tool_code\n```", None, "no tool call"),
        pytest.param(GEMMA, "```tool_code\nf(x=" + "[" * 5000, None, "too deeply", id="deep"),
    ],
)
def test_a_broken_call_names_its_fault_and_is_not_graded(reply_format, text, kept, problem):
    reply = reply_format.split(text, TOOLS)
    [call] = reply.calls
    assert isinstance(call, BrokenCall)
    assert problem in call.problem
    assert reply.content == (text if kept is None else kept)
    assert reply_format.graded_part(text).content == ""


@pytest.mark.parametrize(
    ("reply_format", "text", "reward"),
    [
        (HARMONY, f"{ANALYSIS}\\boxed{{35}}{NEXT}{FINAL}36", 1),
        (HARMONY, f"{ANALYSIS}\\boxed{{36}}{NEXT}{FINAL}No idea.", 0),
        (HARMONY, f"{ANALYSIS}</think>\\boxed{{36}}", 0),
        (HARMONY, f"{FINAL}Hm.{NEXT}{ANALYSIS}36", 0),
        (HARMONY, f"<|channel|>final{NEXT}{ANALYSIS}36", 0),
        (HARMONY, "<|channel|>notes<|message|>36", 0),
        (HARMONY, f'{TO_F}{{"x": 36}}', 0),
        (MISTRAL, "[THINK]\\boxed{35}[/THINK]36", 1),
        (MISTRAL, "[THINK]</think>36", 0),
        (MISTRAL, "Hm. [THINK]36[/THINK]", 0),
        (MISTRAL, '36[TOOL_CALLS]f[ARGS]{"x": 35}', 1),
        (GEMMA, "36\n```tool_code\nf(x=35)\n```", 1),
        (GEMMA, "[f(x=36)]", 0),
        (GEMMA, "[36]", 1),
    ],
)
def test_reasoning_and_calls_are_not_graded(reply_format, text, reward):
    assert gsm8k(text, "36", reply_format) == reward


@pytest.mark.parametrize(
    ("reply_format", "text"),
    [(MISTRAL, '[TOOL_CALLS]f[ARGS]{"x": 1}'), (HARMONY, f'{TO_F}{{"x": 1}}'), (GEMMA, "[f(x=1)]")],
)
def test_a_rows_answer_may_be_a_call_in_either_form(reply_format, text):
    for answer in (text, f"<tool_call>{JSON_F}</tool_call>"):
        assert exact(text, answer, reply_format) == 1
        assert exact(text.replace("1", "2"), answer, reply_format) == 0


SHARED_PIECES = ["a", " ", "\n", "<", "[", "{}", JSON_F, "<think>", "</think>", "<tool_call>"]
PIECES = {
    MISTRAL: ["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[TOOL_CALLS]f[ARGS]", "[CALL_ID]", "]"],
    HARMONY: [ANALYSIS, FINAL, TO_F, NEXT, "<|end|>", "<|start|>", "<|message|>", "<|call|>", "to=", "t"],
    GEMMA: ["```", "`", "json", "```tool_code", "f(x=1)", "[f(x=1)]", "]"],
}


@pytest.mark.parametrize("reply_format", PIECES)
@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(data=st.data())
def test_what_is_streamed_is_never_taken_back(reply_format, data):
    text = "".join(data.draw(st.lists(st.sampled_from(SHARED_PIECES + 2 * PIECES[reply_format]), max_size=8)))
    tools = data.draw(st.sampled_from([TOOLS, []]))
    opened = data.draw(st.sampled_from(["", "", *dict(reply_format.thought_tags)]))
    later = reply_format.split(text, tools, opened)
    for end in reversed(range(len(text) + 1)):
        earlier = reply_format.split(text[:end], tools, opened, is_whole=False)
        assert later.reasoning.startswith(earlier.reasoning)
        assert later.content.startswith(earlier.content)
        later = earlier


@pytest.mark.parametrize(
    ("reply_format", "text", "content"),
    [
        (MISTRAL, "[THINK]a[/THINK]So[TOOL", "So"),
        (HARMONY, f"{FINAL}So<|e", "So"),
        (GEMMA, "```py\nx", "```py\nx"),
    ],
)
def test_a_stream_does_not_wait_for_the_end(reply_format, text, content):
    assert reply_format.split(text, TOOLS, is_whole=False).content == content


@pytest.mark.parametrize(
    ("reply_format", "start", "repeated"),
    [
        (MISTRAL, "", '[TOOL_CALLS]f[ARGS]{"x": "'),
        (MISTRAL, "", "[TOOL_CALLS]f[ARGS]{}"),
        (MISTRAL, "[TOOL_CALLS]", " "),
        (HARMONY, "", "<|channel|>"),
        (HARMONY, "", f"{TO_F}{{"),
        (HARMONY, "", "to="),
        (GEMMA, "", "```tool_code\nf(x='''"),
        (GEMMA, "```tool_code\nf(x=", "{'a':("),
        (GEMMA, "```", " "),
    ],
)
def test_a_long_hostile_reply_is_read_quickly(reply_format, start, repeated):
    text, began = start + repeated * (500_000 // len(repeated)), time.process_time()
    reply_format.split(text, TOOLS)
    reply_format.split(text, TOOLS, is_whole=False)
    reply_format.graded_part(text)
    assert time.process_time() - began < 5
