"""A row's `data_source` chooses its rewards, and has figures of its own."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from rollout import RolloutError, SamplingParams
from rollout.cli.settings import load_config
from rollout.config import EvalConfig, TrainConfig
from rollout.controller.launch import prepare
from rollout.controller.metrics import record
from rollout.controller.open_groups import EpisodeGroup
from rollout.controller.supervised import Supervised
from rollout.controller.validation import with_every_sample_counted
from rollout.episodes.episode import Episode, Score, Verdict
from rollout.rewards.scoring import start_scoring
from rollout.tracking.logs import RunLogs
from rollout.tracking.progress import ProgressDisplay
from rollout.tracking.tracker import Tracker

GSM8K, MATH, CITIES = "openai/gsm8k", "DigitalLearningGmbH/MATH-lighteval", "geo/cities-v1.5"
ANSWERS = {GSM8K: "72", CITIES: "Paris"}
BY_SOURCE = f"reward_by_source.{CITIES}=exact"


def write_rows(path, answers=ANSWERS):
    """In veRL's shape, two of each source."""
    rows = [
        {
            "data_source": source,
            "prompt": [{"role": "user", "content": f"{path.stem} {source} {number}?"}],
            "reward_model": {"style": "rule", "ground_truth": answer},
        }
        for source, answer in answers.items()
        for number in range(2)
    ]
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.fixture
def load(tiny, tmp_path):
    def prepared(*settings, answers=ANSWERS, schema=TrainConfig):
        data = [
            f"data.{split}={write_rows(tmp_path / f'{split}.jsonl', answers)}" for split in ("train", "val")
        ]
        return prepare(load_config("train", schema, [f"model.path={tiny(tokenizer=True)}", *data, *settings]))

    return prepared


@pytest.fixture
def tracker(tmp_path):
    return Tracker(RunLogs(tmp_path), ProgressDisplay(1, quiet=True))


@pytest.mark.parametrize(
    ("words", "file"),
    [
        ([f"reward_by_source.{MATH}=[math,format]", f"reward_by_source.{CITIES}=a/b.py:f"], ""),
        ([f"reward_by_source={{{MATH}: [math, format], {CITIES}: a/b.py:f}}"], ""),
        ([], f"reward_by_source:\n  {MATH}: [math, format]\n  {CITIES}: a/b.py:f"),
        (
            [f"reward_by_source.{GSM8K}=null", f"reward_by_source.{CITIES}=a/b.py:f"],
            f"reward_by_source:\n  {MATH}: [math, format]\n  {GSM8K}: math\n  {CITIES}: exact",
        ),
    ],
)
def test_a_sources_name_is_read_as_typed(tmp_path, words, file):
    (tmp_path / "mine.yaml").write_text(file)
    config = load_config("train", TrainConfig, words, tmp_path / "mine.yaml")
    assert config.reward_by_source == {MATH: ["math", "format"], CITIES: ["a/b.py:f"]}


def test_each_row_gets_its_own_reward_and_each_source_its_figures(load, tracker):
    config, task = load(BY_SOURCE, "reward_weights=[2]")
    replies = [Episode(token_ids=[1], text=text, ending="finished") for text in ("Paris", "So 72.", "72")]
    with start_scoring(config, task) as scoring:
        scores = scoring.finish([scoring.begin(each.example, replies, 0) for each in task.val], lambda: None)
    assert scoring.notes == [f"By data_source, {GSM8K} (4 rows) gets gsm8k, {CITIES} (4 rows) gets exact"]
    assert [[score.reward for score in own] for own in scores] == [[0, 2, 2]] * 2 + [[1, 0, 0]] * 2

    broken = Episode(token_ids=[1], ending="error")
    groups = [
        EpisodeGroup(problem, SamplingParams(n=4), 0, [*map(Episode.with_score, replies, own), broken])
        for problem, own in zip(task.val, scores, strict=True)
    ]
    record(tracker, with_every_sample_counted(groups, task), "val", 0, 0, task.pass_rule)
    expected = {
        "val/pass@1": 3 / 8,
        "val/reward/gsm8k/mean": 1 / 2,
        "val/reward/exact/mean": 1 / 4,
        "val/openai_gsm8k/pass@1": 1 / 2,
        "val/openai_gsm8k/reward/mean": 1,
        "val/geo_cities-v1_5/pass@1": 1 / 4,
    }
    assert {key: tracker.results().get(key) for key in expected} == expected
    assert "val/openai_gsm8k/reward/exact/mean" not in tracker.results()


