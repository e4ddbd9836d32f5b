"""Built-in rewards, and users' functions in real scorers on Ray."""

import json
import os
import re
import signal
import subprocess
from contextlib import contextmanager

import pytest

from rollout import RolloutError
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.controller.launch import prepare
from rollout.episodes.episode import Episode, Score
from rollout.rewards import built_in
from rollout.rewards.scoring import RewardsFailed, start_scoring
from rollout.workers.connection import ray_connection
from tests.agents.servers import wait_until
from tests.jobs import ROLLOUT, tiny_job, train_on_all
from tests.programs import assert_ends, lingering

CHAT = [{"role": "user", "content": "3 + 4?"}]
ROWS = {
    "verl": {
        "prompt": CHAT,
        "data_source": "sums",
        "reward_model": {"ground_truth": "7"},
        "extra_info": {"level": 2},
    },
    "trl": {"prompt": CHAT, "solution": "7"},
    "swift": {"messages": CHAT, "solution": "7"},
    "plain": {"question": "3 + 4?", "answer": 7},
}
FUNCTIONS = """
from __future__ import annotations

import asyncio, dataclasses, os, pathlib, sys, time

import numpy
from neighbour import SEVEN


@dataclasses.dataclass
class Custom:
    text: str


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    assert "torch" not in sys.modules
    right = solution_str == ground_truth
    return {"score": numpy.float32(right), "level": extra_info.get("level", 0), "said": Custom(solution_str)}


async def verl_async(solution_str, ground_truth, **_):
    return solution_str == ground_truth


def trl(prompts, completions, completion_ids, solution, trainer_state, log_metric, **_):
    assert prompts[0][-1]["content"] == "3 + 4?" and completion_ids[0] == [0]
    log_metric("step", trainer_state.global_step)
    return [float(each[0]["content"] == answer) for each, answer in zip(completions, solution)]


def either(completions, answer):
    return numpy.array([each.strip() == str(expected) for each, expected in zip(completions, answer)])


class Swift:
    async def __call__(self, completions, **columns):
        assert [each[-1]["content"] for each in columns["messages"]] == completions
        return [SEVEN in each for each in completions]


def only_sevens(completions, **_):
    return [3 if each == SEVEN else None for each in completions]


def moody(solution_str, **_):
    return eval(solution_str)


async def moody_async(solution_str, **_):
    result = eval(solution_str)
    return await result if asyncio.iscoroutine(result) else result


def ranked(completions, **_):
    values = [eval(each) for each in completions]
    return [value - max(values) for value in values]


def served(solution_str, ground_truth, flag):
    if solution_str == "no code":
        return 0
    if os.path.exists(flag) or ground_truth == "unknown":
        if os.path.isfile(flag):  # a folder lasts
            os.remove(flag)
        raise ConnectionError("no service")
    return int(solution_str)


waiting = []


async def meet(solution_str, **_):
    if solution_str == SEVEN:  # the trial at the start
        return 1
    waiting.append(solution_str)
    while len(waiting) < 3:
        await asyncio.sleep(0.01)
    return 1


def needs_tests(completions, unit_tests):
    return []


def unknown_shape(text, label):
    return 0


def one_for_all(completions):
    return 1.0


def no_score(solution_str):
    return {"accuracy": 1}


def not_a_number(solution_str):
    return float("nan")


def positional(solution_str, /):
    return 0


def batched(data_sources, solution_strs, ground_truths, extra_infos, bonus=0):
    assert (data_sources == "sums").all() and extra_infos[0] is not extra_infos[1]
    assert extra_infos[0]["rollout_reward_scores"] == {}
    return [
        {"score": (text == truth) + bonus, "level": extra["level"]}
        for text, truth, extra in zip(solution_strs, ground_truths, extra_infos)
    ]


def scaled(solution_str, bonus, scale=1):
    return scale * (solution_str == SEVEN) + bonus


class Built:
    def __init__(self, scale):
        self.scale = scale

    def __call__(self, completions, bonus=0):
        return [self.scale * (text == SEVEN) + bonus for text in completions]


def from_state(prompts, environments):
    return [environment.points * len(prompt) for prompt, environment in zip(prompts, environments)]
"""


