"""The real reasoning-gym, and a real OpenEnv server. Use `scripts/test environments`."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import reasoning_gym

from rollout import RolloutError
from rollout.data.reasoning_gym_tasks import examples
from rollout.rewards.reasoning_gym_scores import compute_score
from tests.agents.playing import episodes_of, play
from tests.agents.test_environment_life import wait_until
from tests.jobs import train
from tests.trainers.common import environment

SUMS = "reasoning_gym:chain_sum:max_terms=2:max_digits=1"


@pytest.fixture
def model(tiny):
    return tiny(tokenizer=True, max_position_embeddings=2048)


def score(example, reply):
    return compute_score(example.row["data_source"], reply, example.answer, example.row["extra_info"])


@pytest.mark.parametrize("name", ["chain_sum", "countdown", "mini_sudoku", "spell_backward", "graph_color"])
def test_rows_and_scores_are_the_packages_own(name):
    dataset = reasoning_gym.create_dataset(name, size=3, seed=5)
    for example, entry in zip(examples(f"reasoning_gym:{name}:size=3:seed=5"), dataset, strict=True):
        right = entry["answer"] or json.dumps(entry["metadata"]["possible_answer"])
        assert example.prompt == entry["question"]
        assert score(example, f"<think><answer>no</answer></think> {right}\n") == 1
        assert score(example, f"Not <answer>no</answer> but <answer>{right}</answer>.") == 1
        assert score(example, f"so {right}?") == dataset.score_answer(f"so {right}?", entry) < 1


def test_a_task_gives_the_same_rows_in_every_process():
    sources = [f"reasoning_gym:{name}:size=8" for name in ("list_functions", "word_ladder", "ransom_note")]
    program = f"from {examples.__module__} import examples; print([examples(each) for each in {sources}])"
    other = subprocess.check_output(
        [sys.executable, "-c", program], env=environment() | {"PYTHONHASHSEED": "2"}
    )
    assert other.decode().strip() == str([examples(source) for source in sources])


@pytest.mark.parametrize("name", ["n_queens", "countdown", "simple_integration"])
def test_code_in_an_answer_does_nothing_and_a_right_answer_still_earns(name, tmp_path):
    [example] = examples(f"reasoning_gym:{name}:size=1")
    code = f"open('{tmp_path}/ran', 'w').close()"
    assert score(example, f"<answer>{code}</answer>") < 0.1
    assert not (tmp_path / "ran").exists()
    reasoning_gym.get_score_answer_fn(name)(code, example.row["extra_info"])
    assert (tmp_path / "ran").exists()
    assert score(example, f"<answer>{example.answer}</answer>") == 1
    if name == "simple_integration":  # sympy imports more of itself to simplify this
        assert score(example, f"<answer>({example.answer}) * (sin(y)**2 + cos(y)**2)</answer>") == 1


def test_a_reply_that_the_scorer_cannot_parse_is_wrong():
    [example] = examples("reasoning_gym:prime_factorization:size=1")
    with pytest.raises(ValueError):
        reasoning_gym.get_score_answer_fn("prime_factorization")("no idea", example.row["extra_info"])
    assert (score(example, "no idea"), score(example, example.answer)) == (0, 1)


@pytest.mark.parametrize("val", ["null", f"{SUMS}:seed=1:size=40"])
def test_no_held_out_question_is_trained_on(model, val):
    job = [f"data.train={SUMS}:size=600", f"data.val={val}", "reward=reasoning_gym"]
    with episodes_of(model, *job) as (_, task, _):
        trained, held_out = ({problem.example.prompt for problem in part} for part in (task.train, task.val))
    assert len(trained) > 100 and len(held_out) > 30
    assert trained.isdisjoint(held_out)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("chain_sums", "no task 'chain_sums'. Try one of chain_sum"),
        ("chain_sum:terms=2", "no option 'terms'. It has min_terms"),
        ("chain_sum:max_terms=1", "max_terms must be >= min_terms"),
        ("chain_sum:max_terms", "has no value"),
        ("chain_sum:seed=null", "seed of .* must be an integer"),
    ],
)
def test_a_bad_task_is_refused(source, message):
    with pytest.raises(RolloutError, match=message):
        examples(f"reasoning_gym:{source}")


@pytest.mark.thorough
def test_a_step_on_two_tasks_is_scored_by_each_ones_scorer(model, tmp_path):
    sources = {"chain_sum": f"{SUMS}:size=40", "count_bits": "reasoning_gym:count_bits:max_n=99:size=40"}
    job = [f"model.path={model}", "device=cpu", f"data.train=[{','.join(sources.values())}]", "steps=1"]
    job += ["reward=reasoning_gym", "sampling.max_tokens=24", "scoring.workers=1"]
    metrics = train(tmp_path, *job, env=environment())[1]
    by_origin = {example.origin: example for source in sources.values() for example in examples(source)}
    rows = [json.loads(line) for line in (tmp_path / "samples/train-000001.jsonl").read_text().splitlines()]
    assert {row["dataset"] for row in rows} == set(sources)
    assert [row["reward"] for row in rows] == [
        score(by_origin[row["origin"]], row["response"]) for row in rows
    ]
    assert metrics["reward/reasoning_gym/mean"] > 0


@pytest.mark.slow
def test_smollm2_gains_held_out_reward(smollm2, tmp_path):
    metrics = train(tmp_path, "recipe=smollm2_needle", f"model.path={smollm2}")
    assert metrics[-1]["val/reward/mean"] > metrics[0]["val/reward/mean"] + 0.2


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its settings, and a function that counts its sessions' events."""
    log = tmp_path_factory.mktemp("openenv") / "events"
    log.touch()
    command = [sys.executable, Path(__file__).with_name("openenv_server.py"), log, "16"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment()) as process:
        try:
            url = f"http://127.0.0.1:{int(process.stdout.readline())}"
            job = ["episodes.environment=openenv", f"episodes.options.base_url={url}", "reward=environment"]
            yield (
                [*job, "data.train=seeds:8", "episodes.max_open=8"],
                lambda: Counter(log.read_text().split()),
            )
        finally:
            process.terminate()


