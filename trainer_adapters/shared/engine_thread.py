"""Runs an engine on a thread of its own, for callers that send requests one by one."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from rollout import Engine, Group, SamplingParams

Result = TypeVar("Result")


class EngineThread:
    """Calls run in order, between steps. Requests wait while the engine is asleep or being updated."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._requests: dict[int, Future[Group]] = {}
        threading.Thread(target=self._run, name="rollout engine", daemon=True).start()

    def call(self, action: Callable[[], Result]) -> "Future[Result]":
        future: Future[Result] = Future()
        future.set_running_or_notify_cancel()  # so that a caller who gives up cannot cancel it under us
        self._calls.put((action, future))
        return future

    def generate(self, prompt: list[int], params: SamplingParams) -> "Future[Group]":
        group: Future[Group] = Future()
        group.set_running_or_notify_cancel()

        def submit() -> None:
            try:
                self._requests[self._engine.submit(prompt, params)] = group
            except Exception as error:
                group.set_exception(error)

        self.call(submit)
        return group

    def abort_all(self) -> "Future[int]":
        """Each request returns what it has drawn. The result is how many there were."""

        def abort() -> int:
            count = len(self._requests)
            for request in self._requests:
                self._engine.abort(request)
            if count:
                self._step()
            return count

        return self.call(abort)

    def _run(self) -> None:
        while True:
            if self._calls.empty() and self._requests and self._engine.is_ready:
                self._step()
                continue
            action, future = self._calls.get()
            try:
                future.set_result(action())
            except Exception as error:
                future.set_exception(error)

    def _step(self) -> None:
        try:
            for request, group in self._engine.step().items():
                if request in self._requests:
                    self._requests.pop(request).set_result(group)
        except Exception as error:  # every caller must hear of it, or would wait for ever
            failed, self._requests = self._requests, {}
            for request, future in failed.items():
                future.set_exception(error)
                self.call(lambda request=request: self._engine.abort(request))  # type: ignore[misc]
