"""Answers as they are stored, and files as they are kept."""

import bz2
import csv
import gzip
import json
import lzma
import pickle
import random
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from rollout import RolloutError
from rollout.data.examples import RowReader
from rollout.data.sources import find_files

ROWS = [{"question": f"Caf\u00e9 {number}?", "answer": str(number)} for number in range(12)]
PAIRS = [tuple(row.values()) for row in ROWS]
FLOAT32 = pyarrow.float32()


def read(source):
    return [(example.prompt, example.answer) for example in RowReader().read(str(source))]


def read_text(path, text):
    path.write_text(text)
    return read(path)


def save(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = rows if isinstance(rows, pyarrow.Table) else pyarrow.Table.from_pylist(rows)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path)
    elif path.suffix == ".feather":
        with pyarrow.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table)
    elif path.suffix == ".arrow":
        with pyarrow.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)
    elif path.suffix == ".csv":
        path.write_text("".join(",".join(cells) + "\n" for cells in [rows[0], *map(dict.values, rows)]))
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def save_answers(path, answers):
    return save(path, pyarrow.table({"question": ["q"] * len(answers), "answer": answers}))


def save_to_disk(folder, *shards):
    """The layout that `datasets` writes."""
    names = [f"data-{index:05}-of-{len(shards):05}.arrow" for index in range(len(shards))]
    for name, rows in zip(names, shards, strict=True):
        save(folder / name, rows)
    save(folder / "cache-27cf96ab0f087a38.arrow", [{"question": "left by map"}])
    (folder / "dataset_info.json").write_text('{"features": {}}')
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": name} for name in names]}))


@pytest.mark.parametrize("suffix", [".parquet", ".arrow"])
@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (pyarrow.array([0.3, 7, 1e20, 4e-8, None], FLOAT32), ["0.3", "7", f"{10**20}", "0.00000004", None]),
        (pyarrow.array(np.float16([0.3, 2048, np.nan])), ["0.3", "2048", None]),
        (pyarrow.array([0.3], FLOAT32).dictionary_encode(), ["0.3"]),
        (pyarrow.array([0.30000001192092896]), ["0.30000001192092896"]),
        (
            pyarrow.array([[0.3, 7], None, [], [float("nan")]], pyarrow.list_(FLOAT32)),
            ["[0.3, 7]", None, "[]", "[null]"],
        ),
        (pyarrow.array([[0.1, 0.2]], pyarrow.list_(FLOAT32, 2)), ["[0.1, 0.2]"]),
        (
            pyarrow.array([None, {"x": [0.1]}], pyarrow.struct({"x": pyarrow.large_list(FLOAT32)})),
            [None, '{"x": [0.1]}'],
        ),
        (pyarrow.array(["R\u012bga".encode(), b" "]), ["R\u012bga", None]),
        (pyarrow.array(["cafe\u0301", "x\u00b2"]), ["caf\u00e9", "x\u00b2"]),
        (pyarrow.array([["cafe\u0301".encode()]]), ['["caf\u00e9"]']),
        (pyarrow.array([date(2024, 1, 2)]), ["2024-01-02"]),
        (pyarrow.array([[date(2024, 1, 2)]]), ['["2024-01-02"]']),
        (
            pyarrow.array([datetime(2024, 1, 2), datetime(2024, 1, 2, 3)]),
            ["2024-01-02", "2024-01-02 03:00:00"],
        ),
        (pyarrow.array([datetime(2024, 1, 2, tzinfo=UTC)]), ["2024-01-02"]),
        (pyarrow.array([10**9 + 7], pyarrow.timestamp("ns")), ["1970-01-01 00:00:01"]),
        (pyarrow.array([time(9, 30)]), ["09:30:00"]),
        (pyarrow.array([Decimal("2.50"), Decimal("100.00")]), ["2.5", "100"]),
        (pyarrow.array([[Decimal("2.50")]]), ["[2.5]"]),
        (pyarrow.array([True, False]), ["true", "false"]),
        (pyarrow.array(['"Riga"', "5", '["a"]'], pyarrow.json_()), ["Riga", "5", '["a"]']),
    ],
)
def test_a_typed_answer_reads_as_it_was_meant(tmp_path, stored, expected, suffix):
    assert [answer for _, answer in read(save_answers(tmp_path / f"a{suffix}", stored))] == expected


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (pyarrow.array([1.0, 123456789.0], FLOAT32), "row 2 .*last digits"),
        (pyarrow.array(np.float16([1, 2345])), "row 2 .*last digits"),
        (pyarrow.array([b"a", b"\xff"]), "row 2 .*not UTF-8"),
        (pyarrow.array([timedelta(hours=1)]), "row 1 .*timedelta"),
        (pyarrow.array([2**31 - 1], pyarrow.date32()), "column 'answer'"),
    ],
)
def test_an_answer_with_no_sure_text_is_refused(tmp_path, stored, message):
    with pytest.raises(RolloutError, match=message):
        read(save_answers(tmp_path / "a.parquet", stored))


