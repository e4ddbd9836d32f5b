"""Runs every kernel path of a back end on small inputs, and compares it with the reference ops.

The reference runs on the CPU, so it shares no kernel, library or driver with what it checks.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from rollout.errors import RolloutError
from rollout.ops import fp8
from rollout.ops.backend import (
    Attention,
    AttentionScoring,
    AttentionShape,
    ClampedGate,
    DecodeShape,
    DeltaInputs,
    HeadNorms,
    LowRank,
    Matrix,
    ModelNeeds,
    Ops,
    RecurrentShape,
    Routing,
    Runs,
    SamplingRows,
    TokenPositions,
)
from rollout.ops.batches import DecodeBatch, Drafting, PrefillBatch, PrefillChunk
from rollout.ops.decode_shapes import FLASHINFER_ROWS, LONG_CHUNK
from rollout.ops.quantization import quantise
from rollout.ops.reference import ReferenceAttention, ReferenceOps

CPU = torch.device("cpu")
_on_cpu = partial(torch.tensor, device=CPU)  # whatever the default device is
# In rounding steps of the dtype, relative to the largest value. Sound kernels stay under 2.
TOLERANCE = 4
FP8_STEP = torch.finfo(fp8.FP8).eps / 2  # so that FP8 results may be off by two of their own steps
LOGPROB_TOLERANCE = 1e-3
QUANTISED_ROWS = (3, 20, 40, 100, 300, 1100)  # one for each tile size, and one for widening
MANY_INPUTS = 9216  # too many for the tile of a small quantised matrix
REMEDY = (
    "Reinstall the pinned versions of torch and flashinfer-python, "
    "and delete ~/.cache/flashinfer and ~/.triton."
)


@dataclass(frozen=True)
class KernelResult:
    name: str
    error: float
    """The largest of any element."""
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit  # false for NaN

    def __str__(self) -> str:
        return f"{self.name} is off by {self.error:.2g} (limit {self.limit:.2g})"


@dataclass(frozen=True)
class KernelCheck:
    ops: Ops
    attentions: list[Attention]
    device: torch.device
    shapes: list[AttentionShape]
    needs: ModelNeeds
    hidden_size: int
    vocab_size: int
    vocab_limit: int
    max_rows: int
    max_length: int
    draft_tokens: int = 0

    @property
    def shape(self) -> AttentionShape:
        return self.shapes[0]

    def require_passing(self) -> None:
        if failed := [each for each in self.results() if not each.passed]:
            listed = "; ".join(map(str, failed))
            raise RolloutError(
                f"The engine will not start, as its kernels give wrong results: {listed}. {REMEDY}"
            )

    def results(self) -> Iterator[KernelResult]:
        random = partial(_random, torch.Generator().manual_seed(0), self.shape.dtype)
        hidden, gain, weight = (
            random(40, self.hidden_size),
            random(self.hidden_size),
            random(128, self.hidden_size),
        )
        weight *= self.hidden_size**-0.5
        offset = self.needs.norm_offset
        yield self._compare("norm", lambda ops, *inputs: [ops.rms_norm(*inputs, 1e-6, offset)], hidden, gain)
        yield self._compare(
            "add and norm", partial(_add_and_norm, offset), hidden, random(*hidden.shape), gain
        )
        for rows in (3, 12, 20, len(hidden)):  # one for each tile size
            yield self._compare(
                f"products of {rows} rows", partial(_products, self.needs.gelu), hidden[:rows], weight
            )
        if self.needs.quantization:
            yield from (self._quantised_product(random, rows, self.hidden_size) for rows in QUANTISED_ROWS)
            yield from (self._quantised_product(random, rows, MANY_INPUTS) for rows in QUANTISED_ROWS[:3])
        for rows in (3, 40, 300) if self.needs.adapter_rank else ():  # one for each kernel that adds it
            yield self._adapted_product(random, rows, weight)
        yield self._rotation(random)
        yield self._sampling(random(4, self.vocab_size).float() * 4)
        for attention, shape in zip(self.attentions, self.shapes, strict=True):
            yield from self._attention(random, attention, shape)
        if self.needs.experts:
            yield from (self._experts(random, rows) for rows in (3, 40, 90, 300))  # one for each tile size
        if self.needs.recurrent:
            yield from self._delta_rule(random, self.needs.recurrent)

    def _compare(
        self, name: str, run: Callable[..., list[torch.Tensor]], *inputs: torch.Tensor
    ) -> KernelResult:
        expected = run(
            ReferenceOps(), *(each.float().clone() if each.is_floating_point() else each for each in inputs)
        )
        return self._judge(
            name, run(self.ops, *(each.to(self.device, copy=True) for each in inputs)), expected
        )

    def _judge(self, name: str, found: list[torch.Tensor], expected: list[torch.Tensor]) -> KernelResult:
        step = max(1e-5, torch.finfo(self.shape.dtype).eps)
        errors = [
            (ours.cpu().float() - exact.float()).abs().max()
            / exact.float().abs().max()
            / (FP8_STEP / step if ours.dtype == fp8.FP8 else 1)
            for ours, exact in zip(found, expected, strict=True)
        ]
        return KernelResult(name, torch.stack(errors).max().item(), TOLERANCE * step)

    def _quantised_product(self, random: Callable[..., torch.Tensor], rows: int, size: int) -> KernelResult:
        def run(ops: Ops, hidden: torch.Tensor, weight: torch.Tensor) -> Any:
            matrix = quantise(weight, self.needs.quantization)
            return [ops.linear(hidden, matrix, None, gated) for gated in (False, True)]

        inputs = random(rows, size), random(128, size) * size**-0.5
        return self._compare(f"quantised products of {rows} rows of {size}", run, *inputs)

    def _adapted_product(
        self, random: Callable[..., torch.Tensor], rows: int, weight: torch.Tensor
    ) -> KernelResult:
        def run(ops: Ops, hidden: torch.Tensor, weight: torch.Tensor, *factors: torch.Tensor) -> Any:
            matrix = quantise(weight, self.needs.quantization)
            adapter = LowRank(factors[0], factors[1], (len(weight) // 2,))
            matrix = matrix._replace(adapter=adapter)
            return [ops.linear(hidden, matrix, None, gated) for gated in (False, True)]

        size, rank = self.hidden_size, self.needs.adapter_rank
        factors = random(2 * rank, size) * size**-0.5, random(len(weight), rank) * rank**-0.5
        return self._compare(f"adapted products of {rows} rows", run, random(rows, size), weight, *factors)

    def _rotation(self, random: Callable[..., torch.Tensor]) -> KernelResult:
        shape = self.shape

        def rotate(
            ops: Ops, qkv: torch.Tensor, kv: torch.Tensor, gains: torch.Tensor, *places: torch.Tensor
        ) -> Any:
            norms = HeadNorms(gains[0], gains[1], 1e-6, self.needs.norm_offset)
            kv = kv.to(fp8.FP8) if shape.in_fp8 else kv
            queries = [ops.rotate_and_store(qkv, each, TokenPositions(*places), kv) for each in (None, norms)]
            if self.needs.rotary_rows:
                shifted = TokenPositions(*places)._replace(rotary_rows=places[0].flip(0))
                queries.append(ops.rotate_and_store(qkv, norms, shifted, kv))
            return [*queries, kv]

        qkv = random(3, (shape.query_heads + 2 * shape.kv_heads) * shape.head_dim)
        kv = random(2, 3, shape.page_size, shape.kv_heads, shape.head_dim)
        positions, pages = (_on_cpu(each, dtype=torch.int32) for each in ([0, 15, 70], [2, 2, 1]))
        table = random(71, self.needs.rotated).float()
        return self._compare(
            "rotation and KV write", rotate, qkv, kv, random(2, shape.head_dim), positions, pages, table
        )

    def _experts(self, random: Callable[..., torch.Tensor], rows: int) -> KernelResult:
        def run(ops: Ops, hidden: torch.Tensor, scores: torch.Tensor, *weights: torch.Tensor) -> Any:
            if self.needs.clamped_gate:  # its matrices are held transposed, and any row will do as a bias
                gate_and_up, down = (weight.mT.contiguous() for weight in weights)
                gate = ClampedGate(gate_and_up[:, 0].contiguous(), down[:, 0].contiguous(), 1.5, 1.7)
                return [
                    ops.experts(
                        hidden, scores, Routing(2, True, 1), Matrix(gate_and_up.mT), Matrix(down.mT), gate
                    )
                ]
            first, second = (quantise(each, self.needs.quantization) for each in weights)
            return [
                ops.experts(hidden, scores, Routing(2, True, 1), first, second)
            ]  # 0 and 4 are other ranks'

        size, inner = self.hidden_size, fp8.BLOCK
        scores = random(rows, 5).float() + _on_cpu([1e-4, 2e-4, 3e-4, 4e-4, 5e-4])  # no ties
        weights = random(3, 2 * inner, size) * size**-0.5, random(3, size, inner)
        return self._compare(f"experts of {rows} rows", run, random(rows, size), scores, *weights)

    def _delta_rule(
        self, random: Callable[..., torch.Tensor], shape: RecurrentShape
    ) -> Iterator[KernelResult]:
        starts = np.array([0, 1, 4, 74])  # fla works in chunks of 64
        log_decays, rates = random(2, starts[-1], shape.value_heads).float().sigmoid()
        inputs = random(starts[-1], shape.history[1]), log_decays.log(), rates
        states = random(3, *shape.matrices).float()

        def chunks(ops: Ops, states: torch.Tensor, *inputs: torch.Tensor) -> Any:
            return ops.delta_chunks(DeltaInputs(*inputs), states, starts)

        def step(
            runs: torch.Tensor | None,
            ops: Ops,
            histories: torch.Tensor,
            states: torch.Tensor,
            slots: torch.Tensor,
            weights: torch.Tensor,
            *inputs: torch.Tensor,
        ) -> Any:
            given = DeltaInputs(*(each[: len(slots) if runs is None else 5] for each in inputs))
            rows = slots, slots == 0, None if runs is None else runs.to(slots.device)
            convolved = ops.convolve_step(given.channels, weights, histories, *rows)
            return [convolved, histories, ops.delta_step(given, states, *rows), states]

        slots, weights = _on_cpu([2, 0], dtype=torch.int32), random(shape.history[1], shape.taps)
        arguments = random(3, *shape.history).float(), states, slots, weights, *inputs
        yield self._compare("delta rule over chunks", chunks, states, *inputs)
        yield self._compare("convolution and delta rule step", partial(step, None), *arguments)
        if self.draft_tokens:
            runs = _on_cpu([[0, 3, 2], [3, 2, 1]], dtype=torch.int32)
            yield self._compare("convolution and delta rule over drafts", partial(step, runs), *arguments)

    def _sampling(self, logits: torch.Tensor) -> KernelResult:
        def draw(ops: Ops, device: torch.device) -> torch.Tensor:
            integers = _on_cpu([[1, 2, 3, 4], [5, 6, 7, 8], [0, 0, 20, 0], [0, 0, 1, 0]], dtype=torch.int32)
            floats = _on_cpu([[0, 1, 0.7, 1.3], [1, 1, 0.9, 1], [0, 0, 0, 0.1]], dtype=torch.float32)
            (low, high, top_k, filtered), (temperature, top_p, min_p) = integers.to(device), floats.to(device)
            tokens, logprobs = torch.empty_like(low), torch.empty_like(top_p)
            rows = SamplingRows(low, high, temperature, top_k, top_p, min_p, filtered)
            ops.sample(logits.to(device), rows, self.vocab_limit, (tokens, logprobs))
            return torch.stack([tokens.cpu().float(), logprobs.cpu()])

        error = (draw(self.ops, self.device) - draw(ReferenceOps(), CPU)).abs().max().item()
        return KernelResult("sampling", error, LOGPROB_TOLERANCE)

    def _attention(
        self, random: Callable[..., torch.Tensor], attention: Attention, shape: AttentionShape
    ) -> Iterator[KernelResult]:
        reference, sinks = ReferenceAttention(shape, CPU), random(shape.query_heads)
        length = min(self.max_length, (shape.window or 0) + 2 * shape.page_size + 5)

        def scoring(device: torch.device) -> AttentionScoring:
            if shape.has_plain_scoring:
                return AttentionScoring()
            return AttentionScoring(0.1, self.needs.soft_cap, sinks.to(device) if self.needs.sinks else None)

        rows, many = min(self.max_rows, 8), min(self.max_rows, FLASHINFER_ROWS.start)
        shared = math.ceil(length / shape.page_size) - 1
        pages = np.array([[*range(shared, 0, -1), shared + 1 + row] for row in range(many)], np.int32)
        kv = random(2, shared + many + 1, shape.page_size, shape.kv_heads, shape.head_dim).to(shape.kv_dtype)

        def compare(name: str, tokens: int, plan: Callable[[Attention], Any]) -> KernelResult:
            query = random(tokens, shape.query_heads, shape.head_dim) * 2
            found = plan(attention)(query.to(self.device), kv.to(self.device), scoring(self.device))
            expected = plan(reference)(query.float(), kv.float(), scoring(CPU))
            return self._judge(f"sliding {name}" if shape.window else name, [found], [expected])

        queries = min(length - 1, 2 * shape.page_size + 4)
        prefill = PrefillBatch([PrefillChunk(np.zeros(queries, np.int32), length - queries, pages[0])], [])
        yield compare("prefill attention", queries, lambda each: each.plan_prefill(prefill))
        if self.max_length > LONG_CHUNK:
            long_pages = np.resize(pages[0], LONG_CHUNK // shape.page_size)
            yield compare(
                "attention of a long prefill", queries, partial(_plan_long_prefill, queries, long_pages)
            )

        def batch_of(count: int) -> DecodeBatch:
            last = np.maximum(length - 1 - np.arange(count, dtype=np.int32), shared * shape.page_size)
            return DecodeBatch(last, last, last, last, pages[:count], np.full(count, shared, np.int32), last)

        for name, step in (
            ("decode attention", DecodeShape(rows)),
            ("decode attention of many rows", DecodeShape(many)),
            ("group attention", DecodeShape(rows, True)),
        ):
            if not step.grouped or step in attention.graph_shapes:
                yield compare(name, step.tokens, partial(_plan_decode, batch_of(step.tokens), step))
        if self.draft_tokens:
            batch = batch_of(rows)
            counts = np.minimum(1 + np.arange(rows) % 2, batch.positions + 1 - shared * shape.page_size)
            verifying, runs = _verifying(batch, counts)
            yield compare(
                "verifying attention",
                verifying.most_tokens,
                lambda each: partial(_verify, each, verifying, runs),
            )


def _random(generator: torch.Generator, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=generator, device=CPU).to(dtype)


def _add_and_norm(
    offset: float, ops: Ops, hidden: torch.Tensor, residual: torch.Tensor, gain: torch.Tensor
) -> list[torch.Tensor]:
    return [ops.add_rms_norm(hidden, residual, gain, 1e-6, offset), residual]


def _products(gelu: bool, ops: Ops, hidden: torch.Tensor, weight: torch.Tensor) -> list[torch.Tensor]:
    return [
        ops.linear(hidden, Matrix(weight), None, False),
        ops.linear(hidden, Matrix(weight), None, True, gelu),
        ops.logits(hidden, weight),
    ]


def _plan_long_prefill(queries: int, pages: np.ndarray, attention: Attention) -> Any:
    """For the last queries of a long chunk. The reference, which is slow, is spared the others."""
    tokens = queries if isinstance(attention, ReferenceAttention) else LONG_CHUNK
    chunk = PrefillChunk(np.zeros(tokens, np.int32), LONG_CHUNK - tokens, pages)
    attend = attention.plan_prefill(PrefillBatch([chunk], []))
    padding = 0, 0, 0, 0, tokens - queries, 0
    return lambda query, kv, scoring: attend(F.pad(query, padding), kv, scoring)[-queries:]


def _plan_decode(batch: DecodeBatch, shape: DecodeShape, attention: Attention) -> Any:
    return attention.plan_decode(batch, shape)[1]


def _verifying(batch: DecodeBatch, counts: np.ndarray) -> tuple[DecodeBatch, Runs]:
    """Each row gets `counts` tokens, which end at its position."""
    positions, owners = batch.positions + 1 - counts, np.repeat(np.arange(len(batch)), counts)
    drafting = Drafting(len(owners) - len(batch), True, batch.positions, positions, positions, [], False)
    table = np.column_stack([np.cumsum(counts) - counts, counts, positions])
    runs = Runs(*(_on_cpu(values, dtype=torch.int32) for values in (table, owners)))
    return replace(batch, positions=positions.astype(np.int32), drafting=drafting), runs


def _verify(
    attention: Attention,
    batch: DecodeBatch,
    runs: Runs,
    query: torch.Tensor,
    kv: torch.Tensor,
    scoring: AttentionScoring,
) -> torch.Tensor:
    runs = Runs(*(values.to(query.device) for values in runs))
    return attention.plan_decode(batch, runs=runs)[1](query, kv, scoring)
