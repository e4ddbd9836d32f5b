"""Real `swift rlhf` runs. Use `scripts/test swift`."""

import json
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from rollout import RolloutError
from rollout.models import versions
from tests.jobs import TIMEOUT_S, run
from tests.trainers.common import (
    QUESTIONS,
    base_once,
    environment,
    messages,
    model_folder,
    parameters_of,
    syncs_by_process,
)
from tests.trainers.launches import assert_all_distinct, free_port, read_reports, torchrun
from tests.trainers.lora_checks import *  # noqa: F403
from tests.trainers.lora_checks import DORA, EXPERTS, with_adapters
from tests.vision.families import data_url, picture, save_tiny_vision_model, shun_placeholders

GAP = "rollout_correction/log_ppl_abs_diff"


@pytest.fixture
def arguments_for(tiny, tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text("\n".join(json.dumps({"messages": messages(question)}) for question in QUESTIONS))
    validation = tmp_path / "validation.jsonl"
    validation.write_text("\n".join(rows.read_text().splitlines()[:2]))
    plugins = (
        run([sys.executable, "-m", "trainer_adapters.swift"]).strip(),
        str(Path(__file__).with_name("swift_plugin.py")),
    )

    def complete(arguments, device="cpu", architecture="qwen3"):
        hardware = (
            "--use_cpu true --torch_dtype float32 --fp16 false --bf16 false"
            if device == "cpu"
            else "--torch_dtype bfloat16"
        )
        settings = f"""
            --rlhf_type grpo --use_vllm true --vllm_mode colocate --sleep_level 2 --tuner_type full
            --model {model_folder(tiny, architecture)} --model_type {architecture} --template default
            --check_model false --vllm_gpu_memory_utilization 0.1
            --use_hf true --dataset {rows} --val_dataset {validation} --reward_funcs letters
            --eval_steps 1 --max_steps 4 --per_device_train_batch_size 16
            --per_device_eval_batch_size 16 --gradient_accumulation_steps 1 --num_generations 8
            --max_completion_length 16 --temperature 0.8 --beta 0 --learning_rate 3e-3
            --lr_scheduler_type constant --rollout_importance_sampling_mode token_truncate
            --logging_steps 1 --save_strategy no --eval_strategy steps --report_to none
            --dataloader_num_workers 0 --add_version false
            --vllm_engine_kwargs {{"poison_on_wake":true}} --output_dir {tmp_path}/run {hardware}
            {arguments}"""
        return [*settings.split(), "--external_plugins", *plugins]

    return complete


def launch(command, folder, **variables):
    variables = environment(
        HF_HOME=str(folder),
        MODELSCOPE_CACHE=str(folder),
        SYNC_REPORTS=str(folder),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=free_port(),  # so that two runs can go at once
        **variables,
    )
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=TIMEOUT_S)


@pytest.fixture
def rlhf(arguments_for, tmp_path):
    def attempt(arguments, device="cpu", architecture="qwen3", **variables):
        command = [sys.executable, "-m", "swift.cli.main", "rlhf"]
        return launch([*command, *arguments_for(arguments, device, architecture)], tmp_path, **variables)

    return attempt


def logged(result, tmp_path, key):
    assert result.returncode == 0, result.stderr[-6000:]
    rows = map(json.loads, (tmp_path / "run/logging.jsonl").read_text().splitlines())
    return [row[key] for row in rows if key in row]


@pytest.mark.parametrize(
    "arguments",
    [
        "--sleep_level 2 --move_model_batches 2",
        "--sleep_level 1 --tuner_type lora --lora_alpha 64 --lora_dropout 0",
        "--sleep_level 0",
    ],
)
def test_the_mismatch_stays_level_in_training_and_validation(
    rlhf, tmp_path, device, arguments, record_property
):
    result = rlhf(arguments, device)
    gaps, validation_gaps = (logged(result, tmp_path, key) for key in (GAP, f"eval_{GAP}"))
    record_property("gaps", (gaps, validation_gaps))
    assert len(gaps) == len(validation_gaps) == 4
    assert max(gaps + validation_gaps) < (0.03 if device == "cuda" else 1e-4)
    assert logged(result, tmp_path, "rollout_correction/is_weight_mean") == pytest.approx([1] * 4, abs=0.03)
    assert all(logged(result, tmp_path, "grad_norm"))
    [syncs] = syncs_by_process(tmp_path)
    assert (syncs == base_once(len(syncs))) == ("lora" in arguments)