@pytest.mark.parametrize(
    ("reward", "response", "answer", "value"),
    [
        ("math", "So it is \\boxed{0.5}.", "\\frac{1}{2}", 1),
        ("math", "The answer is $x^2 + 2x + 1$", "We get $\\boxed{(x+1)^2}$.", 1),
        ("math", "5 bags of 240\n#### 1,200", "#### 1200", 1),
        ("math", "It costs 1450000 dollars.", "Add 2.\n#### 1,450,000", 1),
        ("math", "<think>\\boxed{3}</think><answer>\\sqrt{8}</answer>", "2\\sqrt{2}", 1),
        ("math", "#### Step 1\nThe answer is 4", "4", 1),
        ("math", "\\boxed{\\{2, 1\\}}", "\\{1, 2\\}", 1),
        ("math", "\\boxed{2}", "2\\sqrt{2}", 0),
        ("math", "<think>It is 3</think>No idea", "3", 0),
        ("math", "", "0", 0),
        ("exact", " New  York\n", "New York", 1),
        ("exact", "<think>Rome?</think>\n<answer> 東京 </answer>", "東京", 1),
        ("exact", "So \\boxed{f{x}}", "f{x}", 1),
        ("exact", "\\boxed{a} or \\boxed{f{x}}", "f{x}", 0),
        ("exact", "It is Paris", "Paris", 0),
        ("exact", "paris", "Paris", 0),
        ("exact", "", "####", 0),
    ],
)
def test_built_in_rewards(reward, response, answer, value):
    assert built_in.AGAINST_ANSWER[reward](response, answer) == value


@pytest.fixture(scope="module")
def scoring_for(tiny, tmp_path_factory):
    """Its context gives a function from responses to their scores."""
    folder = tmp_path_factory.mktemp("rewards")
    (folder / "mine.py").write_text(FUNCTIONS)
    (folder / "neighbour.py").write_text("SEVEN = '7'")
    (folder / "broken.py").write_text("x = 1\nimport absent_package")

    @contextmanager
    def start(rewards, *overrides, shape="plain"):
        data = folder / f"{shape}.jsonl"
        data.write_text(json.dumps(ROWS[shape]))
        names = [each if each in built_in.BUILT_IN else f"{folder}/{each}" for each in rewards]
        settings = [f"model.path={tiny(tokenizer=True)}", *train_on_all(data)]
        settings += [f"reward=[{','.join(names)}]", "scoring.workers=1", *overrides]
        config, task = prepare(load_config("train", TrainConfig, settings))
        with start_scoring(config, task) as scoring:

            def score(*responses, row=0):
                samples = [
                    Episode(token_ids=[0], text=given) if isinstance(given, str) else given
                    for given in responses
                ]
                return scoring.finish([scoring.begin(task.train[row].example, samples, 5)], lambda: None)[0]

            score.config, score.notes = config.scoring, scoring.notes
            yield score

    with ray_connection(None, 1):
        yield start


@pytest.mark.parametrize("shape", ROWS)
@pytest.mark.thorough
def test_each_trainers_function_works_on_each_trainers_rows(scoring_for, shape):
    names = ["mine.py", *(f"mine.py:{name}" for name in ("verl_async", "trl", "either", "Swift")), "exact"]
    with scoring_for(names, "reward_weights=[1,2,4,8,16,-0.5]", shape=shape) as score:
        right, wrong = score("7", "8")
    assert (right.reward, wrong.reward) == (30.5, 0), (right, wrong)
    assert right.verdicts["compute_score"].details == {
        "level": 2 * (shape == "verl"),
        "said": "Custom(text='7')",
    }
    assert right.verdicts["trl"].details == {"step": 5}
    assert [note.endswith("as chat messages") for note in score.notes] == [False, False, True, False, False]


