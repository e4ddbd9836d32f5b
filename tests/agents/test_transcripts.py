"""What rewards and episodes read of a reply: its tags, and the start of it that the prompt held."""

import json

import pytest

from rollout import Sample
from rollout.chat.templates import ChatFormat
from rollout.chat.transcripts import Transcriber
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.controller.launch import prepare
from rollout.controller.open_groups import OpenGroups
from rollout.engine.step_loop import StepLoop
from rollout.engine.text import TextCodec
from rollout.episodes.dialogue import start_dialogue
from rollout.episodes.episode import Episode
from rollout.models.registry import read_config
from rollout.rewards.scoring import start_scoring
from tests.agents.scripted import TEMPLATE, Reciting
from tests.jobs import train_on_all
from tests.models import byte_tokenizer, save_tiny_model
from tests.reliability.live import live_job

SPECIALS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<code>", "</code>", "<|end|>"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its tags are special tokens, and its template opens the thinking."""
    folder = tmp_path_factory.mktemp("thinker")
    save_tiny_model(folder, "qwen3", max_position_embeddings=1024)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(SPECIALS, special_tokens=True)
    opening = "{% if add_generation_prompt %}<s>assistant:<think>\n{% endif %}"
    tokenizer.chat_template = TEMPLATE.removesuffix("<s>assistant:") + opening
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def codec(model):
    return TextCodec(model, read_config(model))


def drawn(codec, text, stop=()):
    """As the engine gives it."""
    ids = codec.tokenizer.encode(text, add_special_tokens=False)
    return Sample(ids, [0.0] * len(ids), [0] * len(ids), codec.decode(ids, stop), "stop")


@pytest.mark.parametrize(
    ("written", "stop", "read"),
    [
        ("<think>a</think>b</s>", [], "<think>a</think>b"),
        ("<s><code>a</code><|end|>", [], "<code>a</code>"),
        ("<answer>5</answer>", ["</answer>"], "<answer>5</answer>"),
        ("<answer>5\n</answer>\n", ["\n</answer>\n"], "<answer>5\n</answer>"),
        ("[ANSWER]5[/ANSWER]", ["[/ANSWER]"], "[ANSWER]5[/ANSWER]"),
        ("<tool_call>a</tool_call>", ["</tool_call>"], "<tool_call>a</tool_call>"),
        ("</think>5\nQ:", ["</answer>", "\nQ:"], "</think>5"),
        ("</think>5<|end|>", ["<|end|>"], "</think>5"),
        ("5</s>", ["</s>"], "5"),
        ("<answer>5</s>", ["</answer>"], "<answer>5"),
    ],
)
def test_tags_are_given_back(codec, written, stop, read):
    assert Transcriber(ChatFormat(codec), stop).with_tags(drawn(codec, written, stop), [1]).text == read


def task_of(model, folder, prompt, *overrides):
    (folder / "rows.jsonl").write_text(json.dumps({"prompt": prompt, "answer": 36}))
    files = train_on_all(folder / "rows.jsonl")
    return prepare(load_config("train", TrainConfig, [f"model.path={model}", *files, *overrides]))


def replies_to(problem, texts):
    return [Episode(prompt_ids=problem.prompt_ids.tolist(), token_ids=[0], text=text) for text in texts]


def rewards_of(scoring, problem, samples):
    pending = scoring.begin(problem.example, samples, 0)
    return [score.reward for score in scoring.finish([pending], lambda: None)[0]]


@pytest.mark.parametrize(
    ("begun", "texts", "rewards"),
    [
        (None, [r"So \boxed{36}? Let me", "Hm.</think>36", "36</think>No."], [0, 1, 0]),
        ("<think>Well", [" 36", " 3</think>36"], [0, 1]),
        ("It is \\boxed{3", ["6}", "5} or 36"], [1, 0]),
        ("<answer>", ["36</answer> in 2 steps"], [1]),
    ],
)
def test_what_the_prompt_began_is_graded_with_the_reply(model, codec, tmp_path, begun, texts, rewards):
    prompt = [{"role": "user", "content": "sum"}, {"role": "assistant", "content": begun}][
        : 2 if begun else 1
    ]
    config, task = task_of(model, tmp_path, prompt)
    with start_scoring(config, task) as scoring:
        assert rewards_of(scoring, task.train[0], replies_to(task.train[0], texts)) == rewards


def test_every_turn_of_an_episode_begins_in_the_thinking(model, codec, tmp_path):
    config, task = task_of(model, tmp_path, "sum", "episodes.tools=[calculator]")
    call = '<tool_call>{"name": "calculator", "arguments": {"expression": "12*3"}}</tool_call></s>'
    scripts = [f"a</think>{call}", "b</think>36</s>"], [f"a</think>{call}", "36</s>"], [call]
    with start_dialogue(config, task.episode_code, task.tools, task.chat) as dialogue:
        groups = OpenGroups(dialogue, Transcriber(task.chat, []))
        groups.add(0, task.train[0], config.sampling.params(n=3), version=0)
        groups.run(StepLoop(Reciting(lambda _, sample: drawn(codec, scripts[sample].pop(0)))), 1)
    episodes = groups.take(1)[0].episodes
    assert [len(episode.messages) for episode in episodes] == [3, 3, 1]
    with start_scoring(config, task) as scoring:
        assert rewards_of(scoring, task.train[0], episodes) == [1, 0, 0]


@pytest.mark.thorough
def test_a_users_reward_sees_the_closing_tag_that_stopped_the_real_engine(scripted, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def closed(solution_str, **_):\n    return solution_str == '<think>é?</think>'"
    )
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "hi", "answer": 1}))
    job = [f"model.path={scripted}", "device=cpu", f"reward={tmp_path}/mine.py:closed", "scoring.workers=1"]
    job += train_on_all(tmp_path / "rows.jsonl")
    job += ["sampling.stop=['</think>']", "sampling.top_k=1", "sampling.n=2", "prompts_per_step=1"]
    with live_job(tmp_path, job) as live:
        assert live.step()["reward/mean"] == 1
