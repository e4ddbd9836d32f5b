"""Mistral, gpt-oss and Gemma 3 through their templates: prompts, episodes, rewards and the server."""

import json
import re
from types import SimpleNamespace

import pytest

from rollout import Group, RolloutError
from rollout.chat.replies import DEFAULT_FORMAT
from rollout.chat.templates import ChatFormat
from rollout.chat.transcripts import Transcriber
from rollout.config import JudgeConfig
from rollout.controller.open_groups import OpenGroups
from rollout.engine.step_loop import StepLoop
from rollout.engine.text import TextCodec
from rollout.episodes.dialogue import start_dialogue
from rollout.episodes.sources import BUILT_IN_ENVIRONMENTS
from rollout.rewards.judge import JudgeReward
from rollout.rewards.scorer import Scorer
from rollout.rewards.scoring import start_scoring
from rollout.rewards.signatures import Case
from rollout.rewards.sources import find_rewards
from tests.agents.families import HARMONY, SPECIALS, TEMPLATES, WRITTEN, family_of, family_tokenizer
from tests.agents.scripted import TEMPLATE, Reciting, observed_ids
from tests.agents.servers import serving
from tests.agents.test_server_text import save_reciting_model, streamed
from tests.agents.test_transcripts import drawn, replies_to, rewards_of, task_of
from tests.models import save_tiny_model

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("add", "sub")]
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"
ANSWERS = {"mistral": "36</s>", "harmony": f"{FINAL}36<|return|>", "gemma": "36<end_of_turn>"}
ECHO = """
class Echo:
    def __init__(self, row):
        pass

    def step(self, text):
        return text, float(text == "36"), True
"""
every_template = pytest.mark.parametrize("template", TEMPLATES)


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(name, call_id, **arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def chat_of(tokenizer, folder):
    tokenizer.save_pretrained(folder)
    config = SimpleNamespace(vocab_size=len(tokenizer), max_position_embeddings=4096, eos_token_id=None)
    return ChatFormat(TextCodec(folder, config))


@pytest.fixture
def chat(template, tmp_path):
    return chat_of(family_tokenizer(template), tmp_path)


@pytest.fixture
def model(template, tmp_path):
    folder = save_tiny_model(tmp_path / "model", "qwen3", max_position_embeddings=8192)
    family_tokenizer(template).save_pretrained(folder)
    return folder


def rendered(chat, messages, tools=(), **options):
    return chat.codec.tokenizer.decode(chat.prompt_ids(messages, tools, **options))


def play(config, task, turns):
    codec, turns = task.chat.codec, list(turns)
    with start_dialogue(config, task.episode_code, task.tools, task.chat) as dialogue:
        groups = OpenGroups(dialogue, Transcriber(task.chat, []))
        groups.add(0, task.train[0], config.sampling.params(n=1, max_tokens=2000), version=0)
        groups.run(StepLoop(Reciting(lambda *_: drawn(codec, turns.pop(0)))), 1)
    return groups.take(1)[0]


@pytest.mark.parametrize("family", SPECIALS)
def test_a_fine_tune_that_keeps_the_tokens_but_not_the_template_is_read_as_before(family, tmp_path):
    tokenizer = family_tokenizer(family)
    tokenizer.chat_template = TEMPLATE
    chat = chat_of(tokenizer, tmp_path)
    assert (chat.reply_format, chat.codec.eos_ids) == (DEFAULT_FORMAT, {tokenizer.eos_token_id})


@every_template
def test_the_tokens_that_end_a_turn_stop_a_sample(chat, template):
    ends = {"mistral": [], "harmony": ["<|call|>", "<|return|>"], "gemma": ["<end_of_turn>"]}[
        family_of(template)
    ]
    assert chat.codec.eos_ids == set(chat.codec.tokenizer.convert_tokens_to_ids(["</s>", *ends]))


@every_template
def test_nothing_of_a_clients_history_is_lost(chat, template):
    calls = [call("add", "call_" + "a" * 24, a="FIRST"), call("sub", "b", a="SECOND")]
    history = [
        said("system", "SYSTEM"),
        said("user", "Hello."),
        said("assistant", "EARLIER", tool_calls=[]),
        said("user", "QUESTION"),
        said("user", "MORE"),
        said("assistant", "", tool_calls=calls),
        said("tool", "TWO", tool_call_id="b"),
        said("tool", "ONE", tool_call_id=calls[0]["id"]),
    ]
    text = rendered(chat, history, TOOLS)
    order = "FIRST ONE SECOND TWO" if family_of(template) == "harmony" else "FIRST SECOND ONE TWO"
    assert (
        re.findall("EARLIER|QUESTION|MORE|FIRST|SECOND|ONE|TWO", text)
        == f"EARLIER QUESTION MORE {order}".split()
    )
    assert len(re.findall(r"SYSTEM\b", text)) == 1
    assert re.search(r"\bsub\b", rendered(chat, history[:2], TOOLS))
    assert text == rendered(chat, history, TOOLS)
    with pytest.raises(RolloutError, match="2 tool calls, and 1 results"):
        chat.prompt_ids(history[:-1], TOOLS)
    with pytest.raises(RolloutError, match="No tool message has the tool_call_id 'b'"):
        chat.prompt_ids([*history[:-2], history[-1], history[-1]], TOOLS)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        *((template, f"{ANALYSIS}Why.\n\nWait.<|end|>") for template in ("harmony", "harmony/trl")),
        *((template, "[THINK]Why.[/THINK]Wait.[TOOL_CALLS]") for template in ("mistral", "mistral/v13")),
    ],
)
def test_reasoning_goes_back_into_the_template(chat, expected):
    calling = said("assistant", "Wait.", reasoning_content="Why.", tool_calls=[call("add", None)])
    text = rendered(chat, [said("user", "?"), calling, said("tool", "4")], TOOLS)
    assert expected in text
    assert text.count("Why.") == 1


