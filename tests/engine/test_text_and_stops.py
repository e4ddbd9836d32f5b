import json
import shutil

import pytest
from transformers import AutoTokenizer

from rollout import Engine, SamplingParams
from tests.models import BOS, EOS, TOKENIZER_SIZE, load_reference, logprob_errors, tokens_of

FREE = {"max_tokens": 60, "seed": 3, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny("llama", tokenizer=True)


@pytest.fixture(scope="module")
def engine(folder):
    return Engine(folder, device="cpu")


def sample_of(engine, **params):
    return engine.generate(["hello"], SamplingParams(**FREE | params))[0].samples[0]


def test_every_form_of_prompt_has_one_bos(engine, folder):
    chat = [{"role": "user", "content": "hi"}]
    groups = engine.generate(["hi\n", "<s>hi\n", chat], SamplingParams(max_tokens=1))
    hi = AutoTokenizer.from_pretrained(folder).encode("hi\n", add_special_tokens=False)
    assert [group.prompt_ids for group in groups] == [[BOS, *hi]] * 3


def test_padding_rows_are_never_drawn_but_count_in_logprobs(engine, folder):
    groups = engine.generate(["hello"], SamplingParams(n=32, temperature=2.0, **FREE))
    assert max(max(tokens) for tokens in tokens_of(groups)[0]) == TOKENIZER_SIZE - 1
    assert logprob_errors(load_reference(folder), groups, 2.0).max() < 1e-3


def test_a_stop_token_ends_the_sample_and_is_kept(engine):
    free = sample_of(engine).token_ids
    stopped = sample_of(engine, stop_token_ids=[free[10]])
    assert (stopped.token_ids, stopped.finish_reason) == (free[: free.index(free[10]) + 1], "stop")


def test_a_stop_string_spans_tokens_and_is_cut_from_the_text(engine):
    free = sample_of(engine).text
    stop = next(free[at : at + 2] for at in range(5, 50) if free[at : at + 2].isascii())
    stopped = sample_of(engine, stop=["never seen", stop])
    assert (stopped.text, stopped.finish_reason) == (free[: free.index(stop)], "stop")
    assert engine.codec.decode(stopped.token_ids).endswith(stop)


def test_only_the_eos_ids_come_from_generation_config(engine, folder, tmp_path):
    free = sample_of(engine).token_ids
    shutil.copytree(folder, tmp_path / "model")
    settings = {"eos_token_id": [EOS, free[10]], "top_k": 1, "temperature": 0.1, "do_sample": True}
    (tmp_path / "model/generation_config.json").write_text(json.dumps(settings))
    stopped = sample_of(Engine(tmp_path / "model", device="cpu"), ignore_eos=False)
    assert (stopped.token_ids, stopped.finish_reason) == (free[: free.index(free[10]) + 1], "stop")


def test_the_context_length_ends_a_sample(folder):
    sample = sample_of(Engine(folder, device="cpu", max_model_len=16))
    assert (len(sample.token_ids), sample.finish_reason) == (10, "length")
