"""Faults planted in running actors: each is caught before training, or survived without a trace."""

import os
import shutil
import signal
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from rollout import RolloutError, Sample, SamplingParams, TokenSequence
from rollout.controller.learning import learn
from rollout.controller.planning import plan_step
from rollout.engine import slices
from rollout.errors import Stopped
from rollout.memory.checksums import checksums_of
from rollout.memory.cuda import CudaDriverError
from rollout.memory.shared import MemoryHandle
from rollout.training.interface import Trainer
from rollout.training.tensor_files import whole
from tests.jobs import tiny_job
from tests.reliability.live import live_job, send_by_value, strike

pytestmark = pytest.mark.thorough

send_by_value(__name__)
NORM = "model.norm.weight"


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def shared_job(request, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    settings = [
        f"device={request.param}",
        f"workers={2 if request.param == 'cpu' else 1}",
        "sync.bucket_mib=0.1",
        "data.system_prompt=Long enough to fill a page",
    ]
    with live_job(
        folder, [*tiny_job(tiny, folder / "sevens.jsonl"), *settings, "recovery.restarts_per_step=2"]
    ) as job:
        job.rewind()
        job.undisturbed, job.undisturbed_third = job.step(), job.step()
        yield job


@pytest.fixture
def job(shared_job):
    shared_job.rewind()
    return shared_job


def assert_undisturbed(job):
    expected = job.undisturbed
    # A GPU's backward pass sums in no fixed order.
    assert job.step() == (expected if job.workers.device.type == "cpu" else pytest.approx(expected, rel=1e-3))


def weights_and_moments(job):
    def checksums(actor):
        tensors = actor.rank.policy.optimizer.tensors()
        return checksums_of({str(index): whole(tensor) for index, tensor in enumerate(tensors)})

    job.colocation.give_to_trainers()
    return job.trainers.call(checksums)


@pytest.fixture
def plant(job):
    """plant(fault) runs it in an engine actor. A fault is a generator that undoes itself after a yield."""

    def begin(actor, fault):
        actor.fault = fault(actor.engine)
        next(actor.fault)

    yield lambda fault: job.in_engine(begin, fault)
    job.in_engine(lambda actor: next(actor.fault, None))


def skip_a_tensor(engine):
    targets = engine._parameters.targets
    real, targets[NORM] = targets[NORM], torch.empty_like(targets[NORM])
    yield
    targets[NORM] = real


def keep_a_stale_derived_weight(engine):
    weight = engine._runner._model.norms[-1]
    real, weight.tensor = weight.tensor, weight.tensor.clone()
    yield
    weight.tensor = real


def forget_to_rebuild(engine):
    buffer = next(each for each in engine._memory.buffers if each.rebuild)
    rebuild, buffer.rebuild = buffer.rebuild, None
    yield
    buffer.rebuild = rebuild


def keep_the_prefix_cache(engine):
    engine._scheduler.restart = lambda: None
    yield
    del engine._scheduler.restart


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (skip_a_tensor, rf"1 of 24 checksums differ \({NORM}\)"),
        (keep_a_stale_derived_weight, rf"1 of 24 checksums differ \({NORM}\)"),
        (forget_to_rebuild, "did not restore the (rotary table|query index ramp)"),
        (keep_the_prefix_cache, "prefix cache outlived a sleep"),
    ],
)
def test_a_planted_fault_is_caught_before_anything_is_generated(job, plant, fault, message):
    plant(fault)
    with pytest.raises(RolloutError, match=message):
        job.step()
    assert "val/reward/mean" not in job.controller.tracker.results()  # the first use of the faulty engine


def scramble_positions(engine):
    table = engine._runner._model.blocks[0].rotary_table
    table.copy_(table.flip(1) * 2)
    yield


def test_junk_that_no_checksum_sees_is_not_trained_on(job, plant):
    before = weights_and_moments(job)
    job.policy.engines()
    plant(scramble_positions)
    with pytest.raises(RolloutError, match=r"log-probs differ.*not trained on.*from the first token on"):
        job.step()
    assert weights_and_moments(job) == before


def test_one_junk_sample_among_many_is_not_trained_on(job):
    groups = job.collector.next_batch(2) * 8
    junk = groups[0][0].after_drawing(Sample([1] * 4, [-0.01] * 4, [1] * 4, "", "stop"))
    groups[0] = [junk, *groups[0][1:]]
    minibatches, rewards, _ = plan_step(groups, job.config.algorithm, 2)
    with pytest.raises(RolloutError, match="Only a few samples are off"):
        learn(job.policy, minibatches, rewards)


