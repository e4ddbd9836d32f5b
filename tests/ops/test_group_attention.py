"""Group attention against plain attention in fp64, by the largest error."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from rollout.memory.device_memory import DeviceMemory
from rollout.ops import exact_attention, triton_attention
from rollout.ops.backend import AttentionScoring, AttentionShape, DecodeLimits, DecodeShape, Runs
from rollout.ops.batches import DecodeBatch, Drafting, PrefillBatch, PrefillChunk
from rollout.ops.card import card_of
from rollout.ops.decode_shapes import prefix_groups_of
from rollout.ops.kernels import causal, decode
from rollout.ops.reference import ReferenceAttention
from rollout.ops.triton_attention import TritonAttention
from tests.cards import CARDS

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
CARD = card_of(DEVICE)
# (samples, shared pages): past a group's width, long enough to be cut, short, alone, and unshared.
GROUPS = [(35, 3), (3, 70), (2, 1), (1, 5), (3, 0)]

ODD_HEADS, WIDE_HEADS = (9, 3, 64, 16), (4, 2, 128, 32)


def shapes(on_a_cpu):
    """The interpreter is slow, so it takes one of the two."""
    cases = [
        pytest.param(*shape, marks=() if shape == on_a_cpu else pytest.mark.gpu)
        for shape in (ODD_HEADS, WIDE_HEADS)
    ]
    return pytest.mark.parametrize(("heads", "kv_heads", "head_dim", "page_size"), cases)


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


def limits_of(batch, draft_tokens=0):
    return DecodeLimits(len(batch), 72, True, draft_tokens, len(batch) * (1 + draft_tokens))


def exact_attention_of(shape, limits, monkeypatch):
    monkeypatch.setattr(exact_attention, "card_of", lambda _: CARD._replace(multiprocessors=8))
    return exact_attention.ExactAttention(shape, DeviceMemory(DEVICE), limits)


def own_attention(shape, limits, monkeypatch, multiprocessors):
    monkeypatch.setattr(triton_attention, "card_of", lambda _: CARD._replace(multiprocessors=multiprocessors))
    return TritonAttention(shape, DeviceMemory(DEVICE), limits)


@pytest.mark.parametrize("sharpness", [1, 60])  # at 60, one part outweighs another by more than fp32 holds
@shapes(on_a_cpu=ODD_HEADS)
@pytest.mark.thorough
def test_the_shared_part_and_the_merge(heads, kv_heads, head_dim, page_size, sharpness, monkeypatch):
    shape, batch = (
        AttentionShape(heads, kv_heads, head_dim, page_size, torch.float16),
        uneven_batch(page_size),
    )
    query, kv, expected = attention_inputs(shape, batch, sharpness)
    assert (prefix_groups_of(batch, shape, len(batch)).places >= 0).sum() == 40
    attention = own_attention(shape, limits_of(batch), monkeypatch, multiprocessors=8)
    found = attention.plan_decode(batch, DecodeShape(len(batch), grouped=True))[1](query, kv)
    # The output is in fp16, whose own rounding is left out.
    assert ((found - expected).abs() - (expected.half() - expected).abs()).max() < 1e-3


@pytest.mark.parametrize("multiprocessors", [1, 132])  # no row is cut, and the long ones are
@shapes(on_a_cpu=ODD_HEADS)
@pytest.mark.thorough
def test_an_fp8_cache_with_and_without_groups(
    heads, kv_heads, head_dim, page_size, multiprocessors, monkeypatch
):
    monkeypatch.setattr(decode, "FEW_TOKENS", multiprocessors)  # two of the ways to merge
    monkeypatch.setattr(decode, "PARTS_AT_ONCE", 4)
    shape = AttentionShape(heads, kv_heads, head_dim, page_size, torch.float16, in_fp8=True)
    batch = uneven_batch(page_size)
    query, kv, _ = attention_inputs(shape, batch, sharpness=3)
    if DEVICE.type == "cuda":  # the interpreter does not know FP8's NaN
        for pages, position in zip(batch.pages, batch.positions, strict=True):
            kv[:, pages[position // page_size], position % page_size + 1 :] = math.nan
    kv = kv.to(shape.kv_dtype)
    expected = ReferenceAttention(shape, DEVICE).plan_decode(batch)[1](query.double(), kv.double())
    attention = own_attention(shape, limits_of(batch), monkeypatch, multiprocessors)
    chunks = [PrefillChunk(np.zeros(1), *place) for place in zip(batch.positions, batch.pages, strict=True)]
    results = [
        attention.plan_decode(batch, DecodeShape(len(batch), grouped))[1](query, kv)
        for grouped in (False, True)
    ]
    if multiprocessors == 1:
        results.append(attention.plan_prefill(PrefillBatch(chunks, []))(query, kv))
    for found in results:
        assert (found - expected).abs().max() < 2 * torch.finfo(shape.dtype).eps * expected.abs().max()


@pytest.mark.gpu
@pytest.mark.parametrize("page_size", [16, 64])
def test_the_largest_error_is_no_more_than_plain_attentions(page_size, flashinfer_for_few_rows):
    from rollout.ops.flashinfer_attention import FlashInferAttention

    shape, batch = AttentionShape(16, 8, 128, page_size, torch.bfloat16), uneven_batch(page_size)
    query, kv, expected = attention_inputs(shape, batch, sharpness=3)
    attention = FlashInferAttention(shape, DeviceMemory(DEVICE), limits_of(batch))
    plain, grouped = (
        (attention.plan_decode(batch, DecodeShape(len(batch), grouped))[1](query, kv) - expected).abs().max()
        for grouped in (False, True)
    )
    assert plain < 0.02
    assert grouped <= 2 * plain


@pytest.mark.thorough
@shapes(on_a_cpu=WIDE_HEADS)
def test_exact_attention_in_a_prefill_alone_and_in_groups(heads, kv_heads, head_dim, page_size, monkeypatch):
    dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16
    shape, batch = AttentionShape(heads, kv_heads, head_dim, page_size, dtype), uneven_batch(page_size)
    query, kv, expected = attention_inputs(shape, batch, sharpness=3)
    attention = exact_attention_of(shape, limits_of(batch), monkeypatch)
    results = [
        attention.plan_decode(batch, DecodeShape(len(batch), grouped))[1](query, kv)
        for grouped in (False, True)
    ]
    chunks = [PrefillChunk(np.zeros(1), *place) for place in zip(batch.positions, batch.pages, strict=True)]
    results.append(attention.plan_prefill(PrefillBatch(chunks, []))(query, kv))
    monkeypatch.setattr(exact_attention, "FEW_TOKENS", 0)  # one program takes all of a row's splits
    results.append(attention.plan_decode(batch, DecodeShape(len(batch)))[1](query, kv))
    for found in results:
        assert (found - expected).abs().max() < 2 * torch.finfo(dtype).eps * expected.abs().max()
        assert DEVICE.type == "cpu" or torch.equal(found, results[0])  # the interpreter sums otherwise


@pytest.mark.thorough
@pytest.mark.parametrize("exact", [False, True])
@shapes(on_a_cpu=ODD_HEADS)
@pytest.mark.parametrize(
    "draft_tokens", [3, pytest.param(7, marks=pytest.mark.gpu), pytest.param(15, marks=pytest.mark.gpu)]
)
def test_rows_of_several_tokens_at_positions_that_only_the_device_knows(
    heads, kv_heads, head_dim, page_size, exact, draft_tokens, monkeypatch
):
    dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16
    shape, batch = AttentionShape(heads, kv_heads, head_dim, page_size, dtype), uneven_batch(page_size)
    rng, starts = np.random.default_rng(1), batch.prompt_pages * page_size
    counts = np.minimum(rng.integers(0, 5, len(batch)), batch.positions + 1 - starts)
    positions, owners = batch.positions + 1 - counts, np.repeat(np.arange(len(batch)), counts)
    firsts = np.cumsum(counts) - counts
    token_positions = (positions - firsts)[owners] + np.arange(len(owners))
    tokens = replace(batch, slots=owners, positions=token_positions, pages=batch.pages[owners])
    query, kv, expected = attention_inputs(shape, tokens, sharpness=3)
    for pages, position in zip(batch.pages, batch.positions, strict=True):
        kv[:, pages[position // page_size], position % page_size + 1 :] = math.nan

    reach = np.minimum(batch.positions + 3, starts + 2 * page_size - 1)
    drafting = Drafting(3 * len(batch), True, reach, reach, reach, [], False)
    batch = replace(batch, positions=np.maximum(positions - 3, starts), drafting=drafting)
    table, padded = np.column_stack([firsts, counts, positions]), np.pad(owners, (0, 2))
    runs = Runs(*(torch.tensor(each, dtype=torch.int32, device=DEVICE) for each in (table, padded)))
    limits = limits_of(batch, draft_tokens)  # the depth decides the tile
    if exact:
        monkeypatch.setattr(exact_attention, "FEW_TOKENS", limits.verified_tokens)
        attention = exact_attention_of(shape, limits, monkeypatch)
    else:
        attention = own_attention(shape, limits, monkeypatch, multiprocessors=8)
    chunks = [PrefillChunk(np.zeros(1), *place) for place in zip(token_positions, tokens.pages, strict=True)]
    for grouped in (False, True):
        _, attend = attention.plan_decode(batch, DecodeShape(limits.verified_tokens, grouped, True), runs)
        found = attend(torch.cat([query, query[:2]]), kv)[:-2]
        assert (found - expected).abs().max() < 2 * torch.finfo(dtype).eps * expected.abs().max()
        if exact and DEVICE.type == "cuda":
            assert torch.equal(found, attention.plan_prefill(PrefillBatch(chunks, []))(query, kv))


@pytest.mark.thorough
@pytest.mark.parametrize("window", [None, 5, 300])
@pytest.mark.parametrize("head_dim", [64, pytest.param(256, marks=pytest.mark.gpu), 512])
def test_windows_caps_and_sinks_over_pages_that_lie_apart(window, head_dim, monkeypatch):
    if DEVICE.type == "cpu":  # so that the smallest blocks of keys run too
        monkeypatch.setattr(causal, "card_of", lambda _: CARDS[89])
    shape = AttentionShape(4, 2, head_dim, 16, torch.float16, window=window, has_plain_scoring=False)
    positions, counts = np.array([3, 320, 500], np.int32), np.array([1, 4, 2])
    pages = np.arange(1, 97, dtype=np.int32).reshape(3, 32)
    torch.manual_seed(0)
    kv = torch.randn(97, 3, 2, 16, 2, head_dim, device=DEVICE).half().movedim(0, 2)[1]
    for row, position in zip(pages, positions, strict=True):  # what a sample has let go
        kv[:, row[: max(0, position - 20 - (window or 999)) // 16]] = math.nan
    scoring = AttentionScoring(0.3, 2.0, torch.tensor([-3, 0, 2, 6], device=DEVICE).half())
    batch = DecodeBatch(positions, positions, positions, positions, pages, positions * 0, positions)
    lagging = np.maximum(positions - 20, 0)
    drafting = Drafting(int(counts.sum()) - 3, True, positions + 4, positions, positions, [], False)
    table = np.column_stack([np.cumsum(counts) - counts, counts, positions])
    runs = Runs(
        *(
            torch.tensor(each, dtype=torch.int32, device=DEVICE)
            for each in (table, np.repeat(range(3), counts))
        )
    )
    chunks = [PrefillChunk(np.zeros(70), 301, pages[0]), PrefillChunk(np.zeros(3), 0, pages[0])]
    ours = own_attention(shape, limits_of(batch, draft_tokens=3), monkeypatch, multiprocessors=8)
    for tokens, plan in (
        (3, lambda attention: attention.plan_decode(batch)[1]),
        (
            7,
            lambda attention: attention.plan_decode(
                replace(batch, positions=lagging, drafting=drafting), runs=runs
            )[1],
        ),
        (73, lambda attention: attention.plan_prefill(PrefillBatch(chunks, []))),
    ):
        query = torch.randn(tokens, 4, head_dim, device=DEVICE).half()
        expected = plan(ReferenceAttention(shape, DEVICE))(query.float(), kv.float(), scoring)
        found = plan(ours)(query, kv, scoring)
        assert (found - expected).abs().max() < 2 * torch.finfo(shape.dtype).eps * expected.abs().max()
