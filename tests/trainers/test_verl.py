"""Real `verl.trainer.main_ppo` runs on real Ray. Use `scripts/test verl`."""

import asyncio
import importlib
import inspect
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pandas
import pytest
from verl.utils.profiler import ProfilerConfig
from verl.workers.config import HFModelConfig, RolloutConfig
from verl.workers.rollout.base import get_rollout_class
from verl.workers.rollout.replica import get_rollout_replica_class
from verl.workers.rollout.router import GlobalRequestLoadBalancer

from rollout import RolloutError
from rollout.models import versions
from rollout.workers.connection import loopback_environment, ray_connection
from tests.jobs import TIMEOUT_S
from tests.models import load_reference
from tests.trainers import common
from tests.trainers.lora_checks import DORA, with_adapters
from tests.trainers.verl_formulas import *  # noqa: F403
from tests.vision.families import file_of, picture, save_tiny_vision_model
from trainer_adapters.verl import settings
from trainer_adapters.verl.internals import set_server
from trainer_adapters.verl.placement import locate
from trainer_adapters.verl.replica import Replica
from trainer_adapters.verl.router import GroupRouter
from trainer_adapters.verl.server import Server
from trainer_adapters.verl.weight_sync import WeightSync, prepare_lora

GAP = "training/rollout_probs_diff_mean"
LORA = "actor_rollout_ref.model.lora_rank=8 actor_rollout_ref.model.lora_alpha=64"
TENSOR_PARALLEL = "actor_rollout_ref.rollout.tensor_model_parallel_size=2"
ON_THE_CPU = {"VERL_PLATFORM": "cpu", "VERL_ENGINE_DEVICE": "cuda"}


@pytest.fixture
def main_ppo(tiny, tmp_path):
    rows = [
        {
            "prompt": common.messages(each),
            "data_source": "letters",
            "reward_model": {"ground_truth": ""},
            "extra_info": {"index": 0},
        }
        for each in common.QUESTIONS
    ]
    pandas.DataFrame(rows).to_parquet(tmp_path / "rows.parquet")

    model = common.model_folder(tiny, "llama3")  # for Qwen, veRL wants its special tokens

    def train(overrides, device="cpu", workers=1, strategy="fsdp2", **variables):
        dtype = "bfloat16" if device == "cuda" else "float32"
        grouped = {
            "": f"""
                algorithm.adv_estimator=grpo trainer.device={device} trainer.n_gpus_per_node={workers}
                trainer.nnodes=1 trainer.total_training_steps=4 trainer.total_epochs=4
                trainer.test_freq=2 trainer.logger=[file] trainer.default_local_dir={tmp_path}
                hydra.run.dir={tmp_path} data.train_batch_size=4 data.train_files={tmp_path}/rows.parquet
                data.val_files={tmp_path}/rows.parquet data.max_prompt_length=128
                data.max_response_length=16 data.dataloader_num_workers=0
                reward.custom_reward_function.path={common.__file__} reward.num_workers=1
                transfer_queue.backend.SimpleStorage.num_data_storage_units=1""",
            "actor_rollout_ref.model.": f"path={model} use_remove_padding=False",
            "+actor_rollout_ref.model.": "override_config.attn_implementation=sdpa",
            "actor_rollout_ref.actor.": f"""
                strategy={strategy} optim.lr=3e-3 ppo_mini_batch_size=4 ppo_micro_batch_size_per_gpu=8
                use_torch_compile=False fsdp_config.use_torch_compile=False fsdp_config.dtype={dtype}""",
            "+actor_rollout_ref.actor.": f"fsdp_config.mixed_precision.param_dtype={dtype}",
            "actor_rollout_ref.rollout.": f"""
                name=rollout tensor_model_parallel_size=1 n=8 dtype={dtype} temperature=0.8
                calculate_log_probs=True log_prob_micro_batch_size_per_gpu=16 agent.num_workers=1
                max_num_seqs=32 gpu_memory_utilization=0.1""",
            "+actor_rollout_ref.rollout.engine_kwargs.rollout.": "poison_on_wake=True bucket_mib=0.1",
        }
        log = tmp_path / "metrics.jsonl"
        if "RAY_ADDRESS" in os.environ:  # that Ray's actors do not inherit the job's variables
            grouped["+ray_kwargs.ray_init."] = f"runtime_env.env_vars.VERL_FILE_LOGGER_PATH={log}"
        else:
            grouped["ray_kwargs.ray_init."] = "num_cpus=12"
            grouped["+ray_kwargs.ray_init."] = f"""
                num_gpus={workers} include_dashboard=False object_store_memory={2**29}"""
        arguments = [prefix + each for prefix, text in grouped.items() for each in text.split()]
        variables |= loopback_environment(tmp_path) | (ON_THE_CPU if device == "cpu" else {})
        variables |= {
            "VERL_FILE_LOGGER_PATH": str(log),
            "VERL_USE_EXTERNAL_MODULES": "tests.trainers.verl_hooks",
        }
        command = [sys.executable, "-m", "verl.trainer.main_ppo", *arguments, *overrides.split()]
        with (tmp_path / "output.txt").open("w") as output:
            result = subprocess.run(
                command,
                cwd=Path(__file__).parents[2],
                env=common.environment(**variables),
                stdout=output,
                stderr=output,
                timeout=TIMEOUT_S,
            )
        assert result.returncode == 0, (tmp_path / "output.txt").read_text()[-6000:]
        return [json.loads(line)["data"] for line in log.read_text().splitlines()]

    return train


