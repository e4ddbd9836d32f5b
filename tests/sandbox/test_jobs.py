"""reward=code and the python tool, as a job's settings name them."""

import json

import pytest

from rollout import RolloutError, SamplingParams
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.controller.launch import prepare
from rollout.episodes.episode import Episode
from rollout.rewards.scorer import Scorer
from rollout.rewards.signatures import Case
from tests.agents.playing import episodes_of, play, tool_call
from tests.jobs import train_on_all


@pytest.fixture
def task_of(tiny, tmp_path):
    def task_of(rows, *overrides):
        (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        settings = [f"model.path={tiny(tokenizer=True)}", *train_on_all(data), *overrides]
        return prepare(load_config("train", TrainConfig, settings))

    return task_of


def test_a_scorer_grades_rows_and_reports_a_lost_sandbox_as_a_failure(task_of, monkeypatch, caplog):
    rows = [{"prompt": "One.", "test_list": ["assert f() == 1"]}, {"prompt": "Two.", "test_list": []}]
    config, task = task_of(rows, "reward=[code,format]", "code.packages=[]")
    assert "rows.jsonl, line 2 has no tests" in caplog.text
    assert task.pass_rule.rewards == ["code"]
    [problem] = task.train
    scorer = Scorer()
    scorer.start(task.rewards, task.columns, "", 60, 1, {}, config.code.limits())

    def verdict(reply):
        return scorer.run([Case(0, problem.example, [Episode(token_ids=[0], text=reply)], 0)])[0][0]

    assert [verdict(f"def f(): return {number}").value for number in (1, 2)] == [1, 0]
    assert verdict("open('file', 'w')\ndef f(): return 1").value == 1  # so the next needs a new sandbox
    monkeypatch.setenv("PATH", "")
    lost = verdict("def f(): return 1")
    assert lost.value is None and "bwrap is not on PATH" in lost.failure
    with pytest.raises(RolloutError, match="apt install bubblewrap"):
        Scorer().start(task.rewards, task.columns, "", 60, 1, {}, config.code.limits())


def test_a_resume_would_see_changed_tests(task_of):
    rows = [{"prompt": "One.", "test_list": [f"assert f() == {number}"]} for number in (1, 2)]
    assert len({task_of([row], "reward=code")[1].fingerprint() for row in rows}) == 2


def test_only_the_rows_of_a_source_that_gets_the_reward_need_tests(task_of):
    rows = [
        {"prompt": "One.", "data_source": "mbpp", "test_list": ["assert f() == 1"]},
        {"prompt": "Two.", "data_source": "sums", "answer": "2"},
    ]
    assert len(task_of(rows, "reward_by_source.mbpp=code")[1].train) == 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["code.timeout_s=5"], "Nothing would read code.timeout_s"),
        (["reward=code", "code.timeout_s=60"], "larger scoring.timeout_s"),
        (["episodes.tools=[python]", "episodes.timeout_s=5"], "larger episodes.timeout_s"),
        (["reward=code", "code.packages=[scikit-learn]"], "names to import"),
    ],
)
def test_settings_that_could_not_hold_are_refused(overrides, message):
    with pytest.raises(RolloutError, match=message):
        load_config("train", TrainConfig, overrides)


@pytest.mark.thorough
def test_the_python_tool_answers_in_an_episode(tiny):
    programs = ["x = 6\nprint('six')\nx * 7", "x", "import time; time.sleep(20)"]
    turns = iter(["".join(tool_call("python", code=program) for program in programs), "42"])
    settings = [
        "episodes.tools=[python]",
        "code.timeout_s=0.5",
        "code.packages=[]",
        "sampling.max_tokens=900",
    ]
    with episodes_of(tiny(tokenizer=True, max_position_embeddings=4096), *settings) as (_, task, dialogue):
        params = SamplingParams(n=1, max_tokens=900, seed=0)
        [[episode]] = play(dialogue, task.train[:1], params, lambda *_: next(turns))
    assert list(task.tools[0]["function"]["parameters"]["properties"]) == ["code"]
    value, error, stopped = (message["content"] for message in episode.messages if message["role"] == "tool")
    assert value == "six\n42"
    assert error.startswith("Error: NameError") and 'File "program.py", line 1' in error
    assert stopped == "Error: it passed code.timeout_s=0.5"
