"""Runs an engine on a thread of its own, for callers that send requests one by one."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from rollout.engine.interface import AnyEngine
from rollout.engine.scheduler.sequence import Drawn
from rollout.types import Group, SamplingParams

Result = TypeVar("Result")
PROGRESS_SECONDS = 0.02


@dataclass
class _Caller:
    result: Future[Group]
    on_progress: Callable[[list[Drawn]], None] | None
    reported: list[int]


class EngineThread:
    """Calls run in order, between steps. Requests wait while the engine is asleep or being updated."""

    def __init__(self, engine: AnyEngine) -> None:
        self._engine = engine
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._callers: dict[int, _Caller] = {}
        self._progress_due = 0.0
        self._thread = threading.Thread(target=self._run, name="rollout engine", daemon=True)
        self._thread.start()

    def call(self, action: Callable[[], Result]) -> "Future[Result]":
        future: Future[Result] = _running_future()
        self._calls.put((action, future))
        return future

    def generate(
        self,
        prompt: list[int],
        params: SamplingParams,
        on_progress: Callable[[list[Drawn]], None] | None = None,
    ) -> "Future[Group]":
        """`on_progress` is called on this thread, now and then, with what each sample has gained."""
        caller = _Caller(_running_future(), on_progress, [0] * params.n)

        def submit() -> None:
            try:
                self._callers[self._engine.submit(prompt, params)] = caller
            except Exception as error:
                caller.result.set_exception(error)

        self.call(submit)
        return caller.result

    def abort(self, results: "list[Future[Group]] | None" = None) -> "Future[int]":
        """These requests, or all, return what they have drawn. The result is how many had not ended."""

        def abort() -> int:
            chosen = None if results is None else set(results)
            requests = [key for key, each in self._callers.items() if chosen is None or each.result in chosen]
            for request in requests:
                self._engine.abort(request)
            if requests:
                self._step()
            return len(requests)

        return self.call(abort)

    def close(self) -> None:
        self.abort()
        self._calls.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            if self._calls.empty() and self._callers and self._engine.is_ready:
                self._step()
                continue
            if (call := self._calls.get()) is None:
                return
            action, future = call
            try:
                future.set_result(action())
            except Exception as error:
                future.set_exception(error)

    def _step(self) -> None:
        try:
            for request, group in self._engine.step().items():
                if request in self._callers:
                    self._callers.pop(request).result.set_result(group)
            if time.monotonic() >= self._progress_due:
                self._report_progress()
        except Exception as error:  # every caller must hear of it, or would wait for ever
            failed, self._callers = self._callers, {}
            for request, caller in failed.items():
                caller.result.set_exception(error)
                self.call(partial(self._engine.abort, request))

    def _report_progress(self) -> None:
        for request, caller in list(self._callers.items()):
            if caller.on_progress:
                gains = self._engine.progress(request, caller.reported)
                caller.reported = [
                    reported + len(each.token_ids)
                    for reported, each in zip(caller.reported, gains, strict=True)
                ]
                try:
                    caller.on_progress(gains)
                except Exception as error:  # it ends this request, and no other
                    self._callers.pop(request).result.set_exception(error)
                    self._engine.abort(request)
        self._progress_due = time.monotonic() + PROGRESS_SECONDS


def _running_future() -> Future[Any]:
    """A caller who gives up cannot cancel it under us."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future
