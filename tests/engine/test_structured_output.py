"""Samples that follow a JSON schema or a grammar."""

import json
import math
import socket
from dataclasses import replace

import numpy as np
import pytest
import torch
from jsonschema import Draft202012Validator
from llguidance import LLParserLimits
from scipy.stats import chisquare
from transformers import AutoTokenizer

from rollout import Engine, RolloutError, Sample, SamplingParams, TokenSequence
from rollout.episodes.episode import Episode
from tests.models import (
    byte_tokenizer,
    leaked_pages,
    load_reference,
    logprob_errors,
    random_prompts,
    reference_logits,
    run_to_end,
    save_tiny_model,
    tokens_of,
)
from tests.schemas import SCHEMAS, Owner

pytestmark = pytest.mark.usefixtures("one_thread")

PROMPTS = random_prompts([1, 16, 17], vocab=6)
OWNER = Owner.model_json_schema()
TOKENIZER = byte_tokenizer()


def require_valid(sample, schema):
    assert sample.finish_reason == "stop"
    Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER).validate(
        json.loads(sample.text)
    )


def owners(**changes):
    return SamplingParams(**{"n": 2, "json_schema": OWNER, "max_tokens": 400, "seed": 0} | changes)


def samples_of(groups):
    return [sample for group in groups for sample in group.samples]


def outcomes(groups):
    return [(sample.token_ids, sample.constrained_at, sample.finish_reason) for sample in samples_of(groups)]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def start(request, tiny):
    """On a GPU, only exact mode promises equal tokens."""
    engines = []

    def start_engine(**options):
        options = {"max_batch_size": 16, "poison_on_wake": True, "exact": request.param == "cuda", **options}
        engines.append(Engine(tiny("llama", tokenizer=True, answers=False), device=request.param, **options))
        return engines[-1]

    yield start_engine
    for engine in engines:
        engine.close()


def test_a_sample_fits_its_schema_or_says_that_it_was_cut(start):
    whole, cut = start().generate([PROMPTS[0]] * 2, [owners(), owners(max_tokens=5)])
    for sample in whole.samples:
        require_valid(sample, OWNER)
    assert [sample.finish_reason for sample in cut.samples] == ["length"] * 2


@pytest.mark.thorough
@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
def test_on_every_back_end_with_its_graphs(tiny, device, architecture):
    folder = tiny(architecture, tokenizer=True, answers=False)
    with Engine(folder, device=device, max_batch_size=16, poison_on_wake=True) as engine:
        groups = engine.generate(PROMPTS[:2], [owners(top_k=20, top_p=0.9), SamplingParams(max_tokens=40)])
        for sample in groups[0].samples:
            require_valid(sample, OWNER)
        assert logprob_errors(load_reference(folder), groups).mean() < (1e-4 if device == "cpu" else 0.1)
        assert engine.audit() == []