def test_six_digits_survive_float32_across_batches(tmp_path):
    rng = random.Random(0)
    numbers = [Decimal(rng.randrange(-(10**6), 10**6)).scaleb(rng.randrange(-12, 12)) for _ in range(5000)]
    stored = pyarrow.array(
        [{"x": [float(n)]} for n in numbers], pyarrow.struct({"x": pyarrow.list_(FLOAT32)})
    )
    answers = [answer for _, answer in read(save_answers(tmp_path / "a.arrow", stored))]
    assert [json.loads(answer, parse_float=Decimal)["x"][0] for answer in answers] == numbers


def test_numbers_in_a_json_list_are_not_rounded(tmp_path):
    text = '{"question": "q", "answer": [12345678901234567.5, 7.0, "7.0"]}'
    assert read_text(tmp_path / "a.jsonl", text) == [("q", '[12345678901234567.5, 7, "7.0"]')]


@pytest.mark.parametrize(
    ("delimiter", "cell", "expected"),
    [
        (",", "7.0", "7"),
        ("\t", "-120.00", "-120"),
        (",", "3.10", "3.10"),
        (",", "007", "007"),
        ("\t", "1,5", "1,5"),
        (";", "7.0", "7"),
        (";", "1,5", "1.5"),
        (";", "-0,125", "-0.125"),
        (";", "70,0", "70"),
        (";", "1.234,5", "1234.5"),
        (";", "1\u00a0234,50 \u20ac", "1234.5 \u20ac"),
        (";", "1.234.000", "1234000"),
        (";", "12,5%", "12.5%"),
        (";", "1,5E-3", "1.5E-3"),
        (";", "1.5", "1.5"),
        (";", "(1,5)", "(1,5)"),
        (";", "1, 5", "1, 5"),
        (";", "1,2,3", "1,2,3"),
        (";", "10.1.2.3", "10.1.2.3"),
    ],
)
def test_a_number_in_a_cell(tmp_path, delimiter, cell, expected):
    (tmp_path / "a.csv").write_text(f"question{delimiter}answer\n{cell}{delimiter}{cell}\n")
    [example] = pickle.loads(pickle.dumps(list(RowReader().read(str(tmp_path / "a.csv")))))
    assert (example.prompt, example.row["answer"], example.answer) == (cell, cell, expected)


@pytest.mark.parametrize("cell", ["1,500", "7.000", "-12.345 \u20ac"])
def test_thousands_or_a_decimal_is_refused(tmp_path, cell):
    with pytest.raises(RolloutError, match=r"line 2 .*thousands or a decimal"):
        read_text(tmp_path / "a.csv", f"question;answer\nq;{cell}\n")


@pytest.mark.parametrize(
    "pairs",
    [
        [('"To be" is from which play?', "Hamlet"), ("q", "1")],
        [('"never closed', "1"), ("q", "2"), ("r", "3")],
        [('"opened', "1"), ('"whole"', "2"), ("q", '"')],
        [('"""Adds two numbers.""" is a what?', "docstring")],
    ],
)
def test_in_an_unquoted_tsv_a_quote_is_text(tmp_path, pairs):
    assert (
        read_text(tmp_path / "a.tsv", "question\tanswer\n" + "".join(f"{q}\t{a}\n" for q, a in pairs))
        == pairs
    )


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("pair", [('"a" b', "1"), ('"', '""'), ("two\nlines", "a\tb"), ('"a"\nb\tc', "1")])
def test_a_quoted_tsv_reads_back(tmp_path, pair, quoting):
    with (tmp_path / "a.tsv").open("w") as file:
        csv.writer(file, delimiter="\t", quoting=quoting).writerows(
            [("question", "answer"), pair, ("q", "2")]
        )
    assert read(tmp_path / "a.tsv") == [pair, ("q", "2")]


def test_a_quote_never_swallows_rows_silently(tmp_path):
    text = 'question\tanswer\nq\t0\n"open\t1\nr\t2\n5 feet 3"\t3\n'
    with pytest.raises(RolloutError, match="line 3 opens a quote"):
        read_text(tmp_path / "a.tsv", text)
    with pytest.raises(RolloutError, match="line 3 has a quote that is not closed"):  # a quoted file, cut off
        read_text(tmp_path / "a.tsv", 'question\tanswer\n"a ""b"""\t1\nq\t"cut')
    with pytest.raises(RolloutError, match="line 2 has a quote that is not closed"):
        read_text(tmp_path / "a.tsv", '"question"\t"answer"\n"q"\t"cut')


