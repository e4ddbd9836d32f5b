"""Whatever a reply's grammar allows is read back as calls and content that fit their schemas."""

import json
import random
from typing import Annotated, Literal

import numpy as np
import openai
import pytest
from jsonschema import validate
from pydantic import Field
from transformers import AutoTokenizer

from rollout import RolloutError
from rollout.chat.calls import ToolCall
from rollout.chat.reply_grammars import ReplyRules, reply_grammar
from rollout.chat.templates import ChatFormat
from rollout.engine.text import TextCodec
from tests.agents.families import WRITTEN, family_tokenizer
from tests.agents.test_learned_formats import ARG_KEY, HERMES, QUESTION, template, tokenizer_of
from tests.schemas import Cat, Closed, Colour, Owner, Short

pytestmark = pytest.mark.thorough


class Book(Closed):
    title: Short
    code: Annotated[str, Field(pattern=r"^[A-Z]/[0-9]{2}$")]
    colour: Colour
    note: Short | None = None
    seats: Annotated[int, Field(ge=1, le=4)] | Literal["all"] = 1
    cats: Annotated[list[Cat], Field(max_length=1, default_factory=list)]


BOOK = openai.pydantic_function_tool(Book, name="book")
MORE = Book.model_json_schema()
MORE["properties"] |= {
    "optional": {"type": ["string", "null"], "enum": ["a"]},  # as OpenAI's guide writes it
    "nullable": {"type": "boolean", "nullable": True},  # as transformers does
}
LOOSE = {"type": "function", "function": {"name": "book_more", "parameters": MORE}}
TOOLS = [BOOK, LOOSE, {"type": "function", "function": {"name": "wait"}}]
STRICT = [{**tool, "function": {**tool["function"], "strict": True}} for tool in TOOLS]
OWNER = Owner.model_json_schema()
QWEN_TAGS = (
    "<tool_call>\n<function={{ call.function.name }}>\n"
    "{% for key, value in call.function.arguments.items() %}"
    "<parameter={{ key }}>\n{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>"
)
LLAMA = '{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}'
GEMMA_4 = (
    "<|tool_call>call:{{ call.function.name }}{{ '{' }}"
    "{% for key, value in call.function.arguments.items() %}"
    """{{ key }}:{{ '<|"|>' + value + '<|"|>' if value is string else value | tojson }}"""
    "{{ ',' if not loop.last }}{% endfor %}}<tool_call|>"
)
TURNS = ("<|go|>", "<|stop|>")
MARKS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "</arg_value>")
FORMS = {
    "hermes": lambda: tokenizer_of(template(HERMES + "{{ '\\n' }}") + "{# </think> #}"),
    "qwen": lambda: tokenizer_of(template(QWEN_TAGS, opening="<think>\n"), TURNS + MARKS),
    "glm": lambda: tokenizer_of(template(ARG_KEY), TURNS + MARKS),
    "llama": lambda: tokenizer_of(template(LLAMA)),
    **{name: lambda name=name: family_tokenizer(name) for name in WRITTEN},
}


def chat_of(tokenizer):
    return ChatFormat(TextCodec.of_tokenizer(tokenizer))


class Replies:
    def __init__(self, chat, wanted):
        self.chat, self.wanted = chat, wanted
        self.prompt = chat.prompt_ids([QUESTION], wanted.tools).tolist()
        self.grammar = chat.codec.grammars.compile(reply_grammar(chat, self.prompt, wanted))

    def allows(self, text):
        matcher = self.grammar.new_matcher()
        return all(map(matcher.advance, [*self.chat.tokenize(text), min(self.chat.codec.eos_ids)]))

    def at_random(self, seed):
        """Free text is steered into the marks of the format, which chance alone would never spell."""
        chat, chance, tokens, wish = self.chat, random.Random(seed), [], []
        matcher = self.grammar.new_matcher()
        marks = [*chat.reply_format.marks, '{"name": "book"', "\n</parameter>", "{", '"', "}"]
        wishes = [*map(chat.tokenize, marks), [min(chat.codec.eos_ids)]]
        while not (tokens and tokens[-1] in chat.codec.eos_ids):
            assert len(tokens) < 5000
            mask = np.frombuffer(matcher.allowed_tokens(), np.uint8)
            allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()
            if not (wish and wish[0] in allowed):
                wish = [*chance.choice(wishes)] if chance.random() < 0.8 else []
            tokens.append(wish.pop(0) if wish and wish[0] in allowed else chance.choice(allowed))
            assert matcher.advance(tokens[-1])
        text = chat.codec.continuation(self.prompt, keep=chat.reply_format.marks).text(tokens)
        return text, chat.reply_format.split(text, self.wanted.tools, chat.opened_thought(self.prompt))


