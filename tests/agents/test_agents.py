"""`episodes.agent`: real processes on OpenAI's SDK, and the real endpoint."""

import itertools
import json
import time
from pathlib import Path

import httpx
import psutil
import pytest
import torch

from rollout import Engine, Group, RolloutError, Sample
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.engine.step_loop import StepLoop
from rollout.tracking.health import Health
from tests.agents.agent_runs import OneReplica, agent_run, save_model_with_template
from tests.agents.scripted import ids_of
from tests.agents.servers import wait_until
from tests.jobs import train
from tests.models import byte_tokenizer, load_reference, reference_logprobs

AGENTS = Path(__file__).with_name("sample_agents.py")
CASES = [line[:-1].split("(")[0].split()[-1] for line in AGENTS.read_text().splitlines() if "def " in line]
REAL_KEY = "sk-real-0123456789"
MAX_TOKENS = 6


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model_with_template(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def notes(tmp_path_factory):
    return tmp_path_factory.mktemp("notes")


@pytest.fixture(scope="module")
def run(model, notes, tmp_path_factory):
    settings = [f"episodes.options.folder={notes}", "episodes.timeout_s=3", "episodes.max_calls=6"]
    settings += [f"sampling.max_tokens={MAX_TOKENS}", "sampling.temperature=0.8"]
    with pytest.MonkeyPatch.context() as patch:
        for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"):
            patch.setenv(name, REAL_KEY)
        with agent_run(model, tmp_path_factory.mktemp("data"), f"{AGENTS}:run", CASES, *settings) as running:
            yield running


@pytest.fixture(scope="module")
def engine(model):
    with Engine(model, device="cpu", kv_cache_tokens=4096) as engine:
        yield engine


class Saying:
    """In place of engines. It says these texts in turn, but nothing while a call of "slow" is open."""

    def __init__(self, *texts):
        self.texts, self.ids, self.ended, self.slow = itertools.cycle(texts), itertools.count(), {}, {}

    def submit(self, prompt, params, **_):
        request_id = next(self.ids)
        if "slow" in byte_tokenizer().decode(prompt):
            self.slow[request_id] = Group(prompt, [Sample([], [], [], "", "abort")])
        else:
            ids = ids_of(text := next(self.texts))
            self.ended[request_id] = Group(
                prompt, [Sample(ids, [-1.0] * len(ids), [0] * len(ids), text, "stop")]
            )
        return request_id

    def abort(self, request_id):
        if request_id in self.slow:
            self.ended[request_id] = self.slow.pop(request_id)

    def step(self, *, run_ahead):
        time.sleep(0.005)
        if self.slow:
            return {}
        ended, self.ended = self.ended, {}
        return ended


def texts_of(episode):
    return [byte_tokenizer().decode(sequence.token_ids) for sequence in episode.sequences]


def assert_exact(model, episodes):
    """Each target has the log-prob that transformers gives it in its sequence."""
    reference = load_reference(model)
    for sequence in (sequence for episode in episodes for sequence in episode.sequences):
        ids = sequence.token_ids.tolist()
        expected = reference_logprobs(reference, ids[:1], ids[1:], 0.8)[torch.tensor(sequence.loss_mask[1:])]
        assert sequence.logprobs == pytest.approx(expected.numpy(), abs=1e-4)


@pytest.mark.thorough
def test_calls_are_trained_once_on_the_ids_that_they_were_sampled_from(run, engine, model):
    """A random model's bytes are no valid text, so no prompt that was tokenized again would have them."""
    replica, cases = OneReplica(engine), ("goes_on", "streams", "rewrites", "branches")
    episodes = run.play(replica, *cases)
    assert [episode.failure for episode in episodes] == [None] * 4
    assert [episode.environment_reward for episode in episodes] == [0.5, 1, 1, 1]
    assert [(episode.turns, len(episode.sequences)) for episode in episodes] == [
        (3, 1),
        (2, 1),
        (2, 2),
        (5, 4),
    ]
    assert {(each.params.temperature, each.params.max_tokens) for each in replica.submitted} == {
        (0.8, MAX_TOKENS)
    }
    targets = sum(sequence.target_count for episode in episodes for sequence in episode.sequences)
    assert targets == sum(episode.drawn_count for episode in episodes)
    assert_exact(model, episodes)

    def drawn(played):
        return [sorted(texts_of(episode)) for episode in played]

    assert len(set(texts_of(episodes[3]))) == 4  # equal requests get noise of their own
    assert drawn(run.play(replica, *cases)) == drawn(episodes)
    first, second = run.play(replica, "goes_on", n=2)
    assert texts_of(first) != texts_of(second)


@pytest.mark.thorough
def test_tokens_that_a_schema_forced_are_context_and_no_targets(run, engine, model):
    [episode] = run.play(OneReplica(engine), "wants_json")
    held, free = episode.calls
    assert episode.environment_reward == 1 and held.constrained_at and not free.constrained_at
    assert sum(each.target_count for each in episode.sequences) == episode.drawn_count - len(
        held.constrained_at
    )
    assert_exact(model, [episode])


@pytest.mark.thorough
def test_a_call_goes_on_only_from_what_the_served_model_would_see(run):
    call = '<think>hm</think><tool_call>{"name":"add","arguments":{"b":1,"a":2}}</tool_call></s>'
    rewritten = '<tool_call>{"name": "add", "arguments": {"a": 2, "b": 1}}</tool_call></s>'
    asked, result = "add <s>user:a</s><s>assistant:", "<s>tool:2</s><s>assistant:3</s>"
    again = "<s>user:b</s><s>assistant:4</s>"

    [kept] = run.play(Saying(call, "3</s>", "4</s>"), "uses_a_tool")
    assert texts_of(kept) == [asked + call + result, asked + rewritten + result + again]
    assert [sequence.target_count for sequence in kept.sequences] == [len(ids_of(call)) + 2, 2]
    [dropped] = run.play(Saying(call, "3</s>", "4</s>"), "drops_reasoning")
    assert texts_of(dropped) == [asked + call, asked + rewritten + result + again]
    [stopped] = run.play(Saying("1STOP", "4</s>"), "stops")
    assert texts_of(stopped) == ["<s>user:a</s><s>assistant:1STOP", f"<s>user:a</s><s>assistant:1</s>{again}"]


@pytest.mark.thorough
def test_a_call_that_its_client_gave_up_on_is_ended_and_not_trained(run):
    [episode] = run.play(Saying("1</s>"), "gives_up")
    assert texts_of(episode) == ["<s>user:a</s><s>assistant:1</s>"]


@pytest.mark.thorough
def test_each_episode_has_its_own_key_and_none_of_the_users(run, notes):
    episodes = run.play(Saying("1</s>"), "notes_its_environment", n=3)
    environments = [json.loads(path.read_text()) for path in notes.glob("sk-*.json")]
    keys = {each["OPENAI_API_KEY"] for each in environments}
    assert len(keys) == 3
    assert sorted(map(texts_of, episodes)) == sorted(
        [f"<s>user:{key[-8:]}</s><s>assistant:1</s>"] * 2 for key in keys
    )
    for each in environments:
        assert REAL_KEY not in json.dumps(each)
        assert each["OPENAI_AGENTS_DISABLE_TRACING"] == "1"
        assert each["OPENAI_BASE_URL"] == each["ANTHROPIC_BASE_URL"] + "/v1"
    started_with = dict(line.split("=", 1) for line in each["started_with"].split("\0") if line)
    with httpx.Client(base_url=each["ANTHROPIC_BASE_URL"], trust_env=False) as http:
        for key in (each["ANTHROPIC_API_KEY"], started_with["OPENAI_API_KEY"], ""):
            assert http.post("/v1/chat/completions", json={}, headers={"x-api-key": key}).status_code == 401
        assert http.post("/sleep").status_code == 404


@pytest.mark.thorough
def test_an_agent_that_fails_ends_only_its_own_episode(run, notes):
    expected = {
        "raises": ("environment_error", 1, r"raised ValueError: no luck (sample_agents.py, line"),
        "crashes": ("environment_error", 1, "ended its process"),
        "hangs": ("environment_error", 1, "neither called the model nor returned in 3 s"),
        "never_calls": ("environment_error", 0, "returned without a reply from the model"),
        "overruns": ("length", 1, "context length of 1024"),
        "loops": ("max_turns", 6, "episodes.max_calls=6"),
        "returns_text": ("environment_error", 1, "gave the reward '1', not a finite number"),
    }
    *failed, sound = run.play(Saying("1</s>"), *expected, "leaves_a_program")
    for episode, (ending, calls, cause) in zip(failed, expected.values(), strict=True):
        assert (episode.ending, len(episode.calls)) == (ending, calls), episode.failure
        assert episode.failure.startswith("run (sample_agents.py, line") and cause in episode.failure
    assert (sound.ending, sound.environment_reward) == ("finished", 1)

    def has_ended(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(has_ended(int((notes / name).read_text())) for name in ("hung", "left")))


@pytest.mark.thorough
def test_calls_wait_through_an_update_and_go_on(run, engine, model, monkeypatch):
    """The wait is longer than the clients' timeouts, and than episodes.timeout_s."""
    monkeypatch.setattr("rollout.server.endpoint.HEARTBEAT_SECONDS", 0.1)
    cases, replica = [case for case in CASES if case.startswith("waits")], OneReplica(engine)
    unbroken = run.play(replica, *cases)

    class Stop(Exception):
        pass

    def stop_in_the_middle():
        if engine.counters.decode_steps > before + 2:
            raise Stop

    groups, loop, before = run.open(*cases), StepLoop(replica), engine.counters.decode_steps
    with pytest.raises(Stop):
        groups.run(loop, 4, check_for_stop=stop_in_the_middle)
    loop.advance(run_ahead=False)
    engine.sleep(1)
    time.sleep(3.5)
    engine.wake_up()
    groups.run(loop, 4)
    episodes = [group.episodes[0] for group in groups.take(4).values()]
    assert any(each.begun for each in replica.submitted)
    assert [(episode.failure, episode.environment_reward) for episode in episodes] == [(None, 1)] * 4
    assert list(map(texts_of, episodes)) == list(map(texts_of, unbroken))
    assert_exact(model, episodes)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def agent(): ...", r"agent \(own.py, line 1\) cannot be called with \(row, \*\*episodes.options\)"),
        ("import absent", "did not load: ModuleNotFoundError"),
    ],
)
@pytest.mark.thorough
def test_an_agent_that_could_never_run_is_refused_at_the_start(model, tmp_path, source, cause):
    (tmp_path / "own.py").write_text(source)
    with (
        pytest.raises(RolloutError, match=cause),
        agent_run(model, tmp_path, f"{tmp_path}/own.py:agent", "a"),
    ):
        pass


def test_an_agents_settings():
    def load(*settings):
        return load_config("train", TrainConfig, list(settings))

    assert load("episodes.agent=a.py:f").reward == ["environment"]
    assert load("data.train=verifiers:some-tasks:limit=4").episodes.agent == "verifiers"
    with pytest.raises(RolloutError, match="runs its own tools"):
        load("episodes.agent=a.py:f", "episodes.tools=[calculator]")
    with pytest.raises(RolloutError, match=r"episodes\.max_calls"):
        load("episodes.agent=a.py:f", "episodes.max_turns=3")


@pytest.mark.slow
def test_the_example_agent_raises_smollm2s_held_out_reward(smollm2, tmp_path):
    agent = Path(__file__).parents[2] / "examples/agent.py"
    rows = train(tmp_path, f"model.path={smollm2}", "device=cpu", f"episodes.agent={agent}:solve")
    assert rows[-1]["episode/calls_mean"] == 2
    assert rows[-1]["val/reward/mean"] >= rows[0]["val/reward/mean"] + 0.2
    assert Health(rows).warnings == []
