"""Runs our FlashInfer code without a GPU, with every call bound to the installed release's signature."""

import ast
import inspect
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import flashinfer
import numpy as np
import torch

import rollout
from rollout.batches import DecodeBatch, PrefillBatch, PrefillChunk
from rollout.memory.device_memory import DeviceMemory
from rollout.ops import flashinfer_attention, gpu
from rollout.ops.backend import AttentionShape, DecodeShape, DeltaInputs, Matrix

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

        def __setattr__(self, attribute, _):
            assert f"self.{attribute} =" in inspect.getsource(real.__init__)

    return Wrapper


def test_every_call_fits(monkeypatch):
    calls = {}
    stand_in = SimpleNamespace(
        **{name: checking_wrapper(name, calls) for name in (DECODE, PREFILL)},
        silu_and_mul=lambda *arguments, **keywords: calls.update(
            silu_and_mul=bind(flashinfer.silu_and_mul, *arguments, **keywords)
        ),
        utils=flashinfer.utils,
    )
    for module in (flashinfer_attention, gpu):
        monkeypatch.setattr(module, "flashinfer", stand_in)
    monkeypatch.setattr(flashinfer_attention.GroupAttention, "complete", Mock())
    monkeypatch.setattr(torch.cuda, "Event", Mock())
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=4)
    )
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))

    cpu, zero, pages = torch.device("cpu"), np.zeros(1, np.int32), np.ones((1, 1), np.int32)
    attention = flashinfer_attention.FlashInferAttention(
        AttentionShape(6, 2, 64, 16, torch.bfloat16), DeviceMemory(cpu), 8, 4, True
    )
    query, kv = torch.zeros(1, 6, 64), torch.zeros(2, 2, 16, 2, 64)
    attention.plan_prefill(PrefillBatch([PrefillChunk(zero, 0, pages[0])], []))(query, kv)
    for grouped in (False, True):
        attention.plan_decode(
            DecodeBatch(zero, zero, zero, zero, pages, zero, zero), DecodeShape(8, grouped)
        )[1](query, kv)
    gpu.GpuOps(cpu).linear(torch.zeros(40, 8), Matrix(torch.zeros(8, 8)), None, gated=True)

    methods = {
        f"{name}{method}"
        for name in (DECODE, PREFILL)
        for method in ("", ".plan", ".run", ".reset_workspace_buffer")
    }
    assert set(calls) == {*methods, "silu_and_mul"}
    # Passed by position, so a release that reorders them would otherwise bind without a word.
    for name, head_dim in ((DECODE, "head_dim"), (PREFILL, "head_dim_qk")):
        assert [
            calls[f"{name}.plan"][key] for key in ("num_qo_heads", "num_kv_heads", head_dim, "page_size")
        ] == [6, 2, 64, 16]

    used = {
        node.attr
        for path in Path(rollout.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "flashinfer"
    }
    assert used == set(vars(stand_in))


def test_the_attributes_declared_resident_exist():
    for name, attributes in (
        (DECODE, flashinfer_attention.RESIDENT),
        (PREFILL, flashinfer_attention.RESIDENT_IN_PREFILL),
    ):
        source = inspect.getsource(getattr(flashinfer, name))
        assert all(f"self.{attribute} =" in source for attribute in attributes)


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
