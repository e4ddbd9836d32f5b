"""Our Triton kernels against the reference ops: compiled on a GPU, interpreted without one."""

import math

import numpy as np
import pytest
import torch

from rollout.engine.redraw import redraw
from rollout.ops.backend import HeadNorms, Matrix, SamplingRows, TokenPositions
from rollout.ops.card import card_of
from rollout.ops.kernels import linear, norm, rotary, sampling
from rollout.ops.reference import ReferenceOps

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, on inf and NaN
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCAB = 151_936 if DEVICE == "cuda" else 3500
# temperature, top_k, top_p, min_p
SETTINGS = [
    (0.0, 0, 1.0, 0.0),
    (0.0, 5, 0.5, 0.0),
    (1.0, 0, 1.0, 0.0),
    (0.7, 1, 1.0, 0.0),
    (0.7, 3, 1.0, 0.0),
    (1.3, 400, 1.0, 0.0),
    (0.7, 0, 0.8, 0.0),
    (1.0, 0, 1e-6, 0.0),
    (1.0, -1, 1.0, 0.05),
    (1.0, 0, 1.0, 1.0),
    (0.9, 20, 0.9, 0.1),
    (1e-6, 20, 0.9, 0.0),
]


def column(values, dtype):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def rows_of(settings, filtered):
    temperature, top_k, top_p, min_p = zip(*settings, strict=True)
    keys = torch.randint(-(2**31), 2**31, (2, len(settings)), generator=torch.Generator().manual_seed(1))
    return SamplingRows(
        *keys.to(DEVICE, torch.int32),
        column(temperature, torch.float32),
        column(top_k, torch.int32),
        column(top_p, torch.float32),
        column(min_p, torch.float32),
        column([filtered] * len(settings), torch.int32),
    )


def draw(sample, logits, settings, vocab_limit, filtered):
    out = column([-1] * len(logits), torch.int32), column([1.0] * len(logits), torch.float32)
    sample(logits, rows_of(settings, filtered), vocab_limit, out)
    return out


@pytest.mark.parametrize("filtered", [False, True])
@pytest.mark.parametrize("kind", ["plain", "tied", "padded"])
@pytest.mark.thorough
def test_sampling_equals_the_reference(kind, filtered):
    settings = SETTINGS * (8 if DEVICE == "cuda" else 1)
    logits = torch.randn(len(settings), VOCAB, generator=torch.Generator().manual_seed(0)).to(DEVICE) * 4
    vocab_limit = VOCAB - 1300 if kind == "padded" else VOCAB
    if kind == "tied":
        logits = logits.round() - 30
        logits[:, :1100] = -math.inf
    if kind == "padded":
        logits[:, -1] = 20
    tokens, logprobs = draw(sampling.sample, logits, settings, vocab_limit, filtered)
    expected_tokens, expected_logprobs = draw(ReferenceOps().sample, logits, settings, vocab_limit, filtered)
    assert tokens.tolist() == expected_tokens.tolist()
    torch.testing.assert_close(logprobs, expected_logprobs, atol=1e-3, rtol=1e-5)