@pytest.mark.thorough
def test_none_means_that_a_reward_does_not_apply(scoring_for):
    with scoring_for(["mine.py:only_sevens", "format", "math"]) as score:
        scores = score("7", "<think>3</think>\n<answer>14/2</answer>", "<answer>8</answer>")
        assert [each.reward for each in scores] == [4, 2, 0]
    with scoring_for(["mine.py:only_sevens"]) as score:
        assert [(each.reward, each.failure) for each in score("7", "8")] == [
            (3, None),
            (0, "every reward returned None"),
        ]


MISHAPS = {
    "1 / 0": r"raised ZeroDivisionError: division by zero \(",
    "sys.exit(3)": "raised SystemExit",
    "float('nan')": "returned nan, not a finite number",
    "{'score': 1e300}": "returned 1e\\+300",
    "None": "returned None",
    "'1'": "returned '1'",
    "os._exit(1)": "died",
    "time.sleep(999)": r"gave no answer in 0.5 s \(see scoring.timeout_s\)",
}


@pytest.mark.parametrize("function", ["moody", "moody_async"])
@pytest.mark.thorough
def test_a_failure_costs_only_its_own_sample_and_earns_nothing(scoring_for, function, caplog):
    mishaps = MISHAPS | ({"asyncio.sleep(999)": "no answer in 0.5 s"} if "async" in function else {})
    with scoring_for([f"mine.py:{function}"], "scoring.timeout_s=0.5") as score:
        scores = score(*(text for mishap in mishaps for text in (mishap, "2")))
    assert [each.reward for each in scores] == [0, 2] * len(mishaps)
    for failed, message in zip(scores[::2], mishaps.values(), strict=True):
        assert re.search(message, failed.failure)
    assert (
        f"{len(mishaps)} of {len(scores)} samples could not be scored: {len(mishaps)} earn 0" in caplog.text
    )


@pytest.mark.parametrize(
    ("function", "mishap"),
    [("moody", "time.sleep(999)"), ("moody", "os._exit(1)"), ("moody_async", "asyncio.sleep(999)")],
)
@pytest.mark.thorough
def test_the_programs_that_a_failed_call_started_end_with_it(scoring_for, tmp_path, function, mishap):
    with scoring_for([f"mine.py:{function}"], "scoring.timeout_s=0.5") as score:
        lost, _ = score(f"os.system({lingering(tmp_path / 'pid')!r}) or {mishap}", "2")
        assert lost.failure
        assert_ends(tmp_path / "pid")


@pytest.mark.thorough
def test_a_rewards_program_ends_with_a_job_that_is_killed(tiny, tmp_path):
    command = (
        f"{lingering(tmp_path / 'apart')}; echo $$ > {tmp_path}/plain; touch {tmp_path}/on; exec sleep 60"
    )
    (tmp_path / "r.py").write_text(f"import os\ndef compute_score(solution_str):\n    os.system({command!r})")
    job = [*tiny_job(tiny, tmp_path / "rows.jsonl"), "device=cpu", "reward=r.py", "scoring.workers=1"]
    with subprocess.Popen([*ROLLOUT, "train", *job], cwd=tmp_path) as process:
        wait_until(lambda: process.poll() or (tmp_path / "on").exists())
        process.kill()
    assert_ends(tmp_path / "plain")
    assert_ends(tmp_path / "apart")


@pytest.mark.thorough
def test_scorers_that_are_killed_between_steps_cost_no_sample(scoring_for):
    with scoring_for(["mine.py:moody"], "scoring.workers=2", "scoring.on_failure=stop") as score:
        for pid in {each.reward for each in score(*["time.sleep(0.2) or os.getpid()"] * 4)}:
            os.kill(int(pid), signal.SIGKILL)
        assert [each.reward for each in score("1", "2", "3")] == [1, 2, 3]