def gaps_of(rows):
    return [row[GAP] for row in rows if GAP in row]


@pytest.mark.parametrize(
    ("device", "strategy"),
    [
        ("cpu", "fsdp"),  # veRL's default. The other runs on the CPU use FSDP2.
        pytest.param("cuda", "fsdp", marks=pytest.mark.gpu),
        pytest.param("cuda", "fsdp2", marks=pytest.mark.gpu),
    ],
)
def test_the_mismatch_stays_at_its_first_level(main_ppo, device, strategy, tmp_path, record_property):
    # As in veRL's own scripts for Qwen.
    stock = ["enforce_eager=True", "enable_chunked_prefill=False", "enable_prefix_caching=False"]
    overrides = " ".join(f"actor_rollout_ref.rollout.{setting}" for setting in stock)
    workers = 2 if device == "cpu" else 1
    rows = main_ppo(overrides, device, workers, strategy, VERL_LOGGING_LEVEL="INFO")
    output = (tmp_path / "output.txt").read_text()
    assert "class=trainer_adapters.verl.router.GroupRouter" in output
    [warning] = [line for line in output.splitlines() if "rollout engine ignores" in line]
    assert "rollout.enforce_eager, rollout.enable_chunked_prefill, rollout.enable_prefix_caching." in warning
    record_property("gaps", gaps := gaps_of(rows))
    assert len(gaps) == 4
    assert gaps[0] < (0.005 if device == "cuda" else 1e-6)
    assert max(gaps) < 10 * gaps[0]  # it is a difference of probabilities, and so grows as they sharpen
    assert all(row["actor/grad_norm"] > 0 for row in rows if GAP in row)


