"""`RolloutWorkers`: an `Engine`'s calls, on data- and tensor-parallel engines over Ray."""

import os
import secrets
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, Self, TypeVar

import ray
import torch
from ray.util.placement_group import PlacementGroup

from rollout.config import SyncConfig, require_whole_replicas
from rollout.engine.interrupts import HeldInterrupts
from rollout.engine.requests import Request, Requests, derive_key
from rollout.engine.scheduler.scheduler import Counters
from rollout.engine.scheduler.sequence import Drawn
from rollout.engine.slices import Submission
from rollout.engine.states import require_ready, require_sleep_level, require_weights_awake, wake_tags
from rollout.engine.step_loop import StepLoop
from rollout.errors import RolloutError, require_integer, require_number
from rollout.memory.device_memory import Tag
from rollout.memory.shared import MemoryHandle
from rollout.types import AnyPrompt, Group, Sample, SamplingParams
from rollout.weights.update import CANCELLED, NamedTensors
from rollout.workers.calls import Deadline
from rollout.workers.connection import callers_or_private_ray
from rollout.workers.dispatcher import Dispatcher
from rollout.workers.engine_spec import read_model
from rollout.workers.lifecycle import Lifecycle, Supervisor
from rollout.workers.placement import Placement, borrow, reserve
from rollout.workers.replicas import Replicas, WorkersLost
from rollout.workers.weight_links import Receipt, WeightLink
from rollout.workers.weight_sources import HostWeights, InitialWeights, Links, TrainerWeights, WeightSource
from rollout.workers.worker import Worker

Result = TypeVar("Result")


