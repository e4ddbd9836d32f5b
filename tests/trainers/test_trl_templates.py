"""The real chat templates that come with TRL and mistral-common."""

import json
import re
import shutil
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import mistral_common
import pytest
import trl
from transformers import AutoTokenizer

from rollout import Engine, RolloutError, SamplingParams
from rollout.chat.transcripts import Transcriber
from rollout.controller.open_groups import OpenGroups
from rollout.data.prompts import Problem, check_template
from rollout.engine.step_loop import StepLoop
from rollout.episodes.dialogue import Dialogue
from rollout.episodes.sources import start_host
from rollout.rewards.built_in import gsm8k
from tests.agents.scripted import Reciting
from tests.agents.test_format_templates import *  # noqa: F403
from tests.agents.test_format_templates import call, chat_of, said
from tests.agents.test_reply_grammars import WANTED, require_sound_replies
from tests.agents.test_transcripts import drawn, task_of
from tests.models import byte_tokenizer, save_tiny_model

FOLDER = Path(trl.__file__).parent / "chat_templates"
REFUSED = {
    "idefics2|idefics3|llava_next|smolvlm": "leaves out a message|refused these messages",
    "inkling|minicpm5|muse_.*": "writes tool calls in a form that cannot be read",
    "lfm2|lfm2_v3": "lists tools, but does not show how a call is written",
}
MARK = re.compile(
    r"<[|\uff5c][^<>\s]+>|<\w+\|>|\[/?[A-Z_]{4,}\]|<\w+_of_\w+>|</?(?:think|assistant|arg_\w+|tool_\w+)>"
)
ROUNDS = [[("12*3", "36"), ("100+1", "101")], [("7*11", "77")]]
CALLS_BEGIN = "<\uff5ctool\u2581calls\u2581begin\uff5c>"
QUESTION = said("user", "sum")


def chat_for(name, folder):
    """Each of the template's marks is a special token, and no config names one as an EOS."""
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (FOLDER / f"{name}.jinja").read_text()
    marks = set(MARK.findall(tokenizer.chat_template))
    if name.startswith(("llama", "phi4_mini")):  # which spell their roles in pieces
        marks |= {"<|user|>", "<|assistant|>"}
    tokenizer.add_tokens(sorted(marks), special_tokens=True)
    return chat_of(tokenizer, folder)


