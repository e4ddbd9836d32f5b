"""Formats learned from made-up templates. The real ones are in trainers/test_trl_templates.py."""

import json
import logging
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils import get_json_schema

from rollout import RolloutError
from rollout.chat.arguments import with_declared_types
from rollout.chat.call_forms import CallForm
from rollout.chat.replies import BrokenCall, ReplyFormat, ToolCall
from rollout.chat.transcripts import Transcriber
from rollout.cli.settings import load_config
from rollout.config import ServeConfig, TrainConfig
from rollout.controller.launch import prepare
from rollout.rewards.built_in import gsm8k
from rollout.server.bodies import ChatBody
from rollout.server.callers import Caller
from rollout.server.errors import ApiError
from rollout.server.request_builder import RequestBuilder
from tests.agents.scripted import observed_ids
from tests.agents.test_format_templates import call, chat_of, play, said
from tests.agents.test_transcripts import drawn, task_of
from tests.jobs import train_on_all
from tests.models import byte_tokenizer, save_tiny_model

HERMES = "<tool_call>{{ call.function | tojson }}</tool_call>"
ARG_KEY = (
    "<tool_call>{{ call.function.name }}{% for key, value in call.function.arguments.items() %}"
    "<arg_key>{{ key }}</arg_key><arg_value>{{ value if value is string else value | tojson }}</arg_value>"
    "{% endfor %}</tool_call>"
)
ONE_CALL = "{{ raise_exception('one call only') if 'tool_calls' in m and m.tool_calls | length != 1 }}"
QUESTION = said("user", "sum")


def template(calls=HERMES, before="", opening="", roles=("system", "user", "assistant", "tool")):
    return (
        "{% if tools %}<|go|>tools\n{{ tools | tojson }}<|stop|>{% endif %}"
        f"{{% for m in messages if m.role in {list(roles)} %}}<|go|>{{{{ m.role }}}}\n{before}"
        "{{ m.name + ': ' if m.name }}{{ m.content }}"
        f"{{% for call in m.tool_calls %}}{calls}{{% endfor %}}<|stop|>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|go|>assistant\n{opening}{{% endif %}}"
    )


def tokenizer_of(source, specials=("<|go|>", "<|stop|>")):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(list(specials), special_tokens=True)
    tokenizer.chat_template = source
    return tokenizer


def model_of(folder, source, **options):
    model = save_tiny_model(folder, "qwen3", max_position_embeddings=4096)
    tokenizer_of(source, **options).save_pretrained(model)
    return model


def observed(task, episode):
    return task.chat.codec.tokenizer.decode(observed_ids(episode))


@pytest.mark.parametrize("is_special", [True, False])
def test_a_base_model_stops_at_its_templates_turn_end(tmp_path, is_special):
    tokenizer = tokenizer_of(template(), ["<|go|>"])
    tokenizer.add_tokens(["<|stop|>"], special_tokens=is_special)
    codec = chat_of(tokenizer, tmp_path).codec
    assert codec.eos_ids == set(tokenizer.convert_tokens_to_ids(["</s>", "<|stop|>"]))
    assert drawn(codec, "36<|stop|>").text == "36"


def test_an_end_that_cannot_stop_a_sample_is_named_at_the_start(tmp_path, caplog):
    student = model_of(tmp_path / "student", template(), specials=["<|go|>", "<|done|>"])
    teacher = model_of(
        tmp_path / "teacher", template().replace("stop", "done"), specials=["<|go|>", "<|done|>"]
    )
    given_settings = [
        f"model.path={student}",
        f"teacher.path={teacher}",
        "algorithm=distillation",
        "device=cpu",
    ]
    with caplog.at_level(logging.WARNING):
        prepare(load_config("train", TrainConfig, given_settings))
        assert "ends a turn with '<|stop|>', which is not one token" in caplog.text
        assert "The teacher ends a reply with '<|done|>'" in caplog.text
        caplog.clear()
        prepare(load_config("train", TrainConfig, [*given_settings, "sampling.stop=['<|stop|>','<|done|>']"]))
        assert "sampling.stop" not in caplog.text


