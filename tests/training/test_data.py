import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from huggingface_hub import constants

from rollout import RolloutError
from rollout.cli.main import main
from rollout.data.examples import RowReader

PAIRS = [('Caf\u00e9, "th\u00e9"; \u8336?\u2028\nOn two lines', "18"), ("[1, 2] plus one?", "0.25")]
CHATS = [([{"role": "user", "content": question}], answer) for question, answer in PAIRS]
PLAIN = [{"question": question, "answer": answer} for question, answer in PAIRS]
SHAPES = {
    "verl": [
        {"prompt": chat, "data_source": "sums", "reward_model": {"ground_truth": answer}}
        for chat, answer in CHATS
    ],
    "swift": [{"messages": chat, "solution": answer} for chat, answer in CHATS],
    "swift with a reply": [
        {"messages": [*chat, {"role": "assistant", "content": answer}]} for chat, answer in CHATS
    ],
    "trl": [{"prompt": chat, "answer": float(answer)} for chat, answer in CHATS],
}


def read(source, **keys):
    return [(each.prompt, each.answer) for each in RowReader(**keys).read(str(source))]


def as_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def save(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_text({".jsonl": as_jsonl, ".json": json.dumps, ".csv": as_csv}[path.suffix](rows))
    return path


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".parquet"])
@pytest.mark.parametrize("shape", ["plain", *SHAPES])
def test_every_shape_in_every_format(tmp_path, shape, suffix):
    expected = PAIRS if shape == "plain" else CHATS
    assert read(save(tmp_path / f"rows{suffix}", SHAPES.get(shape, PLAIN))) == expected


AS_SAVED = {
    "blank.jsonl": "\n" + as_jsonl(PLAIN).replace("}\n", "}\n \n"),
    "joined.jsonl": as_jsonl(PLAIN[:1]) + "\ufeff" + as_jsonl(PLAIN[1:]),
    "indented.json": "".join(json.dumps(row, indent=2) for row in PLAIN),
    "wrapped.json": json.dumps({"data": PLAIN}),
    "semicolons.csv": "sep=;\n" + as_csv(PLAIN, delimiter=";"),
    "tabs.TSV": as_csv(PLAIN, delimiter="\t"),
    "title.csv": "Sums for class 3,,\n\n"
    + as_csv(PLAIN).replace("question,answer", " Question,ANSWER ,")
    + ",,\n",
    "joined.csv": as_csv(PLAIN[:1]) + as_csv(PLAIN[1:]),
}


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
@pytest.mark.parametrize("name", AS_SAVED)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, encoding, newline):
    (tmp_path / name).write_bytes(AS_SAVED[name].replace("\n", newline).encode(encoding))
    assert read(tmp_path / name) == PAIRS


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("12345678901234567.5", "12345678901234567.5"),
        ("1e3", "1000"),
        ("100", "100"),
        ("2.50", "2.5"),
        ("1e-999999999", "1E-999999999"),
        ("NaN", None),
    ],
)
def test_a_numeric_answer_is_never_rounded(tmp_path, written, expected):
    (tmp_path / "rows.jsonl").write_text(f'{{"question": "q", "answer": {written}, "solution": "unread"}}')
    assert read(tmp_path / "rows.jsonl") == [("q", expected)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv",
            'question,answer\n"two\nlines",1\none, two,3\n',
            "line 4 has 3 cells where the header has 2",
        ),
        ("a.csv", "question,answer\nq\n", "line 2 has 1 cells"),
        ("a.csv", 'question,answer\nq,1\n"open,2\nq,3\n', "line 3 has a quote"),
        ("a.csv", "question;answer\nq;1,500\n", "line 2 has the answer 1,500.*thousands or a decimal"),
        ("a.csv", "question,answer,Answer\n", "line 1 has two columns named 'answer'"),
        ("a.csv", "text,label\nq,1\n", "no header.*data.prompt_key"),
        ("a.csv", "question,answer\n", "no rows"),
        ("a.csv", "question,answer\nq,1\nTotal,1\n", "line 3 looks like a spreadsheet's total"),
        ("a.jsonl", '{"question": "q"}\n\n{"question": "q",\n{"question": "q"}', "line 3 is not valid JSON"),
        ("a.jsonl", '{"question": "q", "answer": 1, "answer": 2}', "line 1.*'answer' appears twice"),
        ("a.jsonl", '{"question": "q", "images": ["cat.png"]}', "line 1 has an image that cannot be used"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "audio"}]}]}', "neither text"),
        ("a.json", '[{"question": "q"}, {"question": " "}]', "item 2 needs text.* under 'question',"),
        ("a.parquet", "PAR1 and no more", "not a whole Parquet file"),
        ("a.xlsx", "", "Save it as one"),
    ],
)
def test_a_bad_file_is_named_with_the_place_and_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(RolloutError, match=f"{name}.*{message}"):
        read(tmp_path / name)


def test_globs_read_in_order_of_name(tmp_path):
    save(tmp_path / "train-1.parquet", PLAIN[1:])
    save(tmp_path / "train-0.jsonl", PLAIN[:1])
    assert read(tmp_path / "train-*") == read(save(tmp_path / "rows [1].csv", PLAIN)) == PAIRS
    with pytest.raises(RolloutError, match="is a folder"):
        read(tmp_path)


def test_a_hub_dataset_comes_through_the_hub_client(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    commit = "0" * 40
    folder = tmp_path / "datasets--owner--sums/snapshots" / commit / "main"
    folder.mkdir(parents=True)
    save(folder / "train-0.parquet", PLAIN)
    save(folder / "test-0.parquet", PLAIN)
    assert read(f"hf://datasets/owner/sums@{commit}/main/train-*") == PAIRS
    refusals = {
        f"owner/sums@{commit}/val*": "no file that matches",
        "owner/absent/*": "did not supply",
        "owner/sums": "its files",
    }
    for source, message in refusals.items():
        with pytest.raises(RolloutError, match=message):
            read(f"hf://datasets/{source}")


def test_the_command_prints_named_columns_as_harmless_json(tmp_path, capsys):
    path = save(
        tmp_path / "rows.jsonl", [{"Task": "\x1b[2J\u202e", "meta": {"result": 4}, "answer": "unread"}]
    )
    assert main(["data", str(path), "data.prompt_key=task", "data.answer_key=meta.result"]) == 0
    assert capsys.readouterr().out == '{"prompt": "\\u001b[2J\\u202e", "answer": "4"}\n'
    assert main(["data", str(path), "data.prompt_key=task", "data.answer_key=reslt"]) == 2
    assert "line 1 has nothing under 'reslt'" in capsys.readouterr().err
