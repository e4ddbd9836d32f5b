"""Real GRPOTrainer runs. Use `scripts/test trl`."""

import importlib
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from accelerate import Accelerator
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer
from trl.distributed import DistributedBackend
from trl.generation.vllm_generation import VLLMGeneration

from rollout import RolloutError, SamplingParams
from rollout.models import versions
from rollout.models.vision.names import tower_name
from rollout.weights.layout import SentChecksums
from tests.jobs import run
from tests.models import EOS, TOKENIZER_SIZE, load_reference, random_prompts
from tests.trainers.common import (
    QUESTIONS,
    base_once,
    environment,
    frozen_at_first_sync,
    frozen_weights,
    has_nested_adapters,
    letter_share,
    messages,
    model_folder,
    parameters_of,
    reporting_syncs,
)
from tests.trainers.launches import assert_all_distinct, free_port, read_reports, torchrun
from tests.trainers.lora_checks import *  # noqa: F403
from tests.trainers.template_checks import *  # noqa: F403
from tests.trainers.trl_formulas import *  # noqa: F403
from tests.vision.families import picture, save_tiny_vision_model, whole_processor
from trainer_adapters.trl import use_rollout_engine
from trainer_adapters.trl.generation import RolloutGeneration

GAP = "sampling/sampling_logp_difference/mean"


def reward(completions, **_):
    return [letter_share(completion[0]["content"]) for completion in completions]


@pytest.fixture
def build(tiny, tmp_path):
    def trainer(
        device="cpu", peft_config=None, architecture="qwen3", model=None, rows=None, processor=None, **changes
    ):
        use_rollout_engine(poison_on_wake=True)
        settings = {
            "use_vllm": True,
            "vllm_enable_sleep_mode": True,
            "vllm_gpu_memory_utilization": 0.1,
            "max_steps": 4,
            "per_device_train_batch_size": 16,
            "num_generations": 8,
            "max_completion_length": 16,
            "temperature": 0.8,
            "learning_rate": 3e-3,
            "lr_scheduler_type": "constant",
            "bf16": device == "cuda",
            "use_cpu": device == "cpu",
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
        }
        rows = rows or Dataset.from_list([{"prompt": messages(question)} for question in QUESTIONS])
        config = GRPOConfig(tmp_path, **settings | changes)
        model = model or str(model_folder(tiny, architecture))
        return GRPOTrainer(model, reward, config, rows, processing_class=processor, peft_config=peft_config)

    return trainer


@pytest.fixture
def syncs(monkeypatch):
    carried = []
    monkeypatch.setattr(SentChecksums, "result", reporting_syncs(carried.append))
    return carried


def gaps_of(trainer, **options):
    trainer.train(**options)
    trainer.vllm_generation.rollout.engine.close()
    return [row[GAP] for row in trainer.state.log_history if GAP in row]


def assert_level(gaps, device="cpu"):
    assert len(gaps) == 4
    assert gaps[0] < (0.03 if device == "cuda" else 1e-4)
    assert max(gaps) < 3 * gaps[0]


def test_vllm_is_not_installed():
    assert importlib.util.find_spec("vllm") is None


@pytest.mark.parametrize("sleep", [True, False])
def test_the_mismatch_stays_at_its_first_level(build, device, sleep, record_property):
    trainer = build(device, vllm_enable_sleep_mode=sleep)
    engine, asleep = trainer.vllm_generation.rollout.engine, []
    trainer.model.register_forward_pre_hook(lambda *_: asleep.append(engine.is_sleeping))
    record_property("gaps", gaps := gaps_of(trainer))
    assert_level(gaps, device)
    assert set(asleep) == {sleep}
    row = trainer.state.log_history[-2]
    assert row["sampling/importance_sampling_ratio/mean"] == pytest.approx(1, abs=0.1)
    assert row["reward_std"] > 0
    assert engine.counters.prefilled_tokens < 4 * 2 * 100  # once for each group, not for each sample


@pytest.mark.parametrize("peft_config", [None, LoraConfig(r=8, lora_alpha=64, target_modules="all-linear")])
def test_without_the_sync_it_does_not(build, peft_config, record_property):
    trainer, stale = build(peft_config=peft_config), frozen_at_first_sync()
    write = trainer.vllm_generation.rollout.write
    trainer.vllm_generation.rollout.write = lambda tensors: write(stale(tensors))
    record_property("gaps", gaps := gaps_of(trainer))
    assert gaps[0] < 1e-4
    assert min(gaps[1:]) > 0.1


