"""Runs the scheduler's batches on the device, without waiting for them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from rollout.engine.cache_layout import CacheLayout
from rollout.engine.decode_inputs import DraftedInputs, PlainInputs
from rollout.engine.graphs import DecodeGraphs
from rollout.engine.image_steps import ImageSteps
from rollout.engine.kv_cache import KvCache
from rollout.engine.placeholders import sample_without
from rollout.engine.redraw import ROWS_AT_ONCE, redraw
from rollout.engine.scheduler.limits import Limits
from rollout.images.layout import ImageRow
from rollout.memory.device_memory import DeviceMemory
from rollout.models.interface import Model
from rollout.models.vision.tower import Tower
from rollout.ops.backend import Attend, DecodeShape, SamplingRows, upload
from rollout.ops.batches import (
    SAMPLING_FIELDS,
    SCRATCH_PAGE,
    DecodeBatch,
    DecodeResults,
    Drafting,
    NewSequences,
    PrefillBatch,
    PrefillChunk,
    PromptScores,
    TokenMasks,
)
from rollout.ops.recurrent import Verification
from rollout.ops.selection import Backend
from rollout.types import Alternatives

Overrule = Callable[[SamplingRows, torch.Tensor], None]
"""May overwrite a step's tokens, on the device, once the sampler has drawn them."""


@dataclass(frozen=True)
class PendingTokens:
    """A decode step that has been launched."""

    batch: DecodeBatch
    wait: Callable[[], DecodeResults]


