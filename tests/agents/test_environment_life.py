"""An episode's instance from `reset` to `close`, in its real process."""

import json
import re
import signal
import subprocess
import threading
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from rollout import RolloutError, Sample
from rollout.controller.open_groups import OpenGroups
from rollout.controller.stored_groups import as_resumed, read_groups, write_groups
from rollout.engine.step_loop import StepLoop
from rollout.rewards.scoring import start_scoring
from tests.agents.playing import episodes_of, play, tool_call
from tests.agents.scripted import Reciting
from tests.jobs import ROLLOUT, train, train_on_all
from tests.models import EOS

CODE = Path(__file__).with_name("sample_environments.py")


@pytest.fixture
def model(tiny):
    return tiny(tokenizer=True, max_position_embeddings=2048)


def rows_in(folder, *rows):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return train_on_all(folder / "rows.jsonl")


def environment(name, **options):
    settings = [f"episodes.options.{key}={value}" for key, value in options.items()]
    return [f"episodes.environment={CODE}:{name}", "reward=environment", *settings]


def logs_in(folder):
    return [path.read_text().split() for path in folder.glob("*.log")]


def forget_the_trial(folder):
    assert logs_in(folder) == [["reset", "step", "close"]]
    for path in [*folder.glob("*.log"), *folder.glob("*.ticks")]:
        path.unlink()


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.thorough
def test_close_follows_every_ending_on_the_loop_and_task_of_reset(model, tmp_path, caplog):
    rows = {"prompt": "a"}, {"prompt": "b", "fault": "reset"}, {"prompt": "c", "fault": "close"}
    job = [*rows_in(tmp_path, *rows), *environment("Recorded", folder=tmp_path), "episodes.timeout_s=3"]
    late = r"Recorded.step \(sample_environments.py, line \d+\) gave no answer in 3 s"
    cases = {
        "done": ("finished", None),
        "again": ("max_turns", None),
        "long": ("length", None),
        "raise": ("environment_error", r"ValueError: no move \(sample_environments.py, line \d+\)"),
        "nan": ("environment_error", r"step \(sample_environments.py, line \d+\) gave the reward nan"),
        "wait": ("environment_error", late),
        "block": ("environment_error", late),
        "nap": ("environment_error", late),
        "crash": ("environment_error", "ended its process"),
    }
    with episodes_of(model, *job, "episodes.max_turns=2", "sampling.max_tokens=90") as (
        config,
        task,
        dialogue,
    ):
        forget_the_trial(tmp_path)
        params = config.sampling.params(n=len(cases))
        [episodes] = play(dialogue, task.train[:1], params, lambda _, sample: list(cases)[sample])
        [[unborn], [stuck]] = play(dialogue, task.train[1:], config.sampling.params(n=1), lambda *_: "done")
    for episode, (ending, failure) in zip(episodes, cases.values(), strict=True):
        assert episode.ending == ending
        assert re.search(failure, episode.failure) if failure else episode.failure is None
    assert (unborn.ending, unborn.token_count) == ("environment_error", 0)
    assert "no level" in unborn.failure
    assert (stuck.ending, stuck.environment_reward) == ("finished", 1)
    assert "OSError: stuck" in caplog.text
    assert Counter(map(" ".join, logs_in(tmp_path))) == {
        "reset step close": 8,
        "reset step step close": 1,
        "reset close": 1,
        "reset step": 1,  # the crash
    }


@pytest.mark.parametrize("how", ["the job ends", "the host is killed"])
def test_idle_and_busy_episodes_are_closed_and_an_idle_loop_runs(model, tmp_path, how):
    job = [*rows_in(tmp_path, {"prompt": "a"}), *environment("Recorded", folder=tmp_path)]
    with episodes_of(model, *job) as (_, task, dialogue):
        forget_the_trial(tmp_path)
        example = task.train[0].example
        for episode in ("idle", "wait", "block"):
            dialogue.begin(episode, example).result()
        wait_until(lambda: len(list(tmp_path.glob("*.ticks"))) == 3)
        for episode in ("wait", "block"):
            dialogue.respond(episode, example, [1], 1, episode)
        wait_until(lambda: sum("step" in log for log in logs_in(tmp_path)) == 2)
        if how == "the host is killed":
            dialogue._host._process.kill()
            wait_until(lambda: all("close" in log for log in logs_in(tmp_path)))
    assert sorted(logs_in(tmp_path)) == [["reset", "close"], *[["reset", "step", "close"]] * 2]