def test_scoring_begins_while_other_groups_are_still_being_generated(job, monkeypatch):
    events, begin = [], job.scoring.begin
    monkeypatch.setattr(job.sampler, "check_for_stop", lambda: events.append("slice"))
    monkeypatch.setattr(job.scoring, "begin", lambda *arguments: events.append("score") or begin(*arguments))
    params = [job.config.sampling.params(max_tokens=count, ignore_eos=True) for count in (1, 8, 8)]
    for rank in range(job.config.workers):
        job.in_engine(lambda _: setattr(slices, "SLICE_STEPS", 1), rank=rank)
    job.sampler.sample(job.task.train[:3], params, "generate")
    for rank in range(job.config.workers):
        job.in_engine(lambda _, steps: setattr(slices, "SLICE_STEPS", steps), slices.SLICE_STEPS, rank=rank)
    assert events.count("score") == 3
    assert "slice" in events[events.index("score") :]


def test_denied_ipc_falls_back_with_a_warning(job, caplog, monkeypatch):
    def deny_once(actor):
        def denied(*_):
            MemoryHandle.open = real
            raise CudaDriverError("The CUDA driver reported CUDA_ERROR_NOT_PERMITTED.")

        real, MemoryHandle.open, actor._buckets = MemoryHandle.open, denied, None

    monkeypatch.setattr(job.workers._links, "_bucket_device", job.workers.device.type)  # put back afterwards
    job.in_engine(deny_once)
    assert_undisturbed(job)
    assert "NOT_PERMITTED. Weights go through shared memory" in caplog.text


def test_a_pair_on_different_devices_is_refused(job, monkeypatch):
    monkeypatch.setitem(job.replicas.facts, 0, replace(job.replicas.facts[0], location="another GPU"))
    job.colocation.give_to_trainers()
    with pytest.raises(RolloutError, match="engine 0 on another GPU and its trainer on"):
        job.policy.engines()


def usage(actor):
    process = psutil.Process()
    on_gpu = (
        (torch.cuda.memory_reserved(), -torch.cuda.mem_get_info()[0])
        if actor.device.type == "cuda"
        else (0, 0)
    )
    return {
        "files": process.num_fds(),
        "host": process.memory_info().rss,
        "cached": on_gpu[0],
        "card": on_gpu[1],
    }


@pytest.mark.parametrize("expandable", [False, True])
def test_memory_and_open_files_are_flat_over_100_cycles(job, expandable, record_property):
    if job.workers.device.type == "cuda":
        for place in (job.in_engine, job.in_trainer):
            place(lambda _: torch.cuda.memory._set_allocator_settings(f"expandable_segments:{expandable}"))
    elif expandable:
        pytest.skip("an option of the CUDA allocator")
    readings = []
    for cycle in range(1, 101):
        job.colocation.give_to_trainers()
        job.collector.next_batch(cycle)
        if cycle in (3, 100):
            readings.append([job.in_engine(usage), job.in_trainer(usage)])
    for third, last in zip(*readings, strict=True):
        growth = {name: last[name] - third[name] for name in third}
        record_property("growth", dict(growth))
        assert growth.pop("host") < 8 * 2**20  # the slack of malloc and of Python's own allocator
        assert max(growth.values()) <= 0


@pytest.mark.parametrize(
    ("method", "after_calls"), [("step", 4), ("wake_up", 1), ("_before_write", 9), ("sleep", 0)]
)
def test_a_killed_engine_leaves_no_trace_in_the_metrics(job, method, after_calls, caplog):
    job.in_engine(strike, method, signal.SIGKILL, after_calls)
    assert_undisturbed(job)
    assert caplog.text.count("Restarting, as engine") == 1
    assert {*job.collector.next_batch(3)[-1][0].weight_versions} == {2}


def test_a_stalled_engine_is_replaced(job, monkeypatch, caplog):
    monkeypatch.setattr(job.replicas, "deadline", replace(job.replicas.deadline, seconds=8))
    stalled = psutil.Process(job.in_engine(lambda _: os.getpid()))
    job.in_engine(strike, "step", signal.SIGSTOP, 4)
    assert_undisturbed(job)
    assert "gave no answer in 8 s" in caplog.text
    assert not stalled.is_running()


