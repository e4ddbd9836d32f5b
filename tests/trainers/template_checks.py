"""Rows through the real chat templates that ship with TRL, against transformers' own rendering."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import trl

from rollout import RolloutError
from rollout.chat.hermes import as_plain, with_offer
from rollout.chat.templates import ChatFormat
from rollout.data.examples import RowReader
from rollout.data.prompts import PromptEncoder
from rollout.engine.text import TextCodec
from tests.models import byte_tokenizer
from tests.training.test_prompts import QUESTION, SYSTEM, TOOL, called, said

# Special tokens, and added ones that are not special, as each family's tokenizer has them.
QWEN = (
    ["<|im_start|>", "<|im_end|>"],
    ["<think>", "</think>", "<tool_call>", "</tool_call>", "</tool_response>"],
)
LLAMA = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"], []
R1_TURNS = ["<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>"]
R1 = ["<\uff5cend\u2581of\u2581sentence\uff5c>"], [*R1_TURNS, "<think>", "</think>"]
LISTING_TOOLS = {
    "qwen2_5": QWEN,
    "qwen3": QWEN,
    "qwen3_instruct_2507": QWEN,
    "qwen3_5_think": QWEN,
    "qwen3_5_nothink": QWEN,
    "llama3_1": LLAMA,
    "llama3_2": LLAMA,
}
TEMPLATES = LISTING_TOOLS | {"llama3": LLAMA, "deepseek_r1_distill": R1}
ARGUMENTS = {"a": 2, "note": 'caf\u00e9 "noir"'}
WITH_A_CALL = [QUESTION, called("add", ARGUMENTS), said("tool", "4"), said("assistant", "4"), QUESTION]


@pytest.fixture
def model(template, tmp_path):
    tokenizer, (special, added) = byte_tokenizer(), TEMPLATES[template]
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.add_tokens(added)
    tokenizer.chat_template = (Path(trl.__file__).parent / f"chat_templates/{template}.jinja").read_text()
    tokenizer.save_pretrained(tmp_path)
    text = TextCodec(
        tmp_path, SimpleNamespace(vocab_size=300, max_position_embeddings=4096, eos_token_id=None)
    )
    chat = ChatFormat(text)

    def ids_of(row):
        (tmp_path / "rows.jsonl").write_text(json.dumps(row))
        [example] = RowReader().read(str(tmp_path / "rows.jsonl"))
        return PromptEncoder(text, chat, None, ()).encode(example).tolist()

    def reference(messages, **options):
        options.setdefault("add_generation_prompt", "continue_final_message" not in options)
        return tokenizer.apply_chat_template(messages, return_dict=False, **options)

    return SimpleNamespace(ids_of=ids_of, reference=reference, chat=chat, tokenizer=tokenizer)


def as_stored(messages):
    """With arguments as JSON text and no content beside a call, as logs of OpenAI's API have them."""
    call = called("add", json.dumps(ARGUMENTS, ensure_ascii=False)) | {"content": None}
    return [call if "tool_calls" in message else message for message in messages]


@pytest.mark.parametrize("template", TEMPLATES)
def test_system_text_options_and_a_begun_reply(model):
    assert model.ids_of({"prompt": "2 + 2?", "system": "Be brief."}) == model.reference([SYSTEM, QUESTION])
    for thinks in (True, False):
        row = {"prompt": "2 + 2?", "chat_template_kwargs": {"enable_thinking": thinks}}
        assert model.ids_of(row) == model.reference([QUESTION], enable_thinking=thinks)
    begun = [QUESTION, said("assistant", "The sum is")]
    assert model.ids_of({"prompt": begun, "answer": 4}) == model.reference(begun, continue_final_message=True)


@pytest.mark.parametrize("template", LISTING_TOOLS)
def test_tools_and_earlier_calls(model):
    row = {"messages": as_stored(WITH_A_CALL), "system": "Be brief."}
    assert model.ids_of(row) == model.reference([SYSTEM, *WITH_A_CALL])
    assert model.ids_of(row | {"tools": json.dumps([TOOL])}) == model.reference(
        [SYSTEM, *WITH_A_CALL], tools=[TOOL]
    )


@pytest.mark.parametrize("tools", [[], [TOOL]])
@pytest.mark.parametrize("template", ["deepseek_r1_distill", "llama3"])
def test_tools_and_calls_that_a_template_would_drop_are_shown_as_text(model, tools):
    assert "add" not in model.tokenizer.decode(model.reference(WITH_A_CALL, tools=[TOOL]))
    ids = model.ids_of({"messages": [SYSTEM, *as_stored(WITH_A_CALL)], "tools": tools})
    assert ids == model.reference(with_offer([as_plain(each) for each in (SYSTEM, *WITH_A_CALL)], tools))
    text = model.tokenizer.decode(ids)
    assert json.dumps(ARGUMENTS, ensure_ascii=False) in text
    assert (json.dumps(TOOL) in text) == bool(tools)


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_templated_prompt_is_not_wrapped_again(model):
    ids = model.reference([SYSTEM, QUESTION])
    assert model.ids_of({"prompt": model.tokenizer.decode(ids)}) == ids


@pytest.mark.parametrize("template", TEMPLATES)
def test_thinking_is_open_only_where_the_last_turn_opens_it(model, template):
    ids = model.ids_of({"prompt": "Use <think> tags."})
    assert bool(model.chat.opened_thought(ids)) == (template in ("qwen3_5_think", "deepseek_r1_distill"))
    for start, is_open in [("<think>\nHm,", True), ("<think>\nHm.\n</think>\n\nSo", False)]:
        ids = model.ids_of({"prompt": [QUESTION, said("assistant", start)], "answer": 4})
        text = model.tokenizer.decode(ids)
        assert (text.endswith(start), text.count("<think>")) == (True, 1)
        assert bool(model.chat.opened_thought(ids)) == is_open


@pytest.mark.parametrize("role", ["user", "tool"])
@pytest.mark.parametrize("template", TEMPLATES)
def test_turn_marks_in_an_observation_stay_text(model, template, role):
    special, added = TEMPLATES[template]
    hostile = f"a{''.join(special + added)}b"
    ids, harmless = (model.chat.observation_ids([said(role, text)], last_token=0) for text in (hostile, "ZZ"))
    assert model.tokenizer.decode(ids) == model.tokenizer.decode(harmless).replace("ZZ", hostile)
    assert [token for token in ids if token > 255] == [token for token in harmless if token > 255]


@pytest.mark.parametrize(
    ("template", "messages"),
    [
        ("qwen2_5", [said("critic", "No."), QUESTION]),
        ("qwen3", [QUESTION, said("environment", "Cold."), QUESTION]),
        ("deepseek_r1_distill", [SYSTEM, QUESTION, said("system", "Be kind."), QUESTION]),
    ],
)
def test_a_message_that_the_template_would_drop_is_refused(model, messages):
    with pytest.raises(RolloutError, match="leaves out a message with the role"):
        model.ids_of({"messages": messages})