@pytest.fixture(scope="module")
def calculator(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calculator")
    model = save_tiny_model(folder / "model", "qwen3", tokenizer=True, max_position_embeddings=4096)
    config, task = task_of(model, folder, "sum", "episodes.tools=[calculator]")
    with closing(start_host(config, task.episode_code)) as host:
        yield SimpleNamespace(config=config, task=task, host=host)


def calls_and_results(pairs, number, as_text=False):
    calls, results = [], []
    for index, (expression, result) in enumerate(pairs):
        made = call("calculator", f"call{number}000{index}", expression=expression)
        if as_text:
            made["function"]["arguments"] = json.dumps(made["function"]["arguments"])
        calls.append(made)
        results.append(said("tool", result, name="calculator", tool_call_id=made["id"]))
    return [said("assistant", "", tool_calls=calls), *results]


def as_text(name, pairs):
    """The forms of docs/episodes.md, for a template that has no place for calls."""
    calls = [{"name": "calculator", "arguments": {"expression": expression}} for expression, _ in pairs]
    if re.match(r"gemma3?(_|$)", name):
        turn, frame = json.dumps(calls), "```tool_output\n{}\n```"
    else:
        turn = "".join(f"<tool_call>{json.dumps(each)}</tool_call>" for each in calls)
        frame = "<tool_response>\n{}\n</tool_response>"
    if name.startswith("smollm3"):
        return [said("assistant", turn), *(said("tool", result) for _, result in pairs)]
    results = [frame.format(result) for _, result in pairs]
    if re.match("gemma|cohere|mistral", name):  # their roles must alternate
        results = ["\n\n".join(results)]
    return [said("assistant", turn), *(said("user", result) for result in results)]


def script_of(name, chat, tools):
    """Each turn and what follows it, cut from transformers' rendering of the chat so far."""
    tokenizer, history, script = chat.codec.tokenizer, [QUESTION], []

    def render(messages):
        return tokenizer.apply_chat_template(messages, tools, tokenize=False, add_generation_prompt=True)

    has_calls = "tool_calls" in tokenizer.chat_template and not re.match(
        "deepseek_r1|deepseekv3_v3|olmo3_think|mistral_v2", name
    )
    has_one_call = has_calls and name.startswith(("llama", "gptoss"))
    for number, pairs in enumerate([[pair] for pair in ROUNDS[0]] if has_one_call else ROUNDS):
        wants_text = bool(re.fullmatch(r"deepseekv3(_v\d)?", name))
        new = calls_and_results(pairs, number, wants_text) if has_calls else as_text(name, pairs)
        prompt, whole = render(history), render([*history, *new])
        last = pairs[-1][0]
        # From the last message's text on, as templates rewrite what came before it.
        start = whole.rindex(history[-1]["content"], 0, whole.index(pairs[0][0]))
        before, ids = (
            chat.tokenize(prompt[prompt.rindex(history[-1]["content"]) :]),
            chat.tokenize(whole[start:]),
        )
        shared = next((i for i, (a, b) in enumerate(zip(before, ids, strict=False)) if a != b), len(before))
        rest = len(chat.tokenize(whole[whole.index(last) :]))
        stop = next(i for i in range(len(ids) - rest, len(ids)) if ids[i] in chat.codec.eos_ids) + 1
        turn = tokenizer.decode(ids[shared:stop])
        if prompt.rstrip().endswith("<think>") and "</think>" not in turn:
            turn = "</think>" + turn
        if name.startswith("deepseekv3") and has_calls and CALLS_BEGIN not in turn:
            turn = CALLS_BEGIN + turn.lstrip()  # R1's template forgets it after the first turn
        script.append((turn, ids[stop:], [result for _, result in pairs]))
        history += new
    return script


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.jinja")))
def test_an_episode_has_the_templates_own_tokens_between_turns_or_is_refused(name, calculator, tmp_path):
    chat, config, task = chat_for(name, tmp_path), calculator.config, calculator.task
    for names, cause in REFUSED.items():
        if re.fullmatch(names, name.removesuffix("_training")):
            with pytest.raises(RolloutError, match=f"{config.model.path} cannot run.*({cause})"):
                check_template(config, chat, task.tools, has_episodes=True)
            return
    check_template(config, chat, task.tools, has_episodes=True)
    prompt_ids = chat.prompt_ids([QUESTION], task.tools)
    assert "calculator" in chat.codec.tokenizer.decode(prompt_ids)
    script = script_of(name, chat, task.tools)
    turns = [turn for turn, _, _ in script] + ["Done.</s>"]
    groups = OpenGroups(Dialogue(config, calculator.host, task.tools, chat), Transcriber(chat, []))
    groups.add(0, Problem(prompt_ids, task.train[0].example), SamplingParams(max_tokens=4000), version=0)
    unsaid = list(turns)
    groups.run(StepLoop(Reciting(lambda *_: drawn(chat.codec, unsaid.pop(0)))), 1)
    [episode] = groups.take(1)[0].episodes

    observed = [each["content"] for each in episode.messages if each["role"] == "tool"]
    assert observed == [result for _, _, results in script for result in results]
    expected = [token for turn, between, _ in script for token in chat.tokenize(turn) + between]
    ids, decode = episode.token_ids, chat.codec.tokenizer.decode
    assert decode(ids) == decode(expected) + turns[-1]
    assert ids == expected + chat.tokenize(turns[-1])
    assert episode.drawn_count == sum(len(chat.tokenize(turn)) for turn in turns)

    # The same from a client, and then an environment's observation.
    history = [QUESTION, *calls_and_results(ROUNDS[0], 0), said("assistant", "Done.", tool_calls=[])]
    text = decode(chat.prompt_ids([*history, said("user", "On")], task.tools))
    assert all(part in text for part in ("12*3", "100+1", "36", "101", "Done."))
    text = chat.codec.render([QUESTION, said("assistant", "Done."), said("user", "On")], {})
    after = chat.tokenize(text.partition("Done.")[2])
    stop = (
        0
        if name.startswith("gptoss")
        else next(i for i, each in enumerate(after) if each in chat.codec.eos_ids)
    )
    assert chat.observation_ids([said("user", "On")], after[stop]) == after[stop + 1 :]


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("qwen2_5_base", ["<|im_end|>"]),
        ("llama3_1_v2", ["<|eot_id|>"]),
        ("gemma4", ["<turn|>", "<|tool_response>"]),
        ("gemma4_v2", ["<turn|>"]),
        ("glm4moe", ["<|user|>", "<|observation|>"]),
        ("glm5_3_training", ["<|user|>", "<|observation|>"]),
        ("cohere2", ["<|END_OF_TURN_TOKEN|>"]),
        ("inkling", ["<|content_model_end_sampling|>"]),
        ("muse_spark", ["<|eot|>"]),
        ("phi3", ["<|end|>"]),
        ("gptoss", ["<|call|>", "<|return|>"]),
    ],
)
def test_a_sample_stops_where_the_template_ends_a_turn(name, ends, tmp_path):
    codec = chat_for(name, tmp_path).codec
    assert codec.eos_ids == set(codec.tokenizer.convert_tokens_to_ids(["</s>", *ends]))


@pytest.mark.parametrize(
    ("name", "thought", "answer"),
    [
        *(
            (name, "<|channel>thought\n{}", "\n<channel|>{}")
            for name in ("gemma4", "gemma4_v2", "gemma4_v10")
        ),
        ("muse_spark", " to=self<|message|>{}", "<|eom|><|start|>assistant to=user<|message|>{}"),
        (
            "inkling",
            "<|content_thinking|>{}",
            "<|end_message|><|message_model|><|content_text|>{}<|end_message|>",
        ),
    ],
)
def test_thinking_between_a_templates_own_marks_is_not_graded(name, thought, answer, tmp_path):
    chat = chat_for(name, tmp_path)

    def read(text):
        return Transcriber(chat, []).with_tags(drawn(chat.codec, text), [1]).text

    whole = thought.format("#### 35") + answer.format("36")
    assert chat.reply_format.graded_part(read(whole)).content == "36"
    assert gsm8k(read(thought.format("#### 36")), "36", chat.reply_format) == 0


def test_a_folder_with_mistrals_own_tokenizer_file_is_read_from_tokenizer_json(tmp_path):
    save_tiny_model(tmp_path, "mistral", tokenizer=True)
    request = [[{"role": "user", "content": "Hello"}]], SamplingParams(max_tokens=4, seed=0)
    expected = Engine(tmp_path, device="cpu").generate(*request)
    shutil.copy(
        next(Path(mistral_common.__file__).parent.glob("data/tekken*.json")), tmp_path / "tekken.json"
    )
    assert type(AutoTokenizer.from_pretrained(tmp_path)).__name__ == "MistralCommonBackend"
    assert Engine(tmp_path, device="cpu").generate(*request) == expected


@pytest.mark.parametrize("name", ["qwen3_5_think", "deepseekv3", "glm4moe", "llama3_1"])
def test_a_required_call_fits_its_schema_in_the_templates_form(name, tmp_path):
    require_sound_replies(chat_for(name, tmp_path), WANTED[0], 4)
