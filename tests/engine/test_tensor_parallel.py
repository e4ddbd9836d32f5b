"""Real processes over gloo, against one rank."""

import json
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
from safetensors.torch import load_file

from rollout import Engine, RolloutError, SamplingParams
from rollout.cli.bench import SHAPES
from rollout.engine import sizing
from rollout.engine.cache_layout import CacheLayout
from rollout.engine.runner import ModelRunner
from rollout.models.registry import build_model, read_config
from rollout.models.sharding import Shard, TensorRanks
from rollout.weights.files import weight_files
from rollout.weights.layout import SentChecksums
from tests.jobs import assert_close_metrics, tiny_job, train
from tests.models import assert_as_accurate_as_transformers, drawn, random_prompts

pytestmark = pytest.mark.thorough

PROMPTS = random_prompts([1, 17, 50])
PARAMS = SamplingParams(n=3, max_tokens=5, ignore_eos=True, seed=0)


def whole_life(first, second, options, prompts=PROMPTS, *, group=None):
    options = {"device": "cpu", "poison_on_wake": True, "max_batch_size": 16, **options}
    with Engine(first, tensor_parallel_group=group, **options) as engine:
        groups = engine.generate(prompts, PARAMS)
        engine.sleep(2)
        engine.wake_up()
        sent = SentChecksums(engine.layout)
        tensors = (pair for path in weight_files(second) for pair in load_file(path).items())
        engine.update_weights(sent.passing(tensors))
        engine.sleep(1)
        engine.wake_up()
        assert sent.result().items() <= engine.weight_checksums().items()
        updated = engine.generate(prompts, PARAMS)
        unseeded = engine.generate(prompts[:1], SamplingParams(max_tokens=5))
        if engine.codec.tokenizer:
            updated += engine.generate(prompts, SamplingParams(n=2, seed=0, grammar="start: /[a-z]{3,6}/"))
        assert engine.counters.accepted_tokens or "speculation" not in options
        return groups + updated, drawn(unseeded), engine._memory.buffers[0].size


