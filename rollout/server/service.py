"""The engine as the routes see it: admission, sleep and updates. It lives on the event loop."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from rollout.engine.scheduler.sequence import Drawn
from rollout.errors import require_choice
from rollout.server.checkpoints import read_checkpoint
from rollout.server.errors import ApiError
from rollout.types import AnyPrompt, Group, SamplingParams
from rollout.workers.standalone import AnyEngine
from rollout.workers.threaded import EngineThread

SLEEP_MODES = ("abort", "wait", "keep")


class Job:
    """One HTTP request's prompts, while they are in the engine."""

    def __init__(
        self,
        thread: EngineThread,
        prompts: list[AnyPrompt],
        params: list[SamplingParams],
        streams: bool,
        on_finished: Callable[[], None],
    ) -> None:
        self._on_finished = on_finished
        self._running = len(prompts)
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[tuple[int, list[Drawn] | Future[Group]]] = asyncio.Queue()
        self.results = []
        for index, (prompt, each) in enumerate(zip(prompts, params, strict=True)):
            tell = partial(self._tell, index)
            self.results.append(thread.generate(prompt, each, tell if streams else None))
            self.results[-1].add_done_callback(tell)

    async def events(self) -> AsyncIterator[tuple[int, list[Drawn] | Group]]:
        """By prompt: new tokens if it streams, and then the whole group."""
        unfinished = len(self.results)
        while unfinished:
            index, event = await self._events.get()
            if isinstance(event, Future):
                unfinished -= 1
                yield index, require_whole(event.result())
            else:
                yield index, event

    def _tell(self, index: int, event: list[Drawn] | Future[Group]) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._arrive, index, event)

    def _arrive(self, index: int, event: list[Drawn] | Future[Group]) -> None:
        self._events.put_nowait((index, event))
        if isinstance(event, Future):
            self._running -= 1
            if self._running == 0:
                self._on_finished()


class Service:
    def __init__(self, engine: AnyEngine, max_queued_samples: int) -> None:
        self.engine = engine
        self.queued_samples = 0
        self._most_samples = max_queued_samples
        self._thread = EngineThread(engine)
        self._jobs: set[Job] = set()
        self._control = asyncio.Lock()
        self._is_pausing = False
        self._updates = 0
        self._update_ended = asyncio.Event()

    @contextmanager
    def reserving(self, samples: int) -> Iterator[None]:
        """A place in the queue, or the reason why there is none."""
        if not self._updates:
            self._require_available()
        if samples > self._most_samples:
            raise ApiError(400, f"A request may have {self._most_samples} samples, and this has {samples}.")
        if self.queued_samples + samples > self._most_samples:
            raise ApiError(
                429, f"The queue of {self._most_samples} samples is full. Try again.", "queue_full"
            )
        self.queued_samples += samples
        try:
            yield
        finally:
            self.queued_samples -= samples

    @asynccontextmanager
    async def running(
        self, prompts: list[AnyPrompt], params: list[SamplingParams], streams: bool
    ) -> AsyncIterator[Job]:
        """The job's places are free once the engine has finished it, however slowly its client reads.

        It waits for an update that is under way. If the block ends sooner, the job is aborted.
        """
        with ExitStack() as places:
            places.enter_context(self.reserving(sum(setting.n for setting in params)))
            while self._updates and not self._is_available:
                await self._update_ended.wait()
            self._require_available()
            self._jobs.add(job := Job(self._thread, prompts, params, streams, on_finished=places.close))
            try:
                yield job
            finally:
                self._jobs.remove(job)
                if not all(result.done() for result in job.results):
                    self._thread.abort(job.results)

    async def sleep(self, level: Any, mode: str) -> None:
        require_choice("level", level, (1, 2))
        require_choice("mode", mode, SLEEP_MODES)
        async with self._paused():
            if mode == "abort":
                await asyncio.wrap_future(self._thread.abort())
            elif mode == "wait":
                await self._drain()
            await self._call(lambda: self.engine.sleep(level))

    async def wake_up(self, tags: Any) -> None:
        async with self._control:
            await self._call(lambda: self.engine.wake_up(tags))

    async def reset_prefix_cache(self) -> None:
        await self._call(self.engine.reset_prefix_cache)

    async def update_weights(self, folder: Path) -> int:
        self._updates += 1
        try:
            tensors = await asyncio.to_thread(read_checkpoint, folder, self.engine)
            async with self._paused():
                await self._drain()
                return await self._call(lambda: self.engine.update_weights(tensors))
        finally:
            self._updates -= 1
            self._update_ended.set()
            self._update_ended.clear()

    def close(self) -> None:
        self._thread.close()

    @property
    def _is_available(self) -> bool:
        return self.engine.is_ready and not self._is_pausing

    def _require_available(self) -> None:
        if not self._is_available:
            is_asleep = self._is_pausing or self.engine.is_sleeping
            state = "is asleep" if is_asleep else "has no valid weights: call /update_weights"
            raise ApiError(503, f"The engine {state}.", "engine_unavailable")

    @asynccontextmanager
    async def _paused(self) -> AsyncIterator[None]:
        async with self._control:
            self._is_pausing = True
            try:
                yield
            finally:
                self._is_pausing = False

    async def _drain(self) -> None:
        if self.engine.is_ready:  # or they could never end
            results = [asyncio.wrap_future(each) for job in self._jobs for each in job.results]
            await asyncio.gather(*results, return_exceptions=True)

    async def _call(self, action: Callable[[], Any]) -> Any:
        return await asyncio.wrap_future(self._thread.call(action))


def require_whole(group: Group) -> Group:
    """A cut or damaged sample must not pass for an answer."""
    reasons = {sample.finish_reason for sample in group.samples}
    if "abort" in reasons:
        raise ApiError(
            503,
            "The engine went to sleep or lost a worker before this request had ended.",
            "engine_unavailable",
        )
    if "error" in reasons or any(map(math.isnan, group.prompt_logprobs)):
        raise ApiError(
            500,
            "The model's logits are not finite: its weights have diverged or overflowed. If the request has "
            "a schema, that may have come to a dead end instead, which the server's log then says.",
        )
    return group