def test_a_frozen_engine_has_ended_before_the_trainers_take_its_memory(job, caplog):
    job.policy.engines()
    frozen = psutil.Process(job.in_engine(lambda _: os.getpid()))
    frozen.suspend()
    job.colocation.give_to_trainers_after_failure()
    assert not frozen.is_running()
    assert "may still hold" not in caplog.text
    assert_undisturbed(job)


def pause_after_a_pass(actor, announce):
    """Until the trainers are asked to stop. Each sequence gets a pass of its own, so more must follow."""
    trainer = actor.rank.policy

    def accumulate(term):
        del trainer.optimizer.accumulate
        trainer._config.trainer.micro_batch_tokens = None
        trainer.optimizer.accumulate(term)
        announce()
        while not trainer.ranks.should_stop():
            time.sleep(0.05)

    trainer.optimizer.accumulate = accumulate
    trainer._config.trainer.micro_batch_tokens = 1


def kill_an_engine_in_a_generate(job, _sequences):
    lost = job.in_engine(lambda _: os.getpid())
    job.in_engine(strike, "step", signal.SIGKILL, 2)
    job.policy.generate([[1, 2], [3, 4], [5, 6]], SamplingParams(max_tokens=8, ignore_eos=True))
    assert job.in_engine(lambda _: os.getpid()) != lost


def press_ctrl_c_in_another_call(job, sequences):
    job.in_trainer(pause_after_a_pass, partial(os.kill, os.getpid(), signal.SIGINT))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            job.policy.forward_backward(sequences, loss="cross_entropy")
    finally:
        signal.signal(signal.SIGINT, handler)


@pytest.mark.parametrize("mishap", [kill_an_engine_in_a_generate, press_ctrl_c_in_another_call])
def test_a_mishap_before_optim_step_loses_no_gradient(job, mishap):
    sequences = [TokenSequence(range(first, first + 6), [0, 0, 1, 1, 0, 1]) for first in range(8)]
    job.policy.forward_backward(sequences, loss="cross_entropy")
    expected, expected_state = job.policy.optim_step(), weights_and_moments(job)
    assert expected["train/grad_norm"] > 0

    job.rewind()
    job.policy.forward_backward(sequences, loss="cross_entropy")
    mishap(job, sequences)
    assert job.policy.optim_step() == pytest.approx(expected, rel=1e-3)
    if job.workers.device.type == "cpu":
        assert weights_and_moments(job) == expected_state


@pytest.fixture
def assert_saved_and_resumes(job, monkeypatch):
    """After a failure, with the fault mended."""
    train, finished_states = job.controller.method.train, []

    def train_and_record(step):
        train(step)
        finished_states.append(weights_and_moments(job))

    monkeypatch.setattr(job.controller.method, "train", train_and_record)
    monkeypatch.setattr(job.controller, "begin", lambda: None)  # it has begun

    def check(error):
        assert job.folder.checkpoints.steps() == [1, 2]
        assert f"Step 2 is saved in {job.folder.checkpoints.path(2)}. To resume" in error.__notes__[-1]
        job.rewind()
        assert job.controller.step == 2
        assert [weights_and_moments(job)] == finished_states
        third = job.step()
        assert third["train/grad_norm"] > 0
        if job.workers.device.type == "cpu":  # on a GPU, no two runs of step 2 give the same bits
            assert third == job.undisturbed_third

    yield check
    shutil.rmtree(job.folder.checkpoints.path(2), ignore_errors=True)


@pytest.mark.parametrize(
    ("fault", "message"), [(skip_a_tensor, "checksums differ"), (forget_to_rebuild, "wake did not restore")]
)
def test_a_failed_checksum_or_wake_loses_no_step(job, plant, fault, message, assert_saved_and_resumes):
    plant(fault)
    with pytest.raises(RolloutError, match=message) as failure:
        job.controller.run()
    job.in_engine(lambda actor: next(actor.fault, None))
    assert_saved_and_resumes(failure.value)


def test_used_up_restarts_lose_no_step(job, monkeypatch, assert_saved_and_resumes):
    job.step()
    monkeypatch.setattr(job.colocation, "most_restarts", 0)
    job.in_engine(strike, "step", signal.SIGKILL, 2)
    with pytest.raises(RolloutError, match="Giving up after 0 restarts") as failure:
        job.controller.run()
    assert_saved_and_resumes(failure.value)