def test_the_failure_policies(scoring_for):
    with scoring_for(["mine.py:moody"]) as score:
        assert [each.reward for each in score("1", "x", "y")] == [1, 0, 0]
        assert [each.reward for each in score("x", "y")] == [0, 0]
        assert [each.verdicts["moody"].value for each in score("-3", "x", "2")] == [-3, -3, 2]
        assert [each.reward for each in score("-3", "x", "2")] == [-3, -3, 2]
        score.config.on_failure = "skip"
        with pytest.raises(
            RewardsFailed, match=r"2 of 3.*max_failed_fraction.*line 1: moody raised NameError"
        ):
            score("1", "x", "y")
        score.config.max_failed_fraction = 1
        assert [each.reward for each in score("1", "x")] == [1, None]
        with pytest.raises(RewardsFailed, match="2 of 2"):
            score("x", "y")
        score.config.on_failure = -1
        assert [(each.reward, bool(each.failure)) for each in score("1", "x")] == [(1, False), (-1, True)]
        score.config.on_failure = "stop"
        with pytest.raises(RewardsFailed, match="on_failure=stop"):
            score("1", "1", "x")


@pytest.mark.thorough
def test_a_reply_that_fails_a_list_costs_its_neighbours_nothing(scoring_for):
    with scoring_for(["mine.py:ranked"], "scoring.completions=text") as score:
        scores = score("5", "1 / 0", "3", "4")
    assert [(each.reward, bool(each.failure)) for each in scores] == [(0, 0), (-2, 1), (-2, 0), (-1, 0)]


@pytest.mark.thorough
def test_an_outage_is_not_trained_on_and_stops_the_run(scoring_for, tmp_path):
    flag, rows = tmp_path / "down", tmp_path / "rows.jsonl"
    rows.write_text("\n".join(json.dumps({"question": each, "answer": each}) for each in ("7", "unknown")))
    with scoring_for(["mine.py:served"], f"reward_options.flag={flag}", f"data.train={rows}") as score:
        assert [each.reward for each in score("3", "no code", row=1)] == [None, 0]  # the row is at fault
        flag.touch()
        assert [each.reward for each in score("3", "4")] == [3, 4]  # it passed at once
        flag.mkdir()
        assert [each.reward for each in score("no code", "3", "no code")] == [0, None, 0]
        with pytest.raises(RewardsFailed, match=r"2 of 3.*no service"):
            score("3", "4", "no code")


def test_async_calls_wait_together(scoring_for):
    with scoring_for(["mine.py:moody", "mine.py:meet"], "scoring.timeout_s=5") as score:
        # The first reward keeps the scorer busy while the second's calls queue up.
        assert [each.reward for each in score("time.sleep(0.3) or 0", "0", "0")] == [1, 1, 1]


@pytest.mark.thorough
def test_math_that_never_ends_is_a_failure(scoring_for):
    with scoring_for(["math"], "scoring.timeout_s=1") as score:
        endless, sound = score("\\boxed{9^{9^{9^{9}}}}", "7")
    assert (endless.reward, sound.reward) == (0, 1)
    assert "no answer in 1 s" in endless.failure


def test_the_start_says_how_many_rows_no_reply_could_earn(scoring_for, tmp_path):
    answers = ["7", "x^2", [], "\\frac{1}{", "7", [], "yes " * 99]
    rows = [json.dumps({"question": f"Q{row}", "answer": answer}) for row, answer in enumerate(answers)]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    with scoring_for(["math", "exact"], f"data.train={tmp_path}/rows.jsonl") as score:
        for_math, for_exact = score.notes
    assert re.search(r"math on 4 of 8 rows.*line 3 has the answer '\[\]'.*line 4 .*frac", for_math)
    assert re.search("exact on 3 of 8 rows.*line 7 .*longer than sampling.max_tokens=256", for_exact)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("absent.py:f", "Cannot read the reward file.*No such file"),
        ("mine.py:scor", "has no 'scor'. It defines: Custom, compute_score"),
        ("mine.py:SEVEN", "is a str, not a function"),
        ("mine.py:unknown_shape", r"\(mine.py, line \d+\) takes \(text, label\). Give it veRL's"),
        ("mine.py:positional", r"\(mine.py, line \d+\) is called by keyword"),
        ("mine.py:one_for_all", r"returned 1.0, not a list of 2 numbers \(mine.py, line \d+\)"),
        ("mine.py:no_score", r"not a number or a dict with a 'score' \(mine.py, line \d+\)"),
        ("mine.py:Built", r"\(mine.py, line \d+\) cannot be built.*'scale'"),
        ("mine.py:from_state", "needs environments"),
        ("mine.py:needs_tests", r"needs unit_tests, which the data lacks.*'question'"),
        ("broken.py:f", r"did not load: ModuleNotFoundError.*absent_package.*broken.py, line 2"),
    ],
)
@pytest.mark.thorough
def test_an_unusable_reward_is_refused_at_the_start(scoring_for, reward, message):
    with pytest.raises(RolloutError, match=message), scoring_for([reward]):
        pass