@pytest.mark.parametrize(
    "text",
    [
        'question,answer\nq,0\n"open,1\nr,2\n5 feet 3",3\n',
        'question,answer\n"a, b",0\n"Well, what is 1 + 1?,2\n\nr,2\n5 feet 3",3\n"two\nlines",4\n',
        'question,answer\n"a ""b""",0\nq,"1\nr,2\nHow long?,12"\n',
        '"question","answer"\nq,0\n"open,1\n5 feet 3",3\n',
        'question, answer\nq, 0\n"open, 1\nr, 2\n5 feet 3", 3\n',
        'id;question;answer;note\n1;q;0;\n2;"open;1;\n3;short\n4;r;2;\n5;5 feet 3";3;\n',
        'question,answer\nq,0\n"open,1\nr,2\n"a, b",3\n',
        'question,answer\nq,0\n"open,1\nr,2\n',
        'question,answer\nq,0\n"Half of $1,000?,500\n5 feet 3",3\n',
    ],
)
def test_a_stray_quote_in_a_csv_file_is_refused_with_its_line(tmp_path, text):
    with pytest.raises(RolloutError, match=r"line 3 (opens|has) a quote"):
        read_text(tmp_path / "a.csv", text)


@pytest.mark.parametrize(
    "pair",
    [
        ("Hello, world\nWhat is 2 + 2?", "4"),
        ("Add up:\na,b\n1,2\n3,4", "10"),
        ('Say "a,b"\nor c', "1"),
        ("How many?", "First, 2 * 500.\nThen, stop.\n#### 1,000"),
    ],
)
def test_a_cell_of_several_lines_is_not_taken_for_rows(tmp_path, caplog, pair):
    with (tmp_path / "a.csv").open("w") as file:
        csv.writer(file).writerows([("question", "answer"), pair, ("q", "2")])
    assert read(tmp_path / "a.csv") == [pair, ("q", "2")]
    assert not caplog.text


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize(
    "title",
    [
        "Question, answer and source",
        "Question, answer",
        "Question,Answer",
        "Question",
        "One row each: problem, solution, answer\nMade by Ann, 2024\n",
        "Quiz,question,answer key,,",
        "Read it, answer it",
    ],
)
def test_a_title_is_not_taken_for_the_header(tmp_path, title, delimiter):
    table = "question,answer\nq,1\nproblem,2\n".replace(",", delimiter)
    if title == "Question,Answer" and delimiter != ",":  # nothing tells it from a header
        with pytest.raises(RolloutError, match="line 2 has 1 cells"):
            read_text(tmp_path / "a.csv", f"{title}\n{table}")
    else:
        assert read_text(tmp_path / "a.csv", f"{title}\n{table}") == [("q", "1"), ("problem", "2")]


def test_a_row_is_not_taken_for_the_header(tmp_path):
    text = "question,answer\nup,down\ninput,output\nproblem,solution\n"
    assert len(read_text(tmp_path / "a.csv", text)) == 3
    assert len(read_text(tmp_path / "a.csv", text.replace("question,", "question, "))) == 3
    with pytest.raises(RolloutError, match="line 1 and line 4 both look like the header"):
        read_text(tmp_path / "a.csv", text.replace("question,answer", "prompt,opposite"))


@pytest.mark.parametrize("cell", ["nan", "#DIV/0!", "#N/A"])
def test_a_cell_that_may_be_a_gap_is_pointed_out(tmp_path, caplog, cell):
    assert read_text(tmp_path / "a.csv", f"question,answer\nq,nanny\nq,{cell}\n")[1] == ("q", cell)
    assert f"line 3 has the cell {cell}" in caplog.text


def test_a_tsv_of_one_column_may_have_commas(tmp_path):
    assert read_text(tmp_path / "a.tsv", "question\none, two\n") == [("one, two", None)]


@pytest.mark.parametrize("prompt", ["sum", "Total", "Subtotal:"])
def test_only_a_row_that_adds_up_is_refused_as_a_total(tmp_path, caplog, prompt):
    rows = "question;answer\na;1,5\nb;2\n"
    assert read_text(tmp_path / "a.csv", f"{rows}{prompt};4\n")[2] == (prompt, "4")
    assert "line 4 is read as a prompt" in caplog.text
    assert read_text(tmp_path / "a.csv", f"{rows}{prompt};3,5\nc;1\n")[2] == (prompt, "3.5")
    assert read_text(tmp_path / "a.csv", f"question,answer\n{prompt},0\n") == [(prompt, "0")]
    with pytest.raises(RolloutError, match="line 4 looks like a spreadsheet's total"):
        read_text(tmp_path / "a.csv", f"{rows}{prompt};3,5\n")


