"""A column that may matter is used, or named at the start."""

import base64

import pytest

from rollout import RolloutError
from rollout.data.examples import RowReader
from tests.training.test_data import save

CITIES = ["Rome", "Paris"]
LETTERED = "Which?\n\nA. Rome\nB. Paris"
PNG = b"\x89PNG\r\n\x1a\n" + bytes(40)
JPEG = b"\xff\xd8\xff\xe0" + bytes(40)


def read(path, rows, **settings):
    return [(each.prompt, each.answer) for each in RowReader(**settings).read(str(save(path, rows)))]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".csv"])
@pytest.mark.parametrize(
    ("columns", "prompt", "answer"),
    [
        ({"choices": CITIES, "answer": "B"}, LETTERED, "B"),
        ({"Options": ["A)Rome", "B)Paris"], "answer": "B"}, "Which?\n\nA)Rome\nB)Paris", "B"),
        ({"options": {"A": "Rome", "B": "Paris"}, "answer": "B"}, LETTERED, "B"),
        ({"choices": {"text": CITIES, "label": ["1", "2"]}, "answer": 2}, "Which?\n\n1. Rome\n2. Paris", "2"),
        ({"choices": CITIES, "answer": "Paris"}, "Which?\n\n- Rome\n- Paris", "Paris"),
        ({"choices": ["1", "0"], "answer": "0"}, "Which?\n\n- 1\n- 0", "0"),
        ({"choices": [1, 0], "answer": 0}, "Which?\n\n- 1\n- 0", "0"),
        ({"question": "(A) Rome (B) Paris", "choices": CITIES, "answer": "B"}, "(A) Rome (B) Paris", "B"),
        ({"Body": "Tom has 3.", "Answer": 3}, "Tom has 3.\n\nWhich?", "3"),
        ({"passage": "Text.", "choices": CITIES, "answer": "A"}, f"Text.\n\n{LETTERED}", "A"),
        ({"body": "", "choices": [], "answer": 1}, "Which?", "1"),
    ],
)
def test_a_passage_and_choices_join_their_question(tmp_path, caplog, suffix, columns, prompt, answer):
    assert read(tmp_path / f"a{suffix}", [{"question": "Which?", **columns}]) == [(prompt, answer)]
    assert not caplog.text


def test_an_integer_counts_the_choices_from_zero_or_is_refused(tmp_path):
    rows = [{"question": "Which?", "choices": CITIES, "answer": place} for place in (0, 1, 2)]
    assert read(tmp_path / "a.jsonl", rows[:2]) == [(LETTERED, "A"), (LETTERED, "B")]
    with pytest.raises(RolloutError, match="line 3 has 2 choices and the answer 2"):
        read(tmp_path / "a.jsonl", rows)
    with pytest.raises(RolloutError, match="line 2 has 2 choices and the answer 0"):
        read(tmp_path / "a.csv", rows)
    assert read(tmp_path / "a.jsonl", rows, ignore_columns=("choices",))[2] == ("Which?", "2")


def test_a_final_answer_is_preferred_to_the_worked_solution(tmp_path, caplog):
    rows = [{"problem": "q", "solution": "First 3, then 5.", "final_answer": "4"}]
    assert read(tmp_path / "a.jsonl", rows) == [("q", "4")]
    assert "the answer from 'final_answer'. The model is not shown 'solution'." in caplog.text


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"question": "q", "context": "Text.", "hint": "h", "id": 1}, "'context', 'hint'"),
        ({"question": "q", "A": "Rome", "B": "Paris"}, "'A', 'B'"),
        ({"question": "q", "choices": "Rome or Paris"}, "'choices'"),
        ({"question": "q", "choices": "['Rome' 'Paris']"}, "'choices'"),
        ({"question": "q", "input": "2 + 2"}, "'input'"),
        ({"question": "q", "figure": "plots/1.png"}, "'figure'"),
        ({"question": "q", "image": "a red square"}, "'image'"),
        ({"question": "q", "history": "Asked in 1990."}, "'history'"),
        ({"question": "q", "answer": "Worked.", "final_answer": 0}, "'final_answer'"),
        ({"question": "q", "\x1b[2J": 1}, r"'\x1b[2J'"),
        ({"prompt": "q", "choices": CITIES, "messages": "m"}, "'choices', 'messages'"),
        ({"problem": [{"role": "user", "content": "q"}], "body": "Text."}, "'body'"),
    ],
)
def test_any_other_column_is_named_once(tmp_path, caplog, row, named):
    read(tmp_path / "a.jsonl", [{"question": "plain", "empty": None}, row, row])
    [warning] = caplog.messages
    assert "line 2" in warning and f"not shown {named}." in warning


def test_columns_that_are_read_or_ignored_are_not_named(tmp_path, caplog):
    rows = [
        {"prompt": "q", "data_source": "s", "reward_model": {"ground_truth": 1}, "extra_info": {"index": 0}},
        {"instruction": "q", "input": "i", "output": "o", "history": [["a", "b"]], "system": "s", "level": 1},
    ]
    assert len(read(tmp_path / "a.jsonl", rows, ignore_columns=("Level",))) == 2
    assert not caplog.text


@pytest.mark.parametrize(
    ("suffix", "picture"),
    [
        (".parquet", PNG),
        (".parquet", [{"bytes": JPEG, "path": None}]),
        (".parquet", {"bytes": None, "path": "1.png"}),
        (".jsonl", base64.b64encode(PNG).decode()),
        (".jsonl", {"pages": [base64.b64encode(JPEG).decode()]}),
        (".jsonl", "data:image/svg+xml;utf8,<svg/>"),
        (".csv", {"bytes": PNG, "path": None}),
    ],
)
@pytest.mark.parametrize("name", ["diagram", "extra_info"])
def test_a_picture_is_refused_in_a_column_of_any_name(tmp_path, suffix, picture, name):
    rows = [{"question": "q", name: None}, {"question": "q", name: picture}]
    with pytest.raises(RolloutError, match=f"has a picture, sound or video in '{name}'"):
        read(tmp_path / f"a{suffix}", rows)
    assert len(read(tmp_path / f"a{suffix}", rows, ignore_columns=(name,))) == 2
