"""The trainer's kernels and attention against autograd on plain ops. Interpreted without a GPU."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from rollout import RolloutError
from rollout.ops.kernels import causal, causal_gradient, training_gate, training_logits, training_norm
from rollout.training import attention, block_attention, flash_attention
from rollout.training.attention import packed_attention
from rollout.training.delta_net import KernelSequences, TorchSequences
from rollout.training.delta_rule import fla_is_sound
from rollout.training.fused import row
from rollout.training.packing import Packing

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("shape", "offset"), [((1, 40, 3, 100), 0.0), ((5, 5000), 1.0)])
def test_the_norm_and_its_gradients(shape, offset, monkeypatch):
    monkeypatch.setattr(training_norm, "MOST_PROGRAMS", 3)
    inputs = [torch.randn(each, device=DEVICE, requires_grad=True) for each in (shape, shape[-1])]
    upstream = torch.randn(shape[::-1], device=DEVICE).permute(*reversed(range(len(shape))))
    found = training_norm.RmsNorm.apply(*inputs, 1e-6, offset)
    exact = F.rms_norm(inputs[0], shape[-1:], inputs[1] + offset, 1e-6)
    torch.testing.assert_close(found, exact)
    torch.testing.assert_close(*(torch.autograd.grad(each, inputs, upstream) for each in (found, exact)))


@pytest.mark.parametrize(("shape", "gelu"), [((1, 37, 2, 100), False), ((3, 2, 1100), True)])
def test_the_gate_and_its_gradients(shape, gelu):
    product = (3 * torch.randn(shape, device=DEVICE)).requires_grad_()
    gates, ups = product.unbind(-2)
    found = training_gate.Gate.apply(gates, ups.contiguous(), gelu)
    exact = (F.gelu(gates, approximate="tanh") if gelu else F.silu(gates)) * ups
    upstream = torch.randn_like(exact)
    torch.testing.assert_close(found, exact)
    torch.testing.assert_close(*(torch.autograd.grad(each, product, upstream) for each in (found, exact)))


def test_logits_and_their_gradient():
    logits = (torch.randn(3, 9000, device=DEVICE) * 5 + 20).requires_grad_()
    targets, scales = torch.tensor([0, 4096, 8999], device=DEVICE), torch.randn(3, device=DEVICE)
    totals, entropies = training_logits.summarise(logits.detach())
    exact = torch.distributions.Categorical(logits=logits.double())
    torch.testing.assert_close((totals, entropies), (logits.logsumexp(-1), exact.entropy().float()))
    found = training_logits.gradient(logits.detach(), totals, targets, scales, torch.float32)
    [expected] = torch.autograd.grad(exact.log_prob(targets), logits, scales.double(), retain_graph=True)
    torch.testing.assert_close(found, expected)
    entropy = entropies, torch.randn(3, device=DEVICE)
    found = training_logits.gradient(logits.detach(), totals, targets, scales, torch.float32, entropy)
    [by_entropy] = torch.autograd.grad(exact.entropy(), logits, entropy[1].double())
    torch.testing.assert_close(found, expected + by_entropy)


PROMPT, ALONE = range(70), range(0)
RUNS = [(ALONE, range(90)), (PROMPT, range(90, 91)), (PROMPT, range(91, 300)), (ALONE, range(300, 333))]


def exact_attention(query, key, value, s_aux=None, *, sliding_window=None, softcap=None):
    """Over the whole row of RUNS, in float64."""
    visible = torch.zeros(333, 333, dtype=torch.bool)
    for borrowed, own in RUNS:
        for place in own:
            visible[place, [*borrowed, *range(own.start, place + 1)][-(sliding_window or 333) :]] = True
    key, value = (states.double().repeat_interleave(2, 1) for states in (key, value))
    scores = query.double() @ key.mT * 0.1
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    masses = scores.exp() * visible.to(query.device)
    totals = masses.sum(-1, keepdim=True) + (0 if s_aux is None else s_aux.double().exp()[:, None, None])
    return (masses / totals @ value).transpose(1, 2)


def assert_attention_is_exact(device, dtype, head_dim=64, sinks=False, **options):
    inputs = [
        torch.randn(1, 333, heads, head_dim, device=device).to(dtype).transpose(1, 2).requires_grad_()
        for heads in (4, 2, 2)
    ]
    s_aux = torch.tensor([-1, 0.5, 2, 4], dtype=dtype, device=device, requires_grad=True) if sinks else None
    packing = Packing(RUNS, torch.device(device))
    found, _ = packed_attention(None, *inputs, None, scaling=0.1, packing=packing, s_aux=s_aux, **options)
    exact = exact_attention(*inputs, s_aux, **options)
    if sinks:
        inputs.append(s_aux)
    upstream = torch.randn_like(found)
    results = [(each, *torch.autograd.grad(each, inputs, upstream.to(each))) for each in (found, exact)]
    tolerance = 2 * torch.finfo(torch.bfloat16).eps if dtype == torch.bfloat16 else 1e-5
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).abs().max() < tolerance * theirs.abs().max()


@pytest.mark.parametrize("head_dim", [64, 256])
def test_packed_attention_and_its_gradients(device, head_dim):
    assert_attention_is_exact(device, torch.bfloat16, head_dim)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "options",
    [
        {"sliding_window": 2},
        {"sliding_window": 100},
        {"sinks": True},
        {"sinks": True, "sliding_window": 40},
        {"softcap": 1.5, "sliding_window": 40},
    ],
    ids=str,
)
def test_packed_attention_with_windows_sinks_and_caps(device, dtype, options, monkeypatch):
    monkeypatch.setattr(block_attention, "MOST_QUERIES", 48)
    assert_attention_is_exact(device, dtype, **options)


def test_attention_in_blocks_keeps_no_scores_for_its_backward_pass():
    query, key, value = torch.randn(3, 1, 1, 2000, 8, requires_grad=True)
    packing, kept = Packing([(ALONE, range(2000))], torch.device("cpu")), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()), lambda _: None):
        packed_attention(None, query, key, value, None, packing=packing, softcap=5.0)
    assert 0 < max(kept) <= 2000 * 8


@pytest.mark.parametrize(
    "argument", [{"position_bias": torch.ones(2)}, {"dropout": 0.1}, {"is_causal": False}]
)
def test_an_attention_argument_that_would_be_ignored_is_refused(argument):
    states, packing = torch.ones(1, 1, 2, 8), Packing([(ALONE, range(2))], torch.device("cpu"))
    with pytest.raises(RolloutError, match=f"the argument {next(iter(argument))}"):
        packed_attention(None, states, states, states, None, packing=packing, **argument)


def test_sinks_around_a_kernel_that_knows_none(monkeypatch):
    """The CPU's flash kernel stands in for the GPU's, and likewise takes its weights from the log-sum-exp."""
    aten = torch.ops.aten

    def mask_of(query_starts, key_starts, **_):
        shapes = zip(query_starts.diff().tolist(), key_starts.diff().tolist(), strict=True)
        return torch.block_diag(*(torch.ones(rows, keys).tril(keys - rows) for rows, keys in shapes)).log()

    def batched(*tensors):
        return [tensor.transpose(0, 1)[None].contiguous() for tensor in tensors]

    def forward(*inputs, scale, **layout):
        output, log_sums = aten._scaled_dot_product_flash_attention_for_cpu(
            *batched(*inputs), attn_mask=mask_of(**layout), scale=scale
        )
        return output[0].transpose(0, 1).clone(), log_sums[0]

    def backward(*inputs, scale, **layout):
        gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *batched(*inputs[:5]), inputs[5][None], 0.0, False, attn_mask=mask_of(**layout), scale=scale
        )
        return [gradient[0].transpose(0, 1) for gradient in gradients]

    monkeypatch.setattr(attention, "suits_flash_attention", lambda *_: True)
    monkeypatch.setattr(flash_attention, "causal_flash_attention", forward)
    monkeypatch.setattr(flash_attention, "causal_flash_attention_gradients", backward)
    assert_attention_is_exact("cpu", torch.float32, sinks=True)


def delta_rule_by_token(query, key, value, log_decay, beta):
    query, key = F.normalize(query, dim=-1) * query.shape[-1] ** -0.5, F.normalize(key, dim=-1)
    state, outputs = key.new_zeros(*key.shape[1:], value.shape[-1]), []
    for token in range(len(query)):
        state = state * log_decay[token].exp()[:, None, None]
        update = beta[token][:, None] * (value[token] - (key[token][:, None] @ state)[:, 0])
        state = state + key[token][:, :, None] * update[:, None]
        outputs.append((query[token][:, None] @ state)[:, 0])
    return torch.stack(outputs)


@pytest.mark.parametrize("uses_fla", [False, True])
def test_the_convolution_and_the_delta_rule_restart_at_each_sample(device, uses_fla, monkeypatch):
    is_real_fla = uses_fla and device == "cuda"
    if is_real_fla and not fla_is_sound(device, torch.bfloat16):
        pytest.skip("this Triton miscompiles fla's backward pass on this GPU")

    def one_by_one(*given):
        parts = (tensor.split(given[-1].diff().tolist()) for tensor in given[:-1])
        return torch.cat([delta_rule_by_token(*sequence) for sequence in zip(*parts, strict=True)])

    if uses_fla and not is_real_fla:  # which still checks what fla would be given
        stand_in = SimpleNamespace(delta_rule=one_by_one)
        monkeypatch.setitem(sys.modules, "rollout.ops.kernels.training_delta_rule", stand_in)
    dtype = torch.bfloat16 if is_real_fla else torch.float32
    inputs = [torch.randn(333, 4, 64).to(dtype), torch.randn(256, 4).to(dtype)]
    inputs += [-torch.rand(333, 2) / 10, torch.rand(333, 2).to(dtype)]
    inputs = mixed, weight, log_decay, beta = [tensor.to(device).requires_grad_() for tensor in inputs]
    packing, heads = Packing(RUNS, torch.device(device)), [1, 1, 2]
    sequences = KernelSequences(packing) if uses_fla else TorchSequences(packing, taps=4)
    parts = zip(mixed.split(heads, 1), weight.split([64, 64, 128]), [2, 2, 1], strict=True)
    found = sequences.delta_rule([sequences.convolve(*part) for part in parts], log_decay, beta)

    def alone(places):
        channels = F.pad(mixed[places].double().flatten(1).T, (3, 0))
        convolved = F.silu(F.conv1d(channels, weight.double()[:, None], groups=256)).T.unflatten(1, (4, 64))
        query, key, value = (part.expand(-1, 2, -1) for part in convolved.split(heads, 1))
        return delta_rule_by_token(query, key, value, log_decay[places].double(), beta[places].double())

    exact = torch.cat([alone([*borrowed, *own])[len(borrowed) :] for borrowed, own in RUNS])
    upstream = torch.randn_like(found)
    results = [(each, *torch.autograd.grad(each, inputs, upstream.to(each))) for each in (found, exact)]
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() < (0.02 if is_real_fla else 1e-5) * theirs.norm()


@pytest.mark.thorough
def test_the_fused_layers_attention_and_its_gradients():
    prompt, alone = range(70), range(0)
    runs = [(alone, range(90)), (range(85), range(90, 95)), (prompt, range(95, 96)), (prompt, range(96, 170))]
    runs += [(range(3), range(170, 200)), (alone, range(200, 230)), (range(200, 230), range(230, 233))]
    visible = torch.zeros(233, 233, dtype=torch.bool, device=DEVICE)
    for borrowed, own in runs:
        visible[own.start : own.stop, [*borrowed, *own]] = True
    qkv = torch.randn(233, 4, 64, device=DEVICE).half().requires_grad_()
    query, key, value = qkv.split([2, 1, 1], dim=1)
    exact = F.scaled_dot_product_attention(
        *(each.double().transpose(0, 1) for each in (query, key, value)), visible.tril(), enable_gqa=True
    ).transpose(0, 1)
    upstream = torch.randn(query.shape, device=DEVICE).half()

    query_tiles, key_tiles = row.tiles_of(Packing(runs, DEVICE), torch.device(DEVICE))
    query, kv = query.detach().contiguous(), torch.stack([key, value]).detach()[:, :, None]
    results = causal.attend(query, kv, query_tiles, None, exact=False)
    gradient = causal_gradient.gradient(
        query, kv, results, upstream, query_tiles=query_tiles, key_tiles=key_tiles
    )
    for ours, theirs in (results[0], exact), (gradient, *torch.autograd.grad(exact, qkv, upstream.double())):
        assert (ours - theirs).abs().max() < 2 * torch.finfo(torch.float16).eps * theirs.abs().max()