@pytest.mark.thorough
def test_a_stop_signal_closes_the_open_episodes(model, tmp_path):
    (tmp_path / "slow.py").write_text(
        "from tests.agents.sample_environments import Recorded\n"
        "class Slow(Recorded):\n"
        "    def step(self, text):\n"
        "        return super().step('done' if text == 'trial' else 'wait')\n"
    )
    job = rows_in(tmp_path, {"prompt": "a", "answer": "trial"}, {"prompt": "b"})
    job += [f"model.path={model}", "device=cpu", f"output_dir={tmp_path}/run", "reward=environment"]
    job += [f"episodes.environment={tmp_path}/slow.py:Slow", f"episodes.options.folder={tmp_path}"]
    job += ["episodes.timeout_s=600", "validation.n=4", f"sampling.stop=[{','.join('abcdefghijklmnopqrst')}]"]
    with subprocess.Popen([*ROLLOUT, "train", *job], cwd=Path(__file__).parents[2]) as process:
        wait_until(lambda: process.poll() or sum("step" in log for log in logs_in(tmp_path)) == 5)
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 128 + signal.SIGTERM
    assert logs_in(tmp_path) == [["reset", "step", "close"]] * 5


def test_no_more_than_max_open_episodes_have_an_instance(model, tmp_path):
    job = ["data.train=seeds:8", *environment("Crowded", folder=tmp_path), "episodes.max_open=3"]
    with episodes_of(model, *job, "episodes.max_turns=1") as (config, task, dialogue):
        groups = play(dialogue, task.train, config.sampling.params(n=4), lambda *_: "?")
    assert {episode.environment_reward for group in groups for episode in group} <= {1, 2, 3}
    assert [len(group) for group in groups] == [4] * 6
    seeds = [problem.example.row["seed"] for problem in task.train + task.val]
    assert sorted(seeds) == list(range(8))


@pytest.mark.thorough
def test_nor_are_more_calls_of_a_function_under_way(model, tmp_path):
    job = [*rows_in(tmp_path, {"prompt": "a", "answer": "7"}), f"episodes.tools=[{CODE}:crowd]"]
    with episodes_of(model, *job, "episodes.max_open=3", "episodes.timeout_s=1") as (_, task, dialogue):
        text = tool_call("crowd", folder=str(tmp_path))
        calls = [dialogue.respond(episode, task.train[0].example, [1], 1, text) for episode in range(18)]
        # The last waits for longer than timeout_s, which its wait does not count against.
        assert {call.result().observations[0]["content"] for call in calls} <= {"1", "2", "3"}


@pytest.mark.thorough
def test_a_slow_episode_keeps_its_state_over_updates_and_starts_again_on_a_resume(model, tmp_path):
    def run(groups, version, **options):
        engine = Reciting(lambda *_: Sample([5, EOS], [-1.0] * 2, [version] * 2, "?", "stop"))
        groups.run(StepLoop(engine), 1, **options)
        return groups.take(1)

    job = ["data.train=seeds:8", *environment("Gated", folder=tmp_path, slow=99), "episodes.max_open=4"]
    with episodes_of(model, *job, "partial.extra_prompts=1") as (config, task, dialogue):
        quick, params, groups = task.train[0], config.sampling.params(n=2), OpenGroups(dialogue)
        slow = replace(quick, example=replace(quick.example, row={"seed": 99}))
        groups.add(0, slow, params, 0)
        for version in 0, 1:
            groups.add(version + 1, quick, params, version)
            assert list(run(groups, version, due_version=version - 2)) == [version + 1]
        assert groups.open_count == len(list(tmp_path.glob("*.open"))) == 2
        write_groups(tmp_path, {0: as_resumed(groups.groups[0], 2)})

        groups.add(3, quick, params, 2)
        threading.Timer(0.3, (tmp_path / "go").touch).start()
        [due] = run(groups, 2, due_version=0).values()
        read_groups(tmp_path, resumed := OpenGroups(dialogue), lambda _: slow, params)
        [again] = run(resumed, 2).values()
    for group, versions in (due, [0, 0, 2, 2]), (again, [2] * 4):
        assert group.first_version == versions[0]
        for episode in group.episodes:
            assert (episode.ending, episode.environment_reward) == ("finished", 1 + 2)
            assert episode.sequences[0].weight_versions.tolist() == versions


