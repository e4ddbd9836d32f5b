"""All that a row says reaches the model, or a message names the row.

Real templates are in trainers/template_checks.py.
"""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from rollout import RolloutError
from rollout.chat.hermes import offer
from rollout.cli.main import main
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.controller.checkpoints import RunState
from rollout.controller.launch import prepare
from rollout.controller.run_folder import RunFolder
from rollout.data.examples import RowReader
from tests.jobs import train_on_all
from tests.training.test_data import save

FUNCTION = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
TOOL = {"type": "function", "function": FUNCTION}


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def called(name, arguments):
    return said(
        "assistant", "", tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}]
    )


SYSTEM, QUESTION = said("system", "Be brief."), said("user", "2 + 2?")
EARLIER = [said("user", "1 + 1?"), said("assistant", "2")]
RENDERED = "<|im_start|>user\n2 + 2?<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def tokenizer(smollm2):
    return AutoTokenizer.from_pretrained(smollm2)


@pytest.fixture
def show(smollm2, tmp_path, capsys):
    """What `rollout data` prints for a row: its object, or the error."""

    def run(row, *settings, suffix=".jsonl"):
        path = save(tmp_path / f"rows{suffix}", [row])
        status = main(["data", str(path), f"model.path={smollm2}", *settings])
        output = capsys.readouterr()
        return output.err if status else json.loads(output.out)

    return run


def chat_text(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(
        messages, tokenize=False, **options or {"add_generation_prompt": True}
    )


SHAREGPT = [{"from": "human", "value": "2 + 2?"}, {"from": "gpt", "value": "4"}]
SHAPES = [
    ({"question": "2 + 2?", "system": "Be brief.", "answer": 4}, [SYSTEM, QUESTION]),
    ({"prompt": [QUESTION], "System Prompt": "Be brief.", "answer": 4}, [SYSTEM, QUESTION]),
    ({"prompt": [SYSTEM, QUESTION], "system": "Be brief.", "answer": 4}, [SYSTEM, QUESTION]),
    ({"prompt": "2 + 2?", "system": "", "tools": "[]", "image": "python:3.12", "answer": 4}, [QUESTION]),
    ({"prompt": [said("developer", "Be brief."), said("User", "2 + 2?")], "answer": 4}, [SYSTEM, QUESTION]),
    ({"query": "2 + 2?", "response": "4", "history": [["1 + 1?", "2"]]}, [*EARLIER, QUESTION]),
    ({"query": "2 + 2?", "solution": "4", "response": "Five.", "system": "Be brief."}, [SYSTEM, QUESTION]),
    ({"instruction": "Add.", "input": "2 + 2?", "output": "4"}, [said("user", "Add.\n2 + 2?")]),
    ({"instruction": "2 + 2?", "input": "", "output": "4"}, [QUESTION]),
    ({"instruction": "", "input": "2 + 2?", "output": "4"}, [QUESTION]),
    ({"conversations": SHAREGPT, "system": "Be brief."}, [SYSTEM, QUESTION]),
    ({"conversations": [{"from": "system", "value": "Be brief."}, *SHAREGPT]}, [SYSTEM, QUESTION]),
    (
        {"conversation": [{"human": "1 + 1?", "assistant": "2"}, {"human": "2 + 2?", "assistant": "4"}]},
        [*EARLIER, QUESTION],
    ),
    ({"messages": [QUESTION, said("Assistant", "4")]}, [QUESTION]),
    ({"messages": [said("human", "2 + 2?"), said("GPT", "It is 4.")], "solution": "4"}, [QUESTION]),
    ({"prompt": [QUESTION, said("assistant", "4")], "answer": "4"}, [QUESTION]),
]


@pytest.mark.parametrize(("row", "messages"), SHAPES)
def test_each_shape_of_row_gives_the_model_all_that_it_says(show, tokenizer, row, messages):
    expected = chat_text(tokenizer, messages)
    shown = show(row)
    assert (shown["text"], shown["tokens"], shown["answer"]) == (
        expected,
        len(tokenizer.encode(expected)),
        "4",
    )


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".json"])
def test_each_shape_is_the_same_in_each_format(tmp_path, suffix):
    for row, messages in SHAPES:
        [example] = RowReader().read(str(save(tmp_path / f"rows{suffix}", [row])))
        assert (example.messages, example.answer) == (messages, "4"), row


