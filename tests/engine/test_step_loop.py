"""Several callers share one engine through its step loop."""

from contextlib import closing
from dataclasses import replace

import pytest

from rollout import Engine, RolloutError, SamplingParams
from rollout.workers.threaded import EngineThread

pytestmark = pytest.mark.usefixtures("one_thread")
PARAMS = SamplingParams(max_tokens=6, ignore_eos=True, seed=3)
ENDLESS = replace(PARAMS, max_tokens=4000)


@pytest.fixture
def engine(tiny):
    with Engine(tiny(max_position_embeddings=4096), device="cpu", kv_cache_tokens=8192) as engine:
        yield engine


def tokens_of(group):
    return group.samples[0].token_ids


def test_each_result_reaches_its_own_caller_whoever_steps(engine):
    prompts, loop = [[1, 2, 3], [4, 5], [6]], engine.step_loop
    expected = [tokens_of(group) for group in engine.generate(prompts, PARAMS)]
    with closing(EngineThread(engine)) as thread:
        endless, served = thread.generate([7], ENDLESS), thread.generate(prompts[0], PARAMS)
        assert tokens_of(served.result(30)) == expected[0]
        own = loop.submit(prompts[1], PARAMS)  # while the thread steps without a pause
        assert tokens_of(own.result(30)) == expected[1]

        own = loop.submit(prompts[2], replace(ENDLESS, max_tokens=60))
        assert thread.abort().result(30) == 1
        assert endless.result(30).samples[0].finish_reason == "abort"
        while not own.done():
            loop.advance()
    assert (tokens_of(own.result())[:6], len(tokens_of(own.result()))) == (expected[2], 60)


def test_a_callback_may_submit_the_next_turn(engine):
    loop, later = engine.step_loop, []
    first = loop.submit([1, 2], PARAMS)
    first.add_done_callback(lambda done: later.append(loop.submit(tokens_of(done.result()), PARAMS)))
    while engine.has_requests:
        loop.advance()
    assert later[0].result(0).prompt_ids == tokens_of(first.result(0))


def test_a_step_that_fails_ends_every_request_and_the_loop_goes_on(engine):
    loop = engine.step_loop
    results = [loop.submit([token], PARAMS) for token in (1, 2)]
    engine.sleep()
    with pytest.raises(RolloutError, match="asleep") as raised:
        loop.advance()
    assert [result.exception(0) for result in results] == [raised.value] * 2
    engine.wake_up()
    result = loop.submit([3], PARAMS)
    while engine.has_requests:
        loop.advance()
    assert len(tokens_of(result.result(0))) == 6