def test_each_sample_has_its_own_first_observation_within_its_budget(model, tmp_path):
    rows = (
        {"level": 1},
        {"prompt": [{"role": "system", "content": "S"}, {"role": "user", "content": "Play."}]},
    )
    job = [*rows_in(tmp_path, *rows), *environment("Dice", prefix="'</s>'"), "sampling.max_tokens=40"]
    with episodes_of(model, *job) as (config, task, dialogue):
        bare, led = play(dialogue, task.train, config.sampling.params(n=3), lambda *_: "?")
        [[cramped]] = play(dialogue, task.train[:1], config.sampling.params(n=1, max_tokens=5), None)
    tokenizer = task.chat.codec.tokenizer
    for problem, group, lead in zip(task.train, (bare, led), ("", "Play.\n\n"), strict=True):
        assert len({tuple(episode.prompt_ids) for episode in group}) == 3
        for episode in group:
            chat = [*problem.example.messages[:-1]]
            chat.append({"role": "user", "content": lead + episode.environment_state["text"]})
            assert episode.prompt == (chat if lead else chat[0]["content"])
            expected = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
            assert tokenizer.decode(episode.prompt_ids) == expected
            assert episode.prompt_ids.count(EOS) == list(problem.prompt_ids).count(EOS)
            assert len(episode.prompt_ids) + episode.max_tokens == len(problem.prompt_ids) + 40
    assert "leaves none of max_tokens=5" in cramped.failure


@pytest.mark.thorough
def test_the_trainer_agrees_with_the_engine_on_groups_of_different_prompts(model, tmp_path):
    (tmp_path / "flaky.py").write_text(
        "from tests.agents.sample_environments import Dice\n"
        "class Flaky(Dice):\n"
        "    def reset(self, seed):\n"
        "        assert seed != 2\n"
        "        return self.text\n"
    )
    job = rows_in(tmp_path, *({"seed": seed} for seed in range(4)))
    job += [f"episodes.environment={tmp_path}/flaky.py:Flaky", "reward=environment", "scoring.on_failure=0"]
    job += [f"model.path={model}", "device=cpu", "steps=1", "prompts_per_step=4", "sampling.n=4"]
    job += ["sampling.stop=[a,b,c,d,e,f,g,h]", "scoring.max_failed_fraction=0.5"]
    metrics = train(tmp_path / "run", *job, cwd=Path(__file__).parents[2])[1]
    assert metrics["mismatch/logprob_abs_max"] < 1e-4 < metrics["train/grad_norm"]
    assert metrics["reward/failures"] == 4


@pytest.mark.thorough
def test_a_class_of_tools_keeps_state_within_an_episode(model, tmp_path):
    job = rows_in(tmp_path, {"prompt": "Count.", "target": 5, "level": 1})
    job += [f"episodes.tools=[calculator,{CODE}:Tally]", "reward=environment", "episodes.timeout_s=2"]
    scripts = [
        [
            tool_call("step", amount="2") + tool_call("step", amount="x") + tool_call("step"),
            tool_call("step", amount=3),
            "Done",
        ],
        [
            tool_call("step", amount=1)
            + tool_call("close", gate="A")
            + tool_call("calculator", expression="2*3"),
            ".",
        ],
        [tool_call("step", amount=99)],
    ]
    with episodes_of(model, *job, "sampling.max_tokens=600") as (config, task, dialogue):
        params = config.sampling.params(n=3)
        [[right, wrong, hung]] = play(dialogue, task.train, params, lambda _, sample: scripts[sample].pop(0))

    def results(episode):
        return [message["content"][:28] for message in episode.messages if message["role"] == "tool"]

    assert [tool["function"]["name"] for tool in task.tools] == ["calculator", "close", "step"]
    assert list(task.tools[2]["function"]["parameters"]["properties"]) == ["amount"]
    assert results(right) == ["2", "Error: amount must be of typ", "Error: step raised TypeError", "5"]
    assert results(wrong) == ["1", "A is shut at 1", "6"]
    assert (right.prompt, right.environment_reward, wrong.environment_reward) == ("Count. Reach 5.", 1, 0)
    assert right.environment_state == {
        "columns": ["level", "prompt"],
        "is_right": True,
        "seen": {2: 1, 3: 1},
        "target": 5,
        "total": 5,
        "unit": "sheep",
    }
    assert hung.ending == "environment_error"
    assert hung.failure.startswith("step gave no answer in 2 s")


