"""Runs the scheduler's batches on the device, without waiting for them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from rollout.batches import (
    SAMPLING_FIELDS,
    SCRATCH_PAGE,
    TOKEN_ON_DEVICE,
    DecodeBatch,
    PrefillBatch,
    PrefillChunk,
    PromptScores,
)
from rollout.engine.decode_inputs import DecodeInputs
from rollout.engine.graphs import DecodeGraphs
from rollout.memory.device_memory import DeviceMemory
from rollout.models.decoder import Decoder
from rollout.models.layers import Step
from rollout.models.rotary import fill_rotary_table
from rollout.ops.backend import (
    Attend,
    Attention,
    AttentionShape,
    DecodeShape,
    Ops,
    Placement,
    Recur,
    RecurrentShape,
    upload,
)
from rollout.ops.recurrent import RecurrentState
from rollout.scheduler.scheduler import Limits
from rollout.types import Alternatives

PAGES_PER_COPY = 64  # bounds the temporary that copying pages needs


@dataclass(frozen=True)
class PendingTokens:
    """A decode step that has been launched, and where its results will land on the host."""

    batch: DecodeBatch
    results: torch.Tensor
    arrived: torch.cuda.Event | None
    alternatives: dict[int, Alternatives]
    """By row, for those that asked."""

    def wait(self) -> tuple[np.ndarray, np.ndarray, dict[int, Alternatives]]:
        if self.arrived is not None:
            self.arrived.synchronize()
        tokens, logprobs = self.results.numpy()[:, : len(self.batch)]
        return tokens, logprobs.view(np.float32), self.alternatives


class ModelRunner:
    def __init__(
        self,
        model: Decoder,
        backend: tuple[Ops, Attention],
        memory: DeviceMemory,
        shape: AttentionShape,
        limits: Limits,
        *,
        layers: int,
        recurrent: RecurrentShape | None,
        frequencies: torch.Tensor,
        vocab_limit: int,
    ) -> None:
        self._model = model
        self._ops, self._attention = backend
        self._memory = memory
        self._page_size = shape.page_size
        self._vocab_limit = vocab_limit
        self._graphs: DecodeGraphs | None = None
        rows = limits.max_batch_size
        kv_shape = [layers, 2, limits.pages + 1, shape.page_size, shape.kv_heads, shape.head_dim]
        self._kv_cache = memory.discarded("KV cache", kv_shape, shape.kv_dtype)
        slots = limits.snapshot_slots.stop
        self._states = RecurrentState(recurrent, memory, slots, self._ops) if recurrent else None
        self._rotary_table = memory.rebuilt(
            "rotary table",
            [limits.max_model_len, 2 * len(frequencies)],
            torch.float32,
            partial(fill_rotary_table, frequencies),
        )
        memory.resident(lambda: [frequencies])
        self._inputs = DecodeInputs(memory, rows, shape.page_size)
        self._last_tokens = memory.discarded("last tokens", [rows + 1], torch.int32)
        self._results = memory.discarded("decode results", [2, rows], torch.int32)
        self._hidden = memory.discarded("last hidden states", [rows, model.head.shape[1]], shape.dtype)

    @property
    def uses_graphs(self) -> bool:
        return self._graphs is not None

    def warm_up(self) -> None:
        """Run every kernel path once, so that none is first compiled, or first fails, mid-run."""
        if self._attention.graph_shapes:
            scratch = np.full(1, SCRATCH_PAGE, np.int32)
            self.prefill(PrefillBatch([PrefillChunk(np.zeros(2, np.int32), 0, scratch)], []))
        if self._attention.graph_shapes and self._model.ranks.can_be_captured:
            self._graphs = DecodeGraphs(self._memory, self._attention.graph_shapes, self._prepare_capture)

    def prefill(self, batch: PrefillBatch) -> None:
        if batch.chunks:
            self._run_chunks(batch)
        for first in range(0, len(batch.page_copies), PAGES_PER_COPY):
            copies = np.array(batch.page_copies[first : first + PAGES_PER_COPY])
            sources, destinations = upload(copies, self._memory.device).T
            self._kv_cache[:, :, destinations] = self._kv_cache[:, :, sources]
        if self._states:
            self._states.copy(batch.state_copies)

    def decode(self, batch: DecodeBatch) -> PendingTokens:
        self._inputs.write(batch)
        shape, attend = self._attention.plan_decode(batch)
        if self._graphs is None:
            self._decode_on_device(shape.rows, attend)
        else:
            self._graphs.replay(shape)
        alternatives = self._alternatives(batch) if batch.sampling["top_logprobs"].any() else {}
        if not self._results.is_cuda:
            return PendingTokens(batch, self._results.clone(), None, alternatives)
        results, arrived = self._results.to("cpu", non_blocking=True), torch.cuda.Event()
        arrived.record()
        return PendingTokens(batch, results, arrived, alternatives)

    def close(self) -> None:
        if self._graphs is not None:
            self._graphs.close()
            self._graphs = None

    def _run_chunks(self, batch: PrefillBatch) -> None:
        columns = []
        for chunk in batch.chunks:
            positions = np.arange(chunk.start, chunk.end, dtype=np.int32)
            columns.append((chunk.tokens, positions, chunk.pages[positions // self._page_size]))
        device = self._memory.device
        tokens, *places = (upload(np.concatenate(parts), device) for parts in zip(*columns, strict=True))
        recur = self._states.plan_prefill(batch) if self._states else None
        hidden = self._model(tokens, self._step(self._attention.plan_prefill(batch), recur, *places))
        if any(chunk.scores for chunk in batch.chunks):
            lengths = [len(chunk.tokens) for chunk in batch.chunks]
            for chunk, part in zip(batch.chunks, hidden.split(lengths), strict=True):
                for scores in chunk.scores:
                    self._score(scores, chunk.start, part)

    def _score(self, scores: PromptScores, start: int, hidden: torch.Tensor) -> None:
        del scores.logprobs[start:], scores.alternatives[start:]  # a sleep restarts a prefill
        for first in range(0, min(len(hidden), len(scores.targets) - start), len(self._hidden)):
            rows = hidden[first : first + len(self._hidden)]  # no more logits than a decode step has
            targets = upload(scores.targets[start + first :][: len(rows)].astype(np.int64), hidden.device)
            logprobs = self._model.logits(rows[: len(targets)], self._ops).log_softmax(-1)
            scores.logprobs += logprobs.gather(1, targets[:, None])[:, 0].tolist()
            scores.alternatives += (
                self._likeliest(logprobs, [scores.top] * len(targets)) if scores.top else []
            )

    def _alternatives(self, batch: DecodeBatch) -> dict[int, Alternatives]:
        """Outside the graph, and with a wait for the device, since few requests ask for them."""
        rows, device = np.flatnonzero(batch.sampling["top_logprobs"]), self._memory.device
        temperatures = upload(batch.sampling["temperature"][rows, None], device)
        logits = self._model.logits(self._hidden[upload(rows, device)], self._ops)
        logprobs = (logits / temperatures.masked_fill(temperatures == 0, 1)).log_softmax(-1)
        likeliest = self._likeliest(logprobs, batch.sampling["top_logprobs"][rows].tolist())
        return dict(zip(rows.tolist(), likeliest, strict=True))

    def _likeliest(self, logprobs: torch.Tensor, counts: list[int]) -> list[Alternatives]:
        values, tokens = logprobs[:, : self._vocab_limit].topk(min(max(counts), self._vocab_limit))
        rows = zip(tokens.tolist(), values.tolist(), counts, strict=True)
        return [dict(zip(ids[:count], each, strict=False)) for ids, each, count in rows]

    def _decode_on_device(self, rows: int, attend: Attend) -> None:
        """Reads and writes only fixed buffers, which lets a graph replay it."""
        field = partial(self._inputs.field, rows=rows)
        given, slots = field("tokens"), field("slots")
        tokens = torch.where(given == TOKEN_ON_DEVICE, self._last_tokens.index_select(0, slots), given)
        recur = self._states.plan_decode(slots, field("positions")) if self._states else None
        hidden = self._model(tokens, self._step(attend, recur, field("positions"), field("write_pages")))
        logits = self._model.logits(hidden, self._ops)
        drawn, logprobs = self._results[0, :rows], self._results[1, :rows].view(torch.float32)
        self._ops.sample(logits, self._inputs.sampling(rows), self._vocab_limit, (drawn, logprobs))
        self._last_tokens[slots] = drawn
        self._hidden[:rows] = hidden

    def _step(
        self, attend: Attend, recur: Recur | None, positions: torch.Tensor, write_pages: torch.Tensor
    ) -> Step:
        placement = Placement(positions, write_pages, self._rotary_table)
        return Step(self._ops, attend, placement, self._kv_cache, recur)

    def _prepare_capture(self, shape: DecodeShape) -> Callable[[], None]:
        zero = np.zeros(1, np.int32)
        pages = np.full((1, 1), SCRATCH_PAGE, np.int32)
        batch = DecodeBatch(zero, zero, zero, zero, pages, zero, np.zeros(1, SAMPLING_FIELDS))
        self._inputs.write(batch)
        _, attend = self._attention.plan_decode(batch, shape)
        return partial(self._decode_on_device, shape.rows, attend)
