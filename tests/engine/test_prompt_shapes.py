"""What must not silently become a prompt, and tokenizers that must not silently mangle one."""

import json
from types import MappingProxyType

import numpy as np
import pyarrow as pa
import pytest
import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers import LlamaTokenizer, PreTrainedTokenizerFast

from rollout import Engine, RolloutError, SamplingParams
from rollout.engine.tokenizer_files import load_tokenizer
from tests.engine.tokenizer_kinds import CORPUS, byte_level_tokenizer, fallback_tokenizer
from tests.models import byte_tokenizer

MESSAGE = {"role": "user", "content": "hi"}


@pytest.fixture(scope="module")
def engine(tiny):
    with Engine(tiny("llama", tokenizer=True), device="cpu") as engine:
        yield engine


@pytest.mark.parametrize(
    ("prompts", "fix"),
    [
        (byte_tokenizer()(["a", "b"]), "'input_ids'"),
        (MESSAGE, r"\[\[message\]\]"),
        (MappingProxyType({"a": "b"}), "entry that holds them"),
        (pa.table({"prompt": ["a"]}), "entry that holds them"),
        ({"a", "b"}, "as a list"),
        (frozenset({"a"}), "as a list"),
        (b"ab", "in a list"),
        (np.array("ab"), "in a list"),
        ([MESSAGE], "list of messages"),
        ([byte_tokenizer()("a")], "'input_ids'"),
    ],
)
def test_generate_refuses_what_is_no_list_of_prompts(engine, prompts, fix):
    with pytest.raises(RolloutError, match=fix):
        engine.generate(prompts)
    assert not engine.has_requests


@pytest.mark.parametrize(
    ("prompt", "fix"),
    [
        (MESSAGE, "list of messages"),
        (byte_tokenizer()("a"), "'input_ids'"),
        ({1, 2}, "token ids"),
        (bytearray(b"a\0\0\0"), "token ids"),
        (["a", "b"], "on its own"),
        (torch.ones(1, 3, dtype=torch.long), "on its own"),
        (torch.ones(3, dtype=torch.bool), "integers"),
    ],
)
def test_submit_refuses_what_is_no_prompt(engine, prompt, fix):
    with pytest.raises(RolloutError, match=fix):
        engine.submit(prompt)
    assert not engine.has_requests


def test_ordered_collections_are_still_prompts(engine):
    texts, params = ["a", "b"], SamplingParams(max_tokens=1)
    ids = byte_tokenizer()(texts)["input_ids"]
    for prompts in (iter(texts), dict.fromkeys(texts).keys(), np.array(texts), ids, torch.tensor(ids)):
        assert [group.prompt_ids for group in engine.generate(prompts, params)] == ids


@pytest.mark.parametrize(
    ("build", "wrong_class"),
    [
        (byte_level_tokenizer, "LlamaTokenizerFast"),
        (byte_level_tokenizer, "LlamaTokenizer"),
        (byte_level_tokenizer, "GemmaTokenizer"),
        (fallback_tokenizer, "Qwen2Tokenizer"),
    ],
)
def test_tokenizer_json_is_believed_over_a_class_of_another_kind(build, wrong_class, tmp_path):
    tokenizer = build()
    tokenizer.save_pretrained(tmp_path)
    path = tmp_path / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tokenizer_class": wrong_class}))
    loaded = load_tokenizer(tmp_path)
    assert loaded.encode(CORPUS) == tokenizer.encode(CORPUS)
    assert (loaded.eos_token_id, loaded.chat_template) == (tokenizer.eos_token_id, tokenizer.chat_template)


def test_a_tokenizer_that_the_wrong_class_has_saved_again_is_refused(tmp_path):
    byte_level_tokenizer().save_pretrained(tmp_path / "sound")
    LlamaTokenizer.from_pretrained(tmp_path / "sound").save_pretrained(tmp_path / "mangled")
    with pytest.raises(RolloutError, match=r"original tokenizer\.json"):
        load_tokenizer(tmp_path / "mangled")


def test_tokenizers_that_normalise_or_know_few_words_are_kept(tmp_path):
    lowering = byte_level_tokenizer()
    lowering.backend_tokenizer.normalizer = normalizers.Lowercase()
    words = Tokenizer(models.WordLevel({"a": 0, "cat": 1}))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    for name, tokenizer in {
        "lowering": lowering,
        "words": PreTrainedTokenizerFast(tokenizer_object=words),
    }.items():
        tokenizer.save_pretrained(tmp_path / name)
        assert load_tokenizer(tmp_path / name).encode("a cat") == tokenizer.encode("a cat")