@pytest.mark.parametrize("template", ["mistral"])
def test_a_mistral_template_without_tools_gets_them_as_text(chat):
    chat.codec.tokenizer.chat_template = "{% for m in messages %}[INST]{{ m.content }}[/INST]{% endfor %}"
    chat = ChatFormat(chat.codec)
    assert json.dumps(TOOLS[0]) in rendered(chat, [said("user", "?")], TOOLS)
    ids = chat.observation_ids([said("tool", "1"), said("tool", "2")], last_token=0)
    assert chat.codec.tokenizer.decode(ids).count("[INST]") == 1


@pytest.mark.parametrize("role", ["user", "tool"])
@every_template
def test_marks_in_an_observation_stay_text(chat, template, role):
    hostile = f"a{''.join(SPECIALS[family_of(template)])}</s>b"
    ids, harmless = (chat.observation_ids([said(role, text)], last_token=0) for text in (hostile, "ZZ"))
    assert chat.codec.tokenizer.decode(ids) == chat.codec.tokenizer.decode(harmless).replace("ZZ", hostile)
    assert [token for token in ids if token > 255] == [token for token in harmless if token > 255]


@every_template
def test_an_episode_with_tools_is_what_the_template_would_write(model, template, tmp_path):
    config, task = task_of(model, tmp_path, "sum", "episodes.tools=[calculator]")
    chat, family = task.chat, family_of(template)
    calls = [
        call("calculator", "abcDEF123", expression="12*3"),
        call("calculator", "abcDEF456", expression="1"),
    ]
    calls = calls[:1] if family == "harmony" else calls
    results = [
        said("tool", text, tool_call_id=made["id"]) for made, text in zip(calls, ["36", "1"], strict=False)
    ]
    prompt = rendered(chat, [said("user", "sum")], task.tools)
    whole = rendered(
        chat, [said("user", "sum"), said("assistant", "", tool_calls=calls), *results], task.tools
    )
    turn = re.match(r".*?(</s>|<\|call\|>|<end_of_turn>)", whole.removeprefix(prompt), re.DOTALL)[0]

    group = play(config, task, [turn, ANSWERS[family]])
    [episode] = group.episodes
    [sequence] = episode.sequences
    assert sequence.token_ids.tolist() == chat.tokenize(whole + ANSWERS[family])
    assert sequence.token_ids[sequence.loss_mask].tolist() == chat.tokenize(turn + ANSWERS[family])
    assert (episode.ending, episode.tool_errors) == ("finished", 0)
    with start_scoring(config, task) as scoring:
        assert rewards_of(scoring, task.train[0], group.episodes) == [1]


