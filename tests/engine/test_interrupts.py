"""Ctrl-C, as a real signal, at lines all through each of the engine's calls."""

import itertools
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import rollout
from rollout import Engine, RolloutError, SamplingParams
from tests.models import leaked_pages, load_reference, random_prompts

PACKAGE = Path(rollout.__file__).parent
TRACED = (*(str(PACKAGE / name) for name in ("engine", "memory", "weights")), signal.__file__)
PROMPTS = random_prompts([18, 3])
PARAMS = SamplingParams(n=2, max_tokens=3, seed=0, top_logprobs=1, prompt_logprobs=True)
SHORT = SamplingParams(max_tokens=1, seed=0)


@pytest.fixture(autouse=True)
def default_handler():
    """A shell starts a background job with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture
def folder(tiny):
    return tiny(num_hidden_layers=1)


@pytest.fixture
def engine(folder, one_thread):
    with Engine(folder, device="cpu", max_model_len=32, kv_cache_tokens=128, max_batch_size=4) as engine:
        yield engine


@contextmanager
def tracing(on_line):
    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(TRACED):
            return None
        if event == "line":
            on_line((frame.f_code.co_filename, frame.f_lineno))
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)


def lines_of(call):
    """The place in the call at which each line is run for the last time."""
    places, counter = {}, itertools.count()
    with tracing(lambda line: places.update({line: next(counter)})):
        call()
    return sorted(places.values())


def interrupt(call, place, presses=1):
    counter = itertools.count()

    def on_line(_):
        if place <= next(counter) < place + presses:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt), tracing(on_line):
        call()


def outcome(group):
    """Without the digits that a second prefill may round otherwise."""
    samples = [
        (each.token_ids, each.finish_reason, [*map(list, each.top_logprobs)]) for each in group.samples
    ]
    return samples, len(group.prompt_logprobs), [*map(list, group.prompt_top_logprobs)]


def finish(engine):
    ended = []
    for _ in range(20):
        ended += [(request, outcome(group)) for request, group in engine.step().items()]
        if not engine.has_requests:
            return sorted(ended)
    pytest.fail("A request never ends.")


def assert_idle_and_whole(engine):
    assert not engine.has_requests
    assert not engine._scheduler.unfinished
    assert leaked_pages(engine) == 0
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert torch.is_grad_enabled()
    assert not engine._lock._is_owned()


def assert_survives(engine, call, recover=lambda: None, *, steps_before=2, presses=1):
    """Interrupts `call` at each of its lines, while another request is under way."""
    expected = outcome(engine.generate(PROMPTS[:1], PARAMS)[0])

    def disturbed(disturb):
        engine.sleep()  # so that every round runs the same lines
        engine.wake_up()
        request = engine.submit(PROMPTS[0], PARAMS)
        for _ in range(steps_before):
            assert engine.step() == {}
        result = disturb()
        recover()
        return result, request

    places, _ = disturbed(lambda: lines_of(call))
    finish(engine)
    assert len(places) > 40
    for place in places:
        _, request = disturbed(lambda place=place: interrupt(call, place, presses))
        assert finish(engine) == [(request, expected)], place
        assert_idle_and_whole(engine)


@pytest.mark.parametrize("presses", [1, 10**9], ids=["once", "held down"])
@pytest.mark.thorough
def test_in_generate(engine, presses):
    assert_survives(engine, lambda: engine.generate(PROMPTS[1:], SHORT), presses=presses)


def test_in_submit(engine):
    assert_survives(engine, lambda: engine.submit(PROMPTS[1], SHORT))


@pytest.mark.parametrize("steps_before", [0, 4], ids=["prefill", "last"])
@pytest.mark.thorough
def test_in_step(engine, steps_before):
    assert_survives(engine, engine.step, steps_before=steps_before)


@pytest.mark.thorough
def test_in_sleep_and_wake_up(engine):
    assert_survives(engine, lambda: (engine.sleep(), engine.wake_up()), engine.wake_up)


def test_in_abort(engine):
    def start():
        engine.reset_prefix_cache()
        request = engine.submit(PROMPTS[0], PARAMS)
        for _ in range(3):
            engine.step()
        return request

    engine.generate(PROMPTS[:1], PARAMS)  # so that every round runs the same lines
    request = start()
    places = lines_of(lambda: engine.abort(request))
    [(_, expected)] = finish(engine)
    assert [(len(tokens), reason) for tokens, reason, _ in expected[0]] == [(1, "abort")] * 2
    for place in places:
        request = start()
        interrupt(lambda request=request: engine.abort(request), place)
        engine.abort(request)
        assert finish(engine) == [(request, expected)]
        assert_idle_and_whole(engine)


@pytest.mark.thorough
def test_in_an_update_from_a_dict_which_is_all_or_nothing(engine, folder):
    weights = load_reference(folder).state_dict()
    assert_survives(engine, lambda: engine.update_weights(weights))


@pytest.mark.thorough
def test_in_an_update_from_a_stream_which_must_then_be_sent_again(engine, folder):
    weights, refusals = load_reference(folder).state_dict(), []

    def recover():
        if not engine.is_ready:
            with pytest.raises(RolloutError, match="left incomplete") as refusal:
                engine.step()
            refusals.append(refusal)
            engine.update_weights(weights)

    assert_survives(engine, lambda: engine.update_weights(iter(weights.items())), recover)
    assert refusals


@pytest.mark.parametrize(("method", "goes_on"), [("prefill", False), ("decode", True)])
def test_generate_stops_within_a_prefill_or_after_one_decode_step(engine, monkeypatch, method, goes_on):
    run, completed = getattr(engine._runner, method), []

    def signalled(batch, *rest):
        signal.raise_signal(signal.SIGINT)
        completed.append(batch)
        return run(batch, *rest)

    monkeypatch.setattr(engine._runner, method, signalled)
    with pytest.raises(KeyboardInterrupt):
        engine.generate(PROMPTS, SamplingParams(max_tokens=10, ignore_eos=True))
    assert len(completed) == goes_on
    assert_idle_and_whole(engine)


def test_a_wait_for_another_thread_can_be_interrupted(engine):
    entered, released = threading.Event(), threading.Event()

    def slow_prompts():
        entered.set()
        assert released.wait(30)
        yield PROMPTS[0]

    with ThreadPoolExecutor() as pool:
        other = pool.submit(engine.generate, slow_prompts(), SHORT)
        entered.wait()
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            engine.abort(0)
        released.set()
        assert len(other.result()) == 1


def test_the_programs_own_handler_is_called_once_and_kept(engine):
    received = []

    def handler(number, _frame):
        received.append(number)

    def prompts():
        signal.raise_signal(signal.SIGINT)
        yield PROMPTS[0]

    signal.signal(signal.SIGINT, handler)
    assert len(engine.generate(prompts(), SHORT)) == 1
    assert received == [signal.SIGINT]
    assert signal.getsignal(signal.SIGINT) is handler
