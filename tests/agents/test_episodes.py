"""Tools and environments in their real processes, and episodes through the real engine and trainer."""

import json
import re
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from rollout import Engine, RolloutError, Sample
from rollout.bench.partial_timings import LocalWorker
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.controller.launch import prepare
from rollout.controller.open_groups import OpenGroups
from rollout.controller.stored_groups import read_groups, write_groups
from rollout.engine.step_loop import StepLoop
from rollout.episodes.dialogue import start_dialogue
from rollout.episodes.episode import OBSERVED
from rollout.redaction import secret_values
from tests.agents.scripted import ANSWER, CALL, OBSERVATION, PROMPT, TWELVE, Reciting, ids_of
from tests.jobs import train_on_all
from tests.models import EOS, load_reference, reference_logprobs
from tests.programs import assert_ends, lingering
from tests.reliability.live import live_job, strike

CACHED = "episode/cached_prompt_fraction"
CODE = '''
import asyncio, os, re, signal, time


async def act(how: str, command: str = ""):
    """Acts.

    Args:
        how: In which way.
        command: What to run first.
    """
    if command:
        os.system(command)
    if how == "nap":
        signal.alarm(0)  # as code with a timeout of its own does
        time.sleep(99)
    if how == "spin":
        re.match("(a+)+b", "a" * 99)  # never gives the interpreter back
    if how == "crash":
        os._exit(1)
    while how.startswith("/") and not os.path.exists(how):
        await asyncio.sleep(0.01)
    return {"long": "x" * 99, "object": {"é": 1}}.get(how) or 1 / len(how)


def undocumented(x):
    pass


class Counting:
    def __init__(self, row):
        self.left = int(row["answer"])

    def step(self, text):
        self.left -= 1
        if text == "hang":
            time.sleep(99)
        if text == "wrong" or self.left == 98:
            return "nonsense"
        return f"{self.left} left", len(text), self.left == 0
'''


def settings(model, folder, *rows):
    (folder / "code.py").write_text(CODE)
    (folder / "rows.jsonl").write_text("\n".join(json.dumps({"question": q, "answer": a}) for q, a in rows))
    files = train_on_all(folder / "rows.jsonl")
    return [f"model.path={model}", "device=cpu", *files]


@pytest.fixture
def start(scripted, tmp_path):
    with ExitStack() as stack:

        def begin(*overrides):
            given = [
                *settings(scripted, tmp_path, ("sum", "36")),
                *(each.format(tmp_path) for each in overrides),
            ]
            config, task = prepare(load_config("train", TrainConfig, given))
            dialogue = stack.enter_context(start_dialogue(config, task.episode_code, task.tools, task.chat))
            return config, task.train[0], dialogue

        yield begin
    assert not [
        each for each in psutil.Process().children(recursive=True) if "episodes.host" in str(each.cmdline())
    ]


def call(**arguments):
    return f"<tool_call>{json.dumps({'name': 'act', 'arguments': arguments})}</tool_call>"


@pytest.mark.thorough
def test_turn_two_starts_with_turn_ones_ids_and_reuses_their_kv(scripted, start):
    config, problem, dialogue = start("episodes.tools=[calculator]")
    engine, groups, submitted = Engine(scripted, device="cpu"), OpenGroups(dialogue), []
    submit = engine.submit
    engine.submit = lambda prompt, *rest, **options: (
        submitted.append(prompt.text) or submit(prompt, *rest, **options)
    )
    groups.add(0, problem, config.sampling.params(n=1, top_k=1), version=0)
    groups.run(StepLoop(LocalWorker(engine)), 1, -1)
    [episode] = groups.take(1)[0].episodes

    first, observed, second = [*ids_of(CALL), EOS], ids_of(OBSERVATION), [*ids_of(ANSWER), EOS]
    assert TWELVE in dialogue.chat.codec.tokenizer.encode(CALL)  # which re-tokenising would give
    assert submitted == [ids_of(PROMPT), ids_of(PROMPT) + first + observed]
    assert episode.token_ids == first + observed + second
    assert episode.weight_versions == [0] * len(first) + [OBSERVED] * len(observed) + [0] * len(second)
    assert (episode.text, episode.ending, episode.messages[1]["content"]) == (ANSWER, "finished", "36")
    assert engine.counters.cached_tokens > len(ids_of(PROMPT)) + len(first) - 18
    exact = reference_logprobs(load_reference(scripted), ids_of(PROMPT), episode.token_ids).tolist()
    for ours, theirs, version in zip(episode.logprobs, exact, episode.weight_versions, strict=True):
        assert ours == (0 if version == OBSERVED else pytest.approx(theirs, abs=1e-4))


