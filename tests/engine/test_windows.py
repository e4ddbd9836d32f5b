"""Sliding windows, and a cache whose blocks go to whatever the work needs."""

import random

import numpy as np
import pytest
import torch

from rollout import Engine, RolloutError, SamplingParams
from rollout.engine.scheduler.tables import PREFILL_ROW, PageTable
from tests.engine.test_architectures import poisoned
from tests.models import (
    WINDOW,
    assert_as_accurate_as_transformers,
    leaked_pages,
    load_reference,
    logprob_errors,
    random_prompts,
    run_to_end,
    tokens_of,
)

SLIDING = ["mistral", "gemma3", "gpt_oss"]
WINDOW_EDGES = [WINDOW - 8, WINDOW - 1, WINDOW, WINDOW + 1, WINDOW + 2, WINDOW + 16, WINDOW + 17, 200]
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": 64,
    "short_factor": [1.5] * 32,
    "long_factor": [4.0] * 32,
}


def params(**changes):
    return SamplingParams(**{"n": 2, "max_tokens": 20, "ignore_eos": True, "seed": 0} | changes)


@pytest.mark.parametrize("architecture", SLIDING)
@pytest.mark.thorough
def test_both_sides_of_the_window_after_a_poisoned_sleep_and_an_update(tiny, device, architecture):
    other, prompts = tiny(architecture, seed=1), random_prompts(WINDOW_EDGES)
    with poisoned(tiny(architecture), device, prefill_chunk_tokens=48, max_batch_size=64) as engine:
        engine.generate(prompts, params())
        engine.sleep(2)
        engine.wake_up()
        engine.update_weights(load_reference(other).named_parameters())
        groups, before = engine.generate(prompts, params(n=8)), engine.counters.cached_tokens
        groups += engine.generate(prompts, params(seed=1))
        assert engine.counters.cached_tokens - before == sum((size - 1) // 16 * 16 for size in WINDOW_EDGES)
    if device == "cpu":
        assert logprob_errors(load_reference(other), groups).max() < 1e-3
    else:
        quantile = 0.95 if architecture == "gpt_oss" else 1.0  # rounding can choose another expert
        assert_as_accurate_as_transformers(other, groups, torch.bfloat16, device, quantile=quantile)


@pytest.mark.parametrize("window", [1, 5, 16, 17])
def test_a_window_near_the_page_size(tiny, window):
    folder = tiny("gemma3", sliding_window=window)
    groups = poisoned(folder, prefill_chunk_tokens=24).generate(random_prompts([1, 16, 17, 70]), params())
    assert logprob_errors(load_reference(folder), groups).max() < 1e-3


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("qwen2", {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 24}),
        ("mistral", {"sliding_window": None}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}}),
    ],
)
def test_other_settings_match(tiny, architecture, changes):
    folder = tiny(architecture, **changes)
    groups = poisoned(folder).generate(random_prompts([20, 100]), params())
    assert logprob_errors(load_reference(folder), groups).max() < 1e-3


def test_longrope_runs_only_where_its_frequencies_stay_the_same(tiny):
    folder = tiny("llama", rope_parameters=LONGROPE)
    with pytest.raises(RolloutError, match=r"longrope.*Set max_model_len to 64 or less"):
        Engine(folder, device="cpu", max_model_len=65)
    groups = Engine(folder, device="cpu", max_model_len=64).generate(random_prompts([44]), params())
    assert logprob_errors(load_reference(folder), groups).max() < 1e-3


