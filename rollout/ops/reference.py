"""The back end in plain PyTorch. It runs the CPU, and is what the GPU kernels are tested against."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from rollout.images.layout import Span
from rollout.ops import fp8, noise
from rollout.ops.backend import (
    NORM_EPS,
    PLAIN_SCORING,
    Attend,
    AttentionScoring,
    AttentionShape,
    ClampedGate,
    DecodeShape,
    DeltaInputs,
    HeadNorms,
    Matrix,
    Routing,
    Runs,
    SamplingRows,
    TokenPositions,
    upload,
)
from rollout.ops.batches import DecodeBatch, PrefillBatch
from rollout.ops.page_lists import running_total
from rollout.ops.quantization import dequantise

# Decode gathers KV for several rows at once; this bounds the copy.
GATHER_TOKENS = 16_384


class ReferenceOps:
    def rms_norm(
        self, hidden: torch.Tensor, weight: torch.Tensor, eps: float, offset: float = 0.0
    ) -> torch.Tensor:
        return F.rms_norm(hidden.float(), weight.shape, weight.float() + offset, eps).to(hidden.dtype)

    def add_rms_norm(
        self,
        hidden: torch.Tensor,
        residual: torch.Tensor,
        weight: torch.Tensor,
        eps: float,
        offset: float = 0.0,
    ) -> torch.Tensor:
        return self.rms_norm(residual.add_(hidden), weight, eps, offset)

    def linear(
        self, hidden: torch.Tensor, weight: Matrix, bias: torch.Tensor | None, gated: bool, gelu: bool = False
    ) -> torch.Tensor:
        values, adapter = dequantise(weight, hidden.dtype), weight.adapter
        if adapter is None:
            product = F.linear(hidden, values, bias)
        else:  # summed before any rounding, which would lose a small share
            product = adapter.share(hidden).addmm_(hidden, values.T)
            product = product if bias is None else product.add_(bias)
        if not gated:
            return product
        gate, up = product.chunk(2, dim=-1)
        return (F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)) * up

    def experts(
        self,
        hidden: torch.Tensor,
        scores: torch.Tensor,
        routing: Routing,
        gate_and_up: Matrix,
        down: Matrix,
        clamped: ClampedGate | None = None,
        record: torch.Tensor | None = None,
    ) -> torch.Tensor:
        shares, choices = scores.softmax(-1).topk(routing.chosen)
        if routing.renormalise:
            shares = shares / shares.sum(-1, keepdim=True)
        if record is not None:
            record.copy_(choices)
        choices = choices - routing.first
        output = torch.zeros_like(hidden, dtype=torch.float32)
        for expert in sorted(set(choices.flatten().tolist()) & set(range(len(down.values)))):
            tokens, places = torch.where(choices == expert)
            first, second = gate_and_up.of_expert(expert), down.of_expert(expert)
            if clamped is None:
                result = self.linear(self.linear(hidden[tokens], first, None, True), second, None, False)
            else:
                product = self.linear(hidden[tokens], first, clamped.gate_and_up_bias[expert], False)
                gates = product[:, ::2].clamp(max=clamped.limit)
                ups = product[:, 1::2].clamp(-clamped.limit, clamped.limit)
                inner = gates * (gates * clamped.sharpness).sigmoid() * (ups + 1)
                result = self.linear(inner, second, clamped.down_bias[expert], False)
            output[tokens] += result * shares[tokens, places, None]
        return output.to(hidden.dtype)

    def convolve_step(
        self,
        channels: torch.Tensor,
        weights: torch.Tensor,
        histories: torch.Tensor,
        slots: torch.Tensor,
        is_new: torch.Tensor,
        runs: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if runs is not None:

            def step(tokens: torch.Tensor, *rows: Any) -> torch.Tensor:
                return self.convolve_step(channels[tokens], weights, *rows)

            return _token_by_token(step, torch.zeros_like(channels), histories, slots, is_new, runs)
        window = torch.cat(
            [histories[slots].masked_fill_(is_new[:, None, None], 0), channels[:, None]], dim=1
        )
        histories[slots] = window[:, 1:]
        return F.silu((window * weights.T).sum(1)).to(channels.dtype)

    def delta_chunks(
        self, inputs: DeltaInputs, states: torch.Tensor, starts: np.ndarray
    ) -> tuple[torch.Tensor, torch.Tensor]:
        states, lengths = states.clone(), np.diff(starts)
        slots = torch.arange(len(lengths), device=states.device)
        runs = upload(np.column_stack([starts[:-1], lengths, lengths]), states.device)
        return self.delta_step(inputs, states, slots, slots < 0, runs), states

    def delta_step(
        self,
        inputs: DeltaInputs,
        states: torch.Tensor,
        slots: torch.Tensor,
        is_new: torch.Tensor,
        runs: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if runs is not None:

            def step(tokens: torch.Tensor, *rows: Any) -> torch.Tensor:
                return self.delta_step(DeltaInputs(*(each[tokens] for each in inputs)), *rows)

            output = inputs.channels.new_zeros(len(inputs.channels), states.shape[1], states.shape[3])
            return _token_by_token(step, output, states, slots, is_new, runs)
        *vectors, value = (each.float() for each in inputs.split(states))
        query, key = (
            (each / (each.square().sum(-1, keepdim=True) + NORM_EPS).sqrt())
            .repeat_interleave(value.shape[1] // each.shape[1], dim=1)
            .unsqueeze(-1)
            for each in vectors
        )
        state = states[slots].masked_fill_(is_new[:, None, None, None], 0)
        state *= inputs.log_decays.exp()[..., None, None]
        state += key * ((value - (state * key).sum(2)) * inputs.rates[..., None])[:, :, None]
        states[slots] = state
        return ((state * query).sum(2) / math.sqrt(states.shape[2])).to(inputs.channels.dtype)

    def rotate_and_store(
        self, qkv: torch.Tensor, norms: HeadNorms | None, token_positions: TokenPositions, kv: torch.Tensor
    ) -> torch.Tensor:
        page_size, kv_heads, head_dim = kv.shape[2:]
        heads = qkv.view(len(qkv), -1, head_dim).float()
        query, key, value = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        if norms is not None:
            query = self.rms_norm(query, norms.query, norms.eps, norms.offset)
            key = self.rms_norm(key, norms.key, norms.eps, norms.offset)
        rows = (
            token_positions.positions if token_positions.rotary_rows is None else token_positions.rotary_rows
        )
        cos, sin = token_positions.rotary_table[rows, None].chunk(2, dim=-1)

        def rotate(vectors: torch.Tensor) -> torch.Tensor:
            first, second, rest = vectors.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], dim=-1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(qkv.dtype)

        offsets = token_positions.positions % page_size
        kv[0, token_positions.write_pages, offsets] = fp8.saturate(rotate(key), kv.dtype)
        kv[1, token_positions.write_pages, offsets] = fp8.saturate(value, kv.dtype)
        return rotate(query)

    def logits(self, hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return F.linear(hidden, weight).float()

    def sample(
        self,
        logits: torch.Tensor,
        rows: SamplingRows,
        vocab_limit: int,
        out: tuple[torch.Tensor, torch.Tensor],
    ) -> None:
        tokens, logprobs = out
        settings = zip(*(column.tolist() for column in rows), strict=True)
        for row, (key_low, key_high, temperature, top_k, top_p, min_p, filtered) in enumerate(settings):
            scaled = logits[row] / (temperature or 1.0)
            kept = scores = scaled[:vocab_limit]
            if temperature > 0:
                kept = _filter(kept, top_k, top_p, min_p)
                scores = kept + torch.from_numpy(noise.gumbel(key_low, key_high, vocab_limit)).to(kept.device)
            token = scores.argmax()
            tokens[row] = token
            logprobs[row] = (kept if filtered else scaled).log_softmax(0)[token]

    def logprobs_of(
        self, logits: torch.Tensor, tokens: torch.Tensor, temperatures: torch.Tensor, vocab_limit: int
    ) -> torch.Tensor:
        scaled = logits / temperatures.masked_fill(temperatures == 0, 1)[:, None]
        return scaled.log_softmax(1).gather(1, tokens.long()[:, None])[:, 0]


def _filter(scaled: torch.Tensor, top_k: int, top_p: float, min_p: float) -> torch.Tensor:
    """Each filter is a threshold, so tokens that tie with the last one kept are kept too."""
    if 0 < top_k < len(scaled):
        scaled = scaled.masked_fill(scaled < scaled.topk(top_k).values[-1], -math.inf)
    if top_p < 1:
        ordered = scaled.sort(descending=True).values
        last = (ordered.softmax(0).cumsum(0) < top_p).sum().clamp(max=len(scaled) - 1)
        scaled = scaled.masked_fill(scaled < ordered[last], -math.inf)
    if min_p > 0:
        scaled = scaled.masked_fill(scaled < scaled.max() + math.log(min_p), -math.inf)
    return scaled


class ReferenceAttention:
    def __init__(self, shape: AttentionShape, device: torch.device) -> None:
        self.graph_shapes: list[DecodeShape] = []
        self._page_size = shape.page_size
        self._window = shape.window
        self._device = device

    def plan_prefill(self, batch: PrefillBatch) -> Attend:
        runs = [
            self._plan_run(chunk.pages[None], np.arange(chunk.start, chunk.end)[None])
            for chunk in batch.chunks
        ]
        return _concatenated(runs, [len(chunk.tokens) for chunk in batch.chunks])

    def plan_spans(self, batch: PrefillBatch, spans: list[Span], causal: Attend) -> Attend:
        """As `causal`, but for the tokens of `spans`, each of which sees all of its own."""
        runs = [
            self._plan_run(batch.chunks[span.part].pages[None], np.array([span.positions]), is_causal=False)
            for span in spans
        ]

        def attend(
            query: torch.Tensor, kv: torch.Tensor, scoring: AttentionScoring = PLAIN_SCORING
        ) -> torch.Tensor:
            output = causal(query, kv, scoring)
            for span, run in zip(spans, runs, strict=True):
                output[span.rows] = run(query[span.rows], kv, scoring)
            return output

        return attend

    def plan_decode(
        self, batch: DecodeBatch, shape: DecodeShape | None = None, runs: Runs | None = None
    ) -> tuple[DecodeShape, Attend]:
        if runs is None or not batch.verifies:
            return DecodeShape(len(batch)), self._plan_tokens(batch.pages, batch.positions)

        @cache
        def plan() -> Attend:
            """Made by the first layer, when the runs are known. Padding reads the first row's first key."""
            _, counts, first_positions = runs.table[: len(batch)].cpu().numpy().T
            owners = np.repeat(np.arange(len(batch)), counts)
            positions = first_positions[owners] + np.arange(len(owners)) - running_total(counts)[owners]
            padding = 0, batch.most_tokens - len(owners)
            return self._plan_tokens(batch.pages[np.pad(owners, padding)], np.pad(positions, padding))

        return DecodeShape(batch.most_tokens, verifies=True), lambda *inputs: plan()(*inputs)

    def _plan_tokens(self, pages: np.ndarray, positions: np.ndarray) -> Attend:
        size = max(1, GATHER_TOKENS // min(int(positions.max()) + 1, self._window or GATHER_TOKENS))
        spans = [slice(first, first + size) for first in range(0, len(positions), size)]
        runs = [self._plan_run(pages[span], positions[span, None]) for span in spans]
        return _concatenated(runs, [len(positions[span]) for span in spans])

    def _plan_run(self, pages: np.ndarray, query_positions: np.ndarray, is_causal: bool = True) -> Attend:
        """Attention for [sequences, queries] positions, over [sequences, pages] of KV."""
        window = self._window or int(query_positions.max()) + 1
        firsts, lasts = np.maximum(query_positions[:, :1] - window + 1, 0), query_positions[:, -1:]
        key_positions = firsts + np.arange((lasts - firsts).max() + 1)
        # Past its end a sequence rereads its last token: unwritten KV may be NaN, which no mask hides.
        written = np.minimum(key_positions, lasts)
        page_ids = np.take_along_axis(pages, written // self._page_size, axis=1)
        places = [
            upload(part.astype(np.int64), self._device) for part in (page_ids, written % self._page_size)
        ]
        ages = query_positions[:, None, :, None] - key_positions[:, None, None, :]
        visible = upload(((ages >= 0) | (not is_causal)) & (ages < window), self._device)

        def attend(
            query: torch.Tensor, kv: torch.Tensor, scoring: AttentionScoring = PLAIN_SCORING
        ) -> torch.Tensor:
            key, value = (half[places[0], places[1]].transpose(1, 2).to(query.dtype) for half in kv)
            query = query.unflatten(0, query_positions.shape).transpose(1, 2)
            return dense_attention(query, key, value, visible, scoring).transpose(1, 2).flatten(0, 1)

        return attend


def dense_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    visible: torch.Tensor,
    scoring: AttentionScoring,
) -> torch.Tensor:
    """Over [sequences, heads, tokens, head size]."""
    if scoring.soft_cap is None and scoring.sinks is None:
        return F.scaled_dot_product_attention(
            query, key, value, visible, scale=scoring.scale, enable_gqa=True
        )
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
    scores = query.float() @ key.float().mT * (scoring.scale or query.shape[-1] ** -0.5)
    if scoring.soft_cap is not None:
        scores = (scores / scoring.soft_cap).tanh() * scoring.soft_cap
    scores = scores.masked_fill(~visible, -math.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if scoring.sinks is not None:
        total = total.logaddexp(scoring.sinks.float()[:, None, None])
    return ((scores - total).exp() @ value.float()).to(query.dtype)


def _concatenated(runs: list[Attend], sizes: list[int]) -> Attend:
    return lambda query, kv, scoring=PLAIN_SCORING: torch.cat(
        [run(part, kv, scoring) for run, part in zip(runs, query.split(sizes), strict=True)]
    )


def _token_by_token(
    step: Callable[..., torch.Tensor],
    output: torch.Tensor,
    states: torch.Tensor,
    slots: torch.Tensor,
    is_new: torch.Tensor,
    runs: torch.Tensor,
) -> torch.Tensor:
    """Runs of tokens, by a `step` that takes one for each row. They work on copies of their states."""
    firsts, counts, kept = runs.long().T
    copies = states[slots]
    for offset in range(int(counts.max())):
        rows = (counts > offset).nonzero()[:, 0]
        tokens = firsts[rows] + offset
        output[tokens] = step(tokens, copies, rows, is_new[rows] & (offset == 0))
        last_kept = rows[kept[rows] == offset + 1]
        states[slots[last_kept]] = copies[last_kept]
    return output