def test_a_vision_model(main_ppo, tmp_path, record_property):
    model = save_tiny_vision_model(tmp_path / "model", "qwen3_vl", padded=False)
    rows = pandas.read_parquet(tmp_path / "rows.parquet")
    rows["prompt"] = [common.messages("<image>Which?")] * len(rows)
    rows["images"] = [
        [{"bytes": file_of(picture(16 + 8 * (seed % 4), 16 + 8 * (seed // 4), seed))}]
        for seed in range(len(rows))
    ]
    rows.to_parquet(tmp_path / "rows.parquet")
    # Processed log-probs leave out the placeholders, to which a random model gives some of its mass.
    raw = "actor_rollout_ref.rollout.logprobs_mode=raw_logprobs actor_rollout_ref.rollout.temperature=1"
    rows = main_ppo(f"actor_rollout_ref.model.path={model} {raw} data.seed=0", WITHOUT_TORCHVISION="1")
    record_property("gaps", gaps := gaps_of(rows))
    assert len(gaps) == 4
    assert max(gaps) < 1e-6


def test_tensor_parallel_with_merged_lora(main_ppo, record_property):
    # veRL rounds the merged weights to bfloat16, which alone makes a gap of about 1e-3 and would hide ours.
    rows = main_ppo(
        f"{TENSOR_PARALLEL} {LORA} actor_rollout_ref.model.lora.merge=True", workers=2, ROUNDING_OFF="1"
    )
    record_property("gaps", gaps := gaps_of(rows))
    assert len(gaps) == 4
    assert max(gaps) < 1e-6
    assert all(row["actor/grad_norm"] > 0 for row in rows if GAP in row)


@pytest.mark.gpu
@pytest.mark.nccl
@pytest.mark.parametrize(("strategy", "tensor_parallel"), [("fsdp", 1), ("fsdp2", 2)])
def test_two_nccl_ranks(main_ppo, two_ray_gpus, strategy, tensor_parallel, record_property):
    setting = f"actor_rollout_ref.rollout.tensor_model_parallel_size={tensor_parallel}"
    rows = main_ppo(setting, "cuda", workers=2, strategy=strategy)
    record_property("gaps", gaps := gaps_of(rows))
    assert len(gaps) == 4
    assert gaps[0] < 0.005
    assert max(gaps) < 10 * gaps[0]
    assert all(row["actor/grad_norm"] > 0 for row in rows if GAP in row)


def test_without_the_sync_it_does_not(main_ppo, record_property):
    record_property("gaps", gaps := gaps_of(main_ppo("", SYNC_OFF="1")))
    assert gaps[0] < 1e-6
    assert min(gaps[1:]) > 1e-3


def test_lora_is_sent_unmerged(main_ppo, device, tmp_path, record_property):
    # As in veRL's own scripts for LoRA. With this, veRL itself would never send the base.
    stock = "actor_rollout_ref.rollout.load_format=safetensors"
    workers = 2 if device == "cpu" else 1
    split = f"actor_rollout_ref.rollout.tensor_model_parallel_size={workers}"
    rows = main_ppo(f"{LORA} {stock} {split}", device, workers, "fsdp", SYNC_REPORTS=str(tmp_path))
    record_property("gaps", gaps := gaps_of(rows))
    assert len(gaps) == 4
    assert max(gaps) < (0.01 if device == "cuda" else 1e-6)
    assert all(row["actor/grad_norm"] > 0 for row in rows if GAP in row)
    assert common.syncs_by_process(tmp_path) == [common.base_once(5)] * workers


def test_an_adapter_that_cannot_run_unmerged_is_refused(tiny):
    def prepare(module, **lora):
        model = SimpleNamespace(**{"lora_rank": 0, "lora": {}, "lora_adapter_path": None} | lora)
        return prepare_lora(
            SimpleNamespace(
                rollout=SimpleNamespace(config=CONFIG, model_config=model),
                actor=SimpleNamespace(engine=SimpleNamespace(module=module)),
            )
        )

    dora = with_adapters(tiny("llama"), DORA)
    with pytest.raises(RolloutError, match=r"use_dora.* Set model\.lora\.merge=True"):
        prepare(dora, lora_adapter_path="dora")
    assert prepare(dora, lora_adapter_path="dora", lora={"merge": True}) is None
    with pytest.raises(RolloutError, match=r"model\.lora\.merge=True, or FSDP"):
        prepare(["Megatron's chunks"], lora={"rank": 8})


def test_the_async_trainer_gets_whole_responses(main_ppo):
    rows = main_ppo(
        """trainer.v1.trainer_mode=colocate_async trainer.test_freq=-1 data.max_response_length=200
        actor_rollout_ref.rollout.ignore_eos=True actor_rollout_ref.rollout.max_num_seqs=24"""
    )
    rows = [row for row in rows if "response_length/min" in row]
    assert [(row["response_length/min"], row["response_length/max"]) for row in rows] == [(200, 200)] * 4


def test_abort_returns_what_was_drawn_and_holds_new_requests_until_resume(tiny):
    folder = common.model_folder(tiny, "llama3")
    weights = load_reference(folder).state_dict()
    config = replace(
        CONFIG,
        dtype="float32",
        response_length=500,
        ignore_eos=True,
        engine_kwargs={"rollout": {"device": "cpu"}},
    )

    async def scenario():
        server = Server()
        await server.start(config, HFModelConfig(path=str(folder)), 0, [locate(None)])
        server.engine.update_weights(weights)

        def request(**params):
            return asyncio.ensure_future(server.generate("id", [1, 2, 3], {"logprobs": True, **params}))

        running = [request() for _ in range(4)]
        while server.engine.counters.decode_steps < 5:
            await asyncio.sleep(0)
        assert await server.abort_all_requests() == {"aborted_count": 4}
        outputs = await asyncio.gather(*running)
        assert all(
            each.stop_reason == "aborted" and len(each.log_probs) == len(each.token_ids) for each in outputs
        )
        assert len({tuple(each.token_ids) for each in outputs}) == 4

        held = request(max_tokens=3, logprobs=False)
        await server.sleep()
        await server.wake_up()
        assert not held.done()
        server.engine.update_weights(weights)
        await server.resume_generation()
        output = await held
        assert (len(output.token_ids), output.log_probs, output.extra_fields["global_steps"]) == (3, None, 2)

        await server.abort_all_requests(reject_request=True)
        assert (await request()).stop_reason == "aborted"
        with pytest.raises(RolloutError, match="without video_data"):
            await server.generate("id", [1], {}, video_data=["a video"])

    with ray_connection(None, workers=1):
        asyncio.run(scenario())


def test_a_group_stays_on_one_replica_and_groups_spread_out():
    router = GroupRouter({"a": None, "b": None})
    places = {
        prompt: {router.acquire_server(f"{prompt} {each}", [prompt])[0] for each in range(8)}
        for prompt in range(4)
    }
    assert sorted(place for [place] in places.values()) == ["a", "a", "b", "b"]
    assert {router.acquire_server("0 0", [0, 5, 6])[0]} == places[0]  # a later turn


CONFIG = RolloutConfig(name="rollout", tensor_model_parallel_size=1, prompt_length=10, response_length=20)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data_parallel_size": 2}, "data_parallel_size=1"),
        ({"full_determinism": True}, "full_determinism=False"),
        ({"quantization": "torchao"}, "quantization=None"),
        ({"logprobs_mode": "raw_logprobs", "temperature": 0.7}, "logprobs_mode"),
        ({"engine_kwargs": {"rollout": {"page_sise": 16}}}, "page_sise"),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(changes, message):
    settings.check(CONFIG)
    with pytest.raises(RolloutError, match=message):
        settings.check(replace(CONFIG, **changes))


@pytest.mark.parametrize(
    "changes",
    [
        {"enforce_eager": True},
        {"cudagraph_capture_sizes": [1, 2]},
        {"enable_chunked_prefill": False},
        {"enable_prefix_caching": False},
        {"scheduling_policy": "priority"},
        {"disable_log_stats": False},
        {"limit_images": 1},
        {"profiler": ProfilerConfig(enable=True)},
    ],
)
def test_a_setting_that_changes_no_result_is_only_named(changes):
    config = replace(CONFIG, **changes)
    settings.check(config)
    assert settings.ignored(CONFIG) == []
    assert [name.split(".")[1] for name in settings.ignored(config)] == list(changes)


def test_verl_has_what_we_rest_on():
    assert get_rollout_class("rollout", "async") is WeightSync
    assert get_rollout_replica_class("rollout") is Replica
    assert not inspect.isabstract(WeightSync)
    replica = Replica(0, replace(CONFIG, router_config_path="router.yaml"), None)
    set_server(replica, "server", "address")
    assert (replica.server_handle, replica.server_address) == ("server", "address")
    assert common.parameters_of(GlobalRequestLoadBalancer.acquire_server)[:2] == ["self", "request_id"]
    assert common.parameters_of(GlobalRequestLoadBalancer.get_total_inflight) == ["self"]


def test_an_untested_release_is_named_at_load(monkeypatch, caplog):
    monkeypatch.setattr(versions, "installed_version", lambda _: "9.0")
    importlib.reload(sys.modules["trainer_adapters.verl"])
    assert "not been tested with verl 9.0" in caplog.text


def test_requests_follow_the_log_prob_mode_and_the_token_budget():
    request = {"temperature": 1.0, "top_k": 5, "repetition_penalty": 1.0, "logprobs": True}
    first, later = (settings.request_params(CONFIG, request, length, seed=0) for length in (8, 25))
    assert (first.max_tokens, later.max_tokens, first.top_k, first.filtered_logprobs) == (20, 5, 5, True)
    assert not settings.request_params(
        replace(CONFIG, logprobs_mode="raw_logprobs"), request, 8, 0
    ).filtered_logprobs
    with pytest.raises(RolloutError, match="presence_penalty"):
        settings.request_params(CONFIG, {"presence_penalty": 1}, 8, 0)