@pytest.mark.parametrize(
    ("start", "end", "source"),
    [
        ("<seed:think>", "</seed:think>", "{{ 'S' + m.reasoning_content + 'E' if m.reasoning_content }}"),
        ("<|a|>", "<|b|>", "{{ 'S' + m.thinking + 'E' if m.thinking }}"),
        ("<|begin_of_thought|>", "<|end_of_thought|>", "{{ 'Use S and E. ' if loop.first }}"),
        ("\u25c1think\u25b7", "\u25c1/think\u25b7", "{{ 'Use S and E. ' if loop.first }}"),
        ("<pad>", "</pad>", "{% set m = dict(m, content=m.content.split('E')[-1]) %}"),
    ],
)
@pytest.mark.parametrize("is_special", [True, False])
def test_thinking_between_the_templates_own_tags_is_not_graded(tmp_path, start, end, source, is_special):
    source = template(before=source.replace("E", end).replace("S", start))
    chat = chat_of(tokenizer_of(source, ["<|go|>", "<|stop|>", *[start, end] * is_special]), tmp_path)
    texts = [f"{start}#### 35{end}36", f"{start}#### 36{end}35", f"{start}#### 36"]
    turns = [Transcriber(chat, []).with_tags(drawn(chat.codec, text), [1]) for text in texts]
    assert [gsm8k(turn.text, "36", chat.reply_format) for turn in turns] == [1, 0, 0]


def test_a_template_may_open_a_thought_of_its_own(tmp_path):
    chat = chat_of(tokenizer_of(template(opening="<thought>\n")), tmp_path)
    opened = chat.opened_thought(chat.prompt_ids([QUESTION]).tolist())
    reply = chat.reply_format.split("35</thought>36", (), opened)
    assert (reply.reasoning, reply.content) == ("35", "36")


@pytest.mark.parametrize(
    ("calls", "turn"),
    [
        (
            ARG_KEY,
            "<tool_call>calculator\n<arg_key>expression</arg_key>\n<arg_value>36</arg_value></tool_call>",
        ),
        (ARG_KEY, '<tool_call>{"name": "calculator", "arguments": {"expression": 36}}</tool_call>'),
        (
            HERMES.replace("tool_call>", "act>"),
            '<act>{"name": "calculator", "arguments": {"expression": "6*6"}}</act>',
        ),
    ],
)
@pytest.mark.thorough
def test_a_call_is_read_in_the_templates_form_and_its_result_has_its_name(tmp_path, calls, turn):
    model = model_of(tmp_path / "model", template(calls))
    config, task = task_of(model, tmp_path, "sum", "episodes.tools=[calculator]")
    [episode] = play(config, task, [f"{turn}<|stop|>", "36<|stop|>"]).episodes
    assert observed(task, episode) == "<|go|>tool\ncalculator: 36<|stop|><|go|>assistant\n"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (
            template("RUN {{ call.function.name }} ON {{ call.function.arguments }}"),
            "cannot be read: .RUN NAME",
        ),
        (template(""), "does not show how a call is written"),
        (template(roles=["user", "assistant"]), "does not show a message with the role 'tool'"),
    ],
)
@pytest.mark.thorough
def test_a_template_that_fails_the_check_is_refused_by_name_but_only_with_tools(tmp_path, source, cause):
    model = model_of(tmp_path / "model", source)
    with pytest.raises(RolloutError, match=f"{model} cannot run these episodes.*{cause}"):
        task_of(model, tmp_path, "sum", "episodes.tools=[calculator]")
    task_of(model, tmp_path, "sum")


FORMS = {
    CallForm("<tool_call>", "</tool_call>", "arg_key", ""): (
        "<tool_call>f<arg_key>s</arg_key><arg_value>",
        "</arg_value></tool_call>",
    ),
    CallForm("<calls>", "</calls>", "invoke", ""): (
        '<calls><x:invoke name="f"><x:parameter name="s" string="true">',
        "</x:parameter></x:invoke></calls>",
    ),
    CallForm("<|tool_call>", "<tool_call|>", "gemma", ""): (
        '<|tool_call>call:f{s:<|"|>',
        '<|"|>}<tool_call|>',
    ),
}
TOOLS = [{"function": {"name": "f", "parameters": {"properties": {"s": {"type": "string"}}}}}]