@pytest.mark.thorough
def test_schemas_of_others_with_a_real_tokenizer(smollm2, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    ids = {"bos_token_id": 1, "eos_token_id": tokenizer.eos_token_id}
    tokenizer.save_pretrained(save_tiny_model(tmp_path, "qwen3", vocab_size=len(tokenizer), **ids))
    params = [SamplingParams(json_schema=schema, max_tokens=150, seed=1) for schema in SCHEMAS]
    with Engine(tmp_path, device="cpu", kv_cache_tokens=8192) as engine:
        groups = engine.generate(["Write JSON."] * len(SCHEMAS), params)
    for schema, group in zip(SCHEMAS, groups, strict=True):
        for sample in group.samples:
            # A random model can go on for ever in a string that has no limit.
            if sample.finish_reason != "length" or schema.get("additionalProperties") is False:
                require_valid(sample, schema)


@pytest.mark.thorough
@pytest.mark.parametrize("filters", [{}, {"temperature": 0}, {"top_k": 5, "top_p": 0.8}])
def test_an_allowed_draw_is_the_same_token(start, filters):
    engine, plain = start(), SamplingParams(n=4, max_tokens=12, seed=3, **filters)
    prompts = random_prompts([3] * 4)
    # Every id but those that 5 divides.
    grammar = f"start: <[{','.join(str(token) for token in range(257) if token % 5)}]>*"
    free, held = (engine.generate(prompts, each) for each in (plain, replace(plain, grammar=grammar)))
    shared = 0
    for one, other in zip(samples_of(free), samples_of(held), strict=True):
        count = next((place for place, token in enumerate(one.token_ids) if token % 5 == 0), None)
        assert (one.token_ids[:count], one.logprobs[:count]) == (
            other.token_ids[:count],
            other.logprobs[:count],
        )
        assert all(token % 5 for token in other.token_ids)
        shared += len(one.token_ids[:count])
    assert shared > 0


@pytest.mark.thorough
def test_tokens_are_drawn_from_the_models_distribution_over_those_allowed(start, tiny):
    params = SamplingParams(n=1000, max_tokens=1, temperature=2, seed=0, grammar="start: /[a-h]/")
    [group] = start(max_batch_size=200).generate(PROMPTS[:1], params)
    allowed = TOKENIZER.convert_tokens_to_ids(list("abcdefgh"))
    model = load_reference(tiny("llama", tokenizer=True, answers=False))
    chances = (reference_logits(model, PROMPTS[0], [0])[0, allowed].double() / 2).softmax(0).numpy()
    counts = np.bincount([sample.token_ids[0] for sample in group.samples])[allowed]
    assert chisquare(counts, chances * 1000).pvalue > 1e-3


@pytest.mark.thorough
def test_tokens_that_lost_over_a_hundredth_of_the_probability_are_no_targets(start, tiny):
    engine, banned = start(), 40
    params = SamplingParams(n=4, max_tokens=40, seed=0, grammar=f"start: <[^{banned},257]>*")
    [group] = engine.generate(PROMPTS[1:2], params)
    model = load_reference(tiny("llama", tokenizer=True, answers=False))
    tolerance = 1e-4 if engine.device.type == "cpu" else 0.2
    for sample in group.samples:
        logprobs = reference_logits(model, group.prompt_ids, sample.token_ids).log_softmax(-1)
        lost = logprobs[:, banned].numpy()
        is_constrained = np.isin(np.arange(len(lost)), sample.constrained_at)
        is_clear = abs(lost - math.log(0.01)) > tolerance + 1e-3
        assert (is_constrained == (lost > math.log(0.01)))[is_clear].all()

        own = logprobs[torch.arange(len(lost)), sample.token_ids].numpy()
        numbers = np.arange(len(lost))
        sequence = TokenSequence.from_sample(group.prompt_ids, sample, advantages=numbers)
        assert sequence.advantages.tolist() == numbers[~is_constrained].tolist()
        assert sequence.loss_mask[len(group.prompt_ids) :].tolist() == (~is_constrained).tolist()
        assert sequence.logprobs == pytest.approx(own[~is_constrained], abs=tolerance)
    assert 0 < sum(len(sample.constrained_at) for sample in group.samples) < 100


def test_an_episode_leaves_constrained_tokens_out_over_turns_and_pauses():
    turn = Sample([5, 6, 7], [-1.0, -2.0, -3.0], [0] * 3, "", "stop", constrained_at=[1])
    episode = Episode(prompt_ids=[1], max_tokens=99, is_multi_turn=True).after_drawing(turn)
    paused = episode.after_observing([], [9]).after_drawing(replace(turn, finish_reason="abort"))
    assert paused.begun_turn().constrained_at == [1]
    [sequence] = paused.after_drawing(turn).sequences
    assert sequence.loss_mask.tolist() == [0, 1, 0, 1, 0, 1, 0, 1]
    assert sequence.logprobs.tolist() == [-1, -3, -1, -3]


@pytest.mark.thorough
def test_neither_drafts_preemptions_sleep_nor_an_abort_change_a_sample(start):
    prompts = [*PROMPTS, PROMPTS[2][:5] * 4]
    held = SamplingParams(n=2, seed=0, grammar="start: /([a-m][0-9]){15}/")
    params = [held] * 3 + [SamplingParams(n=2, max_tokens=40, temperature=0, ignore_eos=True)]
    plain = start(speculation="off")
    expected = plain.generate(prompts, params)
    assert tokens_of(expected[3:]) == tokens_of(plain.generate(prompts[3:], params[3]))

    engine = start(speculation=3, max_model_len=64, kv_cache_tokens=256)
    requests = [engine.submit(*each) for each in zip(prompts, params, strict=True)]
    for _ in range(12):
        assert not engine.step()
    engine.sleep()
    engine.wake_up()
    for _ in range(5):
        assert not engine.step()
    engine.abort(requests[0])
    begun = engine.step()[requests[0]].samples
    assert all(sample.constrained_at for sample in begun)
    requests[0] = engine.submit(prompts[0], params[0], begun=begun)
    groups = run_to_end(engine)
    assert outcomes([groups[request] for request in requests]) == outcomes(expected)
    assert engine.counters.accepted_tokens and engine.counters.preemptions and not leaked_pages(engine)

    with pytest.raises(RolloutError, match="do not follow the request's schema"):
        engine.submit(prompts[0], owners(n=1), begun=[Sample([5], [-1.0], [0], "", "abort")])


@pytest.mark.thorough
def test_a_dead_end_ends_only_its_own_sample(start, caplog):
    endless = SamplingParams(grammar='start: "ab" rest\nrest: rest "c"')
    dead, sound = start().generate(PROMPTS[:2], [endless, owners(n=1)])
    assert (dead.samples[0].finish_reason, dead.samples[0].text) == ("error", "ab")
    assert "an error in its grammar" in caplog.text
    require_valid(sound.samples[0], OWNER)


@pytest.mark.thorough
def test_a_grammar_does_not_wear_out(start, monkeypatch):
    """Nearly every token of this one adds a state to llguidance's lexer."""
    params = SamplingParams(n=8, max_tokens=30, temperature=9, seed=0, grammar="start: /[ab]*a[ab]{40}/")
    expected = outcomes(start().generate(PROMPTS[:1], params))
    monkeypatch.setattr(
        "rollout.engine.grammars.LIMITS", LLParserLimits(max_lexer_states=200, verbose_errors=False)
    )
    assert outcomes(start().generate(PROMPTS[:1], params)) == expected

    monkeypatch.setattr("rollout.engine.grammars.LIMITS", LLParserLimits(max_lexer_states=30))
    assert {reason for *_, reason in outcomes(start().generate(PROMPTS[:1], params))} == {"error"}


CHAIN = {f"d{number}": {"items": {"$ref": f"#/$defs/d{number + 1}"}} for number in range(3000)} | {
    "d3000": {}
}
REFUSED = {
    "Invalid type: word": {"json_schema": {"type": "word"}},
    "Unimplemented keys.*uniqueItems": {
        "json_schema": {"uniqueItems": True, "x-guidance": {"lenient": True}}
    },
    "Unsatisfiable": {"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}},
    "more than 1 s to compile": {"json_schema": {"patternProperties": {f"^p{n}x": {} for n in range(900)}}},
    "nested too deeply": {"json_schema": {"$defs": CHAIN, "$ref": "#/$defs/d0"}},
    "the limit is 500000": {"json_schema": {"const": "a" * 500_000}},
    "must be an object, not a list": {"json_schema": []},
    "json_schema cannot be this str": {"json_schema": "{"},
    "json_schema cannot be this ModelMetaclass": {"json_schema": Owner},
    "unknown name": {"grammar": "start: missing"},
    "no text matches it": {"json_schema": {"$ref": "#"}},
    "not both": {"json_schema": {}, "grammar": "start: /a/"},
    "neither ignore_eos": {"json_schema": {}, "ignore_eos": True},
}


@pytest.mark.thorough
def test_what_cannot_be_enforced_is_refused(start, tiny, monkeypatch):
    monkeypatch.setattr("rollout.grammar.check.COMPILE_SECONDS", 1)
    engine = start()
    running = engine.submit(PROMPTS[0], owners(n=1))
    for cause, fields in REFUSED.items():
        with pytest.raises(RolloutError, match=cause):
            engine.submit(PROMPTS[0], SamplingParams(**fields))
    require_valid(run_to_end(engine)[running].samples[0], OWNER)
    with Engine(tiny("llama"), device="cpu") as bare, pytest.raises(RolloutError, match="needs a tokenizer"):
        bare.generate(PROMPTS, owners())


@pytest.mark.thorough
def test_a_remote_schema_is_never_fetched(tmp_path):
    (tmp_path / "schema.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for address in (f"http://127.0.0.1:{listener.getsockname()[1]}", tmp_path.as_uri()):
            with pytest.raises(RolloutError, match="does not fetch"):
                SamplingParams(json_schema={"$ref": f"{address}/schema.json"})
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
