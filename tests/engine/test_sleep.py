"""Sleep and wake with poison on: on the CPU, and on a GPU with graphs."""

from functools import partial

import pytest
import torch

from rollout import Engine, RolloutError, SamplingParams
from tests.models import drawn, leaked_pages, load_reference, logprob_errors, random_prompts, run_to_end

PROMPTS = random_prompts([5, 40, 100])
PARAMS = SamplingParams(n=4, max_tokens=24, ignore_eos=True, seed=0)


@pytest.fixture
def tiny(tiny):
    """At the head size where a GPU decodes with FlashInfer, whose plans a wake must bring back."""
    return partial(tiny, head_dim=128)


@pytest.fixture
def engine(tiny, device):
    with Engine(tiny(), device=device, max_batch_size=16, poison_on_wake=True) as engine:
        yield engine


@pytest.fixture
def weights(tiny):
    return dict(load_reference(tiny()).named_parameters())


@pytest.mark.parametrize("level", [1, 2])
def test_output_after_a_wake_equals_output_before(engine, weights, level):
    cold, warm = (drawn(engine.generate(PROMPTS, PARAMS)) for _ in range(2))
    assert engine.counters.cached_tokens > 0
    for first, second in (("weights", "kv_cache"), ("kv_cache", "weights")):
        engine.sleep(level)
        engine.wake_up([first])
        assert engine.is_sleeping
        engine.wake_up([second])
        if level == 2:
            engine.update_weights(weights)
        assert drawn(engine.generate(PROMPTS, PARAMS)) == cold
        assert drawn(engine.generate(PROMPTS, PARAMS)) == warm


def test_poison_fills_all_that_was_discarded(engine):
    engine.generate(PROMPTS, PARAMS)
    engine.sleep(2)
    engine.wake_up()
    lost = [buffer for buffer in engine._memory.buffers if buffer.rebuild is None]
    assert {"weights", "KV cache"} <= {buffer.name for buffer in lost}
    assert all((buffer.region.bytes == 0xFF).all() for buffer in lost)


def test_host_memory_is_really_lost(tiny):
    engine = Engine(tiny(), device="cpu")
    engine.generate(PROMPTS, PARAMS)
    engine.sleep(1)
    assert not any(buffer.region.bytes.any() for buffer in engine._memory.buffers)


def test_refusals_name_what_is_missing(engine, weights):
    engine.sleep(2)
    with pytest.raises(RolloutError, match=r"wake_up\(tags=\['weights'\]\)"):
        engine.update_weights(weights)
    engine.wake_up(["weights"])
    with pytest.raises(RolloutError, match=r"kv_cache.*level 2.*update_weights"):
        engine.generate(PROMPTS, PARAMS)
    engine.wake_up()
    with pytest.raises(RolloutError, match="level 2 sleep discarded"):
        engine.submit(PROMPTS[0], PARAMS)
    assert engine.update_weights(weights) == 1
    assert engine.generate(PROMPTS, PARAMS)[0].samples[0].weight_versions == [1] * 24


def test_repeated_calls_do_nothing(engine):
    before = drawn(engine.generate(PROMPTS, PARAMS))
    engine.wake_up()
    engine.sleep(1)
    engine.sleep(1)
    engine.wake_up(["kv_cache"])
    engine.sleep(1)
    engine.wake_up()
    engine.wake_up()
    assert drawn(engine.generate(PROMPTS, PARAMS)) == before


@pytest.mark.parametrize("levels", [(1, 2), (2, 1)])
def test_a_level_2_sleep_is_not_undone_by_a_backup(engine, levels):
    for level in levels:
        engine.sleep(level)
    engine.wake_up()
    with pytest.raises(RolloutError, match="no valid weights"):
        engine.generate(PROMPTS, PARAMS)


def test_level_1_restores_the_newest_weights(engine, tiny):
    engine.sleep(1)
    engine.wake_up()
    engine.update_weights(load_reference(tiny(seed=1)).named_parameters())
    before = drawn(engine.generate(PROMPTS, PARAMS))
    engine.sleep(1)
    engine.wake_up()
    assert drawn(engine.generate(PROMPTS, PARAMS)) == before


def test_requests_go_on_after_a_sleep(tiny):
    engine = Engine(tiny(), device="cpu", max_batch_size=8, poison_on_wake=True)
    ids = [engine.submit(prompt, PARAMS) for prompt in PROMPTS]
    for _ in range(9):
        assert engine.step() == {}
    engine.sleep(1)
    with pytest.raises(RolloutError, match="asleep"):
        engine.step()
    engine.wake_up()
    ended = run_to_end(engine)
    assert list(ended) == ids
    assert logprob_errors(load_reference(tiny()), ended.values()).max() < 1e-3
    assert leaked_pages(engine) == 0


def test_the_callers_torch_modes_do_not_reach_the_engine(engine, tiny, device):
    before = drawn(engine.generate(PROMPTS, PARAMS))
    with torch.inference_mode():
        other = Engine(tiny(), device=device, max_batch_size=16)
    with other, torch.autocast(device, torch.float16):
        assert drawn(other.generate(PROMPTS, PARAMS)) == before


def test_a_closed_engine_refuses(engine):
    engine.close()
    for call in (engine.wake_up, engine.sleep, engine.step, lambda: engine.update_weights({})):
        with pytest.raises(RolloutError, match="closed"):
            call()
