"""Runs our FlashInfer code without a GPU, with every call bound to the installed release's signature."""

import ast
import inspect
import os
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import flashinfer
import numpy as np
import pytest
import torch

import rollout
from rollout.memory.audit import unowned_tensors
from rollout.memory.device_memory import DeviceMemory
from rollout.ops import flashinfer_attention, gpu
from rollout.ops.backend import AttentionShape, DecodeLimits, DecodeShape, DeltaInputs
from rollout.ops.batches import DecodeBatch, PrefillBatch, PrefillChunk
from rollout.ops.decode_shapes import LONG_CHUNK
from tests.cards import CARDS, report_card

DECODE, PREFILL = "BatchDecodeWithPagedKVCacheWrapper", "BatchPrefillWithPagedKVCacheWrapper"


def bind(function, *arguments, **keywords):
    """Stricter than Python: nothing may vanish into *args or **kwargs."""
    signature = inspect.signature(function)
    named = [
        each
        for each in signature.parameters.values()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    return signature.replace(parameters=named).bind(*arguments, **keywords).arguments


def checking_wrapper(name, calls):
    real = getattr(flashinfer, name)

    class Wrapper:
        def __init__(self, *arguments, **keywords):
            calls[name] = bind(real.__init__, self, *arguments, **keywords)

        def __getattr__(self, method):
            # The decode wrapper's plan takes any keyword, and passes them on to this.
            target = real._plan_impl if (name, method) == (DECODE, "plan") else getattr(real, method)
            return lambda *arguments, **keywords: calls.update(
                {f"{name}.{method}": bind(target, self, *arguments, **keywords)}
            )

    return Wrapper


@pytest.fixture
def pretend_gpu(monkeypatch, flashinfer_for_few_rows):
    """Enough of CUDA for FlashInfer's real wrappers to be built on the CPU."""
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *sizes, pin_memory=False, **options: empty(*sizes, **options))
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "Event", Mock())
    hopper = CARDS[90]._replace(multiprocessors=4)
    report_card(monkeypatch, hopper)
    monkeypatch.setattr(flashinfer_attention, "card_of", lambda _: hopper)


def build_attention(memory):
    shape = AttentionShape(6, 2, 128, 16, torch.bfloat16)
    return flashinfer_attention.FlashInferAttention(
        shape, memory, DecodeLimits(rows=8, pages_per_row=4, grouping=True)
    )


def test_every_call_fits(pretend_gpu, monkeypatch):
    calls = {}
    stand_in = SimpleNamespace(
        **{name: checking_wrapper(name, calls) for name in (DECODE, PREFILL)},
        utils=flashinfer.utils,
    )
    monkeypatch.setattr(flashinfer_attention, "flashinfer", stand_in)

    cpu, zero, pages = torch.device("cpu"), np.zeros(1, np.int32), np.ones((1, 1), np.int32)
    attention = build_attention(DeviceMemory(cpu))
    query, kv = torch.zeros(1, 6, 128), torch.zeros(2, 2, 16, 2, 128)
    attention.plan_prefill(PrefillBatch([PrefillChunk(zero, 0, pages[0])], []))(query, kv)
    attention.plan_decode(DecodeBatch(zero, zero, zero, zero, pages, zero, zero), DecodeShape(8))[1](
        query, kv
    )

    methods = {
        f"{name}{method}"
        for name in (DECODE, PREFILL)
        for method in ("", ".plan", ".run", ".reset_workspace_buffer")
    }
    assert set(calls) == methods
    # Passed by position, so a release that reorders them would otherwise bind without a word.
    for name, head_dim in ((DECODE, "head_dim"), (PREFILL, "head_dim_qk")):
        assert [
            calls[f"{name}.plan"][key] for key in ("num_qo_heads", "num_kv_heads", head_dim, "page_size")
        ] == [6, 2, 128, 16]

    used = {
        node.attr
        for path in Path(rollout.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "flashinfer"
    }
    assert used == set(vars(stand_in))


def test_a_long_chunk_goes_to_our_kernel(pretend_gpu):
    attention = build_attention(DeviceMemory(torch.device("cpu")))
    attention._prefill = Mock()
    for tokens, plans in ((LONG_CHUNK, 0), (LONG_CHUNK - 1, 1)):
        chunk = PrefillChunk(np.zeros(tokens, np.int32), 0, np.ones(1, np.int32))
        attention.plan_prefill(PrefillBatch([chunk], []))
        assert attention._prefill.plan.call_count == plans


def test_the_private_names_cover_every_tensor_of_the_real_wrappers(pretend_gpu):
    """A name that is gone raises, or leaves FlashInfer's own tensor without a wake policy."""
    memory = DeviceMemory(torch.device("cpu"))
    attention = build_attention(memory)
    slopes = flashinfer.utils._get_cache_alibi_slopes_buf(6, memory.device)  # as a wrapper's run does
    assert any(tensor is slopes for tensor in memory.resident_tensors())
    for wrapper in (attention._prefill, *attention._decode.values()):
        for name in [name for name in vars(wrapper) if name.startswith("_pin_memory")]:
            setattr(wrapper, name, None)  # on the host, which here is also the device
    assert unowned_tensors(memory, {"attention": attention}) == []


@pytest.mark.thorough
def test_without_a_toolkit_the_message_offers_both_ways_out(tmp_path):
    """In a process of its own, since FlashInfer reads its environment once."""
    program = """
from rollout.ops.requirements import explaining_missing_toolkit

with explaining_missing_toolkit():
    import flashinfer

    flashinfer.activation.get_act_and_mul_module("silu")
"""
    folders = {"CUDA_HOME": str(tmp_path), "FLASHINFER_WORKSPACE_BASE": str(tmp_path)}
    variables = os.environ | folders | {"FLASHINFER_CUDA_ARCH_LIST": "9.0a"}
    result = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True, text=True)
    assert re.search(r"RolloutError: .* no nvcc .*backend='triton'.*CUDA_HOME", result.stderr), result.stderr


def test_only_one_module_uses_private_names_of_the_wrappers():
    for module in (flashinfer_attention, gpu):
        private = [
            ast.unparse(node)
            for node in ast.walk(ast.parse(inspect.getsource(module)))
            if isinstance(node, ast.Attribute)
            and node.attr.startswith("_")
            and ast.unparse(node.value) not in ("self", "super()")
        ]
        assert private == []


def test_the_call_of_fla_fits(monkeypatch):
    import fla.ops.gated_delta_rule as library

    real, given = library.chunk_gated_delta_rule, {}

    def stand_in(*arguments, **keywords):
        given.update(bind(real, *arguments, **keywords))
        return given["v"], given["initial_state"]

    monkeypatch.setattr(library, "chunk_gated_delta_rule", stand_in)
    inputs = DeltaInputs(torch.zeros(5, 2 * 2 * 16 + 4 * 32), torch.zeros(5, 4), torch.zeros(5, 4))
    gpu.GpuOps.delta_chunks(None, inputs, torch.zeros(2, 4, 16, 32), np.array([0, 2, 5]))
    shapes = [list(given[name].shape) for name in ("q", "k", "v", "g", "beta")]
    assert shapes == [[1, 5, 2, 16], [1, 5, 2, 16], [1, 5, 4, 32], [1, 5, 4], [1, 5, 4]]