def test_lora_is_sent_unmerged(build, device, syncs, record_property):
    lora = LoraConfig(r=8, lora_alpha=64, target_modules="all-linear")
    record_property("gaps", gaps := gaps_of(build(device, peft_config=lora)))
    assert_level(gaps, device)
    assert syncs == base_once(4)


def test_in_bfloat16_a_young_adapter_shows_in_the_engine(build, record_property):
    lora = LoraConfig(r=4, lora_alpha=12, target_modules="all-linear")
    trainer = build(peft_config=lora, architecture="llama", model_init_kwargs={"dtype": torch.bfloat16})
    generation, tokens = trainer.vllm_generation, torch.tensor(random_prompts([100] * 64))

    def in_engine():
        generation.sync_weights()
        (engine := generation.rollout.engine).wake_up()
        groups = engine.generate(tokens.tolist(), SamplingParams(max_tokens=1, prompt_logprobs=True))
        return torch.tensor([group.prompt_logprobs[-99:] for group in groups])

    @torch.no_grad()
    def in_float32(merged=False):
        model = get_peft_model(load_reference(trainer.model.name_or_path, torch.bfloat16), lora)
        model.load_state_dict(trainer.model.state_dict())
        logits = (model.merge_and_unload() if merged else model).float()(tokens).logits
        return logits[:, :-1].log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0]

    engine_before, before = in_engine(), in_float32()
    for name, parameter in trainer.model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 1e-4)  # as after ten steps at a rate of 1e-5
    effect = in_float32() - before
    changes = in_engine() - engine_before, in_float32(merged=True) - before
    unmerged, merged = (float((change * effect).sum() / effect.square().sum()) for change in changes)
    record_property("shares", (unmerged, merged))
    assert merged < 0.5
    assert unmerged == pytest.approx(1, abs=0.25)  # the effect is far smaller than bfloat16's noise


def test_dora_is_merged_and_the_run_says_so_once(build, syncs, caplog):
    dora = LoraConfig(r=8, lora_alpha=64, target_modules="all-linear", use_dora=True)
    assert max(gaps_of(build(peft_config=dora, max_steps=2))) < 1e-4
    assert syncs == ["weights"] * 2
    assert caplog.text.count("Each sync merges the adapter") == 1


def test_a_changed_model_resumes_beside_a_reference_adapter(build, tiny, syncs, tmp_path):
    def trainer(steps):
        torch.manual_seed(0)
        model = load_reference(model_folder(tiny))
        model.model.norm.weight.data.mul_(2)
        lora = LoraConfig(r=8, target_modules="all-linear", use_rslora=True, init_lora_weights=False)
        saving = {"save_strategy": "steps", "save_steps": 2}
        return build(model=get_peft_model(model, lora), beta=0.1, max_steps=steps, **saving)

    gaps_of(trainer(2))
    gaps = gaps_of(resumed := trainer(4), resume_from_checkpoint=True)
    assert set(resumed.model.peft_config) == {"default", "ref"}
    assert len(gaps) == 4
    assert max(gaps) < 1e-4
    assert syncs == base_once(2) * 2


def test_the_engine_follows_a_base_and_scales_that_change(build, syncs):
    trainer = build(peft_config=LoraConfig(r=8, target_modules="all-linear", init_lora_weights="pissa"))
    body = trainer.model.get_base_model().model

    class Change(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            body.layers[0].mlp.down_proj.scale_layer(2)
            if state.global_step == 2:
                body.norm.weight.data.mul_(2)

    trainer.add_callback(Change())
    assert max(gaps_of(trainer)) < 1e-4
    assert syncs == base_once(2) * 2


def test_the_frozen_base_stays_bit_identical_in_bfloat16(build):
    lora = LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False, use_dora=True)
    trainer = build(peft_config=lora, model_init_kwargs={"dtype": torch.bfloat16})
    frozen = {name: each for name, each in trainer.model.named_parameters() if not each.requires_grad}
    before = {name: each.clone() for name, each in frozen.items()}
    trainer.vllm_generation.sync_weights()
    torch.testing.assert_close(frozen, before, atol=0, rtol=0)