def test_a_rows_own_reward_decides_its_pass(load, tmp_path):
    (tmp_path / "mine.py").write_text("def style(solution_str):\n    return 1")
    mine = f"{tmp_path}/mine.py:style"
    rule = load(f"reward=[gsm8k,{mine}]", f"reward_by_source.{CITIES}={mine}")[1].pass_rule

    def passes(gsm8k, style):
        return rule.passes(Score(0, {"gsm8k": Verdict(gsm8k), "style": Verdict(style)}))

    assert [passes(1, 0), passes(0, 1), passes(None, 1), passes(None, 0)] == [True, False, True, False]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([], "line 3: The gsm8k reward needs an answer that is a number"),
        (["reward_by_source.geo/cities=exact"], f"names 'geo/cities', .* have '{CITIES}', '{GSM8K}'"),
        ([BY_SOURCE, "reward=null"], f"line 1: It has no reward, .* '{GSM8K}'"),
        ([BY_SOURCE, f"reward_by_source.{GSM8K}=gsm8k", "reward=math"], "No row would get reward=math"),
        (
            [BY_SOURCE, "validation.pass_rewards=gsm8k"],
            f"No sample could pass where data_source is '{CITIES}'",
        ),
        ([f"reward_by_source.{CITIES}=[]"], "one or more rewards"),
        ([f"reward_by_source.{CITIES}=1"], "must be a name or a list of names"),
        ([f"reward_by_source.{CITIES}=judge"], "reward=judge and judge.path go together"),
        ([f"reward_by_source.{CITIES}=environment"], "for all rows or for none"),
    ],
)
def test_what_would_be_ignored_or_misgraded_is_refused(load, settings, message):
    with pytest.raises(RolloutError, match=message):
        load(*settings)


def test_the_default_reward_goes_if_no_row_gets_it(load):
    _, task = load(BY_SOURCE, f"reward_by_source.{GSM8K}=exact")
    assert [source.name for source in task.rewards] == task.pass_rule.rewards == ["exact"]


def test_an_evaluation_takes_a_runs_mapping_on_other_rows(load, caplog):
    config, task = load(BY_SOURCE, answers={GSM8K: "72"}, schema=EvalConfig)
    assert f"reward_by_source names '{CITIES}'" in caplog.text
    with start_scoring(config, task):
        assert task.pass_rule.rewards == ["gsm8k"]


def test_a_change_of_a_rows_source_is_a_change_of_the_data(load):
    _, task = load(BY_SOURCE)
    first = task.train[0]
    moved = replace(first, example=replace(first.example, row={**first.example.row, "data_source": CITIES}))
    assert replace(task, train=[moved, *task.train[1:]]).fingerprint() != task.fingerprint()


def test_sources_names_are_few_and_clash_with_nothing(load, tmp_path, caplog):
    assert {each.source_name for each in load(answers={GSM8K: "1"})[1].train} == {None}
    sources = dict.fromkeys(["a/b", "a.b", "reward", "train", "é/", "/"], "1")
    _, task = load(f"data.train=[{tmp_path}/train.jsonl]", answers=sources)
    names = ["a_b_2", "a_b", "reward_2", "train_2", "é", "source"]
    assert [each.set_names for each in task.train[::2]] == [["train", name] for name in names]

    _, task = load("reward_by_source.s99=exact", answers={f"s{number}": "1" for number in range(10, 100)})
    names = [each.source_name for each in task.train[::2]]
    assert names == [f"s{number}" for number in range(10, 29)] + ["other_sources"] * 70 + ["s99"]
    assert "90 values of data_source" in caplog.text


def test_supervised_training_has_a_loss_for_each_source(load, build, tracker):
    config, task = load("algorithm=sft")
    policy = build("algorithm=sft")

    def losses(val):
        Supervised(SimpleNamespace(config=config, task=replace(task, val=val)), policy, tracker).validate(0)
        return tracker.results()

    found = losses(task.val)
    unnamed = [replace(problem, source_name=None) for problem in task.val]
    for key, rows in {"": unnamed, "openai_gsm8k/": unnamed[:2], "geo_cities-v1_5/": unnamed[2:]}.items():
        assert found[f"val/{key}loss"] == pytest.approx(losses(rows)["val/loss"], rel=1e-5)
