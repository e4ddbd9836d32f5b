"""Checkpoints are written while training goes on. Here a gate holds the writer's threads back."""

import errno
import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from rollout import RolloutError, TokenSequence
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.controller.controller import Controller
from rollout.controller.launch import prepare
from rollout.controller.run_folder import RunFolder
from rollout.errors import Stopped
from rollout.memory import host
from rollout.tracking.progress import ProgressDisplay
from rollout.tracking.tracker import Tracker
from rollout.training import file_writer, networks, offload
from rollout.training.trainer import NativeTrainer
from tests.jobs import tiny_job
from tests.models import load_reference
from tests.training.conftest import LocalPolicy, groups_from

METRIC = "val/reward/mean"


@pytest.fixture
def gate(monkeypatch):
    """While it is clear, no new writer writes."""
    gate = threading.Event()
    gate.set()
    gated = partial(ThreadPoolExecutor, initializer=gate.wait)
    monkeypatch.setattr(file_writer, "ThreadPoolExecutor", gated)
    monkeypatch.setattr(file_writer, "BLOCK_BYTES", 2**15)
    yield gate
    gate.set()


def set_spare_memory(monkeypatch, measure):
    for module in (file_writer, offload):
        monkeypatch.setattr(module, "spare_host_bytes", measure)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "case", ["algorithm=ppo", "algorithm=ppo lora.rank=2", "model.dtype=float16", "sharded", "experts"]
)
def test_it_equals_a_blocking_save_though_training_went_on(build, tiny, tmp_path, gate, monkeypatch, case):
    set_spare_memory(monkeypatch, lambda: 2**40)
    monkeypatch.setattr(networks, "_needs_fsdp", lambda: case in ("sharded", "experts"))
    model = tiny("qwen3_moe") if case == "experts" else tiny()
    settings = case.split() if "=" in case else []
    policy = build(f"model.path={model}", "guard.logprob_gap=100", "trainer.offload=false", *settings)
    groups = groups_from(load_reference(model))[:1]
    policy.train(groups)
    policy.save(tmp_path / "blocking")
    gate.clear()
    with policy.saving_in_background(tmp_path / "background", False, lambda: None):
        for _ in range(2):
            policy.train(groups)
            policy.leave_and_return()  # which overwrites the host copy
        assert not list((tmp_path / "background").rglob("*.safetensors"))
        gate.set()
    assert contents(tmp_path / "background") == contents(tmp_path / "blocking")
    policy.save(tmp_path / "later")
    assert contents(tmp_path / "later/optimizer") != contents(tmp_path / "blocking/optimizer")


@pytest.mark.parametrize("has_host_copy", [True, False])
def test_without_spare_memory_training_waits_for_the_disk(
    build, tiny, tmp_path, gate, monkeypatch, has_host_copy
):
    policy = build("guard.logprob_gap=100", "trainer.offload=false")
    groups = groups_from(load_reference(tiny()))[:1]
    policy.train(groups)
    policy.save(tmp_path / "blocking")
    if has_host_copy:
        policy.leave_and_return()
    taken, asked = [], []

    def region(size, huge_pages=False):
        taken.extend([] if gate.is_set() else [size])
        return host.HostRegion(size)

    def no_memory():
        asked.append(True)
        if len(asked) == 3:  # it has to wait now, or with the next block
            threading.Timer(0.2, gate.set).start()
        return 0

    set_spare_memory(monkeypatch, no_memory)
    for module in (file_writer, offload):
        monkeypatch.setattr(module, "HostRegion", region)
    gate.clear()
    with policy.saving_in_background(tmp_path / "background", False, lambda: None):
        policy.train(groups)
        policy.leave_and_return()
        assert gate.is_set()
    assert 0 < sum(taken) <= 2 * file_writer.BLOCK_BYTES
    assert contents(tmp_path / "background") == contents(tmp_path / "blocking")


