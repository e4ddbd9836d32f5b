"""Real `swift rlhf` runs. Use `scripts/test swift`."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.jobs import TIMEOUT_S, run
from tests.trainers.common import QUESTIONS, environment, messages, model_folder

GAP = "rollout_correction/log_ppl_abs_diff"


@pytest.fixture
def rlhf(tiny, tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text("\n".join(json.dumps({"messages": messages(question)}) for question in QUESTIONS))
    validation = tmp_path / "validation.jsonl"
    validation.write_text("\n".join(rows.read_text().splitlines()[:2]))
    plugins = (
        run([sys.executable, "-m", "trainer_adapters.swift"]).strip(),
        Path(__file__).with_name("swift_plugin.py"),
    )

    def attempt(arguments, device="cpu", **variables):
        hardware = (
            "--use_cpu true --torch_dtype float32 --fp16 false --bf16 false"
            if device == "cpu"
            else "--torch_dtype bfloat16"
        )
        settings = f"""
            --rlhf_type grpo --use_vllm true --vllm_mode colocate --sleep_level 2 --tuner_type full
            --model {model_folder(tiny)} --model_type qwen3 --template default --check_model false
            --use_hf true --dataset {rows} --val_dataset {validation} --reward_funcs letters
            --eval_steps 1 --max_steps 4 --per_device_train_batch_size 16
            --per_device_eval_batch_size 16 --gradient_accumulation_steps 1 --num_generations 8
            --max_completion_length 16 --temperature 0.8 --beta 0 --learning_rate 3e-3
            --lr_scheduler_type constant --rollout_importance_sampling_mode token_truncate
            --logging_steps 1 --save_strategy no --eval_strategy steps --report_to none
            --dataloader_num_workers 0 --add_version false
            --vllm_engine_kwargs {{"poison_on_wake":true}} --output_dir {tmp_path}/run {hardware}
            {arguments}"""
        command = [
            sys.executable,
            "-m",
            "swift.cli.main",
            "rlhf",
            *settings.split(),
            "--external_plugins",
            *plugins,
        ]
        with socket.create_server(("127.0.0.1", 0)) as listener:  # so that two runs can go at once
            variables["MASTER_PORT"] = str(listener.getsockname()[1])
        variables = environment(HF_HOME=str(tmp_path), MODELSCOPE_CACHE=str(tmp_path), **variables)
        return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=TIMEOUT_S)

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


def test_without_the_sync_it_does_not(rlhf, tmp_path, record_property):
    record_property("gaps", gaps := logged(rlhf("", SYNC_OFF="1"), tmp_path, GAP))
    assert gaps[0] < 1e-4
    assert min(gaps[1:]) > 0.05


def test_unsupported_settings_are_refused_by_name(rlhf):
    result = rlhf("--repetition_penalty 1.1 --vllm_enforce_eager true --structured_outputs_regex a+")
    assert result.returncode != 0
    assert (
        "needs: --vllm_enforce_eager False; --repetition_penalty 1.0; no --structured_outputs_regex"
        in result.stderr
    )