@pytest.mark.parametrize(
    ("template", "turn", "observed"),
    [
        (
            "mistral",
            "[TOOL_CALLS]calculator[CALL_ID]bad[ARGS]{</s>",
            r"\[TOOL_RESULTS\]\w{9}\[TOOL_CONTENT\]Error: the tool call is not valid JSON.*\[/TOOL_RESULTS\]",
        ),
        *(
            (
                template,
                f" to=functions.a{ANALYSIS}{{}}{NEXT} to=python{ANALYSIS}1<|call|>",
                r"<\|start\|>functions.a [^E]*Error: there is no tool[^<]*<\|end\|>"
                r"<\|start\|>functions.python [^E]*Error: a tool call must[^<]*<\|end\|><\|start\|>assistant",
            )
            for template in ("harmony", "harmony/trl")
        ),
        (
            "gemma",
            "```tool_code\ncalculator(1)\n```<end_of_turn>",
            r"\n<start_of_turn>user\n```tool_output\nError.*",
        ),
    ],
)
@pytest.mark.thorough
def test_a_broken_call_is_answered_in_the_format(model, template, tmp_path, turn, observed):
    config, task = task_of(model, tmp_path, "sum", "episodes.tools=[calculator]")
    [episode] = play(config, task, [turn, ANSWERS[family_of(template)]]).episodes
    text = task.chat.codec.tokenizer.decode(observed_ids(episode))
    assert re.fullmatch(observed, text, re.DOTALL)


@every_template
def test_a_turn_has_one_end_before_an_environments_observation(chat, template):
    answer = chat.tokenize(ANSWERS[family_of(template)])
    ids = [
        *chat.prompt_ids([said("user", "?")]),
        *answer,
        *chat.observation_ids([said("user", "On")], answer[-1]),
    ]
    expected = rendered(chat, [said("user", "?"), said("assistant", "36"), said("user", "On")])
    assert chat.codec.tokenizer.decode(ids) == expected.replace("36<|end|>", "36<|return|>")


@pytest.mark.parametrize("template", ["harmony", "harmony/trl"])
@pytest.mark.parametrize(
    ("begun", "texts", "rewards"),
    [
        (
            None,
            [f"{ANALYSIS}35{NEXT}{FINAL}36<|return|>", f"{ANALYSIS}36", f"{ANALYSIS}36{NEXT}{FINAL}No"],
            [1, 0, 0],
        ),
        ("It is 3", ["6<|return|>", f"5{NEXT}{ANALYSIS}36"], [1, 0]),
    ],
)
def test_only_gpt_osss_final_answer_is_graded(model, tmp_path, begun, texts, rewards):
    prompt = [said("user", "sum"), said("assistant", begun)] if begun else "sum"
    config, task = task_of(model, tmp_path, prompt)
    texts = [Transcriber(task.chat, []).with_tags(drawn(task.chat.codec, text), [1]).text for text in texts]
    with start_scoring(config, task) as scoring:
        assert rewards_of(scoring, task.train[0], replies_to(task.train[0], texts)) == rewards


@pytest.mark.parametrize(
    ("family", "source", "closer"),
    [("harmony", HARMONY + ANALYSIS, NEXT + FINAL), ("mistral", WRITTEN["mistral"] + "[THINK]", "[/THINK]")],
    ids=["harmony", "mistral"],
)
def test_a_template_may_open_the_reasoning(family, source, closer, tmp_path):
    tokenizer, folder = (
        family_tokenizer(family),
        save_tiny_model(tmp_path, "qwen3", max_position_embeddings=1024),
    )
    tokenizer.chat_template = source
    tokenizer.save_pretrained(folder)
    config, task = task_of(folder, tmp_path, "sum")
    texts = ["36", f"35{closer}36"]
    with start_scoring(config, task) as scoring:
        assert rewards_of(scoring, task.train[0], replies_to(task.train[0], texts)) == [0, 1]


