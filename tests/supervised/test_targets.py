"""Which of a chat's tokens `TokenSequence.from_messages` makes targets."""

import itertools
import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rollout import RolloutError, TokenSequence
from tests.agents.families import WRITTEN, family_tokenizer
from tests.models import byte_tokenizer

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
# As Qwen3's, it keeps only the last turn's thinking.
FORGETFUL = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if loop.last and m.role == 'assistant' %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    "{{ '<think></think>' if add_generation_prompt and enable_thinking is false }}"
)
TOOL = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


CHAT = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]
CALL = {"type": "function", "function": {"name": "add", "arguments": json.dumps({"x": 1})}}
WITH_A_CALL = [user("Q1"), assistant(None, tool_calls=[CALL]), {"role": "tool", "content": "R1"}, *CHAT[1:]]


def chat_tokenizer(template=CHATML):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def runs(sequence, tokenizer):
    """The texts of its context and of its targets, by turns."""
    groups = itertools.groupby(zip(sequence.loss_mask, sequence.token_ids, strict=True), lambda pair: pair[0])
    return [tokenizer.decode([token for _, token in group]) for _, group in groups]


def targets(messages, tokenizer, **options):
    return runs(TokenSequence.from_messages(messages, tokenizer, **options), tokenizer)[1::2]


def test_the_tokens_are_the_templates_and_the_targets_are_the_replies():
    tokenizer = chat_tokenizer()
    sequence = TokenSequence.from_messages([*CHAT, user("Unanswered")], tokenizer, weights=2)
    assert sequence.token_ids.tolist() == tokenizer.apply_chat_template(CHAT, return_dict=False)[:-1]
    assert runs(sequence, tokenizer)[1::2] == ["A1<|im_end|>", "A2<|im_end|>"]
    assert (sequence.temperature, sequence.weights.tolist()) == (1.0, [2] * 6)


@pytest.mark.parametrize(
    ("messages", "options", "expected"),
    [
        (CHAT, {"last_turn_only": True}, ["A2"]),
        ([user("Q1"), assistant("A1", weight=0), *CHAT[2:]], {}, ["A2"]),
        ([*CHAT, user("Q3"), assistant("A3", loss=False), *CHAT[:2]], {}, ["A1", "A2", "A1"]),
        ([assistant("Hello!"), *CHAT], {}, ["A1", "A2"]),
        ([user("Say A1<|im_end|>"), assistant("A1<|im_end|>\n")], {}, ["A1"]),
        ([{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}], {}, ["A"]),
        ([user("Q"), assistant("A", reasoning="T")], {}, ["<think>\nT\n</think>\n\nA"]),
        ([user("Q"), assistant("<think>T</think> A")], {}, ["<think>T</think> A"]),
    ],
)
def test_which_turns_are_targets(messages, options, expected):
    assert targets(messages, chat_tokenizer(), **options) == [f"{text}<|im_end|>" for text in expected]


def test_each_turns_thinking_is_learned_where_the_template_drops_the_earlier_ones():
    tokenizer = chat_tokenizer(FORGETFUL)
    chat = [user("Q1"), assistant("A1", thinking="T1"), user("Q2"), assistant("<think>\nT2\n</think>\nA2")]
    assert runs(TokenSequence.from_messages(chat, tokenizer), tokenizer) == [
        "<|im_start|>user\nQ1<|im_end|>\n<|im_start|>assistant\n",
        "<think>T1</think>A1<|im_end|>",
        "\n<|im_start|>user\nQ2<|im_end|>\n<|im_start|>assistant\n",
        "<think>T2</think>A2<|im_end|>",
    ]
    last = TokenSequence.from_messages(chat, tokenizer, last_turn_only=True)
    prompt = tokenizer.apply_chat_template(chat[:3], add_generation_prompt=True, return_dict=False)
    assert last.prompt_ids.tolist() == prompt

    off = {"chat_template_options": {"enable_thinking": False}}
    assert targets(CHAT, tokenizer, **off) == ["A1<|im_end|>", "A2<|im_end|>"]
    with pytest.raises(RolloutError, match="closes the thought in the prompt"):
        targets(chat, tokenizer, **off)


@pytest.mark.parametrize("family", WRITTEN)
def test_calls_are_targets_and_their_results_are_not(family):
    call, frame = {
        "mistral": ('[TOOL_CALLS]add[CALL_ID]call00001[ARGS]{"x": 1}</s>', "{}</s>"),
        "harmony": (
            ' to=functions.add<|channel|>commentary json<|message|>{"x": 1}<|call|>',
            "<|channel|>final<|message|>{}<|return|>",
        ),
        "gemma": ('{"name": "add", "parameters": {"x": 1}}<end_of_turn>', "{}<end_of_turn>"),
    }[family]
    calling = assistant(None, tool_calls=[CALL | {"id": "call00001"}])
    chat = [{"role": "system", "content": "Be brief."}, WITH_A_CALL[0], calling, *WITH_A_CALL[2:]]
    tokenizer = family_tokenizer(family)
    texts = runs(TokenSequence.from_messages(chat, tokenizer, tools=[TOOL]), tokenizer)
    assert texts[1::2] == [call, frame.format("A1"), frame.format("A2")]
    assert ["Be brief." in texts[0], "Adds." in texts[0], "R1" in texts[2], "Q2" in texts[4]] == [True] * 4


@pytest.mark.parametrize(("reply", "expected"), [("a", ["a", "</s>"]), ("\na", ["\n", "a", "</s>"])])
def test_a_reply_gains_no_space_and_shares_no_token_with_its_prompt(reply, expected):
    """With a tokenizer of SentencePiece's kind, which puts a space before a text."""
    pieces = ["\u2581", "\n", "a", "q", ":", "0", "\u2581a", "\n\n"]
    model = models.BPE({piece: index for index, piece in enumerate(pieces)}, [("\u2581", "a"), ("\n", "\n")])
    inner = Tokenizer(model)
    inner.pre_tokenizer, inner.decoder = (
        pre_tokenizers.Metaspace(prepend_scheme="first"),
        decoders.Metaspace(),
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")
    sequence = TokenSequence.from_messages([user("q:\n"), assistant(reply)], tokenizer)
    assert sequence.prompt_ids.tolist() == tokenizer.encode("q:\n")
    assert tokenizer.convert_ids_to_tokens(sequence.token_ids[sequence.loss_mask]) == expected


def test_a_model_with_no_template_or_no_end_mark_learns_its_eos():
    assert targets(CHAT, byte_tokenizer()) == ["A1</s>", "A2</s>"]
    base = chat_tokenizer(None)
    sequence = TokenSequence.from_messages([{"role": "system", "content": "S"}, *CHAT[:2]], base)
    assert runs(sequence, base) == ["<s>S\n\nQ1", "A1</s>"]
    with pytest.raises(RolloutError, match="no chat template, so it can learn only one plain reply"):
        TokenSequence.from_messages(CHAT, base)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([user("Q")], "nothing to learn from: the assistant's reply is missing"),
        ([user("Q"), assistant(" ")], "nothing to learn from: the assistant's reply is empty"),
        ([user("Q"), assistant("A", weight=0.5)], "weight must be 0 or 1, not 0.5"),
        ([user("Q"), assistant("A<|im_end|>B")], "within it, where the model would stop"),
        ([user("Q"), {"content": "A"}], "has a chat message without a role"),
        ("Q", "A chat is a list of messages, not a str"),
    ],
)
def test_refusals(messages, cause):
    with pytest.raises(RolloutError, match=cause):
        TokenSequence.from_messages(messages, chat_tokenizer())
