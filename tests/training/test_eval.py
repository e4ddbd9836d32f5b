"""pass@K, sampled validation and `rollout eval`."""

import itertools
import json
from statistics import fmean

import numpy as np
import pytest

from rollout import RolloutError, Sample, SamplingParams
from rollout.cli.config_files import config_yaml
from rollout.cli.config_tree import ConfigTree, UserConfigs
from rollout.cli.evaluate import eval_config
from rollout.cli.main import main
from rollout.config import EvalConfig
from rollout.controller.launch import prepare
from rollout.controller.metrics import pass_rates, sample_rows, summarise
from rollout.controller.open_groups import EpisodeGroup
from rollout.controller.task import Task
from rollout.controller.validation import with_every_sample_counted
from rollout.data.examples import Example
from rollout.data.prompts import Problem
from rollout.episodes.episode import Episode, Score, Verdict
from rollout.rewards.passes import PassRule, pass_at_k, reported_ks
from rollout.rewards.sources import find_rewards
from tests.agents.test_episodes import settings as episode_settings
from tests.jobs import ROLLOUT, read_metrics, run, train, write_sevens
from tests.training.test_named_sets import write_rows
from tests.training.test_tasks import task_of

REWARDS = """
def correct(solution_str, **_):
    remainder = sum(solution_str.encode()) % 8
    if remainder == 0:
        raise ValueError("cannot tell")
    return 1 if remainder < 3 else 0.5

def format_reward(completions, **_):
    return [1] * len(completions)

def brief(completions, **_):
    return [1 / (1 + len(text)) for text in completions]
"""


def by_enumeration(passed, k):
    return fmean(any(drawn) for drawn in itertools.combinations(passed, k))


def test_the_estimator_is_the_mean_over_every_draw():
    for n in range(1, 9):
        for count, k in itertools.product(range(n + 1), range(1, n + 1)):
            passed = [True] * count + [False] * (n - count)
            assert pass_at_k(n, count, k) == pytest.approx(by_enumeration(passed, k), abs=1e-12)
    assert pass_at_k(4096, 1, 2048) == 0.5
    assert [reported_ks(n) for n in (1, 6, 8)] == [[1], [1, 2, 4, 6], [1, 2, 4, 8]]


def test_which_rewards_decide_a_pass(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "r.py").write_text(REWARDS)
    write_sevens(tmp_path / "rows.jsonl", rows=4)

    def rule(*settings):
        return task_of(tiny, "data.train=rows.jsonl", *settings).pass_rule

    assert rule("reward=[format,r.py:brief,exact]", "reward_weights=[5,1,0]").rewards == ["exact"]
    assert rule("reward=[r.py:format_reward,r.py:correct]").rewards == ["correct"]
    assert rule("reward=format") is None
    unclear = "reward=[r.py:correct,r.py:brief]"
    assert rule(unclear) is None
    with pytest.raises(RolloutError, match=r"validation\.pass_rewards=correct"):
        rule(unclear, "validation.n=2")
    with pytest.raises(RolloutError, match="has 'right'"):
        rule(unclear, "validation.pass_rewards=right")

    both = rule(unclear, "validation.pass_rewards=[correct,r.py:brief]")
    for correct, brief, passes in [
        (Verdict(1.0), Verdict(0.7 + 0.2 + 0.1), True),
        (Verdict(1.0), Verdict(0.99), False),
        (Verdict(1.0), Verdict(), True),
        (Verdict(), Verdict(), False),
        (Verdict(1.0), Verdict(failure="raised"), False),
    ]:
        assert both.passes(Score(1.0, {"correct": correct, "brief": brief})) == passes

    by_key = rule(unclear, "validation.pass_rewards=correct/acc")
    gamed, right = (Score(2.0, {"correct": Verdict(2.0, None, {"acc": acc})}) for acc in (0.0, 1.0))
    assert by_key.passes(right) and not by_key.passes(gamed)
    by_key.require_keys([gamed, right])
    with pytest.raises(RolloutError, match=r"correct gave no such number.*\['acc'\]"):
        rule(unclear, "validation.pass_rewards=correct/accuracy").require_keys([gamed, right])
    assert not both.passes(None)


def load_eval_config(overrides, files=()):
    return eval_config(ConfigTree("train", EvalConfig, UserConfigs(files)), overrides)