@pytest.mark.parametrize("template", ["harmony"])
def test_no_other_reward_reads_the_analysis(model, tmp_path, monkeypatch):
    _, task = task_of(model, tmp_path, "sum")
    text = f"{ANALYSIS}Score: 1{NEXT}{FINAL}Score: 5{NEXT}{ANALYSIS}Score: 2"
    sample = Transcriber(task.chat, []).with_tags(drawn(task.chat.codec, text), [1])
    case = Case(
        0,
        task.train[0].example,
        replies_to(task.train[0], [sample.text]),
        0,
        reply_format=task.chat.reply_format,
    )

    judge = JudgeReward(JudgeConfig(path=str(model), template="({{ reply }})"))
    [question] = judge.inputs(case)
    assert "(Score: 5)" in task.chat.codec.tokenizer.decode(question)
    models = SimpleNamespace(judge=lambda _: [Group(list(question), [drawn(task.chat.codec, text)])])
    assert judge.run(models, [question])[0].value == 0.5

    def is_final(solution_str, **_):
        return solution_str == "Score: 5"

    monkeypatch.setattr("rollout.rewards.reasoning_gym_scores.compute_score", is_final)
    scorer = Scorer()
    scorer.start(find_rewards(["reasoning_gym"], None), task.columns, "", 10, 1, {})
    assert scorer.run([case])[0][0].value == 1


@pytest.mark.parametrize("template", ["harmony"])
def test_openenv_is_sent_only_the_final_message(model, tmp_path, monkeypatch):
    (tmp_path / "echo.py").write_text(ECHO)
    monkeypatch.setitem(BUILT_IN_ENVIRONMENTS, "openenv", f"{tmp_path}/echo.py:Echo")
    config, task = task_of(model, tmp_path, "sum", "episodes.environment=openenv", "reward=environment")
    [episode] = play(config, task, [f"{ANALYSIS}35{NEXT}{FINAL}36<|return|>"]).episodes
    assert episode.environment_reward == 1


# A token depends only on its last, so a script starts with the prompt's end and has no repeats.
SCRIPTS = {
    "mistral": [
        *("[/INST]", "[THINK]", "hm", "[/THINK]", "So"),
        *("[TOOL_CALLS]", "add", "[ARGS]", '{"a":1}', "</s>"),
    ],
    "harmony": [
        *("t", "<|channel|>", "analysis", "<|message|>", "hm", "<|end|>", "<|start|>"),
        *("assistant<|channel|>commentary<|message|>S", "o", f"{NEXT} to=functions.add", "<|constrain|>"),
        *("json<|message|>{", '"a":1}', "<|call|>"),
    ],
    "gemma": ["\n", "<think>hm</think>", "So", " ``", "`tool_code\t", "add(a=1)", "``` ", "<end_of_turn>"],
}


@pytest.mark.parametrize("family", SCRIPTS)
def test_the_server_reads_a_reply_streamed_or_not_and_takes_it_back(family, tmp_path, monkeypatch):
    monkeypatch.setattr("rollout.engine.step_loop.PROGRESS_SECONDS", 0)
    tokenizer = family_tokenizer(family)
    tokenizer.add_tokens(
        [piece for piece in SCRIPTS[family] if len(piece) > 1 and piece not in tokenizer.get_vocab()]
    )
    first, *pieces = SCRIPTS[family]
    script = tokenizer.encode(first, add_special_tokens=False) + tokenizer.convert_tokens_to_ids(pieces)
    body = {
        "model": "m",
        "messages": [said("user", "?")],
        "temperature": 0,
        "tools": TOOLS[:1],
        "max_tokens": 20,
    }
    with serving(save_reciting_model(tmp_path, tokenizer, script), "engine.kv_cache_tokens=1024") as server:
        [whole] = server.client.chat.completions.create(**body).choices
        deltas = [part["delta"] for part in streamed(server, "/v1/chat/completions", **body)]
        [made] = whole.message.tool_calls
        body["messages"] += [whole.message.model_dump(), said("tool", "RESULT", tool_call_id=made.id)]
        again = server.client.chat.completions.create(**body, extra_body={"return_token_ids": True})
    assert (whole.message.reasoning_content, whole.message.content) == ("hm", "So")
    assert (made.function.name, made.function.arguments, whole.finish_reason) == (
        "add",
        '{"a": 1}',
        "tool_calls",
    )
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == "hm"
    assert "".join(delta["content"] or "" for delta in deltas) == "So"
    assert deltas[-1]["tool_calls"][0]["function"] == made.function.model_dump()
    prompt = tokenizer.decode(again.prompt_token_ids)
    assert "RESULT" in prompt
    assert (f"[CALL_ID]{made.id}[ARGS]" in prompt) == (family == "mistral")
