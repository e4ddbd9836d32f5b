"""`rollout generate` on a data file."""

import json
import shutil
import signal
import subprocess
import time

import pyarrow
import pyarrow.parquet
import pytest

from rollout import Engine, RolloutError, SamplingParams
from rollout.cli import generate_file
from rollout.cli.main import main
from rollout.data import formats
from rollout.tracking.generations import open_generations
from tests.jobs import ROLLOUT, TIMEOUT_S, run
from tests.training.test_named_sets import write_rows
from tests.training.test_tasks import task_of


def read_lines(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


@pytest.fixture
def command(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "in.jsonl", [{"id": row, "question": f"Q{row // 2}?"} for row in range(12)])
    model = [f"model.path={tiny(tokenizer=True)}", "device=cpu", "engine.max_batch_size=4"]
    return ["generate", *model, "data.path=in.jsonl", "output=out.jsonl", "sampling.max_tokens=12"]


def test_lines_join_back_to_rows_that_are_rendered_as_in_training(command, tiny, tmp_path):
    chats = [[{"role": "user", "content": "Hi" * length}] for length in (3, 90, 1)]
    table = {
        "messages": chats,
        "system": ["Own.", None, None],
        "score": [float("nan"), 1, 2],
        "answer": [1] * 3,
    }
    pyarrow.parquet.write_table(pyarrow.table(table), tmp_path / "in.parquet")
    rows = ["data.system_prompt=Given.", "data.max_prompt_tokens=60", "data.overlong=drop"]
    assert main([*command, *rows, "data.path=in.parquet", "sampling.temperature=0", "--json"]) == 0

    first, overlong, last = lines = read_lines(tmp_path / "out.jsonl")
    assert [(line["row"], line["origin"]) for line in lines] == [
        (row, f"in.parquet, row {row + 1}") for row in range(3)
    ]
    assert first["columns"] == {"messages": chats[0], "system": "Own.", "score": None, "answer": 1}
    assert (overlong["samples"], overlong["skipped"]) == ([], "overlong")
    task = task_of(tiny, *rows, "data.val=in.parquet")
    prompts = [problem.prompt_ids.tolist() for problem in task.val]
    with Engine(tiny(tokenizer=True), device="cpu") as engine:
        groups = engine.generate(prompts, SamplingParams(temperature=0, max_tokens=12))
    for line, group in zip([first, last], groups, strict=True):
        assert line["prompt_ids"] == group.prompt_ids
        assert line["samples"][0]["token_ids"] == group.samples[0].token_ids
        assert line["samples"][0]["text"] == group.samples[0].text


def test_a_file_that_is_cut_anywhere_is_continued_to_the_same_end(command, tmp_path, monkeypatch, capsys):
    # With no seed, and a glob that takes in the output.
    command = [*command, "sampling.n=2", "data.path=*.jsonl"]
    assert main(command) == 0
    assert "0/12 rows" in capsys.readouterr().out
    output = tmp_path / "out.jsonl"
    whole = output.read_bytes()
    assert len({sample["text"] for line in read_lines(output) for sample in line["samples"]}) == 24

    monkeypatch.setattr(generate_file, "MAX_HELD_BYTES", 1)
    line_end = whole.index(b"\n") + 1
    for size in (3, line_end, line_end + 5, len(whole) // 2, len(whole) - 1, len(whole)):
        output.write_bytes(whole[:size])
        assert main([*command, "engine.max_batch_size=7"]) == 0
        assert output.read_bytes() == whole
    assert "already has all 12 rows" in capsys.readouterr().out


@pytest.mark.thorough
def test_signals_lose_no_line(command, tmp_path):
    write_rows(tmp_path / "in.jsonl", [{"question": f"Q{row}?"} for row in range(100)])
    command, output = [*command, "seed=1"], tmp_path / "out.jsonl"
    output.touch()
    for number, status in [(signal.SIGTERM, 143), (signal.SIGKILL, -9)]:
        size, deadline = output.stat().st_size, time.monotonic() + TIMEOUT_S
        with subprocess.Popen([*ROLLOUT, *command], stderr=subprocess.PIPE, text=True) as job:
            while output.stat().st_size <= size and job.poll() is None and time.monotonic() < deadline:
                time.sleep(0.01)
            job.send_signal(number)
            message = job.communicate(timeout=TIMEOUT_S)[1]
        assert job.returncode == status, message
        assert number == signal.SIGKILL or "The same command continues it" in message
    run([*ROLLOUT, *command, "engine.max_batch_size=16", "workers=2"])
    assert main([*command, "engine.max_batch_size=64", "output=whole.jsonl"]) == 0
    assert output.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


def test_no_other_file_is_continued_or_overwritten(command, tmp_path, capsys):
    def refusal(*words):
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        assert main([*command, "seed=0", *words]) == 2
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
        return capsys.readouterr().err

    assert main([*command, "seed=0"]) == 0
    write_rows(tmp_path / "other.jsonl", [{"question": "Q0?"}])
    assert "sampling.n was 1 and is now 2" in refusal("sampling.n=2")
    assert "seed was 0 and is now 1" in refusal("seed=1")
    assert "exact was False and is now True" in refusal("exact=true")
    assert "--raw was False" in refusal("--raw")
    assert "the input's rows differ" in refusal("data.path=other.jsonl")
    assert "Choose another output" in refusal("output=other.jsonl")
    assert "Choose another output" in refusal("output=in.jsonl")
    assert "End its name in .jsonl" in refusal("output=out.parquet")
    assert "Add output=" in refusal("output=null")
    assert "not both" in refusal("a prompt")
    assert "for a data file" in refusal("data.path=null", "a prompt")
    assert "in.jsonl, line 1: a prompt of" in refusal("output=new.jsonl", "data.max_prompt_tokens=2")
    with open_generations(tmp_path / "out.jsonl"):
        assert "Another job is writing" in refusal()
    (tmp_path / "out.jsonl").write_text("my notes")
    assert "line 1 is not what rollout generate wrote" in refusal()


def test_a_file_is_continued_by_the_same_weights_wherever_they_are(command, tiny, tmp_path, capsys):
    model = shutil.copytree(tiny(tokenizer=True), tmp_path / "model")
    assert main([*command, "model.path=model"]) == 0
    whole = (output := tmp_path / "out.jsonl").read_bytes()
    output.write_bytes(whole[: len(whole) // 2])
    shutil.copy(tiny(tokenizer=True, seed=1) / "model.safetensors", model)
    assert main([*command, "model.path=model"]) == 2
    assert "model.path holds other weights" in capsys.readouterr().err
    assert main(command) == 0
    assert output.read_bytes() == whole


@pytest.mark.parametrize("chunk", [1, 7, 2**20])
def test_json_reads_the_same_in_chunks_of_any_size(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(formats, "CHUNK_CHARACTERS", chunk)
    path = tmp_path / "rows.jsonl"
    text = '\n{"a": 1} {"a":\n\n [2,\n true]}\r\n\n{"a": "b"}\n'
    path.write_text(text)
    rows = [(origin.rpartition(" ")[2], row["a"]) for origin, row in formats.read_rows(path, bool, bool)]
    assert rows == [("2", 1), ("2", [2, True]), ("7", "b")]
    for ending, stop in [('{"a":\n1,,\n}\n', "line 9, column 3"), ('{"a":\n', "line 9, column 1")]:
        path.write_text(text + ending)
        with pytest.raises(RolloutError, match=f"line 8 is not valid JSON.*{stop}"):
            list(formats.read_rows(path, bool, bool))
