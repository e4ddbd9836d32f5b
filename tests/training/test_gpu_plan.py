"""How a GPU is divided between engine and trainer, and what `rollout train --dry-run` says of it."""

import re
from dataclasses import asdict

import pytest
import torch
from safetensors.torch import load_file

from rollout import Engine
from rollout.cli.bench import SHAPES
from rollout.cli.main import main
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.engine import sizing
from rollout.models.registry import build_model
from rollout.policy.gpu_plan import GENERATING, GIB, KV, SYNCING, TEACHING, TRAINING, Gpu, GpuPlan, PolicyUse
from rollout.training.adapter_choice import first_adapter
from tests.vision.families import save_tiny_vision_model

H100 = int(79.2 * GIB)


def plan_of(model, *settings, free_gib=None):
    settings = [f"model.path={SHAPES.get(model, model)}", "engine.max_model_len=2048", *settings]
    config = load_config("train", TrainConfig, settings)
    gpu = Gpu(int(free_gib * GIB) if free_gib else H100, H100)
    return GpuPlan(PolicyUse(config, longest_sequence=config.engine.max_model_len), gpu)


def dry_run(model, *settings):
    return main(["train", "--dry-run", f"model.path={SHAPES.get(model, model)}", *settings])


@pytest.mark.parametrize(
    ("shape", "settings", "stays"),
    [
        ("smollm2-1.7b", [], True),
        ("qwen3-1.7b", [], True),
        ("qwen3-1.7b", ["algorithm=ppo"], False),
        ("qwen3-1.7b", ["algorithm=ppo", "engine.max_batch_size=64"], True),
        ("llama-3.1-8b", ["workers=4"], False),
        ("llama-3.1-8b", ["workers=8"], True),
    ],
)
def test_the_engine_gives_up_a_little_kv_so_that_the_trainer_can_stay(shape, settings, stays):
    plan = plan_of(shape, *settings)
    share = plan.config.engine.gpu_memory_utilization
    assert plan.fits and plan.trainer_stays == stays == (SYNCING not in plan.phases)
    assert share <= 0.8 if stays else share == pytest.approx(0.8, abs=1e-3)
    assert plan.config.engine.prefill_chunk_tokens == 8192
    assert plan.allocator_limit is None


@pytest.mark.parametrize(
    ("shape", "settings", "free_gib"),
    [("llama-3.1-8b", [], 23), ("qwen3-32b", [], 79.2), ("qwen3-14b", ["engine.quantization=int4"], 23)],
)
def test_lora_fits_with_no_memory_setting_and_both_sides_keep_to_the_plan(
    shape, settings, free_gib, monkeypatch
):
    plan = plan_of(shape, "lora.rank=16", *settings, free_gib=free_gib)
    assert plan.fits and 0.9 * plan.limit < plan.peak < plan.limit
    assert plan.kv_tokens >= 8 * 2048
    training = plan.phases[TRAINING]
    outside_allocator = training["Base model"] + training["Sync buckets"] + training["CUDA and libraries"]
    assert outside_allocator + plan.allocator_limit.capacity == pytest.approx(plan.peak, abs=0.01 * GIB)

    monkeypatch.setattr(sizing, "_total_bytes", lambda device: H100)
    engine = plan.config.engine
    planned = vars(plan.needs.engine_sizings()[0]) | {
        "device": torch.device("cuda"),
        "max_batch_size": engine.max_batch_size,
        "prefill_chunk_tokens": engine.prefill_chunk_tokens,
    }
    limits = sizing.choose_limits(**planned, gpu_memory_utilization=engine.gpu_memory_utilization)
    assert limits.pages * limits.page_size == plan.kv_tokens


@pytest.mark.thorough
def test_memory_that_another_program_holds_counts_as_a_limit_does():
    shared = plan_of("llama-3.1-8b", "lora.rank=16", free_gib=23)
    assert shared.phases == plan_of("llama-3.1-8b", "lora.rank=16", "gpu_memory_gib=23").phases
    assert shared.phases == plan_of("llama-3.1-8b", "lora.rank=16", "gpu_memory_gib=40", free_gib=23).phases


@pytest.mark.thorough
def test_what_the_user_sets_is_kept():
    given = {"gpu_memory_utilization": 0.26, "max_batch_size": 500, "prefill_chunk_tokens": 4000}
    settings = [f"engine.{name}={value}" for name, value in given.items()]
    plan = plan_of("llama-3.1-8b", "lora.rank=16", "trainer.offload=true", *settings)
    assert given.items() <= asdict(plan.config.engine).items() and not plan.trainer_stays
    assert plan_of("qwen3-1.7b", "engine.kv_cache_tokens=4096").kv_tokens == 4096


