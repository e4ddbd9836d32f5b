"""The engine and the trainer in two processes over NCCL, against one process and transformers."""

import random

import pytest
import torch
import torch.distributed as dist

from rollout import Engine, SamplingParams
from tests.engine.test_tensor_parallel import whole_life
from tests.models import assert_as_accurate_as_transformers, random_prompts
from tests.training.conftest import ScoredGroup, SpreadPolicy

pytestmark = [pytest.mark.gpu, pytest.mark.nccl, pytest.mark.usefixtures("nccl")]


def run_rank(rank, size, folder, function, arguments):
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    store = dist.FileStore(str(folder / f"store-{size}"), size)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=size, device_id=device)
    torch.save(function(device, *arguments), folder / f"{rank}-of-{size}.pt")
    dist.destroy_process_group()


def on_ranks(size, folder, function, *arguments):
    torch.multiprocessing.spawn(run_rank, (size, folder, function, arguments), size)
    return [torch.load(folder / f"{rank}-of-{size}.pt", weights_only=False) for rank in range(size)]


def live_with_graphs(device, folders):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    torch.cuda.CUDAGraph.replay = lambda graph: replays.append(replay(graph))
    options, prompts = {"device": device, "kv_cache_tokens": 4096}, random_prompts(range(1, 130, 9))
    lives = [whole_life(folder, folder, options, prompts, group=dist.group.WORLD) for folder in folders]
    assert replays
    return lives


def test_a_split_engine_is_accurate_through_both_sleeps_and_an_update(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_GRAPH_REGISTER", "0")
    uneven_heads = tiny(num_attention_heads=9, num_key_value_heads=3)
    folders = [uneven_heads, tiny("qwen3_moe", num_experts_per_tok=8)]
    first, second = on_ranks(2, tmp_path, live_with_graphs, folders)
    assert first == second
    for folder, (groups, _, _) in zip(folders, first, strict=True):
        assert_as_accurate_as_transformers(folder, groups, torch.bfloat16, "cuda")


def gradient_norms(device, model, groups):
    norms = {}
    for setting in ("algorithm=grpo", "algorithm=ppo", "lora.rank=8"):
        settings = [f"model.path={model}", "sampling.max_tokens=32", "algorithm.updates_per_step=1", setting]
        norms[setting] = SpreadPolicy(settings, device).train(groups)["train/grad_norm"]
    return norms


def test_the_first_gradient_norm_is_one_workers(smollm2, tmp_path, record_property):
    questions, rng = [f"What is {number} + {3 * number}?" for number in range(10, 17)], random.Random(0)
    with Engine(smollm2, max_batch_size=64, max_model_len=256) as engine:
        prompts = [[{"role": "user", "content": question}] for question in questions]
        drawn = engine.generate(prompts, SamplingParams(n=8, max_tokens=32, seed=0))
    groups = [ScoredGroup(each.prompt_ids, each.samples, [rng.random() for _ in range(8)]) for each in drawn]
    [alone], [first, second] = (on_ranks(size, tmp_path, gradient_norms, smollm2, groups) for size in (1, 2))
    record_property("on one rank and on two", (alone, first))
    assert min(alone.values()) > 0
    assert first == second == pytest.approx(alone, rel=torch.finfo(torch.bfloat16).eps)