@pytest.mark.parametrize(
    ("line", "limit", "use", "cache"),
    [
        ("0::/job/step", "job/memory.max", "memory.current", "inactive_file"),
        (
            "4:memory:/job/step",
            "memory/job/memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_active_file",
        ),
        (
            "4:memory:/docker/1",
            "memory/memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_inactive_file",
        ),
    ],
)
def test_spare_memory_is_within_the_limit_of_any_enclosing_group(
    tmp_path, monkeypatch, line, limit, use, cache
):
    assert host.spare_host_bytes() < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    monkeypatch.setattr(host, "PROC", tmp_path)
    monkeypatch.setattr(host, "CGROUPS", tmp_path)

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    write("meminfo", "MemTotal: 100 kB\nMemAvailable: 70 kB\nHugePages_Total: 0\n")
    write("self/cgroup", f"3:cpu,cpuacct:/\n{line}\n")
    write("job/step/memory.max", "max\n")
    assert host.spare_host_bytes() == 50 * 1024
    write(limit, "1000\n")
    write(Path(limit).with_name(use), "900\n")
    write(Path(limit).with_name("memory.stat"), f"anon 500\n{cache} 400\n")
    assert host.spare_host_bytes() == 300


class OwnTrainer(NativeTrainer):
    def save(self, folder):
        super().save(folder)
        (folder / "own.txt").touch()


class Script:
    """A method whose later steps validate better, and which does `before[step]` before it trains."""

    def __init__(self, policy, tracker, before):
        self.policy, self.tracker, self.before, self.prompts_used = policy, tracker, before, 0

    def train(self, step):
        self.before.get(step, lambda: None)()
        self.policy.forward_backward([TokenSequence([1, step, 3], [0, 1, 1])], "cross_entropy")
        self.tracker.add(self.policy.optim_step())
        self.prompts_used += 1

    def get_ready(self):
        self.policy.leave_and_return()

    def validate(self, step):
        self.tracker.add({METRIC: min(step, 2)})

    def save(self, checkpoint):
        (checkpoint / "method.json").write_text(json.dumps(self.prompts_used))

    def load(self, checkpoint, prompts_used, with_open_groups):
        self.prompts_used = prompts_used


@pytest.fixture
def start(build, device, tiny, tmp_path, monkeypatch):
    """The real controller, folder and trainer, with no engine."""
    set_spare_memory(monkeypatch, lambda: 2**40)
    job = [*tiny_job(tiny, tmp_path / "sevens.jsonl"), "trainer.offload=false", "validation.every=1"]

    def controller(folder, *settings, before=None):
        config, task = prepare(load_config("train", TrainConfig, [*job, f"output_dir={folder}", *settings]))
        folder.mkdir(exist_ok=True)
        policy, run = LocalPolicy(config, device), RunFolder(config, task)
        policy.colocation = SimpleNamespace(
            check_for_stop=lambda: None,
            give_to_trainers_after_failure=lambda: None,
            trainers=SimpleNamespace(require_idle=lambda: None),
        )
        tracker = Tracker(run.logs, ProgressDisplay(config.steps, quiet=True))
        return Controller(config, policy, Script(policy, tracker, before or {}), run, tracker)

    return controller