@pytest.mark.parametrize("architecture", SLIDING)
def test_sliding_layers_hold_only_what_they_can_read(tiny, architecture):
    engine = poisoned(tiny(architecture), prefill_chunk_tokens=32)
    sliding, most_held = engine._scheduler._tables[-1], 0
    engine.submit(random_prompts([300])[0], params(n=1, max_tokens=100))
    while engine.has_requests:
        engine.step()
        most_held = max(most_held, len(sliding.held_by(0)), len(sliding.held_by(PREFILL_ROW)))
    assert most_held == -(-(WINDOW + 32 + 16) // 16)  # the window, a chunk, and a page for the prefix cache


def test_the_room_that_windows_leave_goes_to_full_layers(tiny):
    """Together the samples have twice the tokens that the cache could hold for every layer."""
    engine = poisoned(
        tiny("gemma3", layer_types=["sliding_attention"] * 4 + ["full_attention"]),
        kv_cache_tokens=512,
        prefill_chunk_tokens=16,
    )
    engine.generate(random_prompts([340] * 3), params(n=1, max_tokens=10))
    assert (engine.counters.preemptions, engine.counters.decode_steps) == (0, 10)


@pytest.mark.parametrize("architecture", SLIDING)
def test_a_next_turn_reuses_the_last_one(tiny, architecture):
    engine, [prompt] = poisoned(tiny(architecture)), random_prompts([70])
    for length in (58, 59, 60, 73):
        [[reply]] = tokens_of(engine.generate([prompt], params(n=1, max_tokens=length, seed=length)))
        before = engine.counters.cached_tokens
        groups = engine.generate([[*prompt, *reply, 1, 2]], params(max_tokens=2))
        assert engine.counters.cached_tokens - before == (len(prompt) + length - 1) // 16 * 16
        assert logprob_errors(load_reference(tiny(architecture)), groups).max() < 1e-3


@pytest.mark.parametrize("architecture", SLIDING)
@pytest.mark.thorough
def test_speculation_changes_no_token(tiny, architecture, one_thread):
    prompts, greedy = [[5, 6, 7] * 20, [9] * 37], params(n=2, temperature=0, max_tokens=60)
    plain, drafted = (poisoned(tiny(architecture), speculation=each) for each in ("off", 16))
    assert tokens_of(drafted.generate(prompts, greedy)) == tokens_of(plain.generate(prompts, greedy))
    assert drafted.counters.accepted_tokens > 0


def test_blocks_go_to_states_or_to_kv_as_the_work_needs(tiny, monkeypatch):
    """Neither workload would fit in half of the cache."""
    monkeypatch.setattr("rollout.engine.sizing.CPU_KV_BYTES", 2**21)
    engine = Engine(tiny("qwen3_5"), device="cpu")
    blocks = engine._scheduler.limits.blocks
    tokens = blocks.count * blocks.pages_each * 16
    many = [[7]], params(n=blocks.count // 2 + 2, max_tokens=4)
    long = random_prompts([tokens // 5] * 3), params(n=1, max_tokens=4)
    for work in (many, long, many):
        before = engine.counters.decode_steps
        groups = engine.generate(*work)
        assert engine.counters.decode_steps - before == 4
        assert logprob_errors(load_reference(tiny("qwen3_5")), groups).max() < 1e-3


def assert_every_page_is_accounted_for(scheduler):
    space, rows = scheduler.space, [*scheduler._slots.sequences, PREFILL_ROW]
    for table, pool in zip(scheduler._tables, (space.pages, space.blocks), strict=False):
        if isinstance(table, PageTable):
            held = [page for row in rows for page in table.held_by(row)]
        else:
            held = [state for state in table._states if state] + table._snapshots_in_use
        held += np.flatnonzero(space._is_cut).tolist() if pool is space.blocks else []
        assert np.bincount(held, minlength=len(pool._holders)).tolist() == pool._holders.tolist()
        assert pool.count == pool.available + np.count_nonzero(pool._holders)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("architecture", [*SLIDING, "qwen3_5"])
@pytest.mark.thorough
def test_nothing_leaks_when_the_cache_runs_short(tiny, architecture, seed, one_thread):
    rng, stems = random.Random(seed), random_prompts([130] * 3)
    options = {"max_batch_size": 8, "kv_cache_tokens": 200, "max_model_len": 200}
    options |= {"prefill_chunk_tokens": [24, 400][seed], "speculation": [3, "off"][seed]}
    engine, ended = poisoned(tiny(architecture), **options), {}
    for _ in range(24):
        prompt = rng.choice(stems)[: rng.randint(1, 130)]
        request = engine.submit(prompt, params(n=rng.randint(1, 3), max_tokens=rng.randint(1, 60)))
        for _ in range(rng.choice([0, 1, 5, 20])):
            ended |= engine.step()
            assert_every_page_is_accounted_for(engine._scheduler)
        if rng.random() < 0.15:
            engine.abort(request)
    ended |= run_to_end(engine)
    groups = [group for group in ended.values() if all(sample.token_ids for sample in group.samples)]
    assert "error" not in {sample.finish_reason for group in ended.values() for sample in group.samples}
    assert logprob_errors(load_reference(tiny(architecture)), groups).max() < 1e-3
    assert (len(ended), leaked_pages(engine)) == (24, 0)
    assert engine.counters.cached_tokens > 0
