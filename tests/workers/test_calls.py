"""`RolloutWorkers` has `Engine`'s calls and refusals, on a private Ray."""

import os
import re
import signal
from dataclasses import replace
from functools import partial

import pytest
import ray
import torch
from openai import APIError
from ray.util.placement_group import placement_group, remove_placement_group

from rollout import Engine, RolloutError, RolloutWorkers, SamplingParams
from tests.agents.servers import serving
from tests.models import leaked_pages, load_reference, random_prompts, run_to_end
from tests.reliability.live import send_by_value
from tests.workers.common import PARAMS, PROMPTS, assert_same, in_worker, kill_in_step

pytestmark = pytest.mark.thorough

send_by_value(__name__)
LONG = SamplingParams(n=2, max_tokens=200, seed=0, ignore_eos=True)


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny(tokenizer=True)


@pytest.fixture(scope="module")
def shared_workers(folder):
    assert not ray.is_initialized()
    with RolloutWorkers(folder, workers=2, device="cpu", restarts=1, poison_on_wake=True) as workers:
        yield workers
    assert not ray.is_initialized()
    with pytest.raises(RolloutError, match="closed"):
        workers.generate(["a"])


@pytest.fixture
def workers(shared_workers, folder):
    shared_workers.wake_up()
    update = shared_workers.begin_update()
    update.write_all(load_reference(folder).named_parameters())
    assert update.commit(0) == 0
    yield shared_workers
    assert not shared_workers.has_requests


@pytest.fixture
def engine(folder):
    return Engine(folder, device="cpu")


@pytest.mark.parametrize("between", ["update", "begin", "sleep", "commit"])
def test_an_update_that_was_overtaken_cannot_bring_old_weights_back(workers, engine, tiny, between):
    old, new = (load_reference(tiny(seed=seed)).state_dict() for seed in (1, 2))
    for generator in (engine, workers):
        overtaken = generator.begin_update()
        overtaken.write_all(old)
        {
            "update": partial(generator.update_weights, new),
            "begin": generator.begin_update,
            "sleep": generator.sleep,
            "commit": overtaken.commit,
        }[between]()
        version = generator.weight_version
        with pytest.raises(RolloutError, match="has ended, or a sleep or another update cancelled it"):
            overtaken.commit()
        assert generator.weight_version == version


def test_tied_tensors_that_differ_leave_the_weights_as_they_were(workers, engine, folder):
    weights = load_reference(folder).state_dict()
    for generator in (engine, workers):
        before = generator.weight_checksums()
        with pytest.raises(RolloutError, match="ties them"):
            generator.update_weights(
                {name: each + (name != "lm_head.weight") for name, each in weights.items()}
            )
        assert generator.is_ready
        assert generator.weight_checksums() == before


def test_refusals_are_the_engines_own(workers, engine, folder):
    weights = load_reference(folder).state_dict()
    calls = [
        lambda it: it.generate("one prompt"),
        lambda it: it.generate(["a", [10**6]]),
        lambda it: it.generate(["a", [1] * 600]),
        lambda it: it.generate(["a", "b"], [LONG]),
        lambda it: it.submit("a", {"n": 2}),
        lambda it: it.submit("a", LONG, begun=[]),
        lambda it: it.sleep(3),
        lambda it: it.wake_up("everything"),
        lambda it: it.update_weights(7),
        lambda it: it.update_weights(list(weights.items())[2:]),
        lambda it: it.update_weights(weights | {"model.norm.weight": torch.ones(3)}),
        lambda it: it.update_weights(weights | {"stranger": torch.ones(3)}),
        lambda it: (it.generate(["a"]), it.sleep(2), it.generate(["a"])),  # no bad update did any harm
        lambda it: it.update_weights(weights),
        lambda it: it.weight_checksums(),
        lambda it: (it.wake_up(), it.step()),
    ]
    for call in calls:
        with pytest.raises(RolloutError) as expected:
            call(engine)
        with pytest.raises(RolloutError, match=f"^{re.escape(str(expected.value))}$"):
            call(workers)
        assert (workers.is_sleeping, workers.is_ready) == (engine.is_sleeping, engine.is_ready)
    assert workers.update_weights(weights) == 1
    assert workers.generate([]) == []