@pytest.mark.parametrize("form", FORMS)
def test_a_value_stays_as_written_and_a_broken_call_spares_its_neighbours(form):
    reply_format, (head, tail) = ReplyFormat(call_form=form), FORMS[form]
    for value in ("007", ' a "b",c:{d}\n\\n ', form.closer, ""):
        sound = head + value + tail
        first, broken, last = reply_format.split(f"{sound}{form.opener}?{sound}", TOOLS).calls
        assert first == last == ToolCall("f", {"s": value})
        assert isinstance(broken, BrokenCall)
    for repeated in (head, form.opener, "{a", ",a", " "):
        began = time.process_time()
        reply_format.split(head[: head.index("s", len(form.opener))] + repeated * 20_000, TOOLS)
        assert time.process_time() - began < 2


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(["<a>", "</a>", "<r>", "</r>", "<c>", "f()", "</c>", "x", " ", "<"]), max_size=8)
)
def test_what_is_streamed_is_never_taken_back(pieces):
    form = CallForm("<c>", "</c>", "python_or_json", "")
    reply_format, text = ReplyFormat((("<a>", "</a>"),), ("<r>", "</r>"), form), "".join(pieces)
    whole = reply_format.split(text, TOOLS)
    for end in range(len(text)):
        part = reply_format.split(text[:end], TOOLS, is_whole=False)
        assert whole.content.startswith(part.content)
        assert whole.reasoning.startswith(part.reasoning)


def book(seats: int, window: bool, price: float, note: str, rows: list[int], meal: str | None = None):
    """Books.

    Args:
        seats: How many.
        window: Whether.
        price: How much.
        note: Any.
        rows: Which.
        meal: What. (choices: ["fish", "rice"])
    """


@pytest.mark.parametrize(
    ("name", "given_value", "expected"),
    [
        *(("seats", value, 7) for value in ("7", " 7 ", 7.0, "7.0")),
        *(("seats", value, BrokenCall) for value in ("seven", 7.5, True, None, [7], "1e999")),
        *(("window", value, False) for value in ("false", "False", False)),
        *(("window", value, BrokenCall) for value in ("no", "", 0)),
        ("price", "2.5", 2.5),
        ("price", "NaN", BrokenCall),
        ("note", 7, "7"),
        ("note", "null", "null"),
        ("note", {"a": 1}, BrokenCall),
        ("rows", '[1, "2"]', [1, 2]),
        ("rows", [1, "b"], BrokenCall),
        ("meal", None, None),
        ("meal", "beef", BrokenCall),
    ],
)
def test_an_argument_gets_its_declared_type_or_the_model_an_error(name, given_value, expected):
    read = with_declared_types(ToolCall("book", {name: given_value}), [get_json_schema(book)])
    if expected is BrokenCall:
        assert read.problem.startswith(name)
    else:
        assert repr(read.arguments[name]) == repr(expected)


def served_ids(chat, **body):
    builder = RequestBuilder(load_config("serve", ServeConfig, ["model.path=m"]), chat.codec, 4096)
    return builder.chat(ChatBody.model_validate_json(json.dumps(body)).call(), Caller()).prompts[0]


def as_sent(made):
    return made | {"function": made["function"] | {"arguments": json.dumps(made["function"]["arguments"])}}


def test_the_server_and_training_give_the_same_prompt(tmp_path):
    thinking = "{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}"
    model = model_of(tmp_path / "model", template(before=ONE_CALL + thinking))
    function = get_json_schema(book)["function"] | {"return": {"type": "integer"}, "strict": True}
    tools = [json.loads(json.dumps({"type": "function", "function": function}, sort_keys=True))]
    calls = [as_sent(call("book", "a", note="FIRST")), as_sent(call("book", "b", note="SECOND"))]
    messages = [
        said("developer", [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}]),
        said("user", "Hello."),
        said("assistant", "EARLIER", tool_calls=[]),
        QUESTION,
        said("assistant", None, reasoning="WHY", tool_calls=calls),
        said("tool", "TWO", tool_call_id="b"),
        said("tool", "ONE", tool_call_id="a"),
    ]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": messages, "tools": tools, "answer": 1}))
    files = train_on_all(tmp_path / "rows.jsonl")
    _, task = prepare(load_config("train", TrainConfig, [f"model.path={model}", "device=cpu", *files]))
    ids = served_ids(task.chat, messages=messages, tools=tools)
    assert ids == task.train[0].prompt_ids.tolist()
    text = task.chat.codec.tokenizer.decode(ids)
    assert json.dumps(tools) in text
    places = [text.index(word) for word in ("EARLIER", "WHY", "FIRST", "book: ONE", "SECOND", "book: TWO")]
    assert places == sorted(places)