COMPRESSORS = {
    ".gz": gzip.compress,
    ".GZ": lambda raw: gzip.compress(raw[:99]) + gzip.compress(raw[99:]),  # as `cat` joins them
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda raw: pyarrow.compress(raw, "zstd", asbytes=True),
    ".lz4": lambda raw: pyarrow.compress(raw, "lz4", asbytes=True),
    ".br": lambda raw: pyarrow.compress(raw, "brotli", asbytes=True),
}


@pytest.mark.parametrize("codec", COMPRESSORS)
@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet", ".feather"])
def test_a_compressed_file_is_read_whole_or_refused(tmp_path, suffix, codec):
    compressed = COMPRESSORS[codec](save(tmp_path / f"a{suffix}", ROWS).read_bytes())
    path = tmp_path / f"a{suffix}{codec}"
    path.write_bytes(compressed)
    assert read(path) == PAIRS
    path.write_bytes(compressed[:-10])
    with pytest.raises(RolloutError, match="is not a whole"):
        read(path)


def test_the_json_that_pandas_writes_by_default(tmp_path):
    text = '{"question": {"3": "q", "1": "r"}, "answer": {"3": 7.0, "1": null}}'
    assert read_text(tmp_path / "a.json", text) == [("q", "7"), ("r", None)]


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl", ".csv", ".arrow"])
def test_a_folder_of_parts_is_read_in_natural_order(tmp_path, caplog, suffix):
    folder = tmp_path / "test [1]"
    for number, row in enumerate(ROWS):
        save(folder / f"part-{number}{suffix}", [row])
    save(folder / f"_temporary/part-0{suffix}", ROWS)
    for name in ("_SUCCESS", f".part-0{suffix}.crc", f"._part-0{suffix}", "README.md", "metadata.json"):
        (folder / name).write_text("{}")
    assert read(folder) == PAIRS
    assert not caplog.text
    (folder / "part-12.zip").touch()
    assert read(folder) == PAIRS
    assert "not read: part-12.zip" in caplog.text


def test_a_partitioned_table_keeps_its_columns(tmp_path):
    rows = [row | {"level": index // 4, "source": "a/b"} for index, row in enumerate(ROWS)]
    table = pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_to_dataset(table, tmp_path, partition_cols=["source", "level"])
    assert [example.row for example in RowReader().read(str(tmp_path))] == rows


def test_a_saved_dataset_is_read_one_split_at_a_time(tmp_path):
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["easy"]}')
    save_to_disk(tmp_path / "easy", ROWS[:5], ROWS[5:])
    assert read(tmp_path / "easy") == read(tmp_path) == PAIRS
    save_to_disk(tmp_path / "hard", ROWS)
    with pytest.raises(RolloutError, match=f"several splits.*as in {tmp_path}/easy.$"):
        read(tmp_path)
    (tmp_path / "easy/data-00001-of-00002.arrow").unlink()
    with pytest.raises(RolloutError, match=r"Cannot read.*data-00001"):
        read(tmp_path / "easy")


@pytest.mark.parametrize(
    ("wanted", "other"),
    [
        ("train.jsonl", "test.jsonl"),
        ("data/train-00000-of-00001.parquet", "data/validation-00000-of-00001.parquet"),
        ("easy-00000-of-00001.parquet", "hard-00000-of-00001.parquet"),
        ("main/train-0.parquet", "socratic/train-0.parquet"),
        ("gsm8kTrain.csv", "gsm8kDev.csv"),
        ("all.jsonl", "testset.jsonl"),
        ("split=train/0.parquet", "split=test/0.parquet"),
        ("rows.csv", "rows.parquet"),
    ],
)
def test_tables_in_one_folder_are_never_mixed(tmp_path, wanted, other):
    save(tmp_path / wanted, ROWS)
    assert read(tmp_path) == PAIRS
    save(tmp_path / other, ROWS)
    with pytest.raises(RolloutError, match="is a folder with several") as refusal:
        read(tmp_path)
    advice = str(refusal.value).partition("as in ")[2].removesuffix(".")
    assert find_files(advice) == [tmp_path / wanted]


def test_a_folder_that_lacks_data_is_refused(tmp_path):
    refusals = {tmp_path: "no data files", "": "is empty", "~nobody-at-all/a.csv": "No such file"}
    for source, message in refusals.items():
        with pytest.raises(RolloutError, match=message):
            read(source)
    save(tmp_path / "train-00001-of-00002.parquet", ROWS)
    with pytest.raises(RolloutError, match="names say that there are 2"):
        read(tmp_path)