@pytest.mark.thorough
def test_the_trainer_agrees_on_every_drawn_token_and_a_lost_engine_changes_nothing(scripted, tmp_path):
    overrides = ["episodes.tools=[calculator]", "sampling.top_k=1", "sampling.n=2", "prompts_per_step=2"]
    with live_job(tmp_path, [*settings(scripted, tmp_path, ("sum", "36")), *overrides]) as job:
        expected = job.step()
        assert expected["mismatch/logprob_abs_max"] < 1e-4
        assert expected["train/tokens"] == 4 * (len(ids_of(CALL + ANSWER)) + 2)
        assert (expected["reward/mean"], expected["episode/turns_mean"]) == (1, 2)
        job.rewind()
        job.in_engine(strike, "step", 9, len(CALL) + 5)  # in the second turn
        found = job.step()
        assert found.pop(CACHED) < expected.pop(CACHED)  # the cache was lost with the engine
        assert found == pytest.approx(expected, abs=1e-4)
        assert "time/recover" in job.folder.logs.metrics.rows()[2]


def test_whatever_goes_wrong_with_a_tool_becomes_an_observation(start):
    options = "episodes.timeout_s=1", "episodes.max_observation_characters=20", "episodes.max_turns=2"
    _, problem, dialogue = start("episodes.tools=[{}/code.py:act]", *options)
    cases = {
        call(how="object"): '{"é": 1}',
        call(how="long"): "x" * 20 + "\n[79 more characters were cut]",
        call(how=""): "Error: act raised ZeroDivisionError",
        call(how="spin"): "Error: act gave no answer in 1 s",
        call(how="crash"): "Error: act ended its process",
        call(why="so"): "Error: act raised TypeError",
        call().replace("act", "sing"): "Error: there is no tool 'sing'; use one of act",
        "<tool_call>{'name'": "Error: the tool call is not valid JSON",
        call() * 17: "Error: a turn may have at most 16",
    }
    responses = [dialogue.respond(0, problem.example, [1], 1, text) for text in cases]
    for response, expected in zip(responses, cases.values(), strict=True):
        [observation] = response.result().observations
        assert observation["content"].startswith(expected)
        assert (response.result().ending, response.result().tool_errors) == (
            None,
            expected.startswith("Error"),
        )
    assert dialogue.respond(0, problem.example, [1], 2, call()).result().ending == "max_turns"


@pytest.mark.parametrize(
    ("how", "observation"),
    [("a", "1.0"), ("spin", "no answer in 1 s"), ("nap", "no answer in 1 s"), ("crash", "ended its process")],
)
@pytest.mark.thorough
def test_the_programs_that_a_tool_started_end_with_its_call(start, tmp_path, how, observation):
    _, problem, dialogue = start("episodes.tools=[{}/code.py:act]", "episodes.timeout_s=1")
    response = dialogue.respond(
        0, problem.example, [1], 1, call(how=how, command=lingering(tmp_path / "pid"))
    )
    assert observation in response.result().observations[0]["content"]
    assert_ends(tmp_path / "pid")


def test_a_call_that_is_under_way_ends_with_its_host(start, tmp_path):
    _, problem, dialogue = start("episodes.tools=[{}/code.py:act]", "episodes.timeout_s=99")
    command = f"{lingering(tmp_path / 'pid')}; touch {tmp_path / 'begun'}"
    response = dialogue.respond(0, problem.example, [1], 1, call(how="nap", command=command))
    dialogue.respond(1, problem.example, [1], 1, call(how=str(tmp_path / "begun"))).result()
    dialogue._host._process.kill()
    assert_ends(tmp_path / "pid")
    assert "ended its process" in response.result().observations[0]["content"]