@pytest.mark.thorough
def test_a_draw_under_a_grammar_equals_the_reference():
    generator, vocab_limit = torch.Generator().manual_seed(0), VOCAB - 300
    logits = torch.randn(len(SETTINGS), VOCAB, generator=generator).to(DEVICE) * 4
    shares = torch.tensor([0.5, 0.999, 0]).repeat(len(SETTINGS) // 3)  # some allow fewer than their top_k
    allowed = torch.rand(len(SETTINGS), vocab_limit, generator=generator) < shares[:, None]
    allowed[:, [3, -1]] = True
    masks = torch.from_numpy(np.packbits(allowed, axis=1, bitorder="little")).to(DEVICE)
    drawn = draw(ReferenceOps().sample, logits, SETTINGS, vocab_limit, False)
    ours, expected = (
        redraw(ops, logits, masks, rows_of(SETTINGS, False), vocab_limit, *drawn)
        for ops in (sampling, ReferenceOps())
    )
    assert allowed[range(len(SETTINGS)), ours.tokens.tolist()].all()
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize("sample", [sampling.sample, ReferenceOps().sample], ids=["kernel", "reference"])
@pytest.mark.parametrize("setting", [SETTINGS[0], SETTINGS[2], SETTINGS[-2]])
def test_bad_logits_give_a_valid_token_and_a_nan(sample, setting):
    logits = torch.zeros(5, VOCAB, device=DEVICE)
    logits[0], logits[1, 2000], logits[2, 7], logits[3] = math.nan, math.nan, math.inf, -math.inf
    tokens, logprobs = draw(sample, logits, [setting] * 5, VOCAB, False)
    assert logprobs.isnan().tolist() == [True, True, True, True, False]
    assert all(0 <= token < VOCAB for token in tokens.tolist())


@pytest.mark.parametrize("with_norms", [False, True])
@pytest.mark.parametrize(("query_heads", "kv_heads", "head_dim"), [(9, 3, 64), (16, 8, 128)])
def test_rotate_and_store_equals_the_reference(query_heads, kv_heads, head_dim, with_norms):
    torch.manual_seed(0)
    with torch.device(DEVICE):
        qkv = torch.randn(5, (query_heads + 2 * kv_heads) * head_dim)
        norms = HeadNorms(torch.randn(head_dim), torch.randn(head_dim), 1e-6) if with_norms else None
        places = torch.tensor([[0, 15, 16, 17, 63], [3, 3, 1, 1, 2]], dtype=torch.int32)
        token_positions = TokenPositions(*places, torch.randn(64, head_dim))
        kv, expected_kv = torch.zeros(2, 2, 4, 16, kv_heads, head_dim)
    expected = ReferenceOps().rotate_and_store(qkv, norms, token_positions, expected_kv)
    torch.testing.assert_close(rotary.rotate_and_store(qkv, norms, token_positions, kv), expected)
    torch.testing.assert_close(kv, expected_kv)


@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 64, 64), (7, 40, 576), (linear.MOST_ROWS, 96, 1040)]
)
def test_linear_equals_the_reference(rows, outputs, inputs):
    torch.manual_seed(0)
    hidden = torch.randn(rows, inputs, device=DEVICE).half()
    weight = (torch.randn(outputs, inputs, device=DEVICE) * inputs**-0.5).half()
    expected = ReferenceOps().linear(hidden.double(), Matrix(weight.double()), None, False)
    torch.testing.assert_close(linear.linear(hidden, weight), expected.half())


def product_and_inputs(rows, lines, inputs, gated):
    torch.manual_seed(0)
    # Sums of these are exact in fp32, so both sides round the product alike before the gate.
    hidden = torch.randint(-8, 9, (rows, inputs), device=DEVICE).half() / 8
    weight = torch.randint(-8, 9, (lines, inputs), device=DEVICE).half() / 64
    expected = (hidden.double() @ weight.double().T).half()
    if gated:
        gates, ups = expected.double().chunk(2, dim=1)
        expected = (torch.nn.functional.silu(gates) * ups).half()
    return expected, hidden, weight


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("rows", [1, 7, 13, None], ids=lambda rows: f"{rows or 'most'} rows")
@pytest.mark.parametrize(("lines", "inputs"), [(32, 64), (24, 1040), (24, 2112), (56, 576), (72, 2112)])
def test_every_tile_of_linear_equals_the_reference(rows, lines, inputs, gated, monkeypatch):
    few = card_of(torch.device(DEVICE))._replace(multiprocessors=2)
    monkeypatch.setattr(linear, "card_of", lambda _: few)  # so that these small matrices reach every tile
    rows = rows or linear.most_rows(torch.empty(lines, inputs), gated)
    expected, hidden, weight = product_and_inputs(rows, lines, inputs, gated)
    torch.testing.assert_close(linear.linear(hidden, weight, gated), expected)


@pytest.mark.parametrize(
    ("rows", "lines", "inputs", "gated"),
    [
        (1, 64, 64, False),
        (linear.MOST_ONE_PASS_ROWS - 3, 40, 1040, False),
        (7, 40, 576, True),
        (linear.MOST_GATED_ROWS - 3, 300, 200, True),
    ],
)
def test_a_product_in_one_pass_equals_the_reference(rows, lines, inputs, gated):
    expected, hidden, weight = product_and_inputs(rows, lines, inputs, gated)
    torch.testing.assert_close(linear.one_pass(hidden, weight, hidden.dtype, gated=gated), expected)


@pytest.mark.parametrize("width", [64, 576, 4096])
def test_add_rms_norm_equals_the_reference(width):
    torch.manual_seed(0)
    hidden, residual = torch.randn(2, 3, width, device=DEVICE)
    weight, expected_residual = torch.randn(width, device=DEVICE), residual.clone()
    torch.testing.assert_close(
        norm.rms_norm(hidden, weight, 1e-6), ReferenceOps().rms_norm(hidden, weight, 1e-6)
    )
    expected = ReferenceOps().add_rms_norm(hidden, expected_residual, weight, 1e-6)
    torch.testing.assert_close(norm.add_rms_norm(hidden, residual, weight, 1e-6), expected)
    torch.testing.assert_close(residual, expected_residual)