class ModelRunner:
    def __init__(
        self,
        model: Model,
        backend: Backend,
        memory: DeviceMemory,
        layout: CacheLayout,
        limits: Limits,
        *,
        vocab_limit: int,
        placeholder_ids: list[int],
        tower: Tower | None,
    ) -> None:
        self._model = model
        self._ops, self._graph_shapes = backend.ops, backend.attentions[0].graph_shapes
        self._memory = memory
        self._vocab_limit = vocab_limit
        self._graphs: DecodeGraphs | None = None
        rows = limits.max_batch_size
        self._cache = KvCache(layout, limits, memory, backend)
        self._inputs = (
            DraftedInputs(backend.drafter, memory, limits)
            if limits.draft_tokens
            else PlainInputs(memory, rows, limits.page_size)
        )
        hidden_shape = [max(rows, limits.verified_tokens), model.output_width]
        self._hidden = memory.discarded("last hidden states", hidden_shape, layout.shape.dtype)
        self._experts = None
        if limits.recorded_experts:
            size = [hidden_shape[0], *limits.recorded_experts]
            self._experts = memory.discarded("chosen experts", size, torch.int16)
        self._images = ImageSteps(tower, memory, rows) if tower else None
        self._placeholders = None
        if placeholder_ids:
            self._placeholders = torch.tensor(placeholder_ids, device=memory.device)
            memory.resident(lambda: [self._placeholders])
        self._overrule: Overrule | None = None
        self._rescores = False

    @property
    def uses_graphs(self) -> bool:
        return self._graphs is not None

    def warm_up(self) -> None:
        """Run every kernel path once, so that none is first compiled, or first fails, mid-run."""
        if self._graph_shapes:
            scratch = np.full(1, SCRATCH_PAGE, np.int32)
            chunk = PrefillChunk(np.zeros(2, np.int32), 0, scratch, window_pages=scratch)
            self.prefill(PrefillBatch([chunk], []))
        if self._graph_shapes and self._model.ranks.can_be_captured and not self._model.waits_for_device:
            self._graphs = DecodeGraphs(self._memory, self._graph_shapes, self._prepare_capture)

    def overrule_draws(self, overrule: Overrule | None, rescores: bool) -> None:
        self._overrule, self._rescores = overrule, rescores
        if self._graphs is not None:
            self._graphs.capture(self._prepare_capture)

    def prefill(self, batch: PrefillBatch) -> np.ndarray | None:
        """If experts are recorded, waits for those of the chunks' tokens."""
        experts = None
        if self._experts is not None:
            experts = self._experts.new_empty(batch.token_count, *self._experts.shape[1:])
        if batch.chunks:
            self._run_chunks(batch, experts)
        self._cache.copy(batch)
        return None if experts is None else experts.cpu().numpy()

    def decode(
        self, batch: DecodeBatch, find_masks: Callable[[DecodeBatch], TokenMasks | None]
    ) -> PendingTokens:
        self._write(batch)
        shape, attends = self._cache.plan_decode(batch, None, self._inputs.runs)
        if self._graphs is None:
            self._decode_on_device(shape, attends)
        else:
            self._graphs.replay(shape)
        masks = find_masks(batch) if batch.has_grammars else None
        if masks:
            constrained = self._enforce(masks, batch.slots, shape.tokens).to("cpu", non_blocking=True)
        copied, arrived = self._inputs.results.to("cpu", non_blocking=True, copy=True), None
        experts = None
        if self._experts is not None:
            experts = self._experts[: shape.tokens].to("cpu", non_blocking=True, copy=True)
        if self._inputs.results.is_cuda:
            arrived = torch.cuda.Event()
            arrived.record()

        def wait() -> DecodeResults:
            if arrived is not None:
                arrived.synchronize()
            results = self._inputs.read(batch, copied.numpy())
            if masks:
                by_row = dict(zip(masks.rows.tolist(), constrained.tolist(), strict=True))
                results = replace(results, constrained=by_row)
            return results if experts is None else replace(results, experts=experts.numpy())

        if not batch.sampling["top_logprobs"].any():
            return PendingTokens(batch, wait)
        results = self._with_alternatives(batch, wait())
        return PendingTokens(batch, lambda: results)

    def forget_images(self) -> None:
        """Their features are those of the present weights."""
        if self._images:
            self._images.forget_features()

    def close(self) -> None:
        if self._graphs is not None:
            self._graphs.close()
            self._graphs = None

    def _write(self, batch: DecodeBatch) -> None:
        self._inputs.write(batch)
        if self._images:
            self._images.write(batch)

    def _run_chunks(self, batch: PrefillBatch, experts: torch.Tensor | None) -> None:
        tokens = upload(np.concatenate([chunk.tokens for chunk in batch.chunks]), self._memory.device)
        images = ImageRow.of([(chunk.images, range(chunk.start, chunk.end)) for chunk in batch.chunks])
        step = replace(self._cache.prefill_step(batch, images.spans if images else []), experts=experts)
        if images:
            assert self._images is not None
            step = self._images.prefill_step(step, images)
        hidden = self._model(tokens, step)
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

    def _enforce(self, masks: TokenMasks, slots: np.ndarray, tokens: int) -> torch.Tensor:
        """Replaces the draws that the masks rule out. Returns which of their rows were constrained."""
        inputs, device, constrained = self._inputs, self._memory.device, []
        for first in range(0, len(masks.rows), ROWS_AT_ONCE):
            rows, bits = (each[first : first + ROWS_AT_ONCE] for each in (masks.rows, masks.bits))
            places = inputs.places_of(upload(rows, device))
            new = redraw(
                self._ops,
                self._model.logits(self._hidden[places], self._ops),
                upload(bits, device),
                SamplingRows(*(column[places] for column in inputs.sampling(tokens))),
                self._vocab_limit,
                *(column[places] for column in inputs.draws(tokens)),
            )
            inputs.replace_draws(places, upload(slots[rows], device), new.tokens, new.logprobs)
            constrained.append(new.is_constrained)
        return torch.cat(constrained)

    def _with_alternatives(self, batch: DecodeBatch, results: DecodeResults) -> DecodeResults:
        """Outside the graph, and with a wait for the device, since few requests ask for them."""
        counts, device = results.counts * (batch.sampling["top_logprobs"] > 0), self._memory.device
        rows, columns = np.nonzero(np.arange(results.places.shape[1]) < counts[:, None])
        if not len(rows):
            return results
        temperatures = upload(batch.sampling["temperature"][rows, None], device)
        logits = self._model.logits(self._hidden[upload(results.places[rows, columns], device)], self._ops)
        logprobs = (logits / temperatures.masked_fill(temperatures == 0, 1)).log_softmax(-1)
        likeliest = self._likeliest(logprobs, batch.sampling["top_logprobs"][rows].tolist())
        alternatives: dict[int, list[Alternatives]] = {}
        for row, of_token in zip(rows.tolist(), likeliest, strict=True):
            alternatives.setdefault(row, []).append(of_token)
        return replace(results, alternatives=alternatives)

    def _likeliest(self, logprobs: torch.Tensor, counts: list[int]) -> list[Alternatives]:
        values, tokens = logprobs[:, : self._vocab_limit].topk(min(max(counts), self._vocab_limit))
        rows = zip(tokens.tolist(), values.tolist(), counts, strict=True)
        return [dict(zip(ids[:count], each, strict=False)) for ids, each, count in rows]

    def _decode_on_device(self, shape: DecodeShape, attends: list[Attend]) -> None:
        """Reads and writes only fixed buffers, which lets a graph replay it."""
        tokens = shape.tokens
        with self._inputs.step(tokens) as token_ids:
            step = self._cache.decode_step(self._inputs, shape, attends)
            if self._experts is not None:
                step = replace(step, experts=self._experts[:tokens])
            if self._images:
                step = self._images.decode_step(step, self._inputs.field("owners", tokens))
            hidden = self._model(token_ids, step)
            self._sample(self._model.logits(hidden, self._ops))
        if isinstance(step.recur, Verification):
            assert isinstance(self._inputs, DraftedInputs)
            step.recur.accept(self._inputs.accepted_drafts(tokens))
        self._hidden[:tokens] = hidden

    def _sample(self, logits: torch.Tensor) -> None:
        rows, (drawn, logprobs) = self._inputs.sampling(len(logits)), self._inputs.draws(len(logits))
        if self._placeholders is None:
            self._ops.sample(logits, rows, self._vocab_limit, (drawn, logprobs))
        else:
            sample_without(self._placeholders, self._ops, logits, rows, self._vocab_limit, (drawn, logprobs))
        if self._overrule:
            self._overrule(rows, drawn)
        if self._rescores:
            logprobs.copy_(self._ops.logprobs_of(logits, drawn, rows.temperature, self._vocab_limit))

    def _prepare_capture(self, shape: DecodeShape) -> Callable[[], None]:
        zero = np.zeros(1, np.int32)
        pages = np.full((1, 1), SCRATCH_PAGE, np.int32)
        drafting = Drafting(
            budget=0,
            verifies=shape.verifies,
            reach=zero,
            end_positions=zero + 1,
            prompt_keys=zero,
            new_sequences=[NewSequences([0], zero, 0)],
            resets_draft_table=True,
        )
        batch = DecodeBatch(
            zero, zero, zero, zero, pages, zero, np.zeros(1, SAMPLING_FIELDS), drafting, pages, False, zero
        )
        self._write(batch)
        _, attends = self._cache.plan_decode(batch, shape, self._inputs.runs)
        return partial(self._decode_on_device, shape, attends)
