"""The kernels for experts, quantisation and hybrids against the reference ops. Interpreted without a GPU."""

import pytest
import torch

from rollout import Engine, SamplingParams
from rollout.ops import fp8
from rollout.ops.backend import ClampedGate, DeltaInputs, HeadNorms, Matrix, Routing, TokenPositions
from rollout.ops.gpu import GpuOps
from rollout.ops.kernels import convolution, delta, experts, gate, linear, norm, quantised, rotary, tiled
from rollout.ops.quantization import dequantise, quantise
from rollout.ops.reference import ReferenceOps
from tests.models import random_prompts, tokens_of

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.float16  # the interpreter has no bfloat16 products
REFERENCE = ReferenceOps()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def normal(*shape):
    return torch.randn(shape, device=DEVICE).to(DTYPE)


def matrix(quantization, *shape):
    return quantise(normal(*shape) * shape[-1] ** -0.5, quantization)


def widened(weight):
    return Matrix(weight.values.float()) if weight.scales is None else weight


def assert_close(found, exact):
    assert (found.float() - exact).abs().max() <= 2 * torch.finfo(DTYPE).eps * exact.abs().max()


@pytest.mark.parametrize("quantization", [None, "fp8", "int4"])
@pytest.mark.parametrize("tokens", [1, 20, 90, 260])
@pytest.mark.thorough
def test_experts(tokens, quantization):
    hidden, weights = (
        normal(tokens, 200),
        (matrix(quantization, 5, 2 * 40, 200), matrix(quantization, 5, 200, 40)),
    )
    scores = torch.randn(tokens, 9, device=DEVICE)
    scores[:, 3] -= 100  # an expert that nobody chooses
    scores[:, 4] += 4  # and one that nearly all do
    routing = Routing(3, renormalise=bool(quantization), first=2)
    chosen = torch.zeros(tokens, 2, 3, dtype=torch.int16, device=DEVICE)
    exact = REFERENCE.experts(hidden.float(), scores, routing, *map(widened, weights), record=chosen[:, 0])
    assert_close(experts.experts(hidden, scores, routing, *weights, record=chosen[:, 1]), exact)
    assert chosen[:, 1].equal(chosen[:, 0])


@pytest.mark.parametrize("tokens", [1, 90])
def test_experts_with_a_clamped_gate(tokens):
    hidden, scores = normal(tokens, 200), torch.randn(tokens, 5, device=DEVICE)
    weights = [
        Matrix((normal(5, inputs, outputs) * inputs**-0.5).mT) for inputs, outputs in ((200, 80), (40, 200))
    ]
    biases, routing = (normal(5, 80), normal(5, 200)), Routing(3, renormalise=True, first=0)
    wide_gate = ClampedGate(*(bias.float() for bias in biases), 1.5, 1.7)
    exact = REFERENCE.experts(hidden.float(), scores, routing, *map(widened, weights), wide_gate)
    assert_close(experts.experts(hidden, scores, routing, *weights, ClampedGate(*biases, 1.5, 1.7)), exact)


def test_a_gelu_gate_alone_and_within_a_product():
    hidden, weight = normal(5, 200), matrix(None, 80, 200)
    exact = REFERENCE.linear(hidden.float(), widened(weight), None, gated=True, gelu=True)
    assert_close(gate.gate(hidden @ weight.values.T, gelu=True), exact)
    assert_close(linear.one_pass(hidden, weight.values, DTYPE, gated=True, gelu=True), exact)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_score_spoils_its_token_and_no_other(bad):
    hidden, scores = normal(3, 64), torch.randn(3, 5, device=DEVICE)
    rest = Routing(3, True, 0), matrix(None, 5, 2 * 32, 64), matrix(None, 5, 64, 32)
    expected = experts.experts(hidden, scores, *rest)
    scores[1, 2] = bad
    found = experts.experts(hidden, scores, *rest)
    assert found[1].isnan().all()
    assert found[::2].equal(expected[::2])