@pytest.mark.parametrize(
    "tools",
    [
        [TOOL],
        json.dumps([TOOL]),
        [json.dumps(TOOL)],
        json.dumps([FUNCTION]),
        FUNCTION,
        [FUNCTION | {"parameters": json.dumps(FUNCTION["parameters"])}],
    ],
)
def test_tools_in_any_spelling_reach_the_prompt(show, tokenizer, tools):
    shown = show({"prompt": "2 + 2?", "system": "Be brief.", "tools": tools})
    assert shown["text"] == chat_text(tokenizer, [said("system", f"Be brief.\n\n{offer([TOOL])}"), QUESTION])


@pytest.mark.parametrize(
    "turns",
    [
        [called("add", '{"a": 2}'), said("tool", "4")],
        [
            said("assistant", None, function_call={"name": "add", "arguments": '{"a": 2}'}),
            said("function", 4),
        ],
        [
            said("assistant", None, tool_calls='[{"name": "add", "parameters": {"a": 2}}]'),
            said("ipython", "4"),
        ],
        [said("tool_call", '{"name": "add", "arguments": "{\\"a\\": 2}"}'), said("tool_response", "4")],
        [
            {"from": "function_call", "value": '{"name": "add", "arguments": {"a": 2}}'},
            {"from": "observation", "value": "4"},
        ],
    ],
)
def test_an_earlier_call_in_any_spelling_is_encoded_once(show, turns):
    shown = show({"messages": [QUESTION, *turns]})
    assert shown["prompt"] == [QUESTION, called("add", {"a": 2}), said("tool", "4")]
    assert '<tool_call>\n{"name": "add", "arguments": {"a": 2}}\n</tool_call>' in shown["text"]


