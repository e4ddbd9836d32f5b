"""A GRPO step of TRL, ms-swift and veRL on our engine, each run by its own interpreter.

Like `Policy`'s, it has fp32 master weights, bf16 compute on a GPU, one update, and no KL term or recomputing.
"""

import json
import os
import shlex
import subprocess
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks.speed_map.bench import SAMPLES, Bench
from benchmarks.speed_map.commands import read_rows, run, with_output

INSIDE = Path(__file__).with_name("inside_trainers.py")
MICRO_BATCH = 16
ENGINE_MEMORY = 0.4
CONTEXT = 512


def step(bench: Bench, name: str) -> None:
    asking = [*_python(bench, name), "-m", "benchmarks.speed_map.versions"]
    bench.note(f"versions under {name}", json.loads(subprocess.check_output(asking)))
    bench.measure(name, partial(with_output, bench, {"trl": _trl, "swift": _swift, "verl": _verl}[name]))


def _python(bench: Bench, name: str) -> list[str]:
    return shlex.split(bench.interpreters[name] or "")


def _shared_by_trl_and_swift(bench: Bench, output: Path, size: str) -> dict[str, object]:
    return {
        "output_dir": str(output),
        "max_steps": bench.scale.repeats + 2,
        "num_generations": SAMPLES,
        "max_completion_length": bench.scale.turn_tokens,
        "per_device_train_batch_size": MICRO_BATCH,
        "gradient_accumulation_steps": bench.scale.prompts[size] * SAMPLES // MICRO_BATCH,
        "learning_rate": 1e-6,
        "beta": 0,
        "temperature": 1,
        "gradient_checkpointing": False,
        "bf16": not bench.is_tiny,
        "fp16": False,
        "use_cpu": bench.is_tiny,
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_gpu_memory_utilization": ENGINE_MEMORY,
        "save_strategy": "no",
        "report_to": "none",
    }


def _between_rewards(command: list[object], output: Path) -> float:
    """The reward is called once a step, and notes the time. The first step warms up."""
    run(command, os.environ | {"REWARD_TIMES": str(output / "times"), "MASTER_ADDR": "127.0.0.1"})
    return median(later - earlier for earlier, later in pairwise(read_rows(output / "times")[1:]))


def _trl(bench: Bench, output: Path, size: str) -> float:
    settings = _shared_by_trl_and_swift(bench, output, size)
    settings |= {"vllm_enable_sleep_mode": True, "vllm_max_model_length": CONTEXT}
    arguments = [bench.model("gsm8k"), bench.rows_file(size), json.dumps(settings)]
    return _between_rewards(
        [*_python(bench, "trl"), "-m", f"{__package__}.{INSIDE.stem}", *arguments], output
    )


def _swift(bench: Bench, output: Path, size: str) -> float:
    python = _python(bench, "swift")
    plugin = subprocess.check_output([*python, "-m", "trainer_adapters.swift"], text=True).strip()
    settings = _shared_by_trl_and_swift(bench, output, size) | {
        "rlhf_type": "grpo",
        "model": bench.model("gsm8k"),
        "model_type": "llama",
        "template": "chatml",
        "check_model": False,
        "use_hf": True,
        "dataset": bench.rows_file(size),
        "torch_dtype": "float32",
        "tuner_type": "full",
        "top_k": -1,
        "top_p": 1,
        "sleep_level": 2,
        "vllm_max_model_len": CONTEXT,
        "vllm_max_num_seqs": 512,
        "reward_funcs": "parity",
        "dataloader_num_workers": 0,
    }
    arguments = [word for key, value in settings.items() for word in (f"--{key}", value)]
    plugins = ["--external_plugins", plugin, INSIDE]
    return _between_rewards([*python, "-m", "swift.cli.rlhf", *arguments, *plugins], output)


def _verl(bench: Bench, output: Path, size: str) -> float:
    import pyarrow.parquet

    from rollout.workers.connection import loopback_environment

    labels = {"data_source": "parity", "reward_model": {"ground_truth": ""}, "extra_info": {"index": 0}}
    rows, log = output / "rows.parquet", output / "metrics.jsonl"
    table = pyarrow.Table.from_pylist([{"prompt": chat} | labels for chat in bench.chats(size)])
    pyarrow.parquet.write_table(table, rows)

    steps, prompts = bench.scale.repeats + 1, bench.scale.prompts[size]
    dtype = "float32" if bench.is_tiny else "bfloat16"
    groups = {
        "": f"""algorithm.adv_estimator=grpo hydra.run.dir={output}
            reward.custom_reward_function.path={INSIDE} ray_kwargs.ray_init.num_cpus=32""",
        "trainer.": f"""device={bench.scale.device} n_gpus_per_node=1 nnodes=1 total_training_steps={steps}
            total_epochs={steps} val_before_train=False logger=[file] default_local_dir={output}""",
        "data.": f"""train_files={rows} val_files={rows} train_batch_size={prompts} dataloader_num_workers=0
            max_prompt_length={CONTEXT // 2} max_response_length={bench.scale.turn_tokens}""",
        "actor_rollout_ref.model.": f"""path={bench.model("gsm8k")} use_remove_padding=False
            enable_gradient_checkpointing=False""",
        "+actor_rollout_ref.": f"""model.override_config.attn_implementation=sdpa
            actor.fsdp_config.mixed_precision.param_dtype={dtype}""",
        "actor_rollout_ref.actor.": f"""strategy=fsdp2 optim.lr=1e-6 ppo_mini_batch_size={prompts}
            ppo_micro_batch_size_per_gpu={MICRO_BATCH} use_torch_compile=False
            fsdp_config.use_torch_compile=False fsdp_config.dtype={dtype}""",
        "actor_rollout_ref.rollout.": f"""name=rollout tensor_model_parallel_size=1 n={SAMPLES} dtype={dtype}
            log_prob_micro_batch_size_per_gpu={MICRO_BATCH} gpu_memory_utilization={ENGINE_MEMORY}
            max_num_seqs=512""",
        "+ray_kwargs.ray_init.": f"""num_gpus=1 include_dashboard=False object_store_memory={2**30}
            runtime_env.env_vars.HOME={Path.home()}""",  # which has the compiled kernels
    }
    arguments = [prefix + each for prefix, text in groups.items() for each in text.split()]
    variables = loopback_environment(output) | {"VERL_FILE_LOGGER_PATH": str(log)}
    modules = "trainer_adapters.verl.plugin"  # a checkout that is not installed has no entry point
    if bench.is_tiny:
        arguments += ["reward.num_workers=1", "actor_rollout_ref.rollout.agent.num_workers=1"]
        arguments += ["transfer_queue.backend.SimpleStorage.num_data_storage_units=1"]
        variables |= {"VERL_PLATFORM": "cpu", "VERL_ENGINE_DEVICE": "cuda"}
        modules = "tests.trainers.verl_hooks"  # veRL has no platform for a CPU
    command = [*_python(bench, "verl"), "-m", "verl.trainer.main_ppo", *arguments]
    run(command, os.environ | variables | {"VERL_USE_EXTERNAL_MODULES": modules})
    times = [row["data"]["timing_s/step"] for row in read_rows(log) if "timing_s/step" in row["data"]]
    return median(times[1:])
