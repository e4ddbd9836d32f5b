"""Calls of every kernel's launcher at real models' sizes, on tensors that have no storage."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from rollout.memory.device_memory import DeviceMemory
from rollout.ops import drafts, fp8
from rollout.ops.backend import (
    INPUT_FIELDS,
    AttentionScoring,
    AttentionShape,
    ClampedGate,
    DecodeLimits,
    DecodeShape,
    DeltaInputs,
    HeadNorms,
    LowRank,
    Matrix,
    Routing,
    Runs,
    SamplingRows,
    TokenPositions,
)
from rollout.ops.batches import DecodeBatch, PrefillBatch, PrefillChunk
from rollout.ops.card import ADA
from rollout.ops.exact_attention import ExactAttention
from rollout.ops.gpu import GpuDrafter, GpuOps
from rollout.ops.kernels import (
    causal,
    causal_gradient,
    gate,
    linear,
    low_rank,
    tiled,
    training_convolution,
    training_gate,
    training_logits,
    training_norm,
    training_rotary,
)
from rollout.ops.quantization import quantise
from rollout.ops.triton_attention import TritonAttention

META = torch.device("meta")
VOCAB, HIDDEN, INNER = 151_936, 4096, 12_288  # Qwen3-8B's
ROWS, DRAFT_TOKENS = 128, 7


def empty(dtype, *shape):
    return torch.empty(shape, dtype=dtype, device=META)


half, single, integers = (partial(empty, dtype) for dtype in (torch.bfloat16, torch.float32, torch.int32))


def layer(query_heads, kv_heads, head_dim, window=None, **scoring):
    shape = AttentionShape(query_heads, kv_heads, head_dim, 16, torch.bfloat16, window=window)
    return shape, AttentionScoring(**scoring)


LAYERS = {
    "smollm2": layer(32, 32, 64),
    "llama3": layer(32, 8, 64),
    "gpt_oss": layer(64, 8, 64, window=128, sinks=half(64)),
    "qwen3": layer(32, 8, 128),
    "qwen2": layer(28, 4, 128),
    "gemma2": layer(8, 4, 256, soft_cap=50.0),
    "gemma3": layer(8, 4, 256, window=1024),
    "qwen3_5": layer(16, 2, 256),
    "gemma4": layer(16, 2, 512),
    "gemma4_sliding": layer(8, 4, 512, window=512),
}


def attention(shape, scoring, kind=TritonAttention):
    """A prefill, and each kind of decode step at each size that has kernels of its own."""
    limits = DecodeLimits(ROWS, 64, True, DRAFT_TOKENS, ROWS)
    planner = kind(shape, DeviceMemory(torch.device("cpu")), limits)
    kv = empty(shape.kv_dtype, 2, 64, shape.page_size, shape.kv_heads, shape.head_dim)
    zero, pages = np.zeros(1, np.int32), np.ones((1, 1), np.int32)
    prefill = planner.plan_prefill(PrefillBatch([PrefillChunk(zero, 0, pages[0])], []))
    prefill(half(1, shape.query_heads, shape.head_dim), kv, scoring)
    batch, runs = (
        DecodeBatch(zero, zero, zero, zero, pages, zero, zero),
        Runs(integers(ROWS, 3), integers(ROWS)),
    )
    steps = [DecodeShape(1), DecodeShape(8), *(step for step in planner.graph_shapes if step.tokens == ROWS)]
    for step in steps:
        _, attend = planner.plan_decode(batch, step, runs)
        attend(half(step.tokens, shape.query_heads, shape.head_dim), kv, scoring)


def trainer_attention(head_dim, exact=False):
    query, kv, tiles = half(ROWS, 32, head_dim), half(2, ROWS, 1, 8, head_dim), integers(2, 5)
    results = causal.attend(query, kv, tiles, None, exact=exact)
    causal_gradient.gradient(query, kv, results, query, query_tiles=tiles, key_tiles=integers(2, 3))


def trainer_modules():
    def both_ways(function, *arguments):
        output = function.apply(*arguments)
        output.backward(output)

    for inner, gelu in (INNER, True), (128, False):
        both_ways(training_gate.Gate, half(ROWS, inner).requires_grad_(), half(ROWS, inner), gelu)
    inputs, places = half(ROWS, 16, 128).requires_grad_(), empty(torch.int64, ROWS)
    both_ways(training_convolution.Convolution, inputs, half(2048, 4), places, places, 2)


def trainer_rest():
    hidden, targets = half(ROWS, HIDDEN), empty(torch.int64, ROWS)
    training_norm.RmsNorm.apply(hidden, half(HIDDEN), 1e-6, 0.0)
    training_norm.gradients(hidden, half(HIDDEN), hidden, 1e-6, residual_grad=hidden)
    gate.gradient_in_place(half(ROWS, 2 * INNER), half(ROWS, INNER))
    qkv, token_positions = half(ROWS, 48, 128), TokenPositions(targets, targets, single(64, 128))
    training_rotary.gradient_in_place(
        qkv, qkv, HeadNorms(half(128), half(128), 1e-6), token_positions, kv_heads=8
    )
    totals, entropies = training_logits.summarise(single(ROWS, VOCAB))
    training_logits.gradient(
        single(ROWS, VOCAB), totals, targets, totals, torch.bfloat16, (entropies, totals)
    )


def small_products():
    matrices = (1024, 2048, False), (1024, INNER, False), (HIDDEN, INNER, False), (2 * INNER, HIDDEN, True)
    for lines, inputs, gated in matrices:
        weight = half(lines, inputs)
        for rows in {linear.FEWEST_ROWS, linear.most_rows(weight, gated)}:
            linear.linear(half(rows, inputs), weight, gated)
    for gated, most_rows in ((False, linear.MOST_ONE_PASS_ROWS), (True, linear.MOST_GATED_ROWS)):
        for rows in (linear.FEWEST_ONE_PASS_ROWS, most_rows):
            linear.one_pass(half(rows, HIDDEN), half(2 * INNER, HIDDEN), torch.bfloat16, gated=gated)


def quantised(quantization, *shape):
    return quantise(half(*shape), quantization)


def quantised_products(quantization):
    weight = quantised(quantization, 2 * INNER, HIDDEN)
    for rows in [*tiled.DENSE_TILES, tiled.MOST_ROWS + 1]:
        GpuOps(META).linear(half(rows, HIDDEN), weight, None, gated=True)


def small_int4_products():
    """In one step each, with the inputs split."""
    for rows in (16, tiled.MOST_ONE_STEP_ROWS):
        GpuOps(META).linear(half(rows, 2048), quantised("int4", 1024, 2048), half(1024), False)


def adapted_products():
    """The largest tile of each kernel that adds a share."""
    adapter = LowRank(half(2 * 64, HIDDEN), half(2 * INNER, 64), (INNER,))
    weight, in_int4 = half(2 * INNER, HIDDEN), quantised("int4", 2 * INNER, HIDDEN)
    linear.linear(half(linear.MOST_ROWS, HIDDEN), weight, gated=True, adapter=adapter)
    linear.one_pass(half(linear.MOST_GATED_ROWS, HIDDEN), weight, torch.bfloat16, gated=True, adapter=adapter)
    low_rank.expand(half(2 * ROWS, HIDDEN), adapter, half(2 * ROWS, len(adapter.up)), gated=True)
    tiled.scaled_linear(half(64, HIDDEN), in_int4._replace(adapter=adapter), gated=True)


def quantised_experts(quantization):
    experts(quantised(quantization, 128, 1536, 2048), quantised(quantization, 128, 2048, 768), 8)


def experts(gate_and_up, down, chosen, clamped=None):
    count, hidden = len(gate_and_up.values), gate_and_up.inputs
    for most in tiled.EXPERT_TILES:
        rows = min(most, 256) * count // chosen
        routing = Routing(chosen, True, 0)
        GpuOps.experts(half(rows, hidden), single(rows, count), routing, gate_and_up, down, clamped)


def gpt_oss_experts():
    clamped = ClampedGate(half(32, 5760), half(32, 2880), 7.0, 1.702)
    experts(Matrix(half(32, 2880, 5760).mT), Matrix(half(32, 2880, 2880).mT), 4, clamped)


def rotation(kv_dtype):
    for head_dim, rotated in ((64, 64), (128, 128), (256, 64), (512, 128)):
        norms, kv = HeadNorms(half(head_dim), half(head_dim), 1e-6), empty(kv_dtype, 2, 4, 16, 8, head_dim)
        token_positions = TokenPositions(integers(ROWS), integers(ROWS), single(64, rotated))
        GpuOps.rotate_and_store(half(ROWS, 48 * head_dim), norms, token_positions, kv)
    after_images = token_positions._replace(rotary_rows=integers(ROWS))
    GpuOps.rotate_and_store(half(ROWS, 48 * head_dim), norms, after_images, kv)


def engine_rest():
    whole, real, is_new = integers(ROWS), single(ROWS), empty(torch.bool, ROWS)
    GpuOps.add_rms_norm(half(ROWS, HIDDEN), half(ROWS, HIDDEN), half(HIDDEN), 1e-6)
    gate.gate(half(ROWS, 2 * INNER), gelu=True)
    rows = SamplingRows(whole, whole, real, whole, real, real, whole)
    GpuOps.sample(single(ROWS, VOCAB), rows, VOCAB - 267, (whole, real))
    GpuOps.logprobs_of(single(ROWS, VOCAB), whole, real, VOCAB - 267)
    inputs = DeltaInputs(half(ROWS, 8192), single(ROWS, 32), single(ROWS, 32))
    for runs in None, integers(ROWS, 3):
        GpuOps.convolve_step(half(ROWS, 8192), half(8192, 4), single(4, 3, 8192), whole, is_new, runs)
        GpuOps.delta_step(inputs, single(4, 32, 128, 128), whole, is_new, runs)


def drafter():
    state = drafts.DraftState(empty(torch.int64, 2**20), integers(ROWS, drafts.CONTEXT), integers(ROWS))
    rows, runs = integers(ROWS, len(drafts.ROW_FIELDS)), integers(ROWS, 3)
    proposed = GpuDrafter.propose(state, rows, DRAFT_TOKENS, runs)
    GpuDrafter.allot(proposed, rows, runs, integers(drafts.LEVELS))
    GpuDrafter.lay_out(proposed, rows, runs, 16, integers(len(INPUT_FIELDS), ROWS))
    text = GpuDrafter.accept(state, proposed, rows, runs, integers(ROWS), integers(ROWS, 2))
    GpuDrafter.learn(state.table, text, integers(ROWS))


def launches_for(card):
    """By name. Left out is what the card is refused: FP8 before Ada, and exact mode on all but Hopper."""
    launches = {f"attention_{name}": partial(attention, *layer) for name, layer in LAYERS.items()}
    launches |= {
        "trainer_attention_64": partial(trainer_attention, 64),
        "trainer_attention_128": partial(trainer_attention, 128),
        "trainer_modules": trainer_modules,
        "trainer_rest": trainer_rest,
        "small_products": small_products,
        "experts": partial(experts, Matrix(half(128, 1536, 2048)), Matrix(half(128, 2048, 768)), 8),
        "gpt_oss_experts": gpt_oss_experts,
        "int4_products": partial(quantised_products, "int4"),
        "small_int4_products": small_int4_products,
        "int4_experts": partial(quantised_experts, "int4"),
        "adapted_products": adapted_products,
        "rotation": partial(rotation, torch.bfloat16),
        "engine_rest": engine_rest,
        "drafter": drafter,
    }
    if card.capability >= ADA:
        for name, (shape, scoring) in LAYERS.items():
            launches[f"fp8_attention_{name}"] = partial(attention, replace(shape, in_fp8=True), scoring)
        launches |= {
            "fp8_products": partial(quantised_products, "fp8"),
            "fp8_experts": partial(quantised_experts, "fp8"),
            "fp8_rotation": partial(rotation, fp8.FP8),
        }
    if card.is_hopper:
        for name in ("llama3", "qwen3"):
            shape, scoring = LAYERS[name]
            launches[f"exact_attention_{name}"] = partial(attention, shape, scoring, ExactAttention)
            launches[f"exact_trainer_attention_{name}"] = partial(trainer_attention, shape.head_dim, True)
    return launches
