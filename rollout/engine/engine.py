"""The generation engine: requests, the step loop, sleep and weight updates."""

import os
import secrets
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import chain
from typing import Any, Literal, Self

import torch

from rollout.engine.interrupts import HeldInterrupts
from rollout.engine.plan import EnginePlan
from rollout.engine.requests import Request, Requests, derive_key
from rollout.engine.runner import Overrule, PendingTokens
from rollout.engine.scheduler.scheduler import Counters, Scheduler
from rollout.engine.scheduler.sequence import Drawn
from rollout.engine.sizing import (
    DEFAULT_BATCH_SIZE,
    DEFAULT_PREFILL_TOKENS,
    DEFAULT_UTILIZATION,
    choose_device,
    choose_dtype,
)
from rollout.engine.states import (
    DISCARDED,
    INCOMPLETE,
    require_ready,
    require_sleep_level,
    require_weights_awake,
    wake_tags,
)
from rollout.engine.step_loop import StepLoop
from rollout.errors import RolloutError, require_choice
from rollout.memory.audit import unowned_tensors
from rollout.memory.checksums import checksums_of
from rollout.memory.device_memory import DeviceMemory, Tag
from rollout.memory.shared import MemoryHandle
from rollout.models.adapter import AdapterSpec
from rollout.models.parameters import ADAPTER, BASE, TOWER
from rollout.models.sharding import TensorRanks
from rollout.ops.batches import DecodeBatch, PrefillBatch, TokenMasks
from rollout.ops.selection import DEFAULT_PAGE_SIZE
from rollout.ops.self_check import KernelResult
from rollout.types import AnyPrompt, Group, Sample, SamplingParams
from rollout.weights.adapter_base import choose_model
from rollout.weights.buffers import KeptBuffers
from rollout.weights.files import LOAD_FORMATS, initial_tensors, initial_tower
from rollout.weights.hub import HubModel
from rollout.weights.tower_state import TowerState
from rollout.weights.update import CANCELLED, NamedTensors, WeightUpdate

LOCK_POLL_SECONDS = 0.1  # how long Ctrl-C may wait while another thread has the engine