@pytest.mark.parametrize(("dtype", "largest_gap"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
def test_ten_syncs_of_lora_on_fused_experts(build, dtype, largest_gap, syncs, record_property):
    lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", init_lora_weights=False)
    trainer = build(
        peft_config=lora, architecture="qwen3_moe", max_steps=10, model_init_kwargs={"dtype": dtype}
    )
    assert has_nested_adapters(trainer.model)
    before = frozen_weights(trainer.model)
    record_property("gaps", gaps := gaps_of(trainer))
    torch.testing.assert_close(frozen_weights(trainer.model), before, atol=0, rtol=0)
    assert len(gaps) == 10
    assert syncs == base_once(10)
    assert max(gaps) < largest_gap


def test_after_a_sync_that_fails_midway_the_base_is_as_it_was_and_is_sent_again(build, syncs):
    trainer = build(peft_config=LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False))
    before = frozen_weights(trainer.model)

    def fail(tensors):
        next(tensors)
        raise torch.OutOfMemoryError

    with patch.object(trainer.vllm_generation.rollout, "write", fail), pytest.raises(torch.OutOfMemoryError):
        trainer.vllm_generation.sync_weights()
    torch.testing.assert_close(frozen_weights(trainer.model), before, atol=0, rtol=0)
    trainer.vllm_generation.sync_weights()
    assert syncs == ["weights"]


def test_a_model_whose_files_have_other_names_than_its_modules(build, tiny):
    mixtral = tiny("mistral", model_type="mixtral", tokenizer=True, vocab_size=TOKENIZER_SIZE)
    [gap] = gaps_of(build(model=str(mixtral), max_steps=1))
    assert gap < 1e-4


def test_filters_do_not_shrink_the_importance_ratio(build):
    trainer = build(max_steps=1, top_k=8, top_p=0.9, min_p=0.05)
    [gap] = gaps_of(trainer)
    assert gap < 1e-4
    assert trainer.state.log_history[0]["sampling/importance_sampling_ratio/min"] == pytest.approx(
        1, abs=1e-3
    )


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_the_end_tokens_that_trl_passes_yield_to_ignore_eos(build, ignore_eos):
    generation = build(max_completion_length=64, generation_kwargs={"ignore_eos": ignore_eos}).vllm_generation
    _, samples, *_ = generation.generate([[token] for token in range(64)], None, 1)
    assert any(EOS in sample for sample in samples)
    assert any(EOS in sample[:-1] for sample in samples) == ignore_eos


def test_a_setting_that_changes_no_result_warns_once(build, caplog):
    gaps_of(build(max_steps=1, vllm_model_impl="transformers"))
    assert caplog.text.count("only speed or logging: vllm_model_impl.") == 1


def test_a_seeded_run_repeats(build):
    first, second = (gaps_of(build(max_steps=2)) for _ in range(2))
    assert first == second


@pytest.mark.parametrize(
    "changes",
    [
        {"vllm_mode": "server"},
        {"vllm_tensor_parallel_size": 2},
        {"repetition_penalty": 1.1, "vllm_importance_sampling_correction": False},
        {"vllm_structured_outputs_regex": "a+", "top_k": 8},
        {"generation_kwargs": {"presence_penalty": 1}},
    ],
)
def test_an_unsupported_setting_is_refused_by_name(build, changes):
    with pytest.raises(RolloutError, match=next(iter(changes))):
        build(**changes)


def test_a_trainer_that_is_tensor_parallel_itself_is_refused(build, monkeypatch):
    start = RolloutGeneration.start

    def start_as_one_of_two(generation):
        monkeypatch.setattr(Accelerator, "parallelism_config", SimpleNamespace(tp_size=2))
        return start(generation)

    monkeypatch.setattr(RolloutGeneration, "start", start_as_one_of_two)
    with pytest.raises(RolloutError, match=r"parallelism_config\.tp_size=1"):
        build()


def test_lora_that_trl_would_merge_wrongly_or_not_at_all_is_refused(build, monkeypatch):
    with pytest.raises(RolloutError, match="embed_tokens has an adapter, and the model ties"):
        build(peft_config=LoraConfig(target_modules=["embed_tokens"]))
    monkeypatch.setattr(DistributedBackend, "fsdp_version", property(lambda _: 1, lambda *_: None), False)
    with pytest.raises(RolloutError, match="fsdp_version=2 with LoRA"):
        build(peft_config=LoraConfig(target_modules="all-linear"))


def test_a_quantized_base_is_refused(build, tiny):
    model = load_reference(model_folder(tiny))
    model.config.quantization_config = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    with pytest.raises(RolloutError, match="describes a quantized model"):
        build(model=model, peft_config=LoraConfig(target_modules="all-linear"))


def test_another_trainer_does_not_turn_to_vllm(tiny, tmp_path):
    use_rollout_engine()
    config = RLOOConfig(tmp_path, use_vllm=True, use_cpu=True, bf16=False, report_to="none")
    with pytest.raises(RolloutError, match="serves only GRPOTrainer"):
        RLOOTrainer(str(model_folder(tiny)), reward, config, Dataset.from_list([{"prompt": "Hello"}]))


def launch(launcher, model, folder, runs, device="cpu"):
    """Each run's reports, by process."""
    variables = environment(CUDA_VISIBLE_DEVICES="") if device == "cpu" else environment()
    variables.pop("NCCL_GRAPH_REGISTER", None)  # this process has imported the adapter too
    run([*launcher, Path(__file__).with_name("trl_job.py"), model, folder, *runs], env=variables)
    reports = read_reports(folder)
    assert [report["NCCL_GRAPH_REGISTER"] for report in reports] == ["0", "0"]
    return {name: [report[name] for report in reports] for name in runs}


def logged(reports, key):
    return [row[key] for row in reports[0]["log"] if key in row]


def assert_trained(reports, steps, tensor_parallel, sharded=False, largest_gap=1e-4):
    assert len(logged(reports, GAP)) == steps
    assert max(logged(reports, GAP) + logged(reports, f"eval_{GAP}")) < largest_gap
    assert [norm > 0 for norm in logged(reports, "grad_norm")] == [True] * steps
    for report in reports:
        assert (report["tensor_parallel"], report["sharded"]) == (tensor_parallel, sharded)
    assert_all_distinct(reports)


def test_torchrun_with_ddp(tiny, tmp_path):
    runs = ["refusals", "data_parallel", "tensor_parallel", "tensor_parallel_again", "own_seed", "tools"]
    results = launch(torchrun(), model_folder(tiny), tmp_path, runs)
    assert_trained(results["data_parallel"], steps=3, tensor_parallel=1)
    assert_trained(results["tensor_parallel"], steps=3, tensor_parallel=2)
    assert_trained(results["own_seed"], steps=1, tensor_parallel=1)
    assert_trained(results["tools"], steps=2, tensor_parallel=2)
    assert all(logged(results["tools"], "tools/call_frequency"))
    assert [report["syncs"] for report in results["tools"]] == [2, 2]  # one for each step, not for each turn
    for first, again in zip(results["tensor_parallel"], results["tensor_parallel_again"], strict=True):
        assert first["drawn"][:3] == again["drawn"]

    for refusals in results["refusals"]:
        assert "PIL images" in refusals["image"]
        assert "A prompt of 600 tokens" in refusals["long"]
        assert "engine 1 does not hold the trainer's weights" in refusals["weights"]
        assert "vllm_tensor_parallel_size=3 does not divide" in refusals["size"]
        assert "Put NCCL_GRAPH_REGISTER=0 before the launch command" in refusals["nccl"]


def accelerate_with_fsdp2():
    options = f"""--num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {free_port()}
        --use_fsdp --fsdp_version 2 --fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP"""
    return [sys.executable, "-m", "accelerate.commands.launch", *options.split()]


def test_accelerate_launch_with_fsdp2(tiny, tmp_path):
    runs = ["tensor_parallel", "lora", "data_parallel_tools"]
    results = launch(accelerate_with_fsdp2(), model_folder(tiny), tmp_path, runs)
    assert_trained(results["tensor_parallel"], steps=3, tensor_parallel=2, sharded=True)
    assert len(logged(results["tensor_parallel"], f"eval_{GAP}")) == 1
    assert_trained(results["lora"], steps=3, tensor_parallel=2, sharded=True)
    assert [report["carried"] for report in results["lora"]] == [base_once(4)] * 2  # one to validate
    assert_trained(results["data_parallel_tools"], steps=2, tensor_parallel=1, sharded=True)
    assert all(logged(results["data_parallel_tools"], "tools/call_frequency"))


@pytest.mark.gpu
@pytest.mark.nccl
@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp2"])
def test_two_nccl_ranks(tiny, tmp_path, nccl, sharded, record_property):
    launcher, runs = (
        accelerate_with_fsdp2() if sharded else torchrun(),
        ["data_parallel", "tensor_parallel", "lora"],
    )
    results = launch(launcher, model_folder(tiny), tmp_path, runs, "cuda")
    for tensor_parallel, reports in zip((1, 2, 2), results.values(), strict=True):
        record_property("gaps", logged(reports, GAP))
        assert [report["device"] for report in reports] == ["cuda", "cuda"]
        assert_trained(reports, 3, tensor_parallel, sharded, largest_gap=0.03)


def test_the_nccl_setting_is_not_made_once_it_could_have_no_effect(monkeypatch):
    monkeypatch.delenv("NCCL_GRAPH_REGISTER")
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    importlib.reload(sys.modules["trainer_adapters.trl"])
    assert "NCCL_GRAPH_REGISTER" not in os.environ


def test_an_engine_without_the_trainers_weights_does_not_generate(build):
    rollout = build(vllm_enable_sleep_mode=False).vllm_generation.rollout
    with pytest.raises(RolloutError, match="before the trainer has sent its weights"):
        rollout.generate([[1]], [SamplingParams()])


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_a_vision_model_trains_with_its_tower(build, tmp_path, family):
    folder = save_tiny_vision_model(tmp_path / "model", family, padded=False)
    images = [picture(16 + 8 * (seed % 4), 40, seed) for seed in range(16)]
    images[1].putalpha(100)
    rows = Dataset.from_list([{"prompt": messages("Which?"), "image": image} for image in images])
    trainer = build(model=str(folder), rows=rows, processor=whole_processor(folder), learning_rate=1e-3)
    tower = {name: each.clone() for name, each in trainer.model.named_parameters() if tower_name(name)}
    assert max(gaps_of(trainer)) < 1e-4
    assert any(not each.equal(trainer.model.get_parameter(name)) for name, each in tower.items())


def test_paths_of_images_and_unknown_options_are_refused(build):
    with pytest.raises(RolloutError, match="PIL images"):
        build().vllm_generation.generate([[1]], [["an image"]], 1)
    with pytest.raises(RolloutError, match="page_sise"):
        use_rollout_engine(page_sise=16)


def test_a_release_without_a_private_name_is_refused_at_load(monkeypatch):
    monkeypatch.delattr(VLLMGeneration, "_iter_named_params")
    monkeypatch.delitem(sys.modules, "trainer_adapters.trl.internals")
    with pytest.raises(RolloutError, match=r"_iter_named_params.*supports trl>=1\.20"):
        importlib.import_module("trainer_adapters.trl.internals")


def test_an_untested_release_is_named_at_load(monkeypatch, caplog):
    monkeypatch.setattr(versions, "installed_version", lambda _: "9.0")
    importlib.reload(sys.modules["trainer_adapters.trl"])
    assert "not been tested with trl 9.0" in caplog.text


@pytest.mark.parametrize("method", ["_init_vllm", "sync_weights", "generate"])
def test_we_override_methods_as_trl_declares_them(method):
    assert parameters_of(getattr(RolloutGeneration, method)) == parameters_of(getattr(VLLMGeneration, method))
    assert parameters_of(VLLMGeneration._iter_named_params) == ["self"]


def test_the_update_benchmark_gives_both_trainers_the_same_work(tiny):
    script = Path(__file__).parents[2] / "benchmarks/update_against_trl.py"
    options = [f"--model={tiny()}", "--device=cpu", "--prompt-tokens=9", "--response-tokens=20"]
    output = subprocess.check_output([sys.executable, script, *options], text=True)
    norms = {name: each["first_grad_norm"] for name, each in json.loads(output.splitlines()[-1]).items()}
    assert [norms["rollout"], norms["rollout, recomputing"]] == pytest.approx([norms["trl"]] * 2, rel=1e-3)