def test_a_convolution_step_touches_only_its_slots_and_never_reads_a_new_one():
    histories, channels, weights = normal(4, 3, 600).float(), normal(2, 700)[:, :600], normal(600, 4)
    histories[1] = torch.nan
    slots, expected = torch.tensor([3, 1], dtype=torch.int32, device=DEVICE), histories.clone()
    exact = REFERENCE.convolve_step(channels.float(), weights.float(), expected, slots, slots == 1)
    assert_close(convolution.convolve_step(channels, weights, histories, slots, slots == 1), exact)
    assert histories.equal(expected)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("rows", [1, 17, 70, 300])
def test_fp8_products(rows, gated):
    hidden, weight = normal(rows, 300), matrix("fp8", 140, 300)
    assert_close(
        tiled.scaled_linear(hidden, weight, gated), REFERENCE.linear(hidden.float(), weight, None, gated)
    )


@pytest.mark.parametrize(
    ("rows", "lines", "inputs", "splits"),
    [(1, 140, 200, 1), (3, 24, 1088, 3), (12, 80, 2624, 4), (40, 140, 288, 1), (130, 24, 192, 2)],
)
@pytest.mark.thorough
def test_int4_products_with_a_bias(rows, lines, inputs, splits):
    hidden, weight, bias = normal(rows, inputs), matrix("int4", lines, inputs), normal(lines)
    if DEVICE == "cpu":  # a GPU has more multiprocessors to split over
        assert -(-inputs // tiled.dense_tile(rows, weight)[1]) == splits
    for gated in (False, True):
        exact = REFERENCE.linear(hidden.float(), weight, bias.float(), gated)
        assert_close(tiled.scaled_linear(hidden, weight, gated, bias), exact)


@pytest.mark.parametrize(("quantization", "inputs"), [("fp8", 300), ("int4", 320), ("int4", 48)])
@pytest.mark.thorough
def test_widening_and_products_use_the_very_values_of_the_reference(quantization, inputs):
    weights = matrix(quantization, 2, 35, inputs)
    exact = dequantise(weights, DTYPE)
    assert quantised.widen(weights, DTYPE).equal(exact)
    picks = torch.eye(inputs, dtype=DTYPE, device=DEVICE)[::7]
    assert tiled.scaled_linear(picks, weights.of_expert(1), False).equal(exact[1].T[::7])


def test_a_delta_step_touches_only_its_slots_and_never_reads_a_new_one():
    states = normal(4, 6, 24, 40).float()
    states[1] = torch.nan
    inputs = DeltaInputs(
        normal(2, 2 * 2 * 24 + 6 * 40), -normal(2, 6).float().abs(), normal(2, 6).float().sigmoid()
    )
    slots, expected_states = torch.tensor([3, 1], dtype=torch.int32, device=DEVICE), states.clone()
    exact = REFERENCE.delta_step(
        DeltaInputs(*(each.float() for each in inputs)), expected_states, slots, slots == 1
    )
    assert_close(delta.delta_step(inputs, states, slots, slots == 1), exact)
    torch.testing.assert_close(states, expected_states)


@pytest.mark.parametrize("kind", ["convolution", "delta"])
@pytest.mark.parametrize("is_kernel", [False, True])
def test_a_state_takes_only_the_tokens_that_its_run_keeps(kind, is_kernel):
    """A token that is not kept may be NaN, and a row with no tokens may name any slot."""
    inputs = DeltaInputs(
        normal(9, 4 * 24 + 2 * 40), -normal(9, 2).float().abs(), normal(9, 2).float().sigmoid()
    )
    weights = normal(176, 4)
    states = normal(4, 3, 176).float() if kind == "convolution" else normal(4, 2, 24, 40).float()
    states[1] = inputs.channels[7] = torch.nan
    slots, runs = (
        torch.tensor(each, dtype=torch.int32, device=DEVICE)
        for each in ([3, 3, 1], [[0, 5, 4], [5, 0, 0], [5, 3, 1]])
    )

    def step(ops, tokens, states, slots, is_new, *runs):
        own = DeltaInputs(*(each[tokens] for each in inputs))
        if kind == "convolution":
            return ops[0].convolve_step(own.channels, weights, states, slots, is_new, *runs)
        return ops[1].delta_step(own, states, slots, is_new, *runs)

    plain, running, expected, outputs = (REFERENCE, REFERENCE), states.clone(), states.clone(), []
    for token in range(7):
        slot = slots[:1] if token < 5 else slots[2:]
        outputs.append(step(plain, [token], running, slot, torch.tensor([token == 5], device=DEVICE)))
        if token in (3, 5):
            expected[slot] = running[slot]
    found = step((convolution, delta) if is_kernel else plain, slice(None), states, slots, slots == 1, runs)
    assert_close(found[:7], torch.cat(outputs).float())
    torch.testing.assert_close(states, expected)


def test_a_norm_whose_gain_is_centred_on_zero():
    hidden, gain = normal(3, 100), normal(100)
    assert_close(norm.rms_norm(hidden, gain, 1e-6, 1.0), REFERENCE.rms_norm(hidden.float(), gain, 1e-6, 1.0))


@pytest.mark.parametrize("kv_dtype", [DTYPE, fp8.FP8])
def test_partial_rotation_and_the_kv_write(kv_dtype, monkeypatch):
    if DEVICE == "cpu" and kv_dtype == fp8.FP8:  # the interpreter drops the carry, and rounds 1.99 to 1
        monkeypatch.setattr(
            "triton.runtime.interpreter._convert_float",
            lambda values, *_: torch.from_numpy(values).to(fp8.FP8).view(torch.uint8).numpy(),
        )
    qkv, norms = normal(2, (6 + 2 * 2) * 64), HeadNorms(normal(64), normal(64), 1e-6, 1.0)
    qkv[0, -1] = 1000  # past FP8's range
    places = (torch.tensor(each, dtype=torch.int32, device=DEVICE) for each in ([3, 21], [1, 2]))
    token_positions = TokenPositions(*places, normal(22, 16).float())
    kv, expected_kv = torch.zeros(2, 2, 3, 16, 2, 64, device=DEVICE).to(kv_dtype)
    exact = REFERENCE.rotate_and_store(qkv.float(), norms, token_positions, expected_kv)
    assert_close(rotary.rotate_and_store(qkv, norms, token_positions, kv), exact)
    step = torch.finfo(kv_dtype)
    torch.testing.assert_close(kv.float(), expected_kv.float(), rtol=step.eps, atol=step.tiny)


@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU runs the whole back end in other tests")
@pytest.mark.parametrize(
    ("architecture", "quantization"),
    [("qwen3_next", None), ("qwen3_5_moe", "fp8"), ("gemma3", "int4"), ("gpt_oss", None), ("gemma3", None)],
)
@pytest.mark.thorough
def test_a_model_hands_our_kernels_what_they_expect(tiny, monkeypatch, architecture, quantization):
    class Interpreted(GpuOps):
        _is_hopper = True
        logits, sample, delta_chunks = REFERENCE.logits, REFERENCE.sample, REFERENCE.delta_chunks

        def __init__(self):
            pass

    options = {"device": "cpu", "dtype": DTYPE, "quantization": quantization}
    request = random_prompts([1, 4]), SamplingParams(n=2, max_tokens=2, seed=0)
    expected = Engine(tiny(architecture), **options).generate(*request)
    monkeypatch.setattr("rollout.ops.selection.ReferenceOps", Interpreted)
    groups = Engine(tiny(architecture), **options).generate(*request)
    assert tokens_of(groups) == tokens_of(expected)
    logprobs = [
        [sample.logprobs for group in each for sample in group.samples] for each in (groups, expected)
    ]
    torch.testing.assert_close(*map(torch.tensor, logprobs), atol=0.02, rtol=0)
