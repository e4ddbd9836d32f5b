"""Quantised weights on the GPU's kernels."""

import pytest
import torch

from rollout import Engine, SamplingParams
from rollout.ops.backend import Matrix
from rollout.ops.gpu import GpuOps
from rollout.ops.quantization import dequantise, quantise, widen
from tests.models import assert_as_accurate_as_transformers, load_reference, random_prompts, rounded_like

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("quantization", "inputs"), [("fp8", 576), ("int4", 576), ("int4", 9216), ("int4", 48)]
)
def test_every_kernel_computes_with_the_values_of_a_cpu(quantization, inputs, dtype):
    torch.manual_seed(0)
    weight = (torch.randn(200, inputs) * torch.logspace(-4, 1, 200)[:, None]).to(dtype)
    on_cpu, matrix = quantise(weight, quantization), quantise(weight.cuda(), quantization)
    exact = dequantise(on_cpu, dtype).cuda()
    assert widen(matrix, dtype).equal(exact)
    assert dequantise(Matrix(on_cpu.values.cuda(), on_cpu.scales.cuda()), dtype).equal(exact)
    for rows in (5, 16, 30, 64, 200):
        picked = torch.randint(inputs, (rows,), device="cuda")
        hidden = torch.nn.functional.one_hot(picked, inputs).to(dtype)
        assert GpuOps(hidden.device).linear(hidden, matrix, None, False).equal(exact.T[picked])


@pytest.mark.parametrize("quantization", ["fp8", "int4"])
@pytest.mark.parametrize(("lines", "inputs"), [(2048, 2048), (4096, 14336), (28672, 4096)])
def test_products_stay_exact_while_the_tensor_cores_are_busy(quantization, lines, inputs):
    matrix = quantise(torch.randn(lines, inputs, dtype=torch.bfloat16, device="cuda"), quantization)
    exact, ops = dequantise(matrix, torch.bfloat16), GpuOps(matrix.values.device)
    for rows in (8, 32, 64, 128, 256, 1024):
        picked = torch.randint(inputs, (rows,), device="cuda")
        hidden = torch.nn.functional.one_hot(picked, inputs).bfloat16()
        for _ in range(20):
            assert ops.linear(hidden, matrix, None, False).equal(exact.T[picked])


@pytest.mark.parametrize(
    ("architecture", "changes"), [("qwen2", {}), ("gemma3", {}), ("qwen3_moe", {"num_experts_per_tok": 8})]
)
def test_4_bit_weights_are_accurate_after_a_poisoned_sleep(tiny, tmp_path, architecture, changes):
    folder = tiny(architecture, **changes)
    options = {"max_batch_size": 32, "kv_cache_tokens": 8192, "poison_on_wake": True}
    with Engine(folder, quantization="int4", dtype="bfloat16", **options) as engine:
        engine.sleep(1)
        engine.wake_up()
        params = SamplingParams(n=8, max_tokens=12, ignore_eos=True, seed=0)
        groups = engine.generate(random_prompts([1, 17, 70]), params)
        rounded_like(engine, load_reference(folder)).save_pretrained(tmp_path)
    assert_as_accurate_as_transformers(tmp_path, groups, torch.bfloat16, "cuda")
