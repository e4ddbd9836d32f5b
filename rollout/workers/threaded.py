"""Drives an engine from a thread of its own, for callers that cannot wait for a step."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from rollout.engine.scheduler.sequence import Drawn
from rollout.engine.step_loop import running_future
from rollout.types import AnyPrompt, Group, SamplingParams
from rollout.workers.standalone import AnyEngine

Result = TypeVar("Result")


class EngineThread:
    """Calls run in order, between steps. Requests wait while the engine is asleep or being updated."""

    def __init__(self, engine: AnyEngine) -> None:
        self._engine, self._loop = engine, engine.step_loop
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._open: set[Future[Group]] = set()
        self._thread = threading.Thread(target=self._run, name="rollout engine", daemon=True)
        self._thread.start()

    def call(self, action: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = running_future()
        self._calls.put((action, future))
        return future

    def generate(
        self,
        prompt: AnyPrompt,
        params: SamplingParams,
        on_progress: Callable[[list[Drawn]], None] | None = None,
    ) -> Future[Group]:
        """As `StepLoop.submit`, but it returns at once, and a refusal comes through the future."""
        result: Future[Group] = running_future()
        result.add_done_callback(self._open.discard)

        def submit() -> None:
            self._open.add(result)
            try:
                self._loop.submit(prompt, params, on_progress=on_progress, result=result)
            except Exception as error:
                result.set_exception(error)

        self.call(submit)
        return result

    def abort(self, results: list[Future[Group]] | None = None) -> Future[int]:
        """These requests, or all of this thread's, return what they have drawn. Gives how many were open."""

        def abort() -> int:
            if chosen := self._open.copy() if results is None else self._open & set(results):
                self._loop.abort(chosen)
                self._advance()
            return len(chosen)

        return self.call(abort)

    def close(self) -> None:
        self.abort()
        self._calls.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            if self._calls.empty() and self._open and self._engine.is_ready:
                self._advance()
                continue
            if (call := self._calls.get()) is None:
                return
            action, future = call
            try:
                future.set_result(action())
            except Exception as error:
                future.set_exception(error)

    def _advance(self) -> None:
        with suppress(Exception):  # every request's future has it
            self._loop.advance()