def require_sound_replies(chat, wanted, count):
    replies, seen = Replies(chat, wanted), []
    schemas = {each["function"]["name"]: each["function"].get("parameters", {}) for each in wanted.tools}
    for seed in range(count):
        text, reply = replies.at_random(seed)
        assert all(isinstance(call, ToolCall) for call in reply.calls), text
        assert reply.calls or not wanted.must_call, text
        assert len(reply.calls) < 2 or wanted.may_call_several, text
        for call in reply.calls:
            validate(call.arguments, schemas[call.name])
        if wanted.schema and not reply.calls:
            validate(json.loads(reply.content), wanted.schema)
        seen.append(reply)
    return seen


WANTED = [
    ReplyRules(tools=STRICT, must_call=True),
    ReplyRules(tools=STRICT, may_call_several=False),
    ReplyRules(OWNER, STRICT),
]


@pytest.mark.parametrize("form", FORMS)
def test_a_reply_fits_in_every_form(form):
    chat = chat_of(FORMS[form]())
    forced, _, mixed = (require_sound_replies(chat, wanted, 8) for wanted in WANTED)
    assert len({call.name for reply in forced for call in reply.calls}) > 1
    assert {bool(reply.calls) for reply in mixed} == {True, False}


def test_the_model_keeps_its_own_ways_to_think_talk_and_call():
    chat = chat_of(FORMS["hermes"]())
    call = '<tool_call>\n{"name": "wait", "arguments": {}}\n</tool_call>'
    free = Replies(chat, ReplyRules(tools=STRICT))
    for text in (
        '{"name": "Bob"}',
        f"<think>{call}?</think>\n\nSo <b>.\n{call}\n{call}",
        call.replace(" ", ""),
    ):
        assert free.allows(text), text
    assert not free.allows(call.replace("wait", "walk"))
    assert not free.allows('{"name": "book", "arguments": {}}')  # which would be read as a call

    thought = "<think>hm</think>\n{}"
    assert Replies(chat, ReplyRules({})).allows(thought)
    for source in (template(), template(opening="<think></think>")):  # which cannot think, or is told not to
        assert not Replies(chat_of(tokenizer_of(source)), ReplyRules({})).allows(thought)


def test_free_text_goes_on_beside_many_tools(smollm2):
    tools = [
        {"type": "function", "function": {"name": f"tool_{each}", "strict": True}} for each in range(128)
    ]
    replies = Replies(chat_of(AutoTokenizer.from_pretrained(smollm2)), ReplyRules(tools=tools))
    matcher = replies.grammar.new_matcher()
    for token in replies.chat.tokenize('So, é <b>.\n<tool_call>\n{"name": "tool_77", "arguments": {}}'):
        assert any(matcher.allowed_tokens()) and matcher.advance(token)


def test_what_cannot_be_constrained_is_refused_by_name():
    with pytest.raises(
        RolloutError, match=r"form of tool calls cannot be constrained: .<\|tool_call>call:NAME"
    ):
        Replies(chat_of(tokenizer_of(template(GEMMA_4))), WANTED[0])
    chat, parameters = chat_of(FORMS["qwen"]()), {"properties": {"day": {"type": "string", "format": "date"}}}
    function = {"name": "plan", "parameters": parameters}
    Replies(chat, ReplyRules(tools=[{"function": function}], must_call=True))
    with pytest.raises(RolloutError, match=r"The tool plan .* its format cannot be enforced"):
        Replies(chat, ReplyRules(tools=[{"function": function | {"strict": True}}]))
