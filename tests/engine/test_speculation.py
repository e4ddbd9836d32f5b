"""Speculation changes how many steps a sample takes, and none of its tokens."""

from dataclasses import replace

import pytest

from rollout import Engine, RolloutError, SamplingParams
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.engine import plan
from tests.models import (
    assert_as_accurate_as_transformers,
    drawn,
    leaked_pages,
    load_reference,
    logprob_errors,
    random_prompts,
    run_to_end,
    tokens_of,
)

pytestmark = pytest.mark.usefixtures("one_thread")

PROMPTS = random_prompts([1, 15, 16, 17, 70], vocab=6)
# A random model repeats itself only where it has little choice.
FEW_TOKENS = {"vocab_size": 16, "bos_token_id": 0, "eos_token_id": 0}
PARAMS = SamplingParams(n=4, max_tokens=50, temperature=0.25, ignore_eos=True, seed=0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def start(request, tiny):
    """On a GPU, only exact mode promises equal tokens."""
    engines = []

    def start_engine(speculation, model=FEW_TOKENS, **options):
        options = {"max_batch_size": 24, "poison_on_wake": True, "exact": request.param == "cuda", **options}
        folder = tiny("llama", **model)
        engines.append(Engine(folder, device=request.param, speculation=speculation, **options))
        engines[-1].sleep()
        engines[-1].wake_up()  # any read of KV that was never written is now NaN
        return engines[-1]

    yield start_engine
    for engine in engines:
        engine.close()


def assert_same(groups, expected, engine):
    assert tokens_of(groups) == tokens_of(expected)
    for group, other in zip(groups, expected, strict=True):
        for sample, theirs in zip(group.samples, other.samples, strict=True):
            assert (sample.text, sample.finish_reason) == (theirs.text, theirs.finish_reason)
            assert sample.logprobs == pytest.approx(theirs.logprobs, abs=1e-4 * (engine.device.type == "cpu"))
    assert engine.counters.accepted_tokens > 0
    assert leaked_pages(engine) == 0


@pytest.mark.parametrize(("draft_tokens", "page_size"), [(1, 32), (3, 16), (16, 16)])
@pytest.mark.thorough
def test_the_same_tokens_in_fewer_steps(start, draft_tokens, page_size):
    settings = [
        PARAMS,
        replace(PARAMS, temperature=0),
        replace(PARAMS, temperature=1.0, top_k=2, filtered_logprobs=True),
        replace(PARAMS, temperature=0.5, top_p=0.5),
        replace(PARAMS, temperature=0.7, min_p=0.6),
    ]
    plain, drafting = start("off"), start(draft_tokens, page_size=page_size)
    for params in (settings, settings[::-1]):  # then from the prefix cache
        assert_same(drafting.generate(PROMPTS, params), plain.generate(PROMPTS, params), drafting)
    assert drafting.counters.decode_steps < plain.counters.decode_steps
    assert drafting.counters.accepted_tokens < drafting.counters.drafted_tokens
    assert (plain.counters.drafted_tokens, drafting.audit()) == (0, [])


def test_a_sample_ends_inside_a_draft(start):
    """A sibling that is ahead has drawn the very same tokens, so every draft is right."""
    plain, drafting = (start(each, model={"tokenizer": True}) for each in ("off", 7))
    params = replace(PARAMS, n=1, temperature=1.0, max_tokens=200)
    [[leader]] = [group.samples for group in plain.generate(PROMPTS[1:2], params)]
    text = plain.codec.decode
    endings = [replace(params, max_tokens=length) for length in range(9, 18)]
    endings += [replace(params, stop_token_ids=[token]) for token in leader.token_ids[9:18]]
    pieces = [text(leader.token_ids[first : first + 2], (), PROMPTS[1]) for first in range(9, 30)]
    endings += [replace(params, stop=[piece]) for piece in pieces if piece.isascii() and piece]
    drafting.submit(PROMPTS[1], params)
    for _ in range(35):
        drafting.step()
    before = drafting.counters
    requests = [drafting.submit(PROMPTS[1], ending) for ending in endings]
    ended = run_to_end(drafting)
    expected = [plain.generate(PROMPTS[1:2], ending)[0] for ending in endings]
    assert_same([ended[request] for request in requests], expected, drafting)
    assert any(ending.stop for ending in endings)
    lengths = [len(group.samples[0].token_ids) for group in expected]
    assert drafting.counters.accepted_tokens - before.accepted_tokens > 0.7 * sum(lengths)


def test_eos_and_the_context_length_end_a_draft(scripted):
    prompts, params = [[{"role": "user", "content": "hi"}]], SamplingParams(n=3, seed=0)
    for max_model_len in (37, 40, None):
        options = {"device": "cpu", "max_model_len": max_model_len, "max_batch_size": 1}
        plain, drafting = (Engine(scripted, speculation=each, **options) for each in ("off", 5))
        assert_same(drafting.generate(prompts, params), plain.generate(prompts, params), drafting)


def test_preemption(start):
    drafting = start(4, kv_cache_tokens=256, max_model_len=128)
    assert_same(drafting.generate(PROMPTS, PARAMS), start("off").generate(PROMPTS, PARAMS), drafting)
    assert drafting.counters.preemptions > 0


def test_streaming_a_sleep_and_a_pause(start):
    expected, engine = start("off").generate(PROMPTS[2:3], PARAMS), start(3)
    request, streamed = engine.submit(PROMPTS[2], PARAMS), [[] for _ in range(PARAMS.n)]
    for step in range(20):
        assert engine.step() == {}
        for tokens, gain in zip(streamed, engine.progress(request, [*map(len, streamed)]), strict=True):
            tokens += gain.token_ids
        if step % 7 == 6:
            engine.sleep(1)
            engine.wake_up()
    engine.abort(request)
    paused = run_to_end(engine)[request]
    assert [streamed] == tokens_of([paused])
    request = engine.submit(PROMPTS[2], PARAMS, begun=paused.samples)
    assert_same([run_to_end(engine)[request]], expected, engine)


def test_top_logprobs_follow_every_kept_token(start):
    params = [replace(PARAMS, top_logprobs=count) for count in (2, 0, 3, 0, 1)]
    plain, drafting = start("off"), start(3)
    groups, expected = drafting.generate(PROMPTS, params), plain.generate(PROMPTS, params)
    assert_same(groups, expected, drafting)
    for group, other in zip(groups, expected, strict=True):
        for sample, theirs in zip(group.samples, other.samples, strict=True):
            assert sample.top_logprobs == [pytest.approx(top, abs=1e-4) for top in theirs.top_logprobs]


def test_siblings_share_their_text_and_strangers_do_not(tiny):
    """With room for one sample, each starts after the last has ended."""
    engine, params = Engine(tiny(), device="cpu", max_batch_size=1, speculation=7), replace(PARAMS, n=1)
    params = replace(params, temperature=1.0)
    for _ in range(2):
        engine.submit([1, 2, 3], params)
    run_to_end(engine)
    assert engine.counters.accepted_tokens >= 40
    accepted = engine.counters.accepted_tokens
    engine.generate([[1, 2, 3]], params)  # an idle engine has forgotten
    assert engine.counters.accepted_tokens - accepted < 10


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_moe"])
@pytest.mark.thorough
def test_auto_matches_transformers_and_repeats_itself(tiny, device, monkeypatch, architecture):
    monkeypatch.setattr(plan, "choose_draft_tokens", lambda *_: 7)  # a CPU would have none
    folder, params = tiny(architecture), replace(PARAMS, temperature=1.0, top_k=2)
    with Engine(folder, device=device, max_batch_size=32, poison_on_wake=True) as engine:
        groups = engine.generate(PROMPTS, params)
        assert engine.counters.accepted_tokens > 0
        engine.sleep()
        engine.wake_up()
        assert drawn(engine.generate(PROMPTS, params)) == drawn(groups)

        drafted = engine.counters.drafted_tokens
        noise = engine.generate(PROMPTS, replace(PARAMS, temperature=1e6, max_tokens=150))
        assert engine.counters.drafted_tokens - drafted < 0.05 * 150 * PARAMS.n * len(noise)
    if device == "cpu":
        assert logprob_errors(load_reference(folder), groups).max() < 1e-3
    else:
        quantile = 0.9 if architecture == "qwen3_moe" else 1.0  # rounding can change a token's experts
        assert_as_accurate_as_transformers(folder, groups, engine.dtype, device, quantile=quantile)


@pytest.mark.parametrize(
    ("architecture", "draft_tokens", "options"),
    [
        ("qwen3_5", 3, {}),
        pytest.param("qwen3_next", 7, {}, marks=pytest.mark.thorough),
        pytest.param(
            "qwen3_5_moe", 4, {"kv_cache_tokens": 176, "max_model_len": 176}, marks=pytest.mark.thorough
        ),
    ],
)
def test_a_hybrid_model_takes_back_wrong_drafts(tiny, architecture, draft_tokens, options):
    """Also through a sleep, which leaves every state NaN."""
    folder, params = tiny(architecture, **FEW_TOKENS), replace(PARAMS, n=3, max_tokens=100 if options else 24)
    expected = Engine(folder, device="cpu", max_batch_size=16).generate(PROMPTS, params)
    engine = Engine(
        folder, device="cpu", max_batch_size=16, speculation=draft_tokens, poison_on_wake=True, **options
    )
    requests, ended = [engine.submit(prompt, params) for prompt in PROMPTS], {}
    for _ in range(8):
        ended |= engine.step()
    engine.sleep()
    engine.wake_up()
    ended |= run_to_end(engine)
    assert_same([ended[request] for request in requests], expected, engine)
    assert engine.counters.accepted_tokens < engine.counters.drafted_tokens
    assert (engine.counters.preemptions > 0, engine.audit()) == (bool(options), [])


@pytest.mark.thorough
def test_a_hybrid_models_drafts_match_transformers(tiny, device):
    folder = tiny("qwen3_5", **FEW_TOKENS)
    with Engine(folder, device=device, max_batch_size=32, speculation=5, poison_on_wake=True) as engine:
        engine.sleep()
        engine.wake_up()
        groups = engine.generate(PROMPTS, replace(PARAMS, temperature=1.0, top_k=2))
        assert 0 < engine.counters.accepted_tokens < engine.counters.drafted_tokens
    if device == "cpu":
        assert logprob_errors(load_reference(folder), groups).max() < 1e-3
    else:
        assert_as_accurate_as_transformers(folder, groups, engine.dtype, device)


@pytest.mark.parametrize("value", ["on", True, None, -1, 17, 2.0, "3"])
def test_another_value_is_refused(tiny, value):
    with pytest.raises(RolloutError, match="speculation must be auto, off, or a number"):
        Engine(tiny(), device="cpu", speculation=value)


@pytest.mark.parametrize(("typed", "meant"), [("off", "off"), ("0", "off"), ("auto", "auto"), ("3", 3)])
def test_the_config_key(tmp_path, typed, meant):
    config = load_config("train", TrainConfig, [f"engine.speculation={typed}"])
    assert config.engine_keywords()["speculation"] == meant
