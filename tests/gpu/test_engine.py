"""What only a GPU can show. Most engine tests also run on one, through the `device` fixture."""

import pytest
import torch

from rollout import Engine, RolloutError, SamplingParams
from rollout.ops import decode_shapes
from rollout.ops.decode_shapes import LONG_CHUNK
from tests.models import (
    assert_as_accurate_as_transformers,
    drawn,
    leaked_pages,
    load_reference,
    logprob_errors,
    random_prompts,
)

pytestmark = pytest.mark.gpu
PARAMS = SamplingParams(n=4, max_tokens=24, ignore_eos=True, seed=0)


def free_bytes():
    return torch.cuda.mem_get_info()[0]


def record_shapes(engine, monkeypatch):
    shapes, replay = set(), engine._runner._graphs.replay
    monkeypatch.setattr(engine._runner._graphs, "replay", lambda shape: (shapes.add(shape), replay(shape)))
    return shapes


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("page_size", [16, 32, 64])
def test_graphs_are_accurate_as_uneven_groups_drain(tiny, monkeypatch, page_size, grouped):
    monkeypatch.setattr(decode_shapes, "REREAD_BYTES_PER_SECOND", 1)  # any shared page is worth grouping
    folder = tiny(head_dim=128, num_attention_heads=16, num_key_value_heads=8)
    prompts = random_prompts([400, 65, 129, 3, 200, 64, 300, 33, 450])
    sizes = [40, 17, 16, 9, 1, 30, 2, 5, 20]
    requests = [prompt for prompt, size in zip(prompts, sizes, strict=True) for _ in range(size)]
    params = [
        SamplingParams(max_tokens=1 + index * 7 % 45, ignore_eos=True, seed=0) for index in range(sum(sizes))
    ]
    with Engine(
        folder, page_size=page_size, group_attention=grouped, max_batch_size=160, poison_on_wake=True
    ) as engine:
        shapes = record_shapes(engine, monkeypatch)
        groups = engine.generate(requests, params)
        engine.sleep(1)
        engine.wake_up()
        assert drawn(engine.generate(requests, params)) == drawn(groups)
    assert len(shapes) > 6
    assert any(shape.grouped for shape in shapes) == grouped
    assert_as_accurate_as_transformers(folder, groups, torch.bfloat16, "cuda")


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_long_and_short_chunks_of_one_prompt_use_different_kernels_and_agree(tiny, kv_cache_dtype):
    folder = tiny(head_dim=128, max_position_embeddings=2048)
    options = {"prefill_chunk_tokens": LONG_CHUNK + 50, "max_batch_size": 8, "poison_on_wake": True}
    with Engine(folder, kv_cache_dtype=kv_cache_dtype, **options) as engine:
        assert "attention of a long prefill" in [each.name for each in engine.kernel_results()]
        engine.sleep(1)
        engine.wake_up()
        groups = engine.generate(random_prompts([20, LONG_CHUNK + 200]), PARAMS)
    assert_as_accurate_as_transformers(
        folder, groups, torch.bfloat16, "cuda", fp8_cache=kv_cache_dtype == "fp8"
    )


def test_preemption(tiny):
    with Engine(tiny(), kv_cache_tokens=512, max_batch_size=32) as engine:
        groups = engine.generate(random_prompts([3, 17, 60]), SamplingParams(n=6, max_tokens=100, seed=0))
        assert engine.counters.preemptions > 0
        assert leaked_pages(engine) == 0
    assert_as_accurate_as_transformers(tiny(), groups, torch.bfloat16, "cuda")


def test_sleep_gives_the_memory_back_and_a_failed_wake_can_be_retried(tiny):
    prompts = random_prompts([40])
    with Engine(tiny(), kv_cache_tokens=2**23, max_batch_size=8) as engine:  # 8 GiB
        before, awake = drawn(engine.generate(prompts, PARAMS)), free_bytes()
        assert "graph pool" in {buffer.name for buffer in engine._memory.buffers}
        engine.sleep(1)
        assert free_bytes() - awake >= sum(buffer.size for buffer in engine._memory.buffers)

        neighbour = torch.empty(free_bytes() - 2**32, dtype=torch.uint8, device="cuda")
        left = free_bytes()
        with pytest.raises(RolloutError, match=r"needs 8\.\d+ GiB.*[34]\.\d+ GiB is free"):
            engine.wake_up()
        assert free_bytes() == left
        del neighbour  # still in PyTorch's cache, which the wake must release
        engine.wake_up()
        assert drawn(engine.generate(prompts, PARAMS)) == before


def test_a_neighbours_memory_does_not_change_the_kv_size(tiny):
    sizes = []
    for taken in (0, 2**30):
        neighbour = torch.empty(taken, dtype=torch.uint8, device="cuda")
        share = 1.2 * 2**30 / torch.cuda.get_device_properties(0).total_memory
        with Engine(
            tiny(max_position_embeddings=65_536), gpu_memory_utilization=share, max_batch_size=4
        ) as engine:
            sizes.append(engine.kv_cache_tokens)
        del neighbour
    assert sizes[0] == sizes[1] < 4 * 65_536


def test_too_little_gpu_memory_is_refused_at_start(tiny):
    with pytest.raises(RolloutError, match=r"Too little KV memory.*gpu_memory_utilization"):
        Engine(tiny(), gpu_memory_utilization=0.001)


def test_the_reference_back_end_runs_only_when_asked_for(tiny):
    with pytest.raises(RolloutError, match="no float32 attention"):
        Engine(tiny(), dtype="float32")
    with pytest.raises(RolloutError, match="head sizes"):
        Engine(tiny(head_dim=16))
    with Engine(tiny(), dtype="float32", backend="reference") as engine:
        groups = engine.generate(random_prompts([5, 40]), PARAMS)
    assert logprob_errors(load_reference(tiny()), groups).max() < 1e-3


def test_smollm2_is_close_to_transformers_in_bfloat16(smollm2):
    questions = ["What is AI?", "Write a poem about rain.", "What is 12 times 13?", "How do plants grow?"]
    prompts = [[{"role": "user", "content": question}] for question in questions]
    with Engine(smollm2, max_batch_size=32) as engine:
        groups = engine.generate(prompts, SamplingParams(n=8, max_tokens=128, seed=0))
    assert_as_accurate_as_transformers(smollm2, groups, torch.bfloat16, "cuda")
