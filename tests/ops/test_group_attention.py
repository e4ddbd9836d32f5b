"""Group attention against plain attention in fp64, by the largest error."""

import math

import numpy as np
import pytest
import torch

from rollout.batches import DecodeBatch, PrefillBatch, PrefillChunk
from rollout.memory.device_memory import DeviceMemory
from rollout.ops.backend import AttentionShape, DecodeShape
from rollout.ops.decode_shapes import bundles_of
from rollout.ops.exact_attention import ExactAttention
from rollout.ops.fp8_attention import Fp8Decode
from rollout.ops.group_attention import GroupAttention
from rollout.ops.kernels import spans
from rollout.ops.page_lists import compress
from rollout.ops.reference import ReferenceAttention

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
# (samples, shared pages): past a bundle's width, long enough to be cut, short, alone, and unshared.
GROUPS = [(35, 3), (3, 70), (2, 1), (1, 5), (3, 0)]


def uneven_batch(page_size):
    rng = np.random.default_rng(0)
    free = iter(rng.permutation(400) + 1)
    rows = []
    for samples, shared in GROUPS:
        prompt = [next(free) for _ in range(shared)]
        rows += [(prompt, [next(free), next(free)]) for _ in range(samples)]
    rows = [rows[index] for index in rng.permutation(len(rows))]
    pages = np.array([(prompt + own + [0] * 70)[:72] for prompt, own in rows], np.int32)
    prompt_pages = np.array([len(prompt) for prompt, _ in rows], np.int32)
    positions = (prompt_pages * page_size + rng.integers(0, 2 * page_size, len(rows))).astype(np.int32)
    return DecodeBatch(positions, positions, positions, positions, pages, prompt_pages, positions)


def attention_inputs(shape, batch, sharpness):
    torch.manual_seed(0)
    query = torch.randn(len(batch), shape.query_heads, shape.head_dim, device=DEVICE) * sharpness
    kv = torch.randn(2, 401, shape.page_size, shape.kv_heads, shape.head_dim, device=DEVICE)
    kv[:, sorted(set(range(1, 401)) - set(batch.pages.flat))] = math.nan
    query, kv = query.to(shape.dtype), kv.to(shape.dtype)
    return query, kv, ReferenceAttention(shape, DEVICE).plan_decode(batch)[1](query.double(), kv.double())