def test_groups_come_as_they_end_and_equal_prompts_share_a_replica(workers):
    order = [index for index, _ in workers.stream(PROMPTS, PARAMS)]
    assert sorted(order) == list(range(len(PROMPTS)))
    assert order.index(0) < order.index(1)

    first, second = random_prompts([64, 64], seed=5)
    before = [in_worker(workers, lambda actor: actor.engine.counters, rank=rank) for rank in (0, 1)]
    total = workers.counters.prefilled_tokens
    groups = workers.generate([first, second] * 4, SamplingParams(max_tokens=8, ignore_eos=True))
    after = [in_worker(workers, lambda actor: actor.engine.counters, rank=rank) for rank in (0, 1)]
    assert [new.prefilled_tokens - old.prefilled_tokens for old, new in zip(before, after, strict=True)] == [
        63,
        63,
    ]
    assert workers.counters.prefilled_tokens == total + 126
    assert len({tuple(group.samples[0].token_ids) for group in groups}) == 8  # unseeded, so all differ


def test_requests_go_on_after_an_abort_and_across_a_sleep(workers, engine):
    expected = engine.generate(["a", "b"], LONG)
    aborted, sleeping = workers.submit("a", LONG), workers.submit("b", LONG)
    while workers.counters.decode_steps < 1 or not workers._dispatcher.open[aborted].batch:
        assert workers.step() == {}
    for _ in range(4):
        workers.step()
    unsent = workers.submit("c", LONG)
    workers.sleep(1)
    for request in (aborted, unsent):
        workers.abort(request)
    ended = workers.step()
    assert {sample.finish_reason for group in ended.values() for sample in group.samples} == {"abort"}
    assert ended[unsent].samples[0].token_ids == []
    workers.wake_up()
    resumed = workers.submit("a", LONG, begun=ended[aborted].samples)
    assert_same(workers.generate(["a"], LONG), expected[:1])  # and it leaves the others' results to `step`
    ended = run_to_end(workers)
    assert_same([ended[resumed], ended[sleeping]], expected)


def test_samples_follow_a_schema_as_the_engines_do(workers, engine):
    params = SamplingParams(n=2, seed=0, json_schema={"enum": ["left", "right"]})
    groups = workers.generate(["a", "b"], params)
    for ours, expected in zip(groups, engine.generate(["a", "b"], params), strict=True):
        for sample, other in zip(ours.samples, expected.samples, strict=True):
            assert sample.text == other.text and sample.text in ('"left"', '"right"')
            assert sample.constrained_at == other.constrained_at != []
    with pytest.raises(RolloutError, match="no text matches it"):  # here, and not in a worker
        workers.submit("a", SamplingParams(json_schema={"$ref": "#"}))


def test_a_stream_that_is_left_or_interrupted_leaves_nothing_behind(workers, engine, monkeypatch):
    for _ in workers.stream(["a", "b", "c"], [replace(LONG, max_tokens=1), LONG, LONG]):
        break
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell has it ignored
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(workers._supervisor, "check_for_stop", lambda: os.kill(os.getpid(), signal.SIGINT))
        workers.generate(["d", "e"], LONG)
    assert_same(workers.generate(PROMPTS, PARAMS), engine.generate(PROMPTS, PARAMS))
    for rank in (0, 1):
        state = in_worker(
            workers, lambda actor: (actor.engine.has_requests, leaked_pages(actor.engine)), rank=rank
        )
        assert state == (False, 0)


def test_weights_that_change_inside_a_worker_are_found_before_they_are_used(workers):
    workers.sleep(1)
    workers.wake_up()
    in_worker(workers, lambda actor: actor.engine._parameters.targets["model.norm.weight"].add_(1) is None)
    with pytest.raises(RolloutError, match=r"engine 1 does not hold.*model\.norm\.weight"):
        workers.generate(PROMPTS, PARAMS)