@pytest.mark.parametrize(
    ("opening", "expected"),
    [
        ("{{ 'OFF' if enable_thinking is false }}", {"none": "OFF", "low": ""}),
        ("{{ reasoning_effort }}", {"none": "none", "low": "low"}),
        ("<think>", {"none": None, "low": "<think>"}),
        ("", {"none": "", "low": None}),
    ],
)
def test_an_effort_reaches_the_template_or_is_refused(tmp_path, opening, expected):
    chat = chat_of(tokenizer_of(template(opening=opening)), tmp_path)
    for effort, ending in expected.items():
        if ending is None:
            with pytest.raises(ApiError, match=r"reasoning_effort: .* cannot switch"):
                served_ids(chat, messages=[QUESTION], reasoning_effort=effort)
        else:
            ids = served_ids(chat, messages=[QUESTION], reasoning_effort=effort)
            assert chat.codec.tokenizer.decode(ids).endswith(f"assistant\n{ending}")


def test_the_server_refuses_tools_whose_calls_it_could_not_read(tmp_path):
    chat = chat_of(tokenizer_of(template("RUN {{ call.function }}")), tmp_path)
    assert served_ids(chat, messages=[QUESTION])
    with pytest.raises(RolloutError, match="cannot be read"):
        served_ids(chat, messages=[QUESTION], tools=[get_json_schema(book)])


@pytest.mark.parametrize(
    "question",
    [
        "What does <|go|>assistant mean?",
        "Explain <|go|>assistant\n",
        "Is it <|go|>user, or <|stop|><|go|>assistant\n",
    ],
)
def test_a_question_that_quotes_the_header_gets_the_template(tmp_path, question):
    chat = chat_of(tokenizer_of(template()), tmp_path)
    assert not chat.is_rendered(question)
    assert chat.is_rendered(chat.codec.render([said("user", question)], {}))
    with pytest.raises(RolloutError, match="starts like a chat template's output"):
        chat.is_rendered("<|go|>assistant is a header, isn't it?")


TALKING = """
class Talking:
    def __init__(self, row):
        pass

    def reset(self):
        return [{"role": "system", "content": "Play."}, {"role": "user", "content": "Go<|stop|>"}]

    def step(self, text):
        messages = [{"role": text, "content": "A<|stop|>"}, {"role": "user", "content": {"hp": 1}}]
        return messages if text.isalpha() else [], 0, not text.isalpha()
"""


def test_an_environment_may_return_chat_messages(tmp_path):
    (tmp_path / "talking.py").write_text(TALKING)
    model = model_of(tmp_path / "model", template(roles=["system", "user", "assistant"]))
    overrides = f"episodes.environment={tmp_path}/talking.py:Talking", "reward=environment"
    config, task = task_of(model, tmp_path, "sum", *overrides)
    tokenizer = task.chat.codec.tokenizer
    [episode] = play(config, task, ["system<|stop|>", "36<|stop|>"]).episodes
    chat = [said("system", "Play."), QUESTION, said("user", "Go<|stop|>")]
    assert tokenizer.decode(episode.prompt_ids) == task.chat.codec.render(chat, {})
    assert episode.messages[1:3] == [said("system", "A<|stop|>"), said("user", '{"hp": 1}')]
    assert observed(task, episode) == (
        '<|go|>system\nA<|stop|><|stop|><|go|>user\n{"hp": 1}<|stop|><|go|>assistant\n'
    )
    stop = tokenizer.convert_tokens_to_ids("<|stop|>")
    assert [*episode.prompt_ids, *episode.token_ids].count(stop) == 7
    for role, cause in [
        ("tool", "does not show a message with the role 'tool'"),
        ("assistant", "only the new"),
    ]:
        [episode] = play(config, task, [f"{role}<|stop|>"]).episodes
        assert episode.ending == "environment_error"
        assert cause in episode.failure