def names(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def results(controller):
    rows = controller.folder.logs.metrics.rows().values()
    return [{key: value for key, value in row.items() if not key.startswith("time/")} for row in rows]


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.thorough
def test_a_job_that_dies_in_a_save_resumes_from_the_one_before(start, gate, tmp_path, device):
    run, killed = tmp_path / "run", tmp_path / "killed"
    settings = ["steps=6", "checkpoint.every=2", "checkpoint.keep=1", "checkpoint.weights_every=4"]

    def hold_the_next_save():
        whole.saves.wait()
        gate.clear()

    def leave_what_a_kill_would():
        shutil.copytree(run, killed)
        gate.set()

    whole = start(run, *settings, before={4: hold_the_next_save, 6: leave_what_a_kill_would})
    whole.run()
    assert names(run) == ["step-6", "weights-4"]
    assert [name for name in names(killed) if not name.startswith(".unfinished-")] == ["step-2"]
    assert len((killed / "metrics.jsonl").read_text().splitlines()) == 6  # with steps 4 and 5

    resumed = start(killed, *settings)
    assert (resumed.folder.resumed.step, names(killed)) == (2, ["step-2"])
    resumed.run()
    assert names(killed) == names(run)
    assert [row["step"] for row in results(resumed)] == list(range(7))
    if device == "cpu":
        assert results(resumed) == results(whole)
        assert contents(killed / "checkpoints") == contents(run / "checkpoints")


def test_the_last_line_is_logged_only_once_every_save_is_on_disk(start, gate, tmp_path):
    controller, seen = start(tmp_path / "run", "steps=1", f"checkpoint.best={METRIC}"), []
    controller.begin()
    controller.saves.wait()
    controller.folder.logs.metrics.append = lambda row: seen.append(names(tmp_path / "run"))
    controller.method.validate = lambda step: (controller.tracker.add({METRIC: 1}), gate.set())
    gate.clear()
    controller.take_step()
    assert seen == [["best", "step-1"]]


@pytest.mark.thorough
def test_a_best_model_that_died_with_its_job_is_written_on_the_resume(start, tmp_path):
    run, settings = tmp_path / "run", ["steps=3", "checkpoint.every=2", f"checkpoint.best={METRIC}"]
    first = start(run, *settings)
    first.begin()
    first.take_step()
    first.folder.best.is_beaten = lambda metrics: False
    first.take_step()
    first.saves.wait()
    assert json.loads((run / "checkpoints/best/best.json").read_text())["step"] == 1
    start(run, *settings).run()
    assert json.loads((run / "checkpoints/best/best.json").read_text())["step"] == 2
    best, second = (contents(run / "checkpoints" / name) for name in ("best", "step-2"))
    assert best["model.safetensors"] == second["model.safetensors"]


@pytest.mark.parametrize("stays_full", [True, False])
def test_a_failed_write_stops_the_run_at_the_next_step(start, gate, tmp_path, monkeypatch, stays_full):
    run, is_full, open_path = tmp_path / "run", threading.Event(), Path.open

    def open_on_the_disk(path, mode="r", *others, **options):
        if is_full.is_set() and mode == "wb" and "optimizer" in path.parts:
            return open_path(Path("/dev/full"), mode)
        return open_path(path, mode, *others, **options)

    def hold_the_next_save():
        controller.saves.wait()
        gate.clear()

    def fill_the_disk():
        is_full.set()
        gate.set()
        while controller.saves.are_under_way:
            threading.Event().wait(0.01)
        if not stays_full:
            is_full.clear()

    monkeypatch.setattr(Path, "open", open_on_the_disk)
    settings = ["steps=9", "checkpoint.every=2", "checkpoint.keep=1"]
    controller = start(run, *settings, before={4: hold_the_next_save, 5: fill_the_disk})
    cause = rf"step 4 was not saved: .*{os.strerror(errno.ENOSPC)}. Check the free space. .*step-2 is intact"
    with pytest.raises(RolloutError, match=cause) as failure:
        controller.run()
    assert (controller.step, names(run)) == (5, ["step-2"] if stays_full else ["step-2", "step-5"])
    assert failure.value.__notes__[-1].startswith(f"Step {2 if stays_full else 5} is saved")


@pytest.mark.parametrize("error", [Stopped(signal.SIGTERM), RolloutError("A reward failed.")])
def test_a_stop_or_a_failure_waits_for_the_save_under_way(start, gate, tmp_path, error):
    before = {1: gate.clear, 2: raising(error)}
    controller = start(tmp_path / "run", "steps=9", "checkpoint.every=1", before=before)
    controller.policy.colocation.trainers.require_idle = gate.set
    with pytest.raises(type(error), match="Step 1 is saved"):
        controller.run()
    assert names(tmp_path / "run") == ["step-1"]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), RolloutError("A rank failed alone.")])
def test_a_second_signal_or_a_stuck_trainer_gives_the_save_up(start, gate, tmp_path, error):
    before = {1: gate.clear, 2: raising(error)}
    controller = start(tmp_path / "run", "steps=9", "checkpoint.every=1", before=before)
    controller.policy.colocation.trainers.require_idle = raising(RolloutError("It is out of reach."))
    with pytest.raises(type(error)):
        controller.run()
    assert names(tmp_path / "run") == []


def test_a_users_own_trainer_saves_before_training_goes_on(start, tmp_path):
    own = f"trainer.class_path={__name__}.OwnTrainer"
    controller = start(tmp_path / "run", "steps=9", "checkpoint.every=1", own)
    controller.begin()
    controller.take_step()
    assert (tmp_path / "run/checkpoints/step-1/own.txt").exists()
