"""Several sets in data.train and data.val: as they are typed, and as they are read."""

import json
from collections import Counter

import pytest

from rollout import RolloutError
from rollout.cli.config_files import config_yaml
from rollout.cli.config_tree import UserConfigs
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from tests.training.test_tasks import task_of

TWO = {"aime": "a.jsonl", "math": "b.parquet"}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["data.val=[a.jsonl, data/b.csv.gz]"], {"a": "a.jsonl", "b": "data/b.csv.gz"}),
        (["data.val=[x/test.csv,y/test.csv]"], {"x_test": "x/test.csv", "y_test": "y/test.csv"}),
        (["data.val=[a.csv,a.json,reward.csv]"], {"a": "a.csv", "a_2": "a.json", "reward_2": "reward.csv"}),
        (["data.val=[p-[0-3].jsonl,v1.2/*.csv]"], {"p": "p-[0-3].jsonl", "v1_2": "v1.2/*.csv"}),
        (["data.val={aime: a.jsonl, math: b.parquet}"], TWO),
        (['data.val={"aime":"a.jsonl","math":"b.parquet"}'], TWO),
        (["data={val:{aime:a.jsonl,math:b.parquet}}"], TWO),
        (["data.val.aime=a.jsonl", "+data.val.math=b.parquet"], TWO),
        (["data.val={2024: 'a,b.csv', no: hf://d/${seed}}"], {"2024": "a,b.csv", "no": "hf://d/0"}),
        (["data.val={old: x.csv}", "data.val={aime: a.jsonl}", "data.val.math=b.parquet"], TWO),
        (["data.val=x.csv", "data.val.math-500=010"], {"x": "x.csv", "math-500": "010"}),
        (["data.val=[x.csv,y.csv]", "data.val.x=null", "data.val.y=z.csv"], {"y": "z.csv"}),
        (["data.val.aime=a.jsonl", "data.val=x.csv"], "x.csv"),
        (["data.val.aime=a.jsonl", "data.val=null"], None),
        (["data.val=part-[0-3].jsonl"], "part-[0-3].jsonl"),
        (["data.val=[old] sums.csv"], "[old] sums.csv"),
        (["data.val=[ab]*.[cC][sS][vV]"], "[ab]*.[cC][sS][vV]"),
        (["data.val=[hf://datasets/o/gsm8k/main/test-*]"], {"gsm8k": "hf://datasets/o/gsm8k/main/test-*"}),
        (["data.val={a,b}.csv"], "{a,b}.csv"),
        (["data.val=[old] sums [2]"], "[old] sums [2]"),
    ],
)
def test_sets_mean_what_was_typed_and_read_back(tmp_path, monkeypatch, overrides, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "[old] sums [2]").mkdir()
    config = load_config("train", TrainConfig, overrides)
    assert config.data.val == expected
    (tmp_path / "shown.yaml").write_text(config_yaml(config))
    assert load_config("train", TrainConfig, [], tmp_path / "shown.yaml") == config


def test_sets_in_yaml_files(tmp_path):
    (first := tmp_path / "a.yaml").write_text("data:\n train: [x.csv, 010]\n val:\n  old: x.csv")
    (second := tmp_path / "b.yaml").write_text("data:\n val:\n  no: 1.10\n  2024: b\ndata.train.z: z.csv")
    data = load_config("train", TrainConfig, ["data.val.c=c.csv"], UserConfigs([first, second])).data
    assert data.train == {"x": "x.csv", "010": "010", "z": "z.csv"}
    assert data.val == {"no": "1.10", "2024": "b", "c": "c.csv"}
    assert load_config("train", TrainConfig, ["data.train.z=z.csv"]).data.train == {"z": "z.csv"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.val.reward=a.csv"], "metrics use themselves"),
        (["data.val={a/b: a.csv}"], "letters, digits"),
        (["data.val.a.b=a.csv"], "letters, digits"),
        (["data.val={a: a.csv, a: b.csv}"], "two sets named 'a'"),
        (["data.val={a.csv, b.csv}"], "a name and one path"),
        (["data.val.a=[a.csv,b.csv]"], "one path for each set"),
        (["data.val.a=null"], "no such set"),
        (["data.val=[]"], "names no set"),
        (["validation.n=4", "validation.temperature=0"], "would repeat one sample"),
        (["validation.n=0"], "validation: n must be"),
        (["validation.top_p=2"], "validation: top_p"),
    ],
)
def test_doubtful_sets_and_sampling_are_refused(overrides, message):
    with pytest.raises(RolloutError, match=message):
        load_config("train", TrainConfig, overrides)


def test_sets_are_mixed_and_each_holds_rows_out(tiny, tmp_path):
    first = write_rows(tmp_path / "a.jsonl", [{"question": f"Q{row}", "answer": 1} for row in range(20)])
    second = write_rows(tmp_path / "b.jsonl", [{"problem": f"Q{row}", "solution": 2} for row in range(8, 40)])
    task = task_of(tiny, f"data.train=[{first},{second}]", "data.val_size=6")
    assert Counter(problem.dataset for problem in task.val) == {"a": 5, "b": 6}
    held_out = {problem.example.prompt for problem in task.val}
    assert held_out.isdisjoint(problem.example.prompt for problem in task.train)
    epoch = task.problems_after(0, len(task.train), seed=0)
    assert set(epoch) == set(task.train)
    assert {(problem.dataset, problem.example.answer) for problem in epoch[:10]} == {("a", "1"), ("b", "2")}

    task = task_of(tiny, f"data.val=[{first},{second}]", "data.val_size=25")
    assert Counter(problem.dataset for problem in task.val) == {"a": 20, "b": 25}
    named = task_of(tiny, f"data.train.x={first}")
    assert named.fingerprint() == task_of(tiny, f"data.train={first}").fingerprint()
