"""`Policy` on real Ray actors."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

from rollout import Policy, RolloutError, SamplingParams, TokenSequence
from tests.models import load_reference, random_prompts, tokens_of
from tests.policy.plain import (
    SETTINGS,
    assert_steps_on_plain_gradient,
    make_calls,
    own_loss,
    pairwise,
    random_sequences,
    scores,
)

pytestmark = pytest.mark.thorough
PROMPTS, PARAMS = random_prompts([3, 11]), SamplingParams(n=3, max_tokens=6, temperature=0.7)
LOSSES = ["cross_entropy", "clipped", "cispo", "sapo", "dppo", own_loss, pairwise]


@pytest.fixture(
    scope="module",
    params=[("cpu", 1), ("cpu", 2), ("cpu", 3), pytest.param(("cuda", 1), marks=pytest.mark.gpu)],
    ids=str,
)
def started(request, one_ray, tiny, tmp_path_factory):
    device, workers = request.param
    settings = SETTINGS | {"device": device, "workers": workers, "engine.poison_on_wake": True}
    if device == "cuda":  # whose kernels have no fp32
        settings |= {"engine.backend": "reference", "engine.gpu_memory_utilization": 0.1}
    start = tmp_path_factory.mktemp("start")
    with Policy(tiny(), settings) as policy:
        policy.save(start)
        assert policy.colocation.workers is None  # no call has needed an engine
        yield policy, start
    with pytest.raises(RolloutError, match="closed"):
        policy.generate(PROMPTS)


@pytest.fixture
def policy(started):
    policy, start = started
    policy.load(start)
    return policy


def drawn(policy):
    return [
        TokenSequence.from_sample(group.prompt_ids, sample, advantages=number - 1)
        for group in policy.generate(PROMPTS, PARAMS)
        for number, sample in enumerate(group.samples)
    ]


@pytest.mark.parametrize("loss", LOSSES)
def test_gradients_are_plain_over_calls_and_a_generation(policy, tiny, tmp_path, loss):
    sequences = random_sequences(load_reference(tiny()))
    calls = [(sequences[:2], loss), (sequences[2:5], loss), (sequences[5:], loss)]
    make_calls(policy, calls[:1])
    policy.generate(PROMPTS, PARAMS)
    make_calls(policy, calls[1:])
    assert_steps_on_plain_gradient(policy, tiny(), calls, tmp_path)


def test_the_engines_follow_the_weights_and_move_only_when_they_must(policy, started, tmp_path, monkeypatch):
    phases = []
    monkeypatch.setattr(policy.colocation, "phase", lambda name: nullcontext(phases.append(name)))
    first = policy.generate(PROMPTS, PARAMS)
    phases.clear()
    sequences = drawn(policy)
    assert phases == []
    policy.forward_backward(sequences, "clipped")
    assert policy.optim_step(1e8)["mismatch/logprob_abs_max"] < 1e-4
    policy.logprobs(sequences)
    assert "sync" not in phases

    policy.save(tmp_path)
    model = load_reference(tmp_path)
    for sequence in drawn(policy):
        assert set(sequence.weight_versions) == {1}
        torch.testing.assert_close(
            torch.tensor(sequence.logprobs), scores(model, sequence)[0], atol=1e-4, rtol=0
        )
    assert phases.count("sync") == 1
    policy.load(started[1])
    assert tokens_of(policy.generate(PROMPTS, PARAMS)) == tokens_of(first)


def test_samples_of_another_model_are_not_trained_on(policy):
    sequences = [
        TokenSequence.from_sample(group.prompt_ids[::-1], sample, advantages=1)
        for group in policy.generate(PROMPTS, PARAMS)
        for sample in group.samples
    ]
    policy.forward_backward(sequences, "clipped")
    with pytest.raises(RolloutError, match="differ from the trainer's"):
        policy.optim_step()
    assert policy.version == 0


def test_it_goes_on_after_ctrl_c_and_from_another_thread(policy, tiny, tmp_path, request):
    """As in a notebook."""
    sequences, running = random_sequences(load_reference(tiny())), tmp_path / "running"

    def slow_loss(batch):
        running.touch()
        threading.Event().wait(0.5)
        return batch.logprobs

    def interrupt():
        while not running.exists():
            threading.Event().wait(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    policy.forward_backward(sequences[:4], "clipped")
    with ThreadPoolExecutor(1) as thread:
        thread.submit(interrupt)
        with pytest.raises(KeyboardInterrupt):
            policy.forward_backward(sequences * 20, slow_loss)
        thread.submit(policy.forward_backward, sequences[4:], "clipped").result()
    assert_steps_on_plain_gradient(policy, tiny(), [(sequences, "clipped")], tmp_path / "after")
