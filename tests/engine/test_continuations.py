"""Tokens to text, against the tokenizer's own decoding of the prompt and the sample together."""

import random

import pytest

from rollout import Engine, SamplingParams
from rollout.engine.continuation import Continuation, StopWatcher, TextStream
from rollout.engine.vocabulary import Vocabulary
from tests.engine.tokenizer_kinds import CORPUS, KINDS, fallback_tokenizer
from tests.models import save_tiny_model

PROMPTS = ["the cat", "a ", "the\n", "世", "你好😀", "<s>", "a</s>"]
STOPS = [[], [], ["\n"], [" the", "at"], ["好"], ["世界", "a."], ["😀 "], ["\ufffd\ufffd"]]


@pytest.fixture(scope="module", params=KINDS)
def tokenizer(request):
    return KINDS[request.param]()


def random_tokens(rng, tokenizer):
    """Sound text with any tokens in between, cut anywhere."""
    token_ids = []
    for _ in range(rng.randint(1, 8)):
        if rng.random() < 0.3:
            token_ids.append(rng.choice([rng.randrange(len(tokenizer)), tokenizer.eos_token_id]))
        else:
            word = "".join(rng.choices([*CORPUS.split(" "), " "], k=3))
            token_ids += tokenizer.encode(word, add_special_tokens=False)[rng.randint(0, 1) :]
    return token_ids[: rng.randint(1, 60)]


def before_stop(text, stop):
    return text[: min((text.index(mark) for mark in stop if mark in text), default=None)]


def test_prompt_plus_text_is_the_decoded_whole_streamed_or_not(tokenizer):
    rng, vocabulary, compared = random.Random(0), Vocabulary(tokenizer), 0
    for _ in range(1500):
        prompt_ids, token_ids = tokenizer.encode(rng.choice(PROMPTS)), random_tokens(rng, tokenizer)
        stop = rng.choice(STOPS)
        continuation = Continuation(vocabulary, prompt_ids, stop)
        unstopped, watcher = Continuation(vocabulary, prompt_ids), StopWatcher(continuation)
        for count, token in enumerate(token_ids, 1):
            has_stop = any(mark in unstopped.text(token_ids[:count]) for mark in stop)
            assert watcher(token) == has_stop
            if has_stop:
                token_ids = token_ids[:count]
                break

        text = continuation.text(token_ids)
        prompt = tokenizer.decode(prompt_ids, skip_special_tokens=True)
        whole = tokenizer.decode(prompt_ids + token_ids, skip_special_tokens=True)
        if whole.startswith(prompt):  # or a bad byte has spoiled the fallback bytes at the prompt's end
            assert text == before_stop(whole[len(prompt) :], stop)
            compared += 1

        stream, at_once = TextStream(continuation, with_offsets=True), TextStream(continuation, True)
        assert all(text.startswith(stream.add([token])) for token in token_ids[:-1])
        assert stream.finish(token_ids[-1:]) == at_once.finish(token_ids) == text
        assert stream.offsets == at_once.offsets == sorted(stream.offsets)
        for token, offset in zip(token_ids, stream.offsets, strict=True):
            spelling = vocabulary.bytes_of(token)
            if spelling.isalpha() and not vocabulary.is_fallback(token):
                assert unstopped.text(token_ids).startswith(spelling.decode(), offset)
    assert compared > 1200


def test_the_tokens_bytes_are_those_of_the_text(tokenizer):
    vocabulary = Vocabulary(tokenizer)
    text = f"a {CORPUS} \x00\ufffd<0x41>"
    token_ids = tokenizer.encode(text, add_special_tokens=False)
    assert b"".join(map(vocabulary.bytes_of, token_ids)).lstrip() == text.encode()
    assert vocabulary.bytes_of(len(tokenizer) + 1) == b""


def test_a_character_that_the_prompt_began_is_in_the_text(tokenizer):
    token_ids = tokenizer.encode("a\n语 cat", add_special_tokens=False)
    cut = next(at for at in range(len(token_ids)) if "\ufffd" in tokenizer.decode(token_ids[:at]))
    assert Continuation(Vocabulary(tokenizer), token_ids[:cut]).text(token_ids[cut:]) == "语 cat"


def test_a_cut_character_brings_nothing_of_the_prompt_into_the_text():
    tokenizer = fallback_tokenizer()
    assert Continuation(Vocabulary(tokenizer), tokenizer.encode("你好")).text([0xE4]) == "\ufffd"


@pytest.mark.parametrize(
    ("stop", "keep", "expected"),
    [
        (["<unk>"], [], "a"),
        (["b</s>"], [], "a"),
        (["</s>x"], [], "abc"),
        (["unk"], [], "abc"),
        ([], ["<unk>"], "a<unk>bc"),
        (["</s>"], ["<unk>"], "a<unk>b"),
        (["nk"], ["<unk>"], "a<unk>bc"),  # the engine did not stop there
        ([">", "c"], ["<unk>", "</s>"], "a<unk>b</s>"),
        (["<unk>"], ["<unk>"], "a"),
    ],
)
def test_special_tokens_stop_or_stay_only_when_named(tokenizer, stop, keep, expected):
    token_ids = tokenizer.convert_tokens_to_ids(["a", "<unk>", "b", "</s>", "c"])
    continuation = Continuation(Vocabulary(tokenizer), [], stop, keep)
    assert continuation.text(token_ids) == TextStream(continuation).finish(token_ids) == expected


@pytest.mark.parametrize("stop", [[], [" the", " a", "界"]])
def test_the_engines_text_continues_its_prompt(tokenizer, stop, tmp_path):
    tokenizer.save_pretrained(save_tiny_model(tmp_path, "llama"))
    params = SamplingParams(n=200, max_tokens=12, temperature=3.0, seed=1, stop=stop, ignore_eos=True)
    with Engine(tmp_path, device="cpu", kv_cache_tokens=8192) as engine:
        [group] = engine.generate(["the cat"], params)
    for sample in group.samples:
        whole = tokenizer.decode(group.prompt_ids + sample.token_ids, skip_special_tokens=True)
        added = whole.removeprefix("the cat")
        assert sample.text == before_stop(added, stop)
        assert (sample.finish_reason == "stop") == (sample.text != added)
    assert any(sample.text.startswith(" ") for sample in group.samples)
    assert any(sample.finish_reason == "stop" for sample in group.samples) == bool(stop)