def test_a_worker_that_died_in_its_sleep_is_replaced_and_restarts_are_bounded(workers, engine, monkeypatch):
    replicas = workers.replicas
    workers.sleep(1)
    ray.kill(replicas.handles[0])
    workers.wake_up()
    assert_same(workers.generate(PROMPTS, PARAMS), engine.generate(PROMPTS, PARAMS))

    with monkeypatch.context() as patch:
        replace_lost = replicas.replace_lost
        patch.setattr(replicas, "replace_lost", lambda: (replace_lost(), kill_in_step(workers, 0)))
        kill_in_step(workers, 0)
        with pytest.raises(RolloutError, match="Giving up after 1 restarts: engine 1 died"):
            workers.generate(PROMPTS, PARAMS)


@ray.remote(num_cpus=0)
class Holder:
    def __init__(self, weights):
        self.weights = weights

    def move_on(self):
        self.weights["model.norm.weight"] += 1


def test_a_replacement_never_gets_a_trainers_later_weights_under_the_old_version(workers, tiny):
    weights = load_reference(tiny(seed=1)).state_dict()
    trainers = [Holder.remote(weights) for _ in range(2)]
    with pytest.raises(RolloutError, match="1 trainers for 2 workers"):
        workers.update_weights_from(trainers[:1], lambda trainer: trainer.weights)
    with pytest.raises(RolloutError, match=r"Trainer \d failed with AttributeError"):
        workers.update_weights_from(trainers, lambda trainer: trainer.model)
    assert workers.update_weights_from(trainers, lambda trainer: trainer.weights, version=5) == 5
    assert workers.weight_checksums() == Engine(tiny(seed=1), device="cpu").weight_checksums()
    ray.get([trainer.move_on.remote() for trainer in trainers])
    kill_in_step(workers, 2)
    with pytest.raises(RolloutError, match="source of weight version 5 has changed"):
        workers.generate(PROMPTS, PARAMS)
    assert not workers.is_ready


def test_the_server_streams_from_workers_and_never_splices_two_draws(workers, engine, folder, tiny):
    request = {"model": "m", "prompt": "a", "max_tokens": 200, "seed": 3, "extra_body": {"ignore_eos": True}}
    with serving(folder, engine=engine) as alone:
        expected = alone.client.completions.create(**request).choices[0].text
    with serving(folder, engine=workers) as server:
        parts = [chunk.choices[0].text for chunk in server.client.completions.create(**request, stream=True)]
        assert ("".join(parts), len(parts) > 2) == (expected, True)
        kill_in_step(workers, 150, rank=0)
        with pytest.raises(APIError, match="lost a worker"):
            list(server.client.completions.create(**request, stream=True))
        assert server.client.completions.create(**request).choices[0].text == expected
        assert server.http.post("/sleep?level=2").is_success
        assert server.http.post("/wake_up").is_success
        assert server.http.post("/update_weights", json={"path": str(tiny(seed=1))}).is_success
        assert server.client.completions.create(**request).choices[0].text != expected


def test_bad_settings_are_refused_before_an_actor_starts(workers, folder):
    group = placement_group([{"CPU": 0.01}])
    cases = {
        "multiple of tensor_parallel=2": {"workers": 3, "tensor_parallel": 2},
        "over 3 tensor-parallel ranks": {"workers": 3, "tensor_parallel": 3},
        "Ray gives each worker its GPU": {"device": "cuda:1"},
        "form their own groups": {"tensor_parallel_group": None},
        "restarts must be": {"restarts": -1},
        "each need a bundle": {"workers": 2, "placement_group": group},
        "must be one of Ray's": {"placement_group": [{"CPU": 1}]},
    }
    for message, keywords in cases.items():
        with pytest.raises(RolloutError, match=message):
            RolloutWorkers(folder, **keywords)
    with pytest.raises(TypeError, match="page_sise"):
        RolloutWorkers(folder, page_sise=16)
    remove_placement_group(group)
    assert workers.generate(["a"])  # the private Ray that they shared is still there