def attend_own(query, kv, batch, skipped_pages):
    outputs, weights = [], []
    for row, skipped in enumerate(skipped_pages):
        tokens = slice(skipped * kv.shape[2], batch.positions[row] + 1)
        own = kv[:, batch.pages[row].tolist()].flatten(1, 2)[:, tokens].float()
        keys, values = own.repeat_interleave(query.shape[1] // kv.shape[3], dim=2)
        scores = torch.einsum("hd,thd->ht", query[row].float(), keys) * query.shape[2] ** -0.5
        outputs.append(torch.einsum("ht,thd->hd", scores.softmax(-1), values))
        weights.append(scores.logsumexp(-1) / math.log(2))
    return torch.stack(outputs), torch.stack(weights)


@pytest.mark.parametrize("sharpness", [1, 60])  # at 60, one part outweighs another by more than fp32 holds
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim", "page_size"), [(9, 3, 64, 16), (4, 2, 128, 32)])
@pytest.mark.thorough
def test_the_shared_part_and_the_merge(heads, kv_heads, head_dim, page_size, sharpness):
    shape, batch = (
        AttentionShape(heads, kv_heads, head_dim, page_size, torch.float16),
        uneven_batch(page_size),
    )
    query, kv, expected = attention_inputs(shape, batch, sharpness)
    groups = GroupAttention(shape, DeviceMemory(DEVICE), len(batch), 72, multiprocessors=8)
    bundles = bundles_of(batch, shape, len(batch))
    assert (bundles.seats >= 0).sum() == 40
    groups.plan(batch, bundles)
    own = attend_own(query, kv, batch, batch.prompt_pages * (bundles.seats >= 0))
    assert (groups.complete(query, kv, own) - expected).abs().max() < 1e-3


@pytest.mark.parametrize("multiprocessors", [1, 132])  # no row is cut, and the long ones are
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim", "page_size"), [(9, 3, 64, 16), (4, 2, 128, 32)])
@pytest.mark.thorough
def test_an_fp8_cache_with_and_without_groups(
    heads, kv_heads, head_dim, page_size, multiprocessors, monkeypatch
):
    monkeypatch.setattr(spans, "FEW_ROWS", multiprocessors)  # both ways to merge
    monkeypatch.setattr(spans, "SPANS_AT_ONCE", 4)
    shape = AttentionShape(heads, kv_heads, head_dim, page_size, torch.float16, in_fp8=True)
    batch = uneven_batch(page_size)
    query, kv, _ = attention_inputs(shape, batch, sharpness=3)
    if DEVICE.type == "cuda":  # the interpreter does not know FP8's NaN
        for pages, position in zip(batch.pages, batch.positions, strict=True):
            kv[:, pages[position // page_size], position % page_size + 1 :] = math.nan
    kv = kv.to(shape.kv_dtype)
    expected = ReferenceAttention(shape, DEVICE).plan_decode(batch)[1](query.double(), kv.double())
    sizing = shape, DeviceMemory(DEVICE), len(batch), 72, multiprocessors
    rows, groups = Fp8Decode(*sizing), GroupAttention(*sizing)
    bundles = bundles_of(batch, shape, len(batch))
    groups.plan(batch, bundles)
    for is_grouped in (False, bundles.seats >= 0):
        skipped = batch.prompt_pages * is_grouped
        rows.plan(compress(batch.pages, skipped, batch.positions + 1, page_size, len(batch)))
        own = rows.run(query, kv)
        found = groups.complete(query, kv, own) if skipped.any() else own[0]
        assert (found - expected).abs().max() < 2 * torch.finfo(shape.dtype).eps * expected.abs().max()


@pytest.mark.gpu
@pytest.mark.parametrize("page_size", [16, 64])
def test_the_largest_error_is_no_more_than_plain_attentions(page_size):
    from rollout.ops.flashinfer_attention import FlashInferAttention

    shape, batch = AttentionShape(16, 8, 128, page_size, torch.bfloat16), uneven_batch(page_size)
    query, kv, expected = attention_inputs(shape, batch, sharpness=3)
    attention = FlashInferAttention(shape, DeviceMemory(DEVICE), len(batch), 72, grouping=True)
    plain, grouped = (
        (attention.plan_decode(batch, DecodeShape(len(batch), grouped))[1](query, kv) - expected).abs().max()
        for grouped in (False, True)
    )
    assert plain < 0.02
    assert grouped <= 2 * plain  # a row's own part is rounded once more


@pytest.mark.thorough
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim", "page_size"), [(9, 3, 64, 16), (4, 2, 128, 32)])
def test_exact_attention_in_a_prefill_alone_and_in_bundles(heads, kv_heads, head_dim, page_size):
    dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16
    shape, batch = AttentionShape(heads, kv_heads, head_dim, page_size, dtype), uneven_batch(page_size)
    query, kv, expected = attention_inputs(shape, batch, sharpness=3)
    attention = ExactAttention(shape, DeviceMemory(DEVICE), len(batch), 72, grouping=True)
    results = [
        attention.plan_decode(batch, DecodeShape(len(batch), grouped))[1](query, kv)
        for grouped in (False, True)
    ]
    chunks = [PrefillChunk(np.zeros(1), *place) for place in zip(batch.positions, batch.pages, strict=True)]
    results.append(attention.plan_prefill(PrefillBatch(chunks, []))(query, kv))
    for found in results:
        assert (found - expected).abs().max() < 2 * torch.finfo(dtype).eps * expected.abs().max()
        assert DEVICE.type == "cpu" or torch.equal(found, results[0])  # the interpreter sums otherwise