def test_an_eval_takes_whole_sets_and_none_of_trainings_limits(tiny, tmp_path, caplog):
    rows = write_sevens(tmp_path / "rows.jsonl", rows=600)
    model = f"model.path={tiny(tokenizer=True)}"
    only_training = [
        "sampling.n=1",
        "sampling.temperature=0",
        "workers=16",
        "trainer.class_path=absent.Trainer",
    ]
    config, task = prepare(load_eval_config([model, f"data.val={rows}", *only_training]))
    assert (len(task.train), len(task.val), config.sampling.max_tokens) == (0, 600, 256)
    assert "set validation.n" in caplog.text

    recipe = ["recipe=qwen3_1.7b_gsm8k", model, "sampling.max_tokens=8"]
    config = load_eval_config([*recipe, f"data.val={rows}", "data.train=absent.jsonl"])
    (tmp_path / "shown.yaml").write_text(config_yaml(config))
    assert load_eval_config([], [tmp_path / "shown.yaml"]) == config
    assert len(prepare(config)[1].val) == 600
    assert len(prepare(load_eval_config([model, f"data.val={rows}", "data.val_size=5"]))[1].val) == 5
    with pytest.raises(RolloutError, match=r"needs a value for data\.val"):
        prepare(load_eval_config(recipe))

    held_out = prepare(load_eval_config([model, f"data.train={rows}"]))[1].val
    in_training = task_of(tiny, f"data.train={rows}").val
    assert [problem.example for problem in held_out] == [problem.example for problem in in_training]
    with pytest.raises(RolloutError, match=r"Lower validation\.max_tokens"):
        task_of(tiny, f"data.train={rows}", "validation.max_tokens=510")


@pytest.mark.thorough
def test_an_eval_repeats_a_runs_validation_on_other_workers(tiny, tmp_path, capsys):
    (tmp_path / "r.py").write_text(REWARDS)
    write_sevens(tmp_path / "sevens.jsonl", rows=6)
    write_rows(tmp_path / "same.jsonl", [{"problem": "Again?", "level": 1}] * 4)
    write_rows(tmp_path / "a.jsonl", [{"question": f"R{row}?", "answer": "7"} for row in range(6)])
    write_rows(tmp_path / "b.jsonl", [{"problem": "Once more?", "level": 1}] * 4)
    settings = {
        "model": {"path": str(tiny(tokenizer=True))},
        "device": "cpu",
        "steps": 1,
        "prompts_per_step": 10,
        "output_dir": "run",
        "data": {"train": ["sevens.jsonl", "same.jsonl"], "val": {"a": "a.jsonl", "b": "b.jsonl"}},
        "reward": ["r.py:format_reward", "r.py:correct"],
        "scoring": {"workers": 1, "on_failure": 2},
        "sampling": {"n": 4, "max_tokens": 6},
        "validation": {"n": 6, "max_tokens": 20, "temperature": 0.8},
        "samples": {"prompts": 1},
    }
    (tmp_path / "job.yaml").write_text(json.dumps(settings))
    before, after = train(tmp_path / "run", "--config=job.yaml", cwd=tmp_path)
    mixed = 0.6 * after["train/sevens/reward/mean"] + 0.4 * after["train/same/reward/mean"]
    assert after["reward/mean"] == pytest.approx(mixed)
    saved = (tmp_path / "run/samples/val-000000.jsonl").read_text().splitlines()
    assert [json.loads(line)["dataset"] for line in saved] == ["a"] * 6 + ["b"] * 6
    report = (tmp_path / "run/report.html").read_text()
    assert "Reward on sevens" in report
    assert "pass@K on b" in report

    output = run([*ROLLOUT, "eval", "--config=job.yaml", "workers=2"], cwd=tmp_path)
    assert read_metrics(tmp_path / "run") == [before, after]
    [folder] = (tmp_path / "run/eval").iterdir()
    [metrics] = read_metrics(folder)
    results = {key: value for key, value in before.items() if key.startswith("val/")}
    assert {key: value for key, value in metrics.items() if key.startswith("val/")} == results

    rows = [json.loads(line) for line in (folder / "samples/val-000000.jsonl").read_text().splitlines()]
    assert len({row["response"] for row in rows if row["dataset"] == "b"}) == 4 * 6
    assert max(row["tokens"] for row in rows) == 20
    assert metrics["val/reward/failures"] > 0
    for prefix, names in {"val": "ab", "val/a": "a", "val/b": "b"}.items():
        passed = [row["rewards"]["correct"] == 1 for row in rows if row["dataset"] in names]
        assert passed == [row["passed"] for row in rows if row["dataset"] in names]
        groups = [passed[first : first + 6] for first in range(0, len(passed), 6)]
        for k in (1, 2, 4, 6):
            expected = fmean(by_enumeration(group, k) for group in groups)
            assert metrics[f"{prefix}/pass@{k}"] == pytest.approx(expected)
    assert 0 < metrics["val/pass@1"] < metrics["val/pass@6"]
    [line] = [line for line in output.splitlines() if line.startswith("b ")]
    assert line.split()[1:4] == ["4", f"{metrics['val/b/reward/mean']:.4f}", f"{metrics['val/b/pass@1']:.4f}"]

    assert main(["eval", f"model.path={tiny(tokenizer=True)}", f"output_dir={folder}"]) == 2
    assert "already holds results" in capsys.readouterr().err
    assert read_metrics(folder) == [metrics]