@pytest.mark.parametrize(
    ("shape", "settings", "free_gib", "is_refused"),
    [
        ("llama-3.1-8b", [], 79.2, True),
        ("llama-3.1-8b", ["lora.rank=16"], 19, True),
        ("qwen3-1.7b", [], 32, False),
        ("qwen3-1.7b", ["gpu_memory_gib=32"], 79.2, True),
        ("qwen3-30b-a3b", ["lora.rank=16"], 71, False),
    ],
)
@pytest.mark.thorough
def test_an_estimate_alone_refuses_no_run_that_may_work(shape, settings, free_gib, is_refused):
    plan = plan_of(shape, *settings, free_gib=free_gib)
    assert not plan.fits and plan.is_refused == is_refused


def test_a_users_trainer_is_left_a_fifth_of_the_memory():
    plan = plan_of("llama-3.1-8b", "trainer.class_path=mine.Trainer")
    assert plan.fits and plan.config.engine.gpu_memory_utilization == pytest.approx(0.8, abs=1e-3)


@pytest.mark.thorough
@pytest.mark.parametrize("settings", [["algorithm.kl_coef=0.1"], ["lora.rank=4", "algorithm.kl_coef=0.1"]])
def test_the_counted_parts_are_what_is_allocated(tiny, build, settings):
    settings = [*settings, "algorithm=ppo", "model.dtype=bfloat16"]
    sizes = ["engine.max_model_len=64", "engine.kv_cache_tokens=4096", "trainer.offload=false"]
    plan = plan_of(str(tiny()), *settings, *sizes)
    parts, config = plan.phases[GENERATING], plan.config
    rank = build(*settings).rank
    state = ("Base model", "Weights", "Adapter", "Optimizer state", "Reference", "Critic")
    held = sum(model.state_bytes for model in rank.models.values())
    assert sum(parts.get(name, 0) for name in state) == pytest.approx(held, rel=0.002)

    adapter = None
    if config.lora.is_on:
        adapter, _ = first_adapter(config.lora, build_model(plan.needs.model).parameters.adaptable)
    with Engine(tiny(), adapter=adapter, **config.engine_keywords(device="cpu")) as engine:
        buffers = {buffer.name: buffer.size for buffer in engine._memory.buffers}
    assert parts.get("Base model", parts.get("Engine's weights")) == buffers["weights"]
    assert parts.get("Engine's adapter") == buffers.get("adapter")
    assert parts[KV] == buffers[KV] * 256 // 257  # which has a scratch page too


def test_a_dry_run_prints_the_plan_and_writes_nothing(tmp_path, capsys):
    settings = ["lora.rank=16", "sampling.max_tokens=2048", "gpu_memory_gib=23", f"output_dir={tmp_path}/run"]
    assert dry_run("llama-3.1-8b", *settings) == 0
    printed = capsys.readouterr().out
    assert re.search(r"Base model +14.96 +14.96", printed) and printed.endswith("It fits.\n")
    assert not list(tmp_path.iterdir())


def test_supervised_training_needs_no_engine(capsys):
    assert dry_run("qwen3-1.7b", "algorithm=sft", "gpu_memory_gib=40") == 0
    printed = capsys.readouterr().out
    assert re.search(r"Weights +6.41\n", printed) and GENERATING not in printed


@pytest.mark.thorough
def test_each_remedy_of_a_dry_run_that_fails_fits(capsys):
    settings = ["sampling.max_tokens=16000", "gpu_memory_gib=35"]
    assert dry_run("qwen3-1.7b", *settings) == 2
    printed = capsys.readouterr().err
    assert "does not fit" in printed
    remedies = [re.findall(r"[\w.]+=\w+", line) for line in printed.splitlines() if "=" in line]
    keys = {setting.partition("=")[0] for remedy in remedies for setting in remedy}
    assert {"lora.rank", "engine.quantization", "workers", "engine.max_model_len"} <= keys
    for remedy in remedies:
        assert dry_run("qwen3-1.7b", *settings, *remedy) == 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would measure the GPU")
def test_a_dry_run_without_a_gpu_asks_for_the_size(capsys):
    assert dry_run("qwen3-1.7b") == 2
    assert "gpu_memory_gib=" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("role", "algorithm", "phase"),
    [
        ("teacher", "algorithm=distillation", TEACHING),
        ("reference", "algorithm.kl_coef=0.1", TRAINING),
        ("critic", "algorithm=ppo", TRAINING),
    ],
)
def test_another_model_is_counted_with_its_own_tower(tmp_path, role, algorithm, phase):
    policy, other = (save_tiny_vision_model(tmp_path / each, each) for each in ("llava", "qwen3_vl"))
    stored = load_file(other / "model.safetensors")
    tower_bytes = 2 * sum(each.numel() for name, each in stored.items() if "visual" in name)
    settings = [algorithm, f"{role}.path={other}", "model.dtype=bfloat16", "engine.max_model_len=128"]
    seeing, blind = (plan_of(policy, *settings, f"engine.images={each}") for each in ("true", "false"))
    assert seeing.phases[phase][role.title()] - blind.phases[phase][role.title()] == tower_bytes > 0
    towers = "Trainer's vision towers"
    assert seeing.phases[phase][towers] == plan_of(policy, *settings[2:]).phases[TRAINING][towers]