def test_only_parquets_own_nulls_are_taken_out(tmp_path):
    other = {"name": "find", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
    rows = [
        {"messages": [QUESTION, called("add", {"a": 2}), said("tool", "4")], "tools": [TOOL]},
        {
            "messages": [QUESTION, called("find", {"city": "Riga"}), said("tool", "4")],
            "tools": [{"type": "function", "function": other}],
        },
    ]
    examples = RowReader().read(str(save(tmp_path / "rows.parquet", rows)))
    assert [{"messages": example.prompt, "tools": example.tools} for example in examples] == rows
    typed = [QUESTION, called("add", {"a": None}), said("tool", "4")]
    [example] = RowReader().read(str(save(tmp_path / "rows.jsonl", [{"messages": typed}])))
    assert example.prompt == typed


@pytest.mark.parametrize("start", ["Let me see.", "<answer>", "It is \\boxed{", "<think>\nFirst, 2 +"])
def test_a_begun_reply_is_continued(show, tokenizer, start):
    messages = [QUESTION, said("assistant", start)]
    expected = chat_text(tokenizer, messages, continue_final_message=True)
    assert expected.endswith(start)
    assert show({"prompt": messages, "answer": "4"})["text"] == expected
    assert show({"messages": messages}, "data.last_reply=continue")["text"] == expected
    taken_off = show({"prompt": messages, "answer": "4"}, "data.last_reply=reference")
    assert taken_off["text"] == chat_text(tokenizer, [QUESTION])


@pytest.mark.parametrize(
    "text", [RENDERED, f"{RENDERED}Let me see.", f"<|im_start|>system\nBe brief.<|im_end|>\n{RENDERED}"]
)
def test_a_templated_prompt_is_used_as_it_is(show, text):
    assert show({"prompt": text})["text"] == show({"prompt": [said("user", text)]})["text"] == text


@pytest.mark.parametrize("text", ["What does <|im_end|> do?", "<b>Bold</b> is what?", "[1, 2] plus one?"])
def test_a_prompt_that_only_mentions_a_mark_is_wrapped(show, tokenizer, text):
    assert show({"prompt": text})["text"] == chat_text(tokenizer, [said("user", text)])


def test_a_rows_system_text_wins_over_the_setting(show, tokenizer):
    for row, system in [({"system": "Be brief."}, SYSTEM), ({}, said("system", "Other"))]:
        shown = show({"prompt": "2 + 2?", **row}, "data.system_prompt=Other")
        assert shown["text"] == chat_text(tokenizer, [system, QUESTION])


@pytest.mark.parametrize(
    ("row", "message", "way_round"),
    [
        ({"prompt": [SYSTEM, QUESTION], "system": "Other"}, "one system text in its messages", "system"),
        ({"prompt": "q", "system": "A", "system_prompt": "B"}, "another as its system_prompt", "system"),
        ({"prompt": "q", "system": 7}, "7 as its system, not text", "system"),
        ({"prompt": "q", "tools": ["saw"]}, "a tool that is not a JSON schema", "tools"),
        ({"prompt": "q", "tools": '[{"name": "a"'}, "a tool that is not a JSON schema", "tools"),
        ({"prompt": "q", "image": "cat.PNG"}, "Cannot read the image", "image"),
        ({"prompt": "q", "audio": {"path": "a"}}, "has audio, and only text", "audio"),
        ({"query": "q", "history": [1, 2]}, "a history that is neither", "history"),
        ({"prompt": RENDERED, "system": "Be brief."}, "system text cannot be added", "system"),
        ({"prompt": RENDERED, "tools": [TOOL]}, "tools cannot be added", "tools"),
        ({"prompt": "q", "chat_template_kwargs": {"chat_template": "x"}}, "which a row may not", None),
        ({"prompt": f"{RENDERED}4<|im_end|>"}, "goes on past the start of the last reply", None),
        ({"prompt": "<|im_start|>user\nq<|im_end|>\n"}, "lacks this model's '<|im_start|>assistant'", None),
        ({"prompt": "<|begin_of_text|>q"}, "starts like a chat template's output", None),
        ({"prompt": [QUESTION, called("add", "{oops"), said("tool", "4")]}, "not a JSON object", None),
        ({"prompt": [QUESTION, said("gpt", "It is 4.")], "answer": 4}, "data.last_reply=reference", None),
    ],
)
def test_what_is_ambiguous_names_the_row_and_the_cause(show, row, message, way_round):
    error = show(row)
    assert "rows.jsonl, line 1" in error
    assert message in error
    if way_round:
        assert show(row, f"data.ignore_columns=[{way_round}]")["tokens"] > 0


@pytest.mark.thorough
def test_a_row_may_offer_only_tools_that_the_episode_can_run(show):
    own = {"name": "calculator", "description": "The row's own words."}
    text = show({"prompt": "q", "tools": [own]}, "episodes.tools=[calculator]")["text"]
    assert (text.count('"name": "calculator"'), text.count("The row's own words.")) == (1, 1)
    assert "'add', which episodes.tools cannot run" in show(
        {"prompt": "q", "tools": [TOOL]}, "episodes.tools=[calculator]"
    )


def job(tiny, *settings):
    return prepare(load_config("train", TrainConfig, [f"model.path={tiny(tokenizer=True)}", *settings]))


def test_a_base_model_gets_the_system_text_and_the_tools_too(tiny, tmp_path):
    model = shutil.copytree(tiny(tokenizer=True), tmp_path / "model")
    (model / "chat_template.jinja").unlink()
    rows = save(
        tmp_path / "rows.jsonl", [{"prompt": "q", "system": "Be brief.", "tools": [TOOL], "answer": 4}]
    )
    _, task = job(tiny, f"model.path={model}", *train_on_all(rows), "sampling.max_tokens=8")
    text = AutoTokenizer.from_pretrained(model).decode(task.train[0].prompt_ids)
    assert text == f"<s>Be brief.\n\n{offer([TOOL])}\n\nq"


@pytest.mark.parametrize(("size", "counts"), [(6, [2, 2, 2]), (9, [4, 2, 3]), (30, [10, 2, 10])])
def test_validation_rows_come_from_every_file(tiny, tmp_path, size, counts):
    for name, count in zip("abc", [10, 2, 10], strict=True):
        save(
            tmp_path / f"val_{name}.parquet",
            [{"prompt": f"{name}{row}", "answer": 1} for row in range(count)],
        )
    _, task = job(tiny, f"data.val={tmp_path}/val_*.parquet", f"data.val_size={size}")
    assert [sum(problem.example.prompt[0] == name for problem in task.val) for name in "abc"] == counts


def test_a_run_from_when_rows_were_read_more_plainly_resumes_with_a_warning(tiny, tmp_path, caplog):
    extras = [
        {"system": "Be brief."},
        {"tools": ["saw"]},  # which a new run refuses
        {"system": "Too long. " * 10},
        {"prompt": "<|other_model|>q"},
    ]
    plain = [{"prompt": f"q{number}", "answer": 1} for number in range(4)]
    rows, run = save(tmp_path / "rows.jsonl", plain), tmp_path / "run"
    settings = [*train_on_all(rows), f"output_dir={run}", "data.max_prompt_tokens=40"]
    run.mkdir()
    with RunFolder(*job(tiny, *settings)).checkpoints.writing(RunState(1, 0, 0, {})):
        pass
    save(rows, [row | {"system": "Other"} for row in plain])
    with pytest.raises(RolloutError, match="prompts or answers differ"):
        RunFolder(*job(tiny, *settings))

    stored = json.loads((run / "run_config.json").read_text())
    stored["format_version"] = 1
    save(rows, [row | extra for row, extra in zip(plain, extras, strict=True)])
    (run / "run_config.json").write_text(json.dumps(stored))  # later, or the rows would count as edited
    for warnings in (1, 0):
        caplog.clear()
        config, task = job(tiny, *settings)
        assert RunFolder(config, task).resumed.step == 1
        assert caplog.text.count("From step 2 on, the prompts or answers differ") == warnings
        assert [problem.example.prompt for problem in task.train] == ["q0", "q1", "<|other_model|>q"]
        assert task.train[0].example.messages[0] == SYSTEM
    save(rows, plain)
    with pytest.raises(RolloutError, match="prompts or answers differ"):
        RunFolder(*job(tiny, *settings))


@pytest.mark.parametrize(
    ("typed", "key", "once_read_as"),
    [
        (r'sampling.stop=["\n\n"]', "stop", [r"\n\n"]),
        (r"data.system_prompt=Use \boxed and \alpha", "system_prompt", "Use \boxed and \alpha"),
    ],
)
def test_a_run_resumes_where_the_same_command_now_reads_differently(
    tiny, tmp_path, caplog, typed, key, once_read_as
):
    (run := tmp_path / "run").mkdir()
    with RunFolder(*job(tiny, typed, f"output_dir={run}")).checkpoints.writing(RunState(1, 0, 0, {})):
        pass
    stored = json.loads((run / "run_config.json").read_text())
    stored["format_version"] = 1
    stored[typed.partition(".")[0]][key] = once_read_as
    (run / "run_config.json").write_text(json.dumps(stored))
    with pytest.raises(RolloutError, match="other settings"):
        RunFolder(*job(tiny, typed, f"{typed.partition('=')[0]}=other", f"output_dir={run}"))
    assert RunFolder(*job(tiny, typed, f"output_dir={run}")).resumed.step == 1
    assert f"{key} was {once_read_as!r}" in caplog.text


def test_an_empty_part_is_no_error_unless_all_are(tmp_path):
    (tmp_path / "part-0.jsonl").touch()
    with pytest.raises(RolloutError, match="has no rows"):
        list(RowReader().read(str(tmp_path)))
    save(tmp_path / "part-1.jsonl", [{"prompt": "q"}])
    assert [example.prompt for example in RowReader().read(str(tmp_path))] == ["q"]
