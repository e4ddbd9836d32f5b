"""Reports of one run and of several, and the terminal, from logs."""

import json
import math
import re
import shutil
from datetime import date
from pathlib import Path
from urllib.parse import unquote

import pytest

from rollout import Sample
from rollout.cli.main import main
from rollout.controller.metrics import record, sample_rows, summarise
from rollout.controller.open_groups import EpisodeGroup
from rollout.data.examples import Example
from rollout.data.prompts import Problem
from rollout.episodes.episode import Episode, Score, Verdict
from rollout.tracking.eval_display import EvalDisplay
from rollout.tracking.logs import RunLogs
from rollout.tracking.metric_groups import group_metrics
from rollout.tracking.progress import ProgressDisplay
from rollout.tracking.terminal import printable
from rollout.tracking.tracker import Tracker
from tests.jobs import read_metrics
from tests.training.test_tracking import MARKUP, Page

STORED = Path(__file__).parents[1] / "reliability/stored"
SHOWN_MARKUP = MARKUP.replace("\x1b", "\\x1b")


def write_run(folder, rows, **settings):
    folder.mkdir(parents=True)
    (folder / "run_config.json").write_text(json.dumps({"output_dir": str(folder), **settings}))
    for step, row in enumerate(rows):
        RunLogs(folder).metrics.append({"step": step, **row})
    return folder