class Engine:
    """Generates groups of samples, and can give up its device between rollouts.

    `model` is a folder, or NAME or NAME@REVISION on the hub, and may be an adapter; docs/engine.md describes
    the keywords. Calls from several threads take turns, and Ctrl-C in any call leaves the engine whole.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str | torch.device = "auto",
        dtype: str | torch.dtype = "auto",
        page_size: int = DEFAULT_PAGE_SIZE,
        max_model_len: int | None = None,
        gpu_memory_utilization: float = DEFAULT_UTILIZATION,
        kv_cache_tokens: int | None = None,
        max_batch_size: int = DEFAULT_BATCH_SIZE,
        prefill_chunk_tokens: int = DEFAULT_PREFILL_TOKENS,
        group_attention: bool = True,
        backend: str = "auto",
        load_format: str = "safetensors",
        poison_on_wake: bool = False,
        quantization: str | None = None,
        kv_cache_dtype: str = "auto",
        tensor_parallel_group: Any = None,
        exact: bool = False,
        speculation: str | int = "auto",
        record_experts: bool = False,
        implementation: str = "auto",
        adapter: str | os.PathLike[str] | AdapterSpec | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        shared_base: MemoryHandle | None = None,
        images: bool | None = None,
        image_options: Mapping[str, Any] | None = None,
    ) -> None:
        require_choice("load_format", load_format, LOAD_FORMATS)
        self.device = choose_device(device)
        self.dtype = choose_dtype(dtype, self.device.type)
        ranks = TensorRanks.of(tensor_parallel_group)
        self.source = source = choose_model(model, adapter, quantization)
        """The base and the stored adapter that it began with."""
        model, adapter = source.base, source.adapter or adapter
        plan = EnginePlan(
            model,
            self.device,
            self.dtype,
            ranks,
            page_size=page_size,
            backend=backend,
            quantization=source.quantization,
            kv_cache_dtype=kv_cache_dtype,
            exact=exact,
            speculation=speculation,
            implementation=implementation,
            adapter=adapter,
            tokenizer=tokenizer or source.adapter,
            record_experts=record_experts,
            images=images,
            image_options=image_options,
            max_model_len=max_model_len,
            gpu_memory_utilization=gpu_memory_utilization,
            kv_cache_tokens=kv_cache_tokens,
            max_batch_size=max_batch_size,
            prefill_chunk_tokens=prefill_chunk_tokens,
        )
        source.require_adapters_base(load_format)
        self._parameters, self.layout, self.codec = plan.decoder.parameters, plan.layout, plan.text
        self.model_config, self.load_format = plan.config, load_format
        self.implementation = plan.implementation
        """The one in use: native, or transformers."""
        self._shares_base = shared_base is not None
        if shared_base and not (adapter and shared_base.size == self._parameters.base_bytes(self.dtype)):
            raise RolloutError(
                "shared_base needs an adapter, and the model and settings that it was made for."
            )
        tensors: Iterable[tuple[str, torch.Tensor]] = ()
        if not shared_base:
            tensors = initial_tensors(model, plan.config, load_format, self.layout, self.device)
        if self.layout.adapter:  # the checks at the start are of the base alone
            tensors = chain(tensors, self.layout.adapter.zeros())
        if plan.tower:
            tensors = chain(tensors, initial_tower(model, load_format, plan.tower.shapes))
        entropy = ranks.exchange(secrets.randbits(63), self.device)[0]
        commits = HubModel.named(model), HubModel.named(source.adapter)
        fingerprint = derive_key(repr((plan.limits, commits))) >> 1  # fits an int64
        if len(set(ranks.exchange(fingerprint, self.device))) > 1:
            raise RolloutError(
                "The tensor-parallel ranks differ in their settings, their GPUs' sizes or the model's commit."
            )

        self._lock = threading.RLock()
        self._closed = False
        self._scheduler = Scheduler(plan.limits, plan.step_cost)
        self._requests = Requests(
            self.codec, plan.images, self.max_model_len, entropy, plan.limits.recorded_experts
        )
        self._pending: PendingTokens | None = None
        self._update: WeightUpdate | None = None
        self._weights_fault: str | None = "none were loaded"
        self._tower = TowerState(self.layout)
        self._whole_buffers = {BASE} if shared_base else set()
        self._scheduler.weight_version = -1  # the first load commits version 0
        with self._own_modes(), ExitStack() as undo:
            self._memory = memory = DeviceMemory(self.device, poison_on_wake)
            undo.callback(memory.close)
            base = shared_base.open(self.device) if shared_base else None
            self._parameters.allocate(memory, self.dtype, base)
            self._buffers = KeptBuffers(self.layout, self._parameters.targets)
            memory.resident(self._buffers.copies.values)
            self.update_weights(tensors)
            # Or cuBLAS would cut its lasting workspace from a block left by loading, and pin all of it.
            memory.release_cached_blocks()
            self._runner, self._kernel_check = plan.start_runner(memory, group_attention)
            if plan.stored_adapter:
                update = self.begin_update()
                update.write_all(plan.stored_adapter.tensors)
                update.commit(version=0)
            undo.pop_all()
        self._can_sleep = ranks.graphs_survive_sleep or not self._runner.uses_graphs

    @property
    def is_sleeping(self) -> bool:
        """True until both tags are awake."""
        return bool(self._memory.asleep)

    @property
    def is_ready(self) -> bool:
        """True if it can generate: awake, and with whole weights."""
        return not (self._closed or self._memory.asleep or self._weights_fault)

    @property
    def weight_version(self) -> int:
        """0 as loaded, and one more for each committed update."""
        return self._scheduler.weight_version

    @property
    def max_model_len(self) -> int:
        return self._scheduler.limits.max_model_len

    @property
    def kv_cache_tokens(self) -> int:
        return self._scheduler.limits.pages * self._scheduler.limits.page_size

    @property
    def counters(self) -> Counters:
        """Totals since the start: prefilled, cached, drafted and accepted tokens, steps and preemptions."""
        return Counters(**vars(self._scheduler.counters))

    @property
    def has_requests(self) -> bool:
        """True while `step` still has a group to return."""
        return bool(self._requests.open or self._requests.ended)

    @cached_property
    def step_loop(self) -> StepLoop:
        """For callers that share it, in place of `submit` and `step`."""
        return StepLoop(self)

    def generate(
        self, prompts: Iterable[AnyPrompt], params: SamplingParams | Sequence[SamplingParams] | None = None
    ) -> list[Group]:
        """One group for each prompt, in order. If any prompt is refused, none is run."""
        with self._working() as interrupts:
            self._require_ready()
            requests = interrupts.allow_during(self._requests.create_all, prompts, params)
            try:
                for request in requests:
                    interrupts.deliver()
                    self._open(request)
                for request in requests:
                    while request.unfinished:
                        interrupts.deliver()
                        self._advance(interrupts)
                return [self._requests.ended[request.id] for request in requests]
            finally:
                for request in requests:
                    self._withdraw(request)

    def submit(
        self,
        prompt: AnyPrompt,
        params: SamplingParams | None = None,
        *,
        first_sample: int = 0,
        begun: list[Sample] | None = None,
    ) -> int:
        """Queue a prompt and return its request id. Its samples are numbered from `first_sample`.

        `begun` holds the aborted samples of an equal request, which then go on within its token budget.
        """
        request = None
        try:
            with self._working():
                self._require_ready()
                request = self._requests.create(
                    self.codec.encode_with_images(prompt), params, first_sample, begun
                )
                self._open(request)
            return request.id
        except BaseException:
            if request is not None:  # Ctrl-C came, and the caller will never learn its id
                with self._turn():
                    self._withdraw(request)
            raise

    def step(self) -> dict[int, Group]:
        """Run one batch, and return the requests that have ended, by id. Each is returned once."""
        ended: dict[int, Group] = {}
        try:
            with self._working() as interrupts:
                if not self._requests.ended:
                    self._require_ready()
                    self._advance(interrupts)
                interrupts.deliver()
                ended, self._requests.ended = self._requests.ended, {}
            return ended
        except BaseException:
            with self._turn():  # if Ctrl-C came on the way out, the next step returns them
                self._requests.ended = ended | self._requests.ended
            raise

    def abort(self, request_id: int) -> None:
        """End a request; the next `step` returns what it has drawn. Does nothing if it has ended."""
        with self._working():
            if request := self._requests.open.get(request_id):
                self._scheduler.abort(request.sequences)
                self._requests.collect(self._scheduler.take_finished())

    def progress(self, request_id: int, reported: Sequence[int]) -> list[Drawn]:
        """What each sample of an open request has drawn after its first `reported` tokens."""
        with self._lock:
            sequences = self._requests.open[request_id].sequences
            return [
                self._scheduler.drawn(sequence, first)
                for sequence, first in zip(sequences, reported, strict=True)
            ]

    def reset_prefix_cache(self) -> None:
        """Never needed for correctness: sleep and weight updates drop the cache themselves."""
        with self._working():
            self._scheduler.forget_prefixes()

    def sleep(self, level: Literal[1, 2] = 1) -> None:
        """Free the device. Level 1 keeps the weights on the host; level 2 discards them.

        Level 2 keeps an adapter's base, and a vision tower. Unfinished requests go on after the wake.
        """
        require_sleep_level(level)
        if not self._can_sleep:
            raise RolloutError(
                "NCCL would hang after the wake, as it has registered the memory of this engine's graphs. "
                "Set NCCL_GRAPH_REGISTER=0 in every rank's environment before NCCL starts."
            )
        with self._working():
            self._drop_kv()
            self._cancel_update()
            if level == 2:
                self._invalidate_weights(DISCARDED)
            self._memory.back_up({TOWER, *self._whole_buffers})
            self._memory.sleep()

    def wake_up(self, tags: Iterable[Tag] | None = None) -> None:
        """Take back the memory of "weights", "kv_cache" or, by default, both."""
        chosen = wake_tags(tags)
        with self._working():
            if "kv_cache" in self._memory.asleep:
                self._require_no_kv("a sleep")
            self._memory.wake(chosen)

    def update_weights(self, named_tensors: NamedTensors) -> int:
        """Replace every weight, given by its Hugging Face name, and return the new version.

        An engine with an adapter takes that alone, under peft's names, or both.
        """
        with self._turn() as interrupts:
            update = self.begin_update()
            if isinstance(named_tensors, Sequence | Mapping):
                update.write_all(named_tensors)
            else:  # a stream can take any time to come
                interrupts.allow_during(update.write_all, named_tensors)
            return update.commit()

    def begin_update(self) -> WeightUpdate:
        """Start an update that can be fed piece by piece. It cancels any that is unfinished."""
        with self._working():
            require_weights_awake(self._memory.asleep)
            self._cancel_update()
            self._update = WeightUpdate(
                self.layout, self._parameters.targets, self._before_write, self._commit
            )
            return self._update

    def weight_checksums(self) -> dict[str, int]:
        """Of the weights in use, by Hugging Face name. Engines with equal weights and dtype agree."""
        with self._working():
            require_weights_awake(self._memory.asleep)
            checksums = checksums_of(self._parameters.in_use())
            return checksums | {alias: checksums[name] for alias, name in self._parameters.tied.items()}

    def audit(self) -> list[str]:
        """Every tensor on the engine's device that it can reach and that has no wake policy."""
        with self._working():
            self._record_pending()
            return unowned_tensors(self._memory, {"engine": self})

    def kernel_results(self) -> list[KernelResult]:
        with self._working():
            self._require_ready()
            return list(self._kernel_check.results())

    def overrule_draws(self, overrule: Overrule | None, rescores: bool = False) -> None:
        """For benchmarks. With `rescores`, another pass gives the log-probs of the new tokens."""
        with self._working():
            self._require_ready()
            self._drop_kv()  # graphs are captured again
            self._runner.overrule_draws(overrule, rescores)

    def close(self) -> None:
        with self._turn():
            if not self._closed:
                with self._working():
                    self._memory.synchronize()
                    self._runner.close()
                    self._memory.close()
                self._closed = True
                del self._runner, self._kernel_check

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _working(self) -> Iterator[HeldInterrupts]:
        with self._turn() as interrupts:
            if self._closed:
                raise RolloutError("The engine is closed. Create a new one.")
            with self._own_modes():
                yield interrupts

    @contextmanager
    def _turn(self) -> Iterator[HeldInterrupts]:
        """Shields the engine from other threads and from Ctrl-C."""
        with HeldInterrupts() as interrupts:
            while not self._lock.acquire(timeout=LOCK_POLL_SECONDS):
                interrupts.deliver()
            try:
                yield interrupts
            finally:
                self._lock.release()

    @contextmanager
    def _own_modes(self) -> Iterator[None]:
        """Shields the engine from the caller's autograd, autocast and stream."""
        with ExitStack() as modes:
            modes.enter_context(torch.inference_mode(False))
            modes.enter_context(torch.no_grad())
            modes.enter_context(torch.autocast(self.device.type, enabled=False))
            if self.device.type == "cuda":
                modes.enter_context(torch.cuda.device(self.device))
                modes.enter_context(torch.cuda.stream(torch.cuda.default_stream(self.device)))
            yield

    def _require_ready(self) -> None:
        require_ready(self._memory.asleep, self._weights_fault)

    def _open(self, request: Request) -> None:
        if request.prompt.images and self._tower.obstacle:
            raise RolloutError(self._tower.obstacle)
        self._requests.open[request.id] = request
        for sequence in request.sequences:
            self._scheduler.add(sequence)

    def _withdraw(self, request: Request) -> None:
        self._requests.ended.pop(request.id, None)
        if self._requests.open.pop(request.id, None):
            self._scheduler.abort(request.sequences)

    def _advance(self, interrupts: HeldInterrupts) -> None:
        """Launch the next batch, then read the last one's results while it runs."""
        try:
            launched = None
            match self._scheduler.next_batch():
                case PrefillBatch() as batch:
                    self._prefill(batch, interrupts)
                case DecodeBatch() as batch:
                    launched = self._runner.decode(batch, self._token_masks)
            self._record_pending()
            self._pending = launched
        except BaseException:
            # Pages were published for a step that may not have run.
            self._pending = None
            self._scheduler.restart()
            raise

    def _token_masks(self, batch: DecodeBatch) -> TokenMasks | None:
        """They depend on the last step's tokens, and are worked out while the model runs this one."""
        self._record_pending()
        return self._scheduler.token_masks(batch)

    def _prefill(self, batch: PrefillBatch, interrupts: HeldInterrupts) -> None:
        """Ctrl-C does not wait for it, since on a CPU, or while kernels compile, it can take minutes."""
        try:
            self._scheduler.record_prefill(batch, interrupts.allow_during(self._runner.prefill, batch))
        except BaseException:
            for chunk in batch.chunks:
                for scores in chunk.scores:  # half written, they could pass for complete
                    scores.logprobs.clear()
                    scores.alternatives.clear()
            raise

    def _record_pending(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            self._scheduler.record(pending.batch, pending.wait())
        self._requests.collect(self._scheduler.take_finished())

    def _drop_kv(self) -> None:
        self._record_pending()
        self._scheduler.restart()
        self._runner.forget_images()

    def _cancel_update(self) -> None:
        if self._update:
            self._tower.abandon(self._update.written)
        self._update = None

    def _require_no_kv(self, event: str) -> None:
        if not self._scheduler.space.is_empty:
            raise RolloutError(
                f"The prefix cache outlived {event}, which is a bug in the engine. Create a new one."
            )

    def _invalidate_weights(self, reason: str) -> None:
        self._weights_fault = reason
        self._invalidate_buffer(ADAPTER if self.layout.adapter else BASE)

    def _invalidate_buffer(self, name: str) -> None:
        self._whole_buffers.discard(name)
        self._memory.invalidate_backup(name)

    def _before_write(self, update: WeightUpdate) -> None:
        with self._turn():
            if update is not self._update or self._closed:
                raise RolloutError(CANCELLED)
            if update.brings_base and self._shares_base:
                raise RolloutError("This engine shares its base with a trainer. Send only the adapter.")
            if self._weights_fault is None:
                # From here to the commit nothing can generate, so no KV of the old weights survives.
                self._drop_kv()
                self._memory.synchronize()  # writes go on the caller's stream
            self._invalidate_weights(INCOMPLETE)
            if update.brings_base:
                self._invalidate_buffer(BASE)
            if update.brings_tower:
                self._invalidate_buffer(TOWER)

    def _commit(self, update: WeightUpdate, version: int | None) -> int:
        with self._working():
            self._before_write(update)
            self._require_no_kv("a weight update")
            self._memory.synchronize()
            version = self.weight_version + 1 if version is None else version
            are_dummy = self.load_format == "dummy" and version == 0
            if update.brings_base:
                self._buffers.settle(update.written, are_dummy)
            elif BASE not in self._whole_buffers:
                raise RolloutError("An earlier update left the base half written. Send it with the adapter.")
            self._tower.commit(update.written, are_dummy)
            self._parameters.clear_blanks()
            self._whole_buffers = {BASE, ADAPTER}
            self._update = self._weights_fault = None
            self._scheduler.weight_version = version
            return self.weight_version
