import pytest

from rollout import Engine, SamplingParams
from tests.models import (
    leaked_pages,
    load_reference,
    logprob_errors,
    random_prompts,
    run_to_end,
    tokens_of,
)

PARAMS = SamplingParams(n=8, max_tokens=16, ignore_eos=True, seed=0)


@pytest.fixture
def engine(tiny):
    return Engine(tiny(), device="cpu")


def test_a_group_is_prefilled_once(engine):
    engine.generate(random_prompts([100]), PARAMS)
    assert engine.counters.prefilled_tokens == 99  # the last token starts the decode


def test_separate_requests_are_regrouped_and_equal_one_request(engine):
    [prompt] = random_prompts([100])
    single = SamplingParams(max_tokens=16, ignore_eos=True, seed=0)
    for index in range(8):
        engine.submit(prompt, single, first_sample=index)
    separate = [group.samples[0].token_ids for group in run_to_end(engine).values()]
    assert engine.counters.prefilled_tokens == 99
    assert [separate] == tokens_of(engine.generate([prompt], PARAMS))
    assert [[tokens] for tokens in separate] == tokens_of(engine.generate([prompt] * 8, single))


def test_prompts_share_a_cached_prefix_even_within_one_step(engine, tiny):
    prefix, *endings = random_prompts([64, 10, 10, 10])
    groups = engine.generate([prefix + ending for ending in endings], PARAMS)
    assert engine.counters.cached_tokens == 2 * 64
    assert logprob_errors(load_reference(tiny()), groups).max() < 1e-3
    engine.reset_prefix_cache()
    engine.generate([prefix + endings[0]], PARAMS)
    assert engine.counters.cached_tokens == 2 * 64


def test_generated_tokens_are_cached_for_the_next_turn(engine, tiny):
    [first] = engine.generate(random_prompts([20]), SamplingParams(max_tokens=44, ignore_eos=True))
    groups = engine.generate([[*first.prompt_ids, *first.samples[0].token_ids, 1, 2]], PARAMS)
    assert engine.counters.cached_tokens == 48  # the 64th token was drawn, but its KV never computed
    assert logprob_errors(load_reference(tiny()), groups).max() < 1e-3


@pytest.mark.parametrize(
    "limits",
    [
        {"kv_cache_tokens": 128, "max_model_len": 128},
        {"kv_cache_tokens": 400, "max_model_len": 128},
        {"max_batch_size": 3},
        {"prefill_chunk_tokens": 7, "page_size": 32},
    ],
)
@pytest.mark.thorough
def test_samples_do_not_depend_on_how_they_are_scheduled(engine, tiny, limits):
    prompts = random_prompts([3, 17, 30, 60])
    params = SamplingParams(n=5, max_tokens=68, seed=0)
    tight = Engine(tiny(), device="cpu", poison_on_wake=True, **limits)
    tight.sleep()
    tight.wake_up()
    groups = tight.generate(prompts, params)
    assert tokens_of(groups) == tokens_of(engine.generate(prompts[::-1], params))[::-1]
    assert logprob_errors(load_reference(tiny()), groups).max() < 1e-3
    assert (tight.counters.preemptions > 0) == ("kv_cache_tokens" in limits)
    assert leaked_pages(tight) == 0


def test_samples_are_distinct_repeatable_and_new_with_a_new_seed(engine):
    prompts = random_prompts([10])
    seeded = [
        tokens_of(engine.generate(prompts, SamplingParams(n=8, max_tokens=16, seed=seed)))[0]
        for seed in (0, 0, 1, None, None)
    ]
    assert seeded[0] == seeded[1]
    assert len({tuple(tokens) for samples in seeded[1:] for tokens in samples}) == 32


def test_a_request_joins_a_running_batch(engine):
    long, short = random_prompts([10, 10])
    engine.submit(long, SamplingParams(max_tokens=100, ignore_eos=True))
    for _ in range(5):
        engine.step()
    late = engine.submit(short, SamplingParams(max_tokens=3, ignore_eos=True))
    assert list(run_to_end(engine)) == [late, 0]


def test_requests_that_trickle_in_are_admitted_together_and_starve_no_other(engine):
    prompts, params = random_prompts([5] * 36), SamplingParams(max_tokens=16, ignore_eos=True, seed=0)
    ended = {}
    for prompt in prompts:
        engine.submit(prompt, params)
        ended |= engine.step()
    assert engine.counters.decode_steps == 32  # and four prefills
    assert len(ended) >= 10
    ended |= run_to_end(engine)
    assert tokens_of([ended[number] for number in sorted(ended)]) == tokens_of(
        engine.generate(prompts, params)
    )


@pytest.mark.parametrize("max_batch_size", [4, 64])
def test_a_batch_waits_only_for_room_and_for_its_prefill(tiny, max_batch_size):
    engine = Engine(tiny(), device="cpu", prefill_chunk_tokens=16, max_batch_size=max_batch_size)
    engine.generate(random_prompts([9, 30, 5, 17] * 2), SamplingParams(max_tokens=3, ignore_eos=True))
    assert engine.counters.decode_steps == (3 if max_batch_size == 64 else 6)


@pytest.mark.parametrize(
    ("steps", "drawn"), [(0, 0), (1, 0), (8, 3)], ids=["waiting", "prefilling", "running"]
)
def test_abort_ends_a_request_once_and_spares_the_rest(engine, tiny, steps, drawn):
    prompts = random_prompts([100, 20])
    chunked = Engine(tiny(), device="cpu", prefill_chunk_tokens=32)
    doomed, spared = (chunked.submit(prompt, PARAMS) for prompt in prompts)
    for _ in range(steps):
        chunked.step()
    chunked.abort(doomed)
    chunked.abort(doomed)
    [(request, group)] = chunked.step().items()
    assert request == doomed
    assert {(sample.finish_reason, len(sample.token_ids)) for sample in group.samples} == {("abort", drawn)}
    rest = run_to_end(chunked)
    assert list(rest) == [spared]
    assert leaked_pages(chunked) == 0
    expected = tokens_of(engine.generate(prompts, PARAMS))
    assert tokens_of([*chunked.generate(prompts[:1], PARAMS), rest[spared]]) == expected


def test_generate_keeps_the_results_of_submitted_requests(engine):
    first, second = random_prompts([10, 10])
    request = engine.submit(first, SamplingParams(max_tokens=2))
    engine.generate([second], PARAMS)
    assert list(engine.step()) == [request]


def test_an_interrupted_step_leaves_no_unwritten_page_in_the_cache(engine, tiny, monkeypatch):
    def interrupt(batch):
        raise KeyboardInterrupt

    prompts = random_prompts([100])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine._runner, "prefill", interrupt)
        engine.generate(prompts, PARAMS)
    assert not engine.has_requests
    assert logprob_errors(load_reference(tiny()), engine.generate(prompts, PARAMS)).max() < 1e-3
    assert leaked_pages(engine) == 0


def test_bad_logits_end_that_sample_alone(tiny, device):
    weights = load_reference(tiny("llama")).state_dict()
    weights["model.embed_tokens.weight"][300] = float("nan")
    with Engine(tiny("llama"), device=device, max_batch_size=8) as engine:
        engine.update_weights(weights)
        params = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True)
        bad, good = (group.samples[0] for group in engine.generate([[1, 300, 2], [1, 2, 3]], params))
    assert (bad.finish_reason, bad.token_ids) == ("error", [])
    assert (good.finish_reason, len(good.token_ids)) == ("length", 4)
