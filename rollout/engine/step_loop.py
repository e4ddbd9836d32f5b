"""The one caller of an engine's `step`, which gives each result to the future of its request."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from rollout.engine.scheduler.sequence import Drawn
from rollout.errors import RolloutError
from rollout.types import AnyPrompt, Group, SamplingParams

PROGRESS_SECONDS = 0.02
# Past this many, reports come less often. Writing one takes the interpreter from the engine for 0.1 ms.
SAMPLES_AT_FULL_RATE = 24


@dataclass
class _Stream:
    on_progress: Callable[[list[Drawn]], None]
    reported: list[int]
    """How many tokens of each sample it has been given."""


class StepLoop:
    """It has no thread: whoever waits for a result calls `advance`, which serves every request.

    So a caller that is alone decides on which step a request joins or ends, and gets that step's signals.
    `engine` has the calls of an `Engine`, and `options` are further keywords for its `submit` and `step`.
    """

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._results: dict[int, Future[Group]] = {}
        self._streams: dict[int, _Stream] = {}
        self._progress_due = 0.0
        self._lock, self._next_in_line = threading.Lock(), threading.Lock()

    def submit(
        self,
        prompt: AnyPrompt,
        params: SamplingParams,
        *,
        on_progress: Callable[[list[Drawn]], None] | None = None,
        result: Future[Group] | None = None,
        **options: Any,
    ) -> Future[Group]:
        """The future of its group, which is `result` if the caller has made one already.

        `on_progress` is given each sample's new tokens now and then. It must not call this loop.
        """
        result = result or running_future()
        with self._turn():
            request_id = self._engine.submit(prompt, params, **options)
            self._results[request_id] = result
            if on_progress:
                self._streams[request_id] = _Stream(on_progress, [0] * params.n)
        return result

    def abort(self, results: Iterable[Future[Group]]) -> None:
        """After the next `advance` they hold what was drawn."""
        chosen = set(results)
        with self._turn():
            for request_id, result in self._results.items():
                if result in chosen:
                    self._engine.abort(request_id)

    def advance(self, **options: Any) -> None:
        """Takes one step, if any request is open. If it fails, every request fails with it."""
        outcomes: list[tuple[Future[Group], Group | Exception]] = []
        try:
            with self._turn():
                try:
                    for request_id, group in self._engine.step(**options).items() if self._results else ():
                        if request_id in self._results:  # or it has failed earlier
                            outcomes.append((self._close(request_id), group))
                    outcomes += self._report_progress()
                except Exception as error:  # every caller must hear of it, or would wait for ever
                    outcomes += [(self._drop(request_id), error) for request_id in list(self._results)]
                    raise
        finally:  # outside the turn, so that a future's callback may submit
            for result, outcome in outcomes:
                if isinstance(outcome, Exception):
                    result.set_exception(outcome)
                else:
                    result.set_result(outcome)

    def _report_progress(self) -> list[tuple[Future[Group], Exception]]:
        """Returns the requests whose callbacks raised. That ends them, and no others."""
        if time.monotonic() < self._progress_due:
            return []
        failures = {}
        for request_id, stream in self._streams.items():
            gains = self._engine.progress(request_id, stream.reported)
            stream.reported = [
                count + len(gain.token_ids) for count, gain in zip(stream.reported, gains, strict=True)
            ]
            try:
                stream.on_progress(gains)
            except Exception as error:
                failures[request_id] = error
        samples = sum(len(stream.reported) for stream in self._streams.values())
        self._progress_due = time.monotonic() + PROGRESS_SECONDS * max(1, samples / SAMPLES_AT_FULL_RATE)
        return [(self._drop(request_id), error) for request_id, error in failures.items()]

    def _drop(self, request_id: int) -> Future[Group]:
        with suppress(RolloutError):  # a closed engine has no requests left
            self._engine.abort(request_id)
        return self._close(request_id)

    def _close(self, request_id: int) -> Future[Group]:
        self._streams.pop(request_id, None)
        return self._results.pop(request_id)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """With one lock, a thread that steps without a pause would keep the others out."""
        with ExitStack() as held:
            with self._next_in_line:
                held.enter_context(self._lock)
            yield


def running_future() -> Future[Any]:
    """One that cannot be cancelled, so that setting its result never fails."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future