DICE = '''
import random, numpy.random, torch


def act():
    """Draws."""
    return [random.random(), numpy.random.rand(), torch.rand(2).tolist()]
'''


@pytest.mark.thorough
def test_each_call_draws_its_own_random_numbers(start, tmp_path):
    (tmp_path / "dice.py").write_text(DICE)
    _, problem, dialogue = start("episodes.tools=[{}/dice.py:act]")
    observations = dialogue.respond(0, problem.example, [1], 1, call() * 2).result().observations
    first, second = (json.loads(each["content"]) for each in observations)
    assert [one == other for one, other in zip(first, second, strict=True)] == [False] * 3


TELLING = '''
import logging, os

def act():
    """Tells."""
    print("sent", os.environ["SEARCH"], flush=True)
    logging.warning("refused %s", os.environ["SERVICE_TOKEN"])
    return "used " + os.environ["SEARCH"]
'''


@pytest.mark.thorough
def test_a_key_that_a_tool_prints_or_returns_is_not_shown_or_stored(start, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(secret_values, "_variable_of", {"sesame": "SEARCH"})  # as for an option named token
    monkeypatch.setenv("SEARCH", "sesame")
    monkeypatch.setenv("SERVICE_TOKEN", "sk-7392x0481")
    (tmp_path / "telling.py").write_text(TELLING)
    config, problem, dialogue = start("episodes.tools=[{}/telling.py:act]", "sampling.n=2")

    def played(groups):
        lines = {(0, 0): call()}
        engine = Reciting(lambda *key: Sample([5, EOS], [-1.0] * 2, [0] * 2, lines.pop(key, "done"), "stop"))
        groups.run(StepLoop(engine), 1)
        return [episode.token_ids for episode in groups.groups[0].episodes]

    groups, resumed = OpenGroups(dialogue), OpenGroups(dialogue)
    groups.add(0, problem, config.sampling.params(), version=0)
    with_key, without_key = played(groups)
    assert "sesame" in dialogue.chat.codec.decode(with_key)
    printed = capfd.readouterr()
    assert "sent ${oc.env:SEARCH}" in printed.out and "refused ${oc.env:SERVICE_TOKEN}" in printed.err

    write_groups(tmp_path, groups.groups)
    assert "sesame" not in (tmp_path / "open_groups.json").read_text()
    read_groups(tmp_path, resumed, lambda _: problem, config.sampling.params())
    assert [episode.token_ids for episode in resumed.groups[0].episodes] == [[], without_key]
    assert played(resumed) == [with_key, without_key]


def test_a_slow_tool_stalls_nobody_and_an_observation_counts_against_the_budget(start, tmp_path):
    config, problem, dialogue = start("episodes.tools=[{}/code.py:act]", "sampling.max_tokens=60")
    groups, gate, order = OpenGroups(dialogue), tmp_path / "gate", []
    for number in range(22):
        groups.add(number, problem, config.sampling.params(n=1), version=0)
    lines = {(number, 0): call(how=str(gate)) for number in range(20)}
    lines |= {(20, 0): call(how="a"), (21, 0): call(how="long")}

    def on_complete(number):
        order.append(number)
        if len(order) == 2:  # the slow tools can end only after the other episodes have
            gate.touch()

    def reply(*key):
        return Sample([5, EOS], [-1.0] * 2, [0] * 2, lines.pop(key, "done"), "stop")

    groups.run(StepLoop(Reciting(reply)), 22, -1, on_complete)
    *others, overlong = (group.episodes[0] for group in groups.take(22).values())
    assert sorted(order[:2]) == [20, 21]
    assert {(each.ending, each.tool_errors, len(each.messages)) for each in others} == {("finished", 0, 3)}
    assert (overlong.ending, overlong.finish_reason, overlong.token_ids) == ("length", "length", [5, EOS])


def test_each_episode_has_its_own_environment_and_a_fault_ends_only_that_one(start):
    _, problem, dialogue = start(
        "episodes.environment={}/code.py:Counting", "reward=environment", "episodes.timeout_s=1"
    )

    for episode in ("a", "b", "hang", "wrong"):
        assert dialogue.begin(episode, problem.example).result().failure is None

    def step(episode, text):
        return dialogue.respond(episode, problem.example, [1], 1, text).result()

    assert [step(each, "ab").observations[0]["content"] for each in "aab"] == [
        "35 left",
        "34 left",
        "35 left",
    ]
    for text, cause in (("hang", "no answer in 1 s"), ("wrong", "must return (observation, reward, done)")):
        response = step(text, text)
        assert response.ending == "environment_error"
        assert cause in response.failure
    assert step("a", "abc").reward == 3


@pytest.mark.parametrize("answer", [7, 7.0, "7"])
def test_the_manuals_environment_runs(scripted, tmp_path, answer):
    manual = (Path(__file__).parents[2] / "docs/episodes.md").read_text()
    (tmp_path / "game.py").write_text(re.search(r"```python\n(class Guessing.*?)```", manual, re.DOTALL)[1])
    given = settings(scripted, tmp_path, ("guess", answer))
    given += [f"episodes.environment={tmp_path}/game.py:Guessing", "reward=environment"]
    config, task = prepare(load_config("train", TrainConfig, given))
    with start_dialogue(config, task.episode_code, task.tools, task.chat) as dialogue:
        dialogue.begin(0, task.train[0].example).result()
        responses = [
            dialogue.respond(0, task.train[0].example, [1], 1, text).result() for text in ("17", "Is it 7?")
        ]
    assert [(response.reward, response.ending) for response in responses] == [(0, None), (1, "finished")]


@pytest.mark.thorough
def test_training_in_an_environment_on_tensor_parallel_engines_of_which_one_dies(tiny, tmp_path):
    job = settings(tiny(tokenizer=True), tmp_path, ("a", "2"), ("b", "3"), ("c", "9"), ("broken", "99"))
    job += [f"episodes.environment={tmp_path}/code.py:Counting", "reward=environment", "episodes.max_turns=3"]
    job += [
        "sampling.stop=[a,b,c,d,e,f,g,h,i,j,k,l,m,n,o,p,q,r,s,t]",
        "sampling.n=4",
        "sampling.temperature=3",
    ]
    job += [
        "scoring.max_failed_fraction=0.9",
        "prompts_per_step=4",
        "workers=2",
        "tensor_parallel=2",
        "algorithm=ppo",
    ]
    with live_job(tmp_path, job) as live:
        live.in_engine(strike, "step", 9, 20)  # the replica's second rank
        metrics = live.step()
        assert "time/recover" in live.folder.logs.metrics.rows()[2]
    assert metrics["mismatch/logprob_abs_max"] < 1e-4 < metrics["train/grad_norm"]
    for row in map(json.loads, (tmp_path / "samples/train-000002.jsonl").read_text().splitlines()):
        said = [each["content"] for each in row["messages"] if each["role"] == "assistant"]
        turns, ending = {"2": (2, "finished"), "3": (3, "finished"), "9": (3, "max_turns")}.get(
            row["answer"], (1, "environment_error")
        )
        assert (len(said), row["ending"]) == (turns, ending)
        assert row["reward"] == (None if row["answer"] == "99" else len("".join(said)))
    assert metrics["reward/failures"] == 4


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("episodes.tools=[abacus]", "calculator or FILE.py:FUNCTION"),
        ("episodes.tools=[{}/code.py:absent]", "has no 'absent'"),
        ("episodes.tools=[{}/code.py:undocumented]", r"needs type hints.* undocumented \(code.py, line 26\)"),
        ("episodes.environment={}/code.py:Counting", "reward=environment go together"),
    ],
)
def test_bad_settings_are_refused_before_a_model_loads(start, overrides, message):
    with pytest.raises(RolloutError, match=message):
        start(*overrides.split())