def test_the_manuals_class_of_tools_runs_on_rows_without_a_prompt(model, tmp_path):
    manual = (Path(__file__).parents[2] / "docs/episodes.md").read_text()
    (tmp_path / "tally.py").write_text(re.search(r"```python\n(class Tally.*?)```", manual, re.DOTALL)[1])
    job = [*rows_in(tmp_path, {"target": 3}), f"episodes.tools=[{tmp_path}/tally.py:Tally]"]
    replies = [tool_call("add", amount=3), "Done"]
    with episodes_of(model, *job, "reward=environment") as (config, task, dialogue):
        [[episode]] = play(dialogue, task.train, config.sampling.params(n=1), lambda *_: replies.pop(0))
    assert (episode.prompt, episode.environment_reward) == ("Reach 3.", 1)


def test_a_crashed_episode_is_a_failure_though_another_reward_scores_it(model, tmp_path):
    job = [*rows_in(tmp_path, {"prompt": "a", "answer": "7"}), f"episodes.tools=[{CODE}:Notebook]"]
    scripts = [[tool_call("write", line="fine"), "7"], ["7" + tool_call("write", line="crash")]]
    with episodes_of(model, *job, "scoring.max_failed_fraction=0.5") as (config, task, dialogue):
        params = config.sampling.params(n=2)
        [group] = play(dialogue, task.train, params, lambda _, sample: scripts[sample].pop(0))
    with start_scoring(config, task) as scoring:
        pending = scoring.begin(task.train[0].example, group, 0)
        [[whole, crashed]] = scoring.finish([pending], lambda: None)
    assert (whole.reward, crashed.reward) == (1, 0)
    assert "write ended its process" in crashed.failure


BAD = """class Game:
    def __init__({init}):
        pass

    def reset({reset}):
        return {first}

    def {step}:
        return {result}
"""
GOOD = {
    "init": "self, row",
    "reset": "self",
    "first": "'go'",
    "step": "step(self, text)",
    "result": "1, 1, 1",
}


def game_in(folder, **changes):
    (folder / "game.py").write_text(BAD.format(**GOOD | changes))
    return ["data.train=seeds:8", f"episodes.environment={folder}/game.py:Game", "reward=environment"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"init": "self"}, "Game.__init__ (game.py, line 2) cannot be called with (row, **episodes.options)"),
        ({"reset": "self, level"}, "reset (game.py, line 5) cannot be called with the row's columns (seed)"),
        ({"first": "1 / 0"}, "raised ZeroDivisionError: division by zero (game.py, line 6)"),
        ({"first": "None"}, "reset (game.py, line 5) returned no observation, and the row has no prompt"),
        ({"first": "'x' * 300"}, "an observation of 300 tokens, which leaves none of max_tokens=256"),
        ({"step": "step(self)"}, "Game.step (game.py, line 8) cannot be called with (text)"),
        ({"step": "move(self)"}, "no step(text). A class whose methods are tools goes in episodes.tools"),
        (
            {"result": "1, 1"},
            "Game.step (game.py, line 8) must return (observation, reward, done), not (1, 1)",
        ),
        ({"result": "1, float('nan'), 1"}, "Game.step (game.py, line 8) gave the reward nan"),
    ],
)
def test_an_environment_that_cannot_work_is_refused_before_a_model_loads(model, tmp_path, changes, message):
    with (
        pytest.raises(RolloutError, match=re.escape(message)),
        episodes_of(model, *game_in(tmp_path, **changes)),
    ):
        pass


def test_an_exception_on_the_trials_reply_is_only_a_warning(model, tmp_path, caplog):
    with episodes_of(model, *game_in(tmp_path, result="1, 1 / int(text), 1")):
        assert "ZeroDivisionError: division by zero (game.py, line 9)" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("episodes.tools=[{0}:Tally]", "Tally and reward=environment go together"),
        ("episodes.tools=[{0}:Notebook] reward=environment", "or a class with get_reward"),
        ("episodes.tools=[{0}:Notebook,{0}:Tally]", "may have one class"),
        ("episodes.tools=[{0}:Notebook] episodes.options.size=1", "unexpected keyword argument 'size'"),
        ("episodes.tools=[calculator] episodes.options.size=1", "are for a class"),
        ("data.train=seeds:5", "need an environment with a reset"),
        ("data.train=seeds:many", "must give the number of rows"),
    ],
)
def test_settings_that_do_not_fit_are_refused(model, overrides, message):
    with pytest.raises(RolloutError, match=message), episodes_of(model, *overrides.format(CODE).split()):
        pass