@pytest.fixture
def report(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(*arguments):
        assert main(["report", *map(str, arguments)]) == 0
        return Page(Path(capsys.readouterr().out.strip()).read_text())

    return write


def test_every_metric_is_drawn_and_its_name_stays_text(report, tmp_path):
    own = {
        f"loss/{MARKUP}": 1.5,
        f'"><b>{MARKUP}/x': -1e308,
        "advantage/never": None,
        "train/learning_rate": 1e-6,
    }
    runs = [write_run(tmp_path / name, [{}, own], **{MARKUP: MARKUP + name}) for name in "ab"]
    for page, lines in ((report(runs[0]), 2), (report(*runs), 4)):
        assert not {"script", "img", "b"} & set(page.tags)
        assert (page.tags.count("figure"), page.tags.count("polyline")) == (4, lines)
        assert f"loss/{SHOWN_MARKUP}" in page.text and "1e-06" in page.text


def test_a_held_out_metric_joins_its_twin_in_training():
    names = ["val/reward/mean", "reward/mean", "train/teacher_kl", "val/teacher_kl", "val/pass@2", "own"]
    names += ["val/aime/response/errors", "time/step"]
    assert group_metrics(names) == {
        "reward": {"reward/mean": ["reward/mean", "val/reward/mean"]},
        "val": {"val/pass@2": ["val/pass@2"]},
        "train": {"train/teacher_kl": ["train/teacher_kl", "val/teacher_kl"]},
        "other": {"own": ["own"]},
        "set aime": {"val/aime/response/errors": ["val/aime/response/errors"]},
        "time": {"time/step": ["time/step"]},
    }


def test_a_run_without_rewards_shows_the_teacher_kl(report, tmp_path, capsys):
    rows = [{"val/teacher_kl": 0.5}, {"time/step": 1.0}, {"train/teacher_kl": 0.25, "val/teacher_kl": 0.125}]
    run = write_run(tmp_path / "run", rows)
    sample = {"origin": "line 1", "prompt": "Q", "response": "a reply", "answer": None, "tokens": 2}
    sample |= {"finish_reason": "stop", "reward": None, "rewards": {}, "failure": None}
    RunLogs(run).samples.write("val", 2, [sample])
    text = report(run).text
    assert "KL from the teacher" in text and "held out: 0.125" in text and "a reply" in text
    assert "Reward" not in text and "Best" not in text

    ProgressDisplay(2).show_step(2, rows[2])
    assert capsys.readouterr().out == "step 2/2  teacher KL 0.2500  held-out teacher KL 0.1250\n"
    EvalDisplay({None: 3}).show_step(0, rows[0])
    header, line = capsys.readouterr().out.splitlines()
    assert "teacher KL" in header and "reward" not in header and "0.5000" in line


def test_runs_are_labelled_by_as_few_settings_as_tell_them_apart(report, tmp_path):
    for name, algorithm, clip, seed in (
        ("a", "grpo", 0.2, 0),
        ("b", "dapo", 0.28, 0),
        ("c", "dapo", 0.28, 1),
    ):
        settings = {"algorithm": {"clip_high": clip, "name": algorithm}, "seed": seed, "steps": 9}
        write_run(tmp_path / "all" / name, [{"reward/mean": clip}], **settings)
    text = report("all").text
    assert "#1 algorithm.name=grpo seed=0\n" in text and "#3 algorithm.name=dapo seed=1\n" in text
    assert "algorithm.clip_high0.20.280.28" in text and "steps" not in text
    shutil.copytree("all/a", "again")
    assert "#2 again\n" in report("all/a", "again", "--output", "two.html").text


def test_the_stored_runs_of_every_format_are_drawn(report):
    runs = sorted(path.parent for path in STORED.glob("*/*/metrics.jsonl"))
    counts = [len({key for row in read_metrics(run) for key in row}) - 1 for run in runs]
    for run, count in zip(runs, counts, strict=True):
        page = report(run, "-o", "one.html")
        assert page.tags.count("polyline") > count and "Best" in page.text
        for file in (run / "samples").iterdir():
            shown = Page(Path("one_samples", file.name).with_suffix(".html").read_text()).text
            assert all(printable(json.loads(line)["response"]) in shown for line in file.open())
    page = report(*runs)
    assert page.tags.count("polyline") > sum(counts)
    assert "algorithm.name=ppo" in page.text


def test_an_agents_episode_is_saved_and_shown_with_its_branches(report, tmp_path):
    def said(*texts):
        return [{"role": "assistant" if text[0] == "R" else "user", "content": text} for text in texts]

    search = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": MARKUP}}]}
    calls = [
        ([1], said("Q1", "R1")),
        ([8], said("A helper's task", "R2")),
        ([1, 5, 2], said("Q1", "R1, respelt", "Q2", "R3")),
        ([1, 5, 3], [*said("Q1", "R1"), {"role": MARKUP, "content": MARKUP}, search]),
    ]
    episode = silent = Episode(is_agent=True, is_multi_turn=True, ending="finished")
    for prompt, messages in calls:
        episode = episode.after_call(prompt, Sample([5], [-1.0], [0], "", "stop"), messages, 9)
    episodes = [
        episode.with_score(Score(1.0, {"environment": Verdict(1.0)})),
        silent.with_score(Score(None, {}, "The agent crashed")),
    ]
    groups = [EpisodeGroup(Problem(None, Example("", None, "row")), None, 0, episodes)]
    metrics = summarise(groups)
    assert (metrics["episode/calls_mean"], metrics["episode/sequences_mean"]) == (2, 1.5)

    folder = write_run(tmp_path / "run", [metrics])
    RunLogs(folder).samples.write("train", 0, sample_rows(groups, "train", 0))
    page = report(folder)
    assert not {"script", "img"} & set(page.tags)
    text = " ".join(page.text.split())
    for shown in (
        "Branch 1 1. user Q1 2. assistant: call 1, 1 tokens R1 ↳ branch 3 3. user Q2 4. assistant: call 3",
        "Branch 2 starts afresh 1. user A helper's task",
        f"Branch 3 goes on from message 2 of branch 1 3. {SHOWN_MARKUP} {SHOWN_MARKUP} 4. assistant: call 4",
        "The agent crashed",
        "No call of the agent was answered",
    ):
        assert shown in text


def scored_group(line, rewards, row=None, text="reply"):
    scores = [
        Score(each, {MARKUP: Verdict(each, details={MARKUP: MARKUP}), "b": Verdict()}, advantage=each - 1)
        for each in rewards
    ]
    episodes = [Episode(token_ids=[1], text=text, ending="finished", score=score) for score in scores]
    return EpisodeGroup(Problem(None, Example(text, text, f"line {line};", row or {})), None, 0, episodes)


def test_every_step_has_a_page_that_follows_its_file(report, tmp_path, capsys):
    logs = RunLogs(write_run(tmp_path / "run", [{}] * 120))
    for step in range(120):
        logs.samples.write(
            "train", step, sample_rows([scored_group(1, [0.0], text=f"of {step}.")], "train", step)
        )

    def linked(name="run/report.html"):
        links = re.findall(r'href="([^"]+)" target', Path(name).read_text())
        return [Path(name).parent / unquote(link) for link in links]

    report("run")
    assert (
        all(f"of {step}." in page.read_text() for step, page in enumerate(linked())) and len(linked()) == 120
    )

    kept = linked()[0].stat().st_mtime_ns
    logs.samples.drop_after(1)  # as a resume does
    logs.samples.write("train", 1, sample_rows([scored_group(1, [0.0], text="again")], "train", 1))
    Path("run/report_samples/notes.html").write_text("mine")
    report("run")
    assert "again" in linked()[1].read_text() and linked()[0].stat().st_mtime_ns == kept
    assert sorted(Path("run/report_samples").iterdir()) == [Path("run/report_samples/notes.html"), *linked()]

    report("run", "-o", "a #1?.html")
    assert [page.exists() for page in linked("a #1?.html")] == [True, True]
    linked()[0].write_text("mine")
    assert main(["report", "run"]) == 2
    assert "is not one of the report's pages" in capsys.readouterr().err and linked()[0].read_text() == "mine"


def test_a_large_steps_page_spans_its_rewards_and_keeps_text_as_text(report, tmp_path):
    lines = [line * 7 % 40 for line in range(40)]
    groups = [
        scored_group(line, [line + sample / 100 for sample in range(32)], {MARKUP: [MARKUP]}, MARKUP)
        for line in lines
    ]
    RunLogs(write_run(tmp_path / "run", [{}])).samples.write("train", 0, sample_rows(groups, "train", 0))
    report("run")
    page = Page(Path("run/report_samples/train-000000.html").read_text())
    assert not {"script", "img"} & set(page.tags) and page.tags.count("article") == 64
    assert re.findall(r"line (\d+);", page.text) == ["39", "26", "13", "0"]
    text = " ".join(page.text.split())
    assert "Reward 39.31 Advantage +38.3" in text and "Reward 0 Advantage -1" in text
    assert f"{SHOWN_MARKUP} 39.31 ({SHOWN_MARKUP} {SHOWN_MARKUP})" in text


def test_a_saved_sample_holds_its_rows_columns_in_short_and_without_keys(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", key := "sk-0123456789abcdef")
    small = {"level": 3, "tags": ["a", {"b": None}], "is_hard": True}
    large = {"tests": ["assert f(1) == 2"] * 10**5, "code": "x" * 10**6, "cases": dict.fromkeys(range(10**5))}
    odd = {
        "day": date(2020, 1, 2),
        "weight": math.nan,
        "raw": key.encode(),
        "at_the_cut": "y" * 484 + key * 2,
    }
    logs = RunLogs(tmp_path)
    record(Tracker(logs, ProgressDisplay(1)), [scored_group(1, [0.0], small | large | odd)], "train", 1, None)
    line = logs.samples.path("train", 1).read_text()
    assert len(line) < 5000 and key[:5] not in line
    columns = json.loads(line, parse_constant=pytest.fail)["columns"]
    assert small.items() <= columns.items() and columns["day"] == "2020-01-02"
    *shown, note = columns["tests"]
    assert set(shown) == {"assert f(1) == 2"} and note == f"... {10**5 - len(shown)} more"
    assert columns["code"].startswith("xxx") and columns["code"].endswith("more characters")
