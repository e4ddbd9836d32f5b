"""Every kernel that adds an adapter's share, against the merged matrix. Interpreted without a GPU."""

import pytest
import torch

from rollout.ops.backend import ClampedGate, LowRank, Matrix, Routing
from rollout.ops.kernels import experts, linear, low_rank, tiled
from rollout.ops.quantization import dequantise, quantise
from rollout.ops.reference import ReferenceOps

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.float16  # the interpreter has no bfloat16 products
REFERENCE = ReferenceOps()


def normal(*shape):
    return (torch.randn(shape, device=DEVICE) * shape[-1] ** -0.5).to(DTYPE)


def adapted(outputs, inputs, rank, later_parts=(), count=()):
    """The matrix with an adapter, and the merged one in fp32."""
    torch.manual_seed(0)
    values, up = normal(*count, outputs, inputs), normal(*count, outputs, rank)
    down = normal(*count, (1 + len(later_parts)) * rank, inputs)
    pairs = zip(up.float().tensor_split(later_parts, dim=-2), down.float().split(rank, dim=-2), strict=True)
    change = torch.cat([b @ a for b, a in pairs], dim=-2)
    return Matrix(values, None, LowRank(down, up, later_parts)), values.float() + change


def assert_close(found, expected):
    assert (found - expected).abs().max() < 4e-3 * expected.abs().max()


@pytest.mark.parametrize(
    ("rows", "inputs", "rank", "later_parts"),
    [(3, 1100, 16, (16, 32)), (19, 200, 128, ()), (140, 600, 32, (7,)), (1030, 64, 16, ())],
)
def test_plain_products(rows, inputs, rank, later_parts):
    (matrix, merged), hidden = adapted(50, inputs, rank, later_parts), normal(rows, inputs) * inputs**0.5
    expected = hidden.float() @ merged.T
    assert_close(REFERENCE.linear(hidden, matrix, None, False), expected)
    assert_close(
        low_rank.expand(hidden, matrix.adapter, hidden.float() @ matrix.values.float().T, False), expected
    )
    if rows <= 32:
        assert_close(linear.linear(hidden, matrix.values, adapter=matrix.adapter), expected)


@pytest.mark.parametrize("rows", [5, 40])
def test_gated_products(rows):
    (matrix, merged), hidden = adapted(80, 256, 16, (40,)), normal(rows, 256) * 16
    expected = REFERENCE.linear(hidden.float(), Matrix(merged), None, True)
    assert_close(linear.one_pass(hidden, matrix.values, DTYPE, gated=True, adapter=matrix.adapter), expected)
    assert_close(low_rank.expand(hidden, matrix.adapter, hidden @ matrix.values.T, True), expected)
    if rows <= 16:
        assert_close(linear.linear(hidden, matrix.values, True, adapter=matrix.adapter), expected)


@pytest.mark.parametrize(
    ("quantization", "rows", "inputs"), [("fp8", 5, 256), ("fp8", 40, 256), ("int4", 5, 1024)]
)
def test_quantised_products(quantization, rows, inputs):
    (matrix, merged), hidden = adapted(80, inputs, 16, (40,)), normal(rows, inputs) * 16
    held = quantise(matrix.values, quantization)._replace(adapter=matrix.adapter)
    merged += dequantise(held, torch.float32) - matrix.values
    expected = REFERENCE.linear(hidden.float(), Matrix(merged), None, True)
    assert_close(tiled.scaled_linear(hidden, held, True), expected)


@pytest.mark.parametrize("is_clamped", [False, True])
def test_experts(is_clamped):
    first, second = adapted(64, 48, 16, count=(3,)), adapted(48, 32, 32, count=(3,))
    hidden, scores, routing = normal(9, 48) * 7, torch.randn(9, 5, device=DEVICE), Routing(2, True, 1)
    gate = wide_gate = None
    if is_clamped:
        gate = ClampedGate(normal(3, 64), normal(3, 48), 1.5, 1.7)
        wide_gate = ClampedGate(gate[0].float(), gate[1].float(), *gate[2:])
    merged = Matrix(first[1]), Matrix(second[1])
    expected = REFERENCE.experts(hidden.float(), scores, routing, *merged, wide_gate)
    assert_close(experts.experts(hidden, scores, routing, first[0], second[0], gate), expected)


@pytest.mark.thorough
@pytest.mark.parametrize("rows", [8, 200])
def test_a_share_far_below_the_rounding_of_the_product_shows_on_average(rows):
    (matrix, _), hidden = adapted(2048 if rows == 8 else 128, 64, 16), normal(rows, 64) * 8
    small = matrix.adapter._replace(down=matrix.adapter.down / 64, up=matrix.adapter.up / 256)

    def product(adapter):
        if rows == 8:
            return linear.linear(hidden, matrix.values, adapter=adapter).float()
        return low_rank.expand(hidden, adapter, hidden.float() @ matrix.values.float().T, False).float()

    share = hidden.float() @ small.down.float().T @ small.up.float().T
    found = product(small) - product(small._replace(up=small.up * 0))
    assert float((found * share).sum() / share.square().sum()) == pytest.approx(1, abs=0.1)