@pytest.mark.parametrize("reward", ["null", "[]"])
def test_distillation_needs_no_reward_no_answers_and_no_scorer(tiny, tmp_path, reward, monkeypatch):
    monkeypatch.delattr("rollout.rewards.scoring.ScorerPool")
    data, model = tmp_path / "rows.jsonl", tiny(tokenizer=True)
    data.write_text(json.dumps({"prompt": "3 + 4?"}))
    settings = [f"model.path={model}", *train_on_all(data), f"reward={reward}"]
    with pytest.raises(RolloutError, match=r"Only algorithm\.advantage=none"):
        load_config("train", TrainConfig, settings)
    settings += ["algorithm=distillation", f"teacher.path={model}", "validation.n=2"]
    config, task = prepare(load_config("train", TrainConfig, settings))
    with start_scoring(config, task) as scoring:
        pending = scoring.begin(task.train[0].example, [Episode(token_ids=[0], text="7")] * 2, 0)
        assert scoring.finish([pending], lambda: None) == [[Score(0.0, {})] * 2]


@pytest.mark.thorough
def test_options_reach_each_function_or_class_that_takes_them(scoring_for):
    names = [f"mine.py:{name}" for name in ("batched", "scaled", "Built", "either")]
    options = ["reward_options.bonus=0.5", "reward_options.scale=10", "reward_options.Built.scale=100"]
    with scoring_for(names, *options, shape="verl") as score:
        right, wrong = score("7", "8")
    assert [verdict.value for verdict in right.verdicts.values()] == [1.5, 10.5, 100.5, 1]
    assert [verdict.value for verdict in wrong.verdicts.values()] == [0.5, 0.5, 0.5, 0]
    assert right.verdicts["batched"].details == {"level": 2}
    assert score.notes[2].endswith("and the options scale, bonus")


@pytest.mark.parametrize(
    ("rewards", "option", "message"),
    [
        (["exact"], "bonus=1", r"No reward takes reward_options\.bonus"),
        (["mine.py:batched"], "bonsu=1", r"No reward takes reward_options\.bonsu"),
        (["mine.py:batched", "mine.py:either"], "either.bonus=1", r"takes no reward_options\.either\.bonus"),
        (["mine.py:either"], "answer=1", "gets answer from the data"),
    ],
)
@pytest.mark.thorough
def test_an_option_that_would_be_lost_or_hide_a_column_is_refused(scoring_for, rewards, option, message):
    with (
        pytest.raises(RolloutError, match=message),
        scoring_for(rewards, f"reward_options.{option}", shape="verl"),
    ):
        pass


@pytest.mark.thorough
def test_a_reward_that_fails_its_trial_is_named_by_file_and_line_at_the_start(scoring_for, caplog):
    line = FUNCTIONS.splitlines().index("def not_a_number(solution_str):") + 1
    with scoring_for(["mine.py:not_a_number"]):
        assert f"returned nan, not a finite number (mine.py, line {line})" in caplog.text


@pytest.mark.thorough
def test_trls_environments_hold_each_episodes_state(scoring_for):
    episodes = [
        Episode(token_ids=[0], is_multi_turn=True, prompt=prompt, environment_state={"points": points})
        for prompt, points in (("ab", 3), (None, 5))
    ]
    with scoring_for(["mine.py:from_state"], "episodes.tools=[calculator]", "sampling.max_tokens=8") as score:
        assert [scored.reward for scored in score(*episodes)] == [3 * len("ab"), 5 * len("3 + 4?")]
