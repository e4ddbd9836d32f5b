"""The command line on two NCCL ranks."""

import json
import subprocess
import time

import psutil
import pytest

from tests.jobs import ROLLOUT, TIMEOUT_S, read_metrics, run, tiny_job, train

pytestmark = [pytest.mark.gpu, pytest.mark.nccl, pytest.mark.usefixtures("two_ray_gpus")]
# Small enough for both workers to fit on one card of 24 GB.
TWO_WORKERS = [
    "workers=2",
    "engine.kv_cache_tokens=16384",
    "engine.max_batch_size=64",
    "engine.poison_on_wake=true",
    "trainer.memory_gib=6",
]
GAP = "mismatch/logprob_abs_mean"


@pytest.fixture
def job(tiny, tmp_path):
    return [*tiny_job(tiny, tmp_path / "sevens.jsonl"), *TWO_WORKERS]


def assert_sound_steps(rows, steps):
    assert [row["step"] for row in rows] == list(range(steps + 1))
    assert max(row[GAP] for row in rows[1:]) < 0.03
    assert max(row["train/grad_norm"] for row in rows[1:]) > 0


@pytest.mark.parametrize("sleep_level", [1, 2])
@pytest.mark.parametrize("tensor_parallel", [1, 2])
def test_smollm2_learns(smollm2, tmp_path, record_property, tensor_parallel, sleep_level):
    settings = [f"model.path={smollm2}", f"tensor_parallel={tensor_parallel}", f"sleep_level={sleep_level}"]
    output = run([*ROLLOUT, "train", *TWO_WORKERS, *settings, f"output_dir={tmp_path}/run"])
    assert "Workers: 2, on cuda" in output
    assert "The trainer runs on the fused layers" in output
    rows = read_metrics(tmp_path / "run")
    before, after = rows[0]["val/reward/mean"], rows[-1]["val/reward/mean"]
    record_property("held-out reward", (before, after))
    record_property("largest gap", max(row[GAP] for row in rows[1:]))
    assert after >= before + 0.2
    assert_sound_steps(rows, 10)


@pytest.mark.parametrize("tensor_parallel", [1, 2])
def test_the_doctor_passes(tensor_parallel):
    output = run([*ROLLOUT, "doctor", "workers=2", f"tensor_parallel={tensor_parallel}"])
    assert f"nccl, group of {tensor_parallel}, in a CUDA graph: exact" in output
    assert "checksums agree after a training step" in output


@pytest.mark.parametrize(
    "settings",
    ["lora.rank=4 algorithm.kl_coef=0.01", "algorithm=ppo trainer.offload=true"],
    ids=["lora", "ppo"],
)
def test_steps_of(job, tmp_path, settings):
    assert_sound_steps(train(tmp_path / "run", *job, *settings.split(), "steps=2"), 2)


def saved_steps(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in folder.glob("checkpoints/step-*[0-9]"))


def wait_until(is_done, driver, log):
    deadline = time.monotonic() + TIMEOUT_S
    while not is_done():
        assert driver.poll() is None and time.monotonic() < deadline, log.read_text()
        time.sleep(0.1)


def test_a_run_outlives_a_rank_then_a_kill_and_goes_on_with_one_worker(job, two_ray_gpus, tmp_path):
    folder, log = tmp_path / "run", tmp_path / "log.txt"
    job += ["tensor_parallel=2", "checkpoint.every=1", "validation.every=0", "trainer.learning_rate=1e-4"]
    command = [*ROLLOUT, "train", *job, "steps=1000", f"output_dir={folder}"]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as driver:
        try:
            wait_until(lambda: saved_steps(folder), driver, log)
            actors = psutil.Process(two_ray_gpus.pid).children(recursive=True)
            next(actor for actor in actors if actor.name().startswith("ray::Worker")).kill()
            struck_at = saved_steps(folder)[-1]
            wait_until(lambda: saved_steps(folder)[-1] >= struck_at + 3, driver, log)
        finally:
            driver.kill()
    assert "Restarting" in log.read_text()

    last = saved_steps(folder)[-1]
    for changes in ([], ["workers=1", "tensor_parallel=1"]):
        output = run([*ROLLOUT, "train", *job, *changes, f"steps={last + 2}", f"output_dir={folder}"])
        assert f"Resuming after step {last}" in output
        last += 2
    assert_sound_steps(read_metrics(folder), last)
    state = json.loads((folder / f"checkpoints/step-{last}/run_state.json").read_text())["state"]
    assert state["prompts_used"] == 8 * last