@pytest.mark.thorough
def test_an_eval_of_episodes_on_tensor_parallel_workers(tiny, tmp_path):
    job = episode_settings(tiny(tokenizer=True), tmp_path, ("a", "2"), ("b", "1"), ("broken", "99"))
    job += [f"data.val={tmp_path}/rows.jsonl"]
    job += [f"episodes.environment={tmp_path}/code.py:Counting", "reward=environment", "episodes.max_open=4"]
    job += [f"sampling.stop=[{','.join('abcdefghijklmnopqrst')}]", "scoring.max_failed_fraction=1"]
    job += [
        "scoring.on_failure=1",
        "validation.n=2",
        "validation.temperature=3",
        "validation.pass_threshold=0",
    ]
    assert main(["eval", *job, "workers=2", "tensor_parallel=2", f"output_dir={tmp_path}/eval"]) == 0
    [metrics] = read_metrics(tmp_path / "eval")
    assert metrics["val/episode/turns_mean"] == pytest.approx(4 / 3)
    assert metrics["val/reward/failures"] == 2
    assert metrics["val/pass@1"] == metrics["val/pass@2"] == pytest.approx(2 / 3)


def test_an_episodes_length_is_what_the_model_wrote():
    problem, turn = (
        Problem(np.array([1]), Example("q", "7", "line 1")),
        Sample([5, 6], [0, 0], [0, 0], "", "stop"),
    )
    episode = Episode(max_tokens=200, is_multi_turn=True, score=Score(1.0, {}))
    episode = episode.after_drawing(turn).after_observing([], [9] * 135).after_drawing(turn)
    groups = [EpisodeGroup(problem, SamplingParams(), 0, [episode])]
    metrics = summarise(groups)
    assert (metrics["response/length_mean"], metrics["episode/observation_tokens_mean"]) == (4, 135)
    assert [row["tokens"] for row in sample_rows(groups, "val", 0)] == [4]


@pytest.mark.parametrize(("wrong", "mean"), [(0.0, 0.25), (-1.0, -0.5)])
def test_no_failed_sample_leaves_a_held_out_mean(wrong, mean):
    problem = Problem(np.array([1]), Example("q", "7", "line 1"))
    scores = [
        Score(each, {"math": Verdict(each, details={"acc": float(each == 1)})}) for each in (1.0, wrong)
    ]
    scores.append(Score(None, {"math": Verdict(failure="hung")}, "math hung"))
    episodes = [Episode(ending="finished", score=score) for score in scores]
    episodes.append(Episode(ending="error"))
    group = EpisodeGroup(problem, SamplingParams(n=4), 0, episodes)
    metrics = summarise(with_every_sample_counted([group], Task([], [], find_rewards(["math"], None), 4)))
    assert metrics["reward/mean"] == metrics["reward/math/mean"] == mean
    assert (metrics["reward/math/acc"], metrics["reward/failures"], metrics["response/errors"]) == (
        0.25,
        1,
        1,
    )


def test_a_sample_that_ended_in_an_error_is_saved_and_does_not_pass():
    problem = Problem(np.array([1]), Example("q", "7", "line 1"))
    right = Episode(ending="finished", score=Score(1.0, {"gsm8k": Verdict(1.0)}))
    broken = Episode(ending="error")
    groups, rule = [EpisodeGroup(problem, SamplingParams(n=2), 0, [right, broken])], PassRule(["gsm8k"], 1)
    assert pass_rates(groups, rule) == {"pass@1": 0.5, "pass@2": 1}
    rows = sample_rows(groups, "val", 0, rule)
    assert [(row["passed"], row["finish_reason"]) for row in rows] == [(True, "stop"), (False, "error")]