def run_rank(rank, size, folder, cases):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", store=dist.FileStore(str(folder / "store"), size), rank=rank, world_size=size
    )
    torch.save([whole_life(*case, group=dist.group.WORLD) for case in cases], folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture
def on_ranks(tmp_path, monkeypatch):
    def run(size, cases):
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.multiprocessing.spawn(run_rank, (size, tmp_path, cases), size)
        return zip(
            *(torch.load(tmp_path / f"{rank}.pt", weights_only=False) for rank in range(size)), strict=True
        )

    return run


@pytest.mark.parametrize("size", [2, 4])
def test_several_ranks_equal_one(tiny, on_ranks, size):
    cases = [(tiny(each), tiny(each, seed=1), {}) for each in ("llama", "qwen3_moe", "qwen3_next", "qwen3_5")]
    cases[0] = (tiny("llama", tokenizer=True), *cases[0][1:])  # which also draws under a grammar
    wide = {"intermediate_size": 512, "num_attention_heads": 8}
    cases.append((tiny("qwen3_moe", **wide), tiny("qwen3_moe", seed=1, **wide), {"quantization": "fp8"}))
    cases.append((tiny("llama", **wide), tiny("llama", seed=1, **wide), {"quantization": "int4"}))
    uneven_heads = {
        "hidden_size": 72,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    }  # as SmolLM2-135M has
    for each in ("llama", "gpt_oss"):
        cases.append((tiny(each, **uneven_heads), tiny(each, seed=1, **uneven_heads), {}))
    few_tokens = {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 0}  # so that drafts are often right
    for each in ("llama", "qwen3_5"):
        models = tiny(each, **few_tokens), tiny(each, seed=1, **few_tokens)
        cases.append((*models, {"speculation": 3}, random_prompts([1, 17, 50], vocab=8)))
    for case, results in zip(cases, on_ranks(size, cases), strict=True):
        expected, _, whole_bytes = whole_life(*case)
        groups, _, held_bytes = results[0]
        assert all(each == results[0] for each in results)
        if read_config(case[0]).num_attention_heads % size == 0:
            assert held_bytes < 1.4 * whole_bytes / size
        for ours, exact in zip(sum(drawn(groups), []), sum(drawn(expected), []), strict=True):  # noqa: RUF017
            assert ours[0] == exact[0]
            assert ours[1] == pytest.approx(exact[1], abs=1e-4)


@pytest.mark.gpu
def test_two_ranks_on_one_gpu(tiny, on_ranks):
    options = {"device": "cuda", "kv_cache_tokens": 4096}
    # Left out is what rounding tips either way, for one rank and transformers too: the choice of experts,
    # and the sign of a delta rule's output while its state holds only a few keys.
    hybrid = tiny("qwen3_next", num_experts_per_tok=8)
    cases = [
        (tiny(), tiny(), options, random_prompts(range(1, 130, 3))),
        (hybrid, hybrid, options, random_prompts(range(16, 130, 3))),
    ]
    for case, (first, second) in zip(cases, on_ranks(2, cases), strict=True):
        assert first == second
        assert_as_accurate_as_transformers(case[0], first[0], torch.bfloat16, "cuda")


@pytest.mark.parametrize("setting", [None, "1", "0"])
def test_a_sleep_that_would_hang_nccl_is_refused(tiny, monkeypatch, setting):
    monkeypatch.delenv("NCCL_GRAPH_REGISTER", raising=False)
    if setting:
        monkeypatch.setenv("NCCL_GRAPH_REGISTER", setting)
    # The first of two NCCL ranks, with graphs.
    monkeypatch.setattr(TensorRanks, "of", lambda group: TensorRanks(2, 0, group))
    monkeypatch.setattr(TensorRanks, "exchange", lambda _, value, device: [value] * 2)
    monkeypatch.setattr(dist, "get_backend", lambda group: "nccl")
    monkeypatch.setattr(ModelRunner, "uses_graphs", True)
    engine = Engine(tiny(), device="cpu")
    with nullcontext() if setting == "0" else pytest.raises(RolloutError, match="NCCL_GRAPH_REGISTER=0"):
        engine.sleep(2)
    assert engine.is_ready == (setting != "0")


def test_the_kv_cache_leaves_room_for_nccl_and_the_gathered_logits(monkeypatch):
    monkeypatch.setattr(sizing, "_total_bytes", lambda device: 80 * 2**30)
    config = read_config(SHAPES["qwen3-1.7b"])
    layout = CacheLayout.of(build_model(config), torch.bfloat16, 16, False, 4096)
    settings = {"max_model_len": 4096, "gpu_memory_utilization": 0.8, "kv_cache_tokens": None}
    settings |= {"max_batch_size": 512, "prefill_chunk_tokens": 8192}
    alone, with_a_peer = (
        sizing.choose_limits(config, layout, torch.device("cuda"), 0, False, tensor_parallel=size, **settings)
        for size in (1, 2)
    )
    left_free = (alone.pages - with_a_peer.pages) * layout.page_bytes
    assert left_free > 2**30 + 2 * 512 * config.vocab_size * 4


@pytest.mark.parametrize(
    "shard", [Shard((6, 4), (range(1, 2), range(4, 6))), Shard((6, 4), (range(1, 3),), axis=1)]
)
@pytest.mark.parametrize("size", [1, 3, 4, 9, 24])
def test_a_shard_is_the_same_however_its_tensor_is_cut_into_pieces(shard, size):
    whole, kept = torch.arange(24), torch.full(shard.kept_shape, -1)
    for start in range(0, 24, size):
        for place, block in shard.blocks(start, whole[start : start + size]):
            shard.as_grid(kept)[place] = block
    assert kept.equal(
        whole.view(6, 4).index_select(shard.axis, torch.tensor([i for r in shard.ranges for i in r]))
    )


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "held"),
    [(32, 8, 4, (8, 2)), (32, 2, 8, (4, 1)), (9, 3, 2, (6, 2)), (28, 4, 8, (7, 1)), (40, 10, 4, (12, 3))],
)
def test_each_rank_has_the_heads_behind_its_outputs_and_as_many_as_the_others(heads, kv_heads, size, held):
    for ranks in (TensorRanks(size, rank) for rank in range(size)):
        queries, kv = ranks.heads(heads, kv_heads)
        assert (len(queries), len(kv)) == held
        assert {output // 64 for output in ranks.share("outputs", heads * 64)} <= set(queries)
        assert {query * kv_heads // heads for query in queries} == set(kv) <= set(range(kv_heads))


@pytest.mark.parametrize(
    ("size", "quantization", "message"),
    [
        (5, None, "256 attention outputs cannot be split evenly over 5"),
        (2, "fp8", "64 inputs of .* multiple of 128"),
        (4, "int4", "32 inputs of .* multiple of 64"),
    ],
)
def test_a_model_that_does_not_divide_is_refused(tiny, size, quantization, message):
    with pytest.raises(RolloutError, match=message):
        build_model(read_config(tiny()), TensorRanks(size), quantization)


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_training_steps_with_tensor_expert_and_data_parallel_equal_one_rank(tiny, tmp_path, size):
    job = [*tiny_job(tiny, tmp_path / "rows.jsonl"), f"model.path={tiny('qwen3_next', tokenizer=True)}"]
    job += [
        "device=cpu",
        "steps=2",
        "prompts_per_step=4",
        "trainer.learning_rate=1e-4",
        "sync.bucket_mib=0.1",
    ]
    expected = train(tmp_path / "one", *job)
    found = train(tmp_path / "four", *job, "workers=4", f"tensor_parallel={size}")
    assert expected[-1]["train/grad_norm"] > 0
    assert_close_metrics(found, expected)
    responses = [
        [json.loads(line)["response"] for line in (tmp_path / each / "samples/train-000002.jsonl").open()]
        for each in ("one", "four")
    ]
    assert responses[0] == responses[1]