def test_a_vision_model(rlhf, tmp_path):
    model = shun_placeholders(save_tiny_vision_model(tmp_path / "model", "llava", padded=False))
    rows = [
        {"messages": messages("<image>Which?"), "images": [data_url(picture(32, 40, n))]} for n in range(16)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    # A higher rate could bring the placeholder back.
    settings = "--model_type llava1_5_hf --template llava1_5_hf --eval_strategy no --learning_rate 2e-4"
    result = rlhf(f"--model {model} {settings}")
    gaps = logged(result, tmp_path, GAP)
    assert len(gaps) == 4
    assert max(gaps) < 1e-4


@pytest.mark.parametrize(
    ("arguments", "largest_gap", "merges"),
    [("--move_model_batches 2 --lora_bias all", 1e-4, True), ("--torch_dtype bfloat16", 0.1, False)],
)
def test_ten_syncs_of_lora_on_fused_experts(rlhf, tmp_path, arguments, largest_gap, merges, record_property):
    lora = """--tuner_type lora --target_modules all-linear --lora_alpha 16 --lora_dropout 0
        --init_weights false --max_steps 10 --eval_strategy no"""
    harmless = """--vllm_enforce_eager true --vllm_enable_prefix_caching false --vllm_enable_lora true
        --vllm_engine_kwargs {"poison_on_wake":true,"load_format":"auto"}"""
    report = tmp_path / "moved.jsonl"
    result = rlhf(f"{lora} {harmless} {arguments}", architecture="qwen3_moe", BASE_REPORT=str(report))
    record_property("gaps", gaps := logged(result, tmp_path, GAP))
    moved_by_each_sync = [json.loads(line) for line in report.read_text().splitlines()]
    assert len(moved_by_each_sync) >= len(gaps) == 10
    assert not any(moved_by_each_sync)
    assert max(gaps) < largest_gap
    assert syncs_by_process(tmp_path) == [["weights"] * 10 if merges else base_once(10)]
    assert result.stderr.count("Each sync merges the adapter") == merges
    [warning] = [line for line in result.stderr.splitlines() if "rollout engine ignores" in line]
    assert warning.endswith(
        "--vllm_enable_prefix_caching, --vllm_enforce_eager, load_format in --vllm_engine_kwargs."
    )


def test_without_the_sync_it_does_not(rlhf, tmp_path, record_property):
    record_property("gaps", gaps := logged(rlhf("", SYNC_OFF="1"), tmp_path, GAP))
    assert gaps[0] < 1e-4
    assert min(gaps[1:]) > 0.05


# Each prompt's 8 samples span both processes.
TWO_PROCESSES = "--per_device_train_batch_size 4 --max_steps 3 --max_completion_length 12 --eval_strategy no"
TENSOR_PARALLEL = "--vllm_tensor_parallel_size 2"
REPORTING_ON_CPU = {"PROCESS_REPORTS": "1", "CUDA_VISIBLE_DEVICES": ""}
VALIDATION = "--eval_strategy steps --eval_steps 3 --per_device_eval_batch_size 4"


def assert_trained_on_two_processes(result, folder, tensor_parallel, sharded=False):
    """Returns the tokens that each process drew in each call."""
    gaps = logged(result, folder, GAP)
    assert len(gaps) == 3
    assert max(gaps + logged(result, folder, f"eval_{GAP}")) < 1e-4
    assert [norm > 0 for norm in logged(result, folder, "grad_norm")] == [True] * 3
    reports = read_reports(folder / "run")
    assert [(report["tensor_parallel"], report["sharded"]) for report in reports] == [
        (tensor_parallel, sharded)
    ] * 2
    assert_all_distinct(reports)
    return [report["drawn"] for report in reports]


def test_nproc_per_node_with_tensor_parallel_and_uneven_turns(rlhf, tmp_path):
    turns = "--multi_turn_scheduler uneven --max_turns 3"
    result = rlhf(f"{TWO_PROCESSES} {TENSOR_PARALLEL} {turns}", NPROC_PER_NODE="2", **REPORTING_ON_CPU)
    first, second = assert_trained_on_two_processes(result, tmp_path, tensor_parallel=2)
    assert any(samples and not others for others, samples in zip(first, second, strict=True))
    assert read_reports(tmp_path / "run")[0]["NCCL_GRAPH_REGISTER"] == "0"


def test_torchrun_with_ddp_and_fsdp2(arguments_for, tiny, tmp_path):
    one_prompt = tmp_path / "one.jsonl"
    one_prompt.write_text(json.dumps({"messages": messages(QUESTIONS[0])}))
    # The weights barely move, so only new seeds can make each step's samples new.
    same_prompt = f"{TENSOR_PARALLEL} --dataset {one_prompt} --learning_rate 1e-12"
    lora = "--tuner_type lora --lora_alpha 64 --lora_dropout 0"
    experts = f"--model {model_folder(tiny, 'qwen3_moe')} --model_type qwen3_moe"
    runs = {
        "data_parallel": "",
        "same_prompt": same_prompt,
        "same_prompt_again": same_prompt,
        "fsdp2": f"--fsdp fsdp2 {TENSOR_PARALLEL} {VALIDATION}",
        "fsdp2_lora": f"--fsdp fsdp2 {TENSOR_PARALLEL} {lora} {experts}",
    }
    arguments = [
        arguments_for(f"{TWO_PROCESSES} {changes} --output_dir {tmp_path / name}/run")
        for name, changes in runs.items()
    ]
    script = Path(__file__).with_name("swift_job.py")
    result = launch([*torchrun(), script, json.dumps(arguments)], tmp_path, **REPORTING_ON_CPU)
    drawn = {
        name: assert_trained_on_two_processes(
            result, tmp_path / name, 2 if TENSOR_PARALLEL in changes else 1, sharded="--fsdp" in changes
        )
        for name, changes in runs.items()
    }
    assert drawn["same_prompt"] == drawn["same_prompt_again"]
    assert len(logged(result, tmp_path / "fsdp2", f"eval_{GAP}")) == 1
    assert [syncs[-3:] for syncs in syncs_by_process(tmp_path)] == [base_once(3)] * 2


def test_a_size_that_does_not_divide_the_processes_is_refused():
    from trainer_adapters.swift.settings import check  # slow to import

    trainer = SimpleNamespace(
        args=SimpleNamespace(vllm_tensor_parallel_size=2),
        accelerator=SimpleNamespace(num_processes=3),
    )
    with pytest.raises(RolloutError, match=r"vllm_tensor_parallel_size=2 does not divide .* which is 3"):
        check(trainer)


def test_unsupported_settings_are_refused_by_name(rlhf):
    result = rlhf("--repetition_penalty 1.1 --vllm_enforce_eager true --structured_outputs_regex a+")
    assert result.returncode != 0
    assert "needs: --repetition_penalty 1.0; no --structured_outputs_regex." in result.stderr


def test_adapters_that_fsdp2_would_fail_to_merge_are_refused(tiny):
    from trainer_adapters.swift.settings import check_merging  # slow to import

    def trainer(settings):
        return SimpleNamespace(model=with_adapters(tiny("qwen3_moe"), settings), _is_fsdp2=True)

    check_merging(trainer({"target_modules": ["q_proj"], "modules_to_save": ["norm"]}))
    for settings in (DORA, EXPERTS | {"modules_to_save": ["norm"]}):
        with pytest.raises(RolloutError, match=r"under FSDP2, .* plain LoRA on linear layers only"):
            check_merging(trainer(settings))


def test_ms_swift_has_what_we_rest_on():
    from trainer_adapters.swift.internals import InferEngine, rollout_mixin  # slow to import

    mixin = rollout_mixin.RolloutTrainerMixin
    assert parameters_of(mixin._prepare_vllm) == parameters_of(mixin._prepare_vllm_engine) == ["self"]
    assert parameters_of(mixin._move_full_model_to_vllm) == ["self"]
    assert len(parameters_of(rollout_mixin.check_vllm_version_ge)) == 1
    assert parameters_of(rollout_mixin.is_vllm_available) == []
    assert parameters_of(InferEngine._get_stop_words) == ["self", "stop_words"]
    assert parameters_of(InferEngine._get_stop_token_ids) == ["self", "stop_words"]
    assert parameters_of(InferEngine._get_toolcall) == ["self", "response", "template_inputs"]
    assert parameters_of(InferEngine._get_usage_info) == ["num_prompt_tokens", "num_generated_tokens"]


def test_an_untested_release_is_named_at_load(monkeypatch, caplog):
    monkeypatch.setattr(versions, "installed_version", lambda _: "9.0")
    runpy.run_path(run([sys.executable, "-m", "trainer_adapters.swift"]).strip())
    assert "not been tested with ms-swift 9.0" in caplog.text