@pytest.mark.thorough
def test_openenv_episodes_go_through_a_training_step_and_every_session_is_closed(model, server, tmp_path):
    job, events = server
    job = [*job, "episodes.options.action_key=message", "episodes.options.observation_key=text"]
    job += [f"model.path={model}", "device=cpu", "steps=1", "prompts_per_step=6", "sampling.n=4"]
    job += [f"sampling.stop=[{','.join('abcdefghijklmnopqrst')}]", "sampling.max_tokens=400"]
    before = events()["reset"]
    metrics = train(tmp_path, *job, env=environment())[1]
    assert metrics["mismatch/logprob_abs_max"] < 1e-4 < metrics["train/grad_norm"]
    assert (metrics["reward/failures"], metrics["episode/ending/finished"]) == (0, 1)
    for row in map(json.loads, (tmp_path / "samples/train-000001.jsonl").read_text().splitlines()):
        said = [message["content"].strip() for message in row["messages"] if message["role"] == "assistant"]
        assert len(said) == 1 + int(row["origin"].removeprefix("seed ")) % 2
        assert row["reward"] == len("".join(said))
    assert events()["reset"] - before == 1 + 2 + 24 + 2  # the trial, a validation, the step, a validation
    wait_until(lambda: events()["close"] == events()["reset"])


def test_a_reply_is_a_json_action_and_a_bad_one_is_the_models_mistake(model, server):
    replies = ["hello", '{"massage": "x"}', 'Here: ```json\n{"message": "four"}\n```', '{"message": "ab"}']
    with episodes_of(model, *server[0]) as (config, task, dialogue):
        problem = next(problem for problem in task.train if problem.example.row["seed"] % 2)
        [[episode]] = play(dialogue, [problem], config.sampling.params(n=1), lambda *_: replies.pop(0))
    assert json.loads(episode.prompt) == {"text": f"Say {problem.example.row['seed']}", "turns_left": 2}
    assert [message["content"] for message in episode.messages if message["role"] == "user"] == [
        "Error: reply with one JSON object.",
        "Error: that is not a valid action.",
        '{"text": "More", "turns_left": 1}',
    ]
    assert (episode.ending, episode.environment_reward) == ("finished", 6)
    assert episode.environment_state["observation"]["turns_left"] == 0