class RolloutWorkers:
    """Generates groups of samples on several devices, and replaces a worker that dies or stalls.

    It takes `Engine`'s keywords too; docs/workers.md describes the rest.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        workers: int = 1,
        tensor_parallel: int = 1,
        placement_group: PlacementGroup | Placement | None = None,
        restarts: int | Supervisor = 3,
        engine_timeout_s: float = 300,
        start_timeout_s: float = 3600,
        bucket_mib: float = 256,
        transport: str = "auto",
        shared_bases: Sequence[MemoryHandle] = (),
        **engine_keywords: Any,
    ) -> None:
        require_whole_replicas(workers, tensor_parallel)
        require_number("engine_timeout_s", engine_timeout_s, 3, 1e7)
        require_number("start_timeout_s", start_timeout_s, 3, 1e7)
        SyncConfig(bucket_mib, transport)
        if not isinstance(restarts, Supervisor):
            require_integer("restarts", restarts, 0)
            restarts = Supervisor(restarts)
        self._supervisor = restarts
        spec, self.model_config, self.codec, images, adapter = read_model(
            model, tensor_parallel, engine_keywords
        )
        self.source, self.load_format = spec.source, spec.load_format
        self._lock = threading.RLock()
        self._closed = False
        self._streamed: set[int] = set()
        self._open_update: HostWeights | None = None
        self._located_trainers: Sequence[Any] | None = None
        self._trainer_locations: dict[int, str] = {}
        with ExitStack() as cleanup:
            cleanup.enter_context(callers_or_private_ray(workers))
            device = engine_keywords.get("device", "auto")
            if placement_group is None:
                placement_group = cleanup.enter_context(closing(reserve(workers, tensor_parallel, device)))
            elif not isinstance(placement_group, Placement):
                placement_group = borrow(placement_group, workers, tensor_parallel, device)
            self.replicas = replicas = Replicas(
                replace(spec, shared_bases=shared_bases),
                placement_group,
                workers=workers,
                tensor_parallel=tensor_parallel,
                deadline=Deadline(engine_timeout_s, "engine_timeout_s"),
                start_deadline=Deadline(start_timeout_s, "start_timeout_s"),
            )
            cleanup.callback(replicas.kill)
            try:
                replicas.start()
                self._lifecycle = Lifecycle(replicas, InitialWeights(spec), self._supervisor)
                if adapter:
                    first = HostWeights(replicas, lambda _: None, self._lifecycle.update)
                    first.write_all(adapter.tensors)
                    first.commit(version=0)
            except WorkersLost as lost:
                raise RolloutError(f"The workers did not start: {lost}. Run `rollout doctor`.") from None
            self._cleanup = cleanup.pop_all()
        self._links = Links(replicas, bucket_mib, transport)
        self._dispatcher = Dispatcher(replicas)
        self.layout = replicas.facts[0].layout
        self.device, self.dtype = torch.device(replicas.device_type), self.layout.dtype
        self.max_model_len = min(facts.max_model_len for facts in replicas.facts.values())
        self.kv_cache_tokens = sum(replicas.facts[ranks[0]].kv_cache_tokens for ranks in replicas.members)
        self._requests = Requests(
            self.codec, images, self.max_model_len, secrets.randbits(63), spec.recorded_experts
        )

    @property
    def is_sleeping(self) -> bool:
        return bool(self._lifecycle.asleep)

    @property
    def is_ready(self) -> bool:
        return not (self._closed or self._lifecycle.asleep or self._lifecycle.weights_fault)

    @property
    def weight_version(self) -> int:
        return self._lifecycle.version

    @property
    def counters(self) -> Counters:
        """Summed over the replicas."""
        return self._dispatcher.counters

    @property
    def has_requests(self) -> bool:
        with self._lock:
            return not self._streamed.issuperset([*self._dispatcher.open, *self._dispatcher.ended])

    @cached_property
    def step_loop(self) -> StepLoop:
        """For callers that share it, in place of `submit` and `step`."""
        return StepLoop(self)

    def generate(
        self, prompts: Iterable[AnyPrompt], params: SamplingParams | Sequence[SamplingParams] | None = None
    ) -> list[Group]:
        """One group for each prompt, in order. If any prompt is refused, none is run."""
        with self._lock:
            groups = dict(self.stream(prompts, params))
        return [groups[index] for index in range(len(groups))]

    def stream(
        self, prompts: Iterable[AnyPrompt], params: SamplingParams | Sequence[SamplingParams] | None = None
    ) -> Iterator[tuple[int, Group]]:
        """Each prompt's index and group, as it ends. Closing the iterator drops those that have not."""
        with self._working() as interrupts:
            self._require_ready()
            requests = interrupts.allow_during(self._requests.create_all, prompts, params)
        return self._stream([_as_submission(request) for request in requests])

    def submit(
        self,
        prompt: AnyPrompt,
        params: SamplingParams | None = None,
        *,
        first_sample: int = 0,
        begun: list[Sample] | None = None,
        affinity: Hashable | None = None,
    ) -> int:
        """As `Engine.submit`. Requests of one `affinity` go to one replica, while it has their KV."""
        with self._working():
            self._require_ready()
            request = self._requests.create(
                self.codec.encode_with_images(prompt), params, first_sample, begun
            )
            hash(affinity)  # refused now, or it would break a step for every request
            self._dispatcher.add(_as_submission(request, begun), affinity)
            return request.id

    def step(self, *, run_ahead: bool = False) -> dict[int, Group]:
        """Wait for a replica to run a few batches, and return the requests that have ended, by id.

        With `run_ahead` the workers go on meanwhile, so a new request or an abort takes effect a slice later.
        """
        with self._working() as interrupts:
            ended = self._dispatcher.ended
            self._dispatcher.finish_aborts()
            if self._streamed.issuperset(ended):
                self._advance(run_ahead)
            interrupts.deliver()
            return {request_id: ended.pop(request_id) for request_id in sorted(ended.keys() - self._streamed)}

    def abort(self, request_id: int) -> None:
        """End a request; the next `step` returns what it has drawn. Does nothing if it has ended."""
        with self._working():
            self._dispatcher.abort(request_id)

    def progress(self, request_id: int, reported: Sequence[int]) -> list[Drawn]:
        """As `Engine.progress`. After the first call for a request, its workers no longer run ahead."""
        with self._lock:
            return self._dispatcher.progress(request_id, reported)

    def reset_prefix_cache(self) -> None:
        def reset() -> None:
            self.replicas.require_none_lost()
            self.replicas.call(Worker.reset_prefix_cache)

        self._dropping_kv(reset)

    def sleep(self, level: Literal[1, 2] = 1) -> None:
        require_sleep_level(level)
        with self._lock:
            self._open_update = None
            self._dropping_kv(lambda: self._lifecycle.sleep(level))

    def leave_device(self) -> None:
        """A level 2 sleep for use after a failure. It restarts no worker, and kills one that is stuck."""
        with self._working():
            self._open_update = None
            self._dispatcher.routes.clear()
            self._lifecycle.leave_device()

    def wake_up(self, tags: Iterable[Tag] | None = None) -> None:
        chosen = wake_tags(tags)
        with self._working():
            self._with_restarts(lambda: self._lifecycle.wake_up(chosen))

    def update_weights(self, named_tensors: NamedTensors) -> int:
        """From this process, through Ray's object store. Returns the new version."""
        with self._lock:  # or another thread's update would cancel this one
            update = self.begin_update()
            update.write_all(named_tensors)
            return update.commit()

    def begin_update(self) -> HostWeights:
        """An update that can be fed tensor by tensor. It cancels any that is unfinished.

        The workers get it at its `commit`.
        """
        with self._working():
            require_weights_awake(self._lifecycle.asleep)
            self._open_update = HostWeights(self.replicas, self._require_open, self._commit)
            return self._open_update

    def update_weights_from(
        self,
        trainers: Sequence[Any],
        named_weights: Callable[[Any], NamedTensors],
        *,
        version: int | None = None,
    ) -> int:
        """From the caller's actors, each beside the worker of its rank, over IPC. Returns the new version.

        `named_weights(trainer)` runs in every actor at once, and gives all the model's tensors or DTensors.
        """
        source = TrainerWeights(list(trainers), named_weights, self._links)
        with self._working():
            if source.handles != self._located_trainers:  # an actor stays where Ray put it
                self._trainer_locations = source.locations(self.replicas)
                self._located_trainers = source.handles
            source.require_beside(self._trainer_locations, self.replicas)  # an engine may have been replaced
        return self._update(source, version)

    def open_links(self) -> list[WeightLink]:
        """For trainers that send when they choose, each on the link of its rank. `commit_links` follows."""
        self._dropping_kv(self._lifecycle.begin_update)
        return [self._links.to(rank) for rank in self.replicas.ranks]

    def commit_links(self, receipts: Mapping[int, Receipt], version: int | None) -> int:
        """Such weights cannot be sent again, so the workers must have been made with `restarts=0`."""
        return self._dropping_kv(
            lambda: self._lifecycle.commit_update(self._links.checksums_in(receipts), version, None)
        )

    def verify_weights(self) -> None:
        """Hold each engine to its sender's checksums now, and not only before it next generates."""
        with self._working():
            self._require_ready()
            self._with_restarts(self._lifecycle.require_sound_weights)

    def weight_checksums(self) -> dict[str, int]:
        """Equal to an `Engine`'s, unless tensor parallel splits the weights."""

        def of_first_replica() -> list[dict[str, int]]:
            self._lifecycle.require_sound_weights()
            self.replicas.require_none_lost()
            held = self.replicas.call(Worker.weight_checksums)
            return [held[rank] for rank in self.replicas.members[0]]

        with self._working():
            require_weights_awake(self._lifecycle.asleep)
            first, *peers = self._with_restarts(of_first_replica)
        if not peers:
            return first
        return {name: derive_key(first[name], *(peer[name] for peer in peers)) for name in first}

    def close(self) -> None:
        """Ends the workers, and the private Ray if nothing else uses it."""
        with self._lock:
            self._closed = True
            self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stream(self, submissions: list[Submission]) -> Iterator[tuple[int, Group]]:
        index_of = {submission.request_id: index for index, submission in enumerate(submissions)}
        dispatcher, waiting = self._dispatcher, set(index_of)
        try:
            with self._working():
                self._streamed |= waiting
                for submission in submissions:
                    dispatcher.add(submission)
            while waiting:
                with self._working():
                    while not (ended := sorted(waiting.intersection(dispatcher.ended))):
                        self._advance(run_ahead=True)
                for request_id in ended:
                    waiting.remove(request_id)
                    yield index_of[request_id], dispatcher.ended.pop(request_id)
        finally:
            with self._lock, HeldInterrupts():
                if not self._closed and ray.is_initialized():
                    dispatcher.withdraw(waiting)
                self._streamed -= index_of.keys()

    def _advance(self, run_ahead: bool) -> None:
        def advance() -> None:
            self._require_ready()
            self._lifecycle.require_sound_weights()
            self._dispatcher.advance(run_ahead)

        self._with_restarts(advance)

    def _update(self, source: WeightSource, version: int | None) -> int:
        if version is not None:
            require_integer("version", version, 0)
        with self._lock:
            self._open_update = None
            return self._dropping_kv(lambda: self._lifecycle.update(source, version))

    def _require_open(self, update: HostWeights) -> None:
        if update is not self._open_update:
            raise RolloutError(CANCELLED)

    def _commit(self, update: HostWeights, version: int | None) -> int:
        with self._lock:
            self._require_open(update)
            return self._update(update, version)

    def _dropping_kv(self, action: Callable[[], Result]) -> Result:
        with self._working():
            self._dispatcher.routes.clear()
            return self._with_restarts(action)

    def _with_restarts(self, action: Callable[[], Result]) -> Result:
        """If it loses a worker, that is replaced and it is run again."""
        supervisor, replicas = self._supervisor, self.replicas
        if supervisor.restarts and not any(request.is_redone for request in self._dispatcher.open.values()):
            supervisor.recovered()
        while True:
            with suppress(WorkersLost):
                return action()
            while replicas.lost:
                with supervisor.restarting(replicas.cause), suppress(WorkersLost):
                    self._lifecycle.note_restart()
                    replicas.leave_device(replicas.deadline.seconds)
                    self._dispatcher.requeue_lost()
                    replicas.replace_lost()

    @contextmanager
    def _working(self) -> Iterator[HeldInterrupts]:
        """Shields the bookkeeping from other threads and from Ctrl-C, which gets through during waits."""

        def check_for_stop() -> None:
            interrupts.deliver()
            self._supervisor.check_for_stop()

        with self._lock, HeldInterrupts() as interrupts:
            if self._closed:
                raise RolloutError("The workers are closed. Create new ones.")
            if not ray.is_initialized():  # a call would start another Ray
                raise RolloutError("Ray has been shut down, and the workers with it. Create new ones.")
            self.replicas.check_for_stop = check_for_stop
            yield interrupts

    def _require_ready(self) -> None:
        require_ready(self._lifecycle.asleep, self._lifecycle.weights_fault)


def _as_submission(request: Request, begun: list[Sample] | None = None) -> Submission:
    """With its seed settled, so that any worker draws the same, and a replacement too."""
    return Submission(request.id, request.prompt, request.seeded, request.first_sample, begun)