def test_every_rank_gives_up_a_long_step_together(job, monkeypatch, tmp_path, assert_saved_and_resumes):
    def stop():
        if (tmp_path / "paused").exists():
            raise Stopped(signal.SIGTERM)

    job.step()
    job.in_trainer(pause_after_a_pass, (tmp_path / "paused").touch)
    with monkeypatch.context() as patch:
        patch.setattr(job.config.recovery, "stop_grace_s", 0)
        patch.setattr(job.trainers, "_check_for_stop", stop)
        with pytest.raises(Stopped) as stopped:
            job.controller.run()
    assert_saved_and_resumes(stopped.value)


def fail_after_the_update(actor):
    trainer = actor.rank.policy

    def optim_step(*arguments):
        del trainer.optim_step
        trainer.optim_step(*arguments)
        raise RolloutError("A trainer of the user's own failed late.")

    trainer.optim_step = optim_step


def test_a_rank_that_fails_alone_after_the_update_loses_no_step(job, assert_saved_and_resumes):
    job.step()
    job.in_trainer(fail_after_the_update)
    with pytest.raises(RolloutError, match="failed late") as failure:
        job.controller.run()
    assert_saved_and_resumes(failure.value)


def test_an_empty_transaction_does_not_keep_the_steps_of_a_failed_one(job):
    before = weights_and_moments(job)
    job.policy.forward_backward([TokenSequence([1, 2, 3], [0, 1, 1])], loss="cross_entropy")
    with pytest.raises(ZeroDivisionError), job.policy.transaction():
        job.policy.optim_step()
        raise ZeroDivisionError
    with job.policy.transaction():
        pass
    job.policy.engines()
    assert weights_and_moments(job) == before


def test_weights_that_a_failed_step_has_moved_are_not_saved(job, monkeypatch):
    def lose_rollback(actor):
        actor.rank.policy.rollback = partial(Trainer.rollback, actor.rank.policy)

    job.step()
    job.trainers.call(fail_after_the_update)
    job.trainers.call(lose_rollback)
    monkeypatch.setattr(job.controller, "begin", lambda: None)
    try:
        with pytest.raises(RolloutError, match=r"failed late.\n.*no rollback.*\nStep 1 is saved"):
            job.controller.run()
    finally:
        job.trainers.call(lambda actor: delattr(actor.rank.policy, "rollback"))
    assert job.folder.checkpoints.steps() == [1]


def test_collectives_follow_the_config_and_register_no_graph_buffers(job):
    def settings(actor):
        weight = next(actor.rank.policy.network.parameters())  # fused layers on one rank are not sharded
        group = weight.device_mesh.get_group() if isinstance(weight, DTensor) else dist.group.WORLD
        timeout = group._get_backend(actor.device).options._timeout
        return timeout.total_seconds(), os.environ["NCCL_GRAPH_REGISTER"]

    assert job.in_trainer(settings) == (job.config.recovery.trainer_timeout_s + 60, "0")


def test_restarts_are_bounded_and_the_policy_can_still_be_saved(job, monkeypatch, tmp_path):
    replace_lost = job.replicas.replace_lost
    monkeypatch.setattr(job.replicas, "replace_lost", lambda: (replace_lost(), job.in_engine(strike, "step")))
    job.in_engine(strike, "step")
    with pytest.raises(RolloutError, match=r"Giving up after 2 restarts.*died.*to resume"):
        job.step()
    job.policy.save(tmp_path)
    saved = job.folder.checkpoints.path(1) / "model.safetensors"
    assert (tmp_path / "model.safetensors").read_bytes() == saved.read_bytes()


def test_the_same_path_on_another_disk_is_refused(job, tmp_path, monkeypatch):
    here, elsewhere = tmp_path / "here", tmp_path / "elsewhere"
    here.mkdir()
    elsewhere.mkdir()
    folder, ranks = Path("/proc/self/cwd"), job.trainers.ranks  # a path that each process resolves for itself
    before = job.in_trainer(lambda _: os.getcwd())
    monkeypatch.chdir(here)
    try:
        job.trainers.call(lambda _: os.chdir(here))
        job.trainers.require_shared(folder)
        job.in_trainer(lambda _: os.chdir(elsewhere))
        with pytest.raises(
            RolloutError, match=f"^Trainer {ranks[-1]} does not see the files.*shared storage"
        ):
            job.trainers.require_shared(folder)
    finally:
        job.trainers.call(lambda _: os.chdir(before))
    assert [*here.iterdir(), *elsewhere.iterdir()] == []
