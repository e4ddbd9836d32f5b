"""Agents' calls on their way to the engines. They wait here whenever nobody draws, as during an update."""

from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass

from rollout.engine.step_loop import StepLoop
from rollout.errors import RolloutError
from rollout.types import Group, Sample, SamplingParams

Draw = Callable[[list[int], SamplingParams, int], Future[Sample]]
"""`CallQueue.put`, with its affinity."""


@dataclass(eq=False)
class _Call:
    prompt_ids: list[int]
    params: SamplingParams
    number: int
    affinity: Hashable
    result: Future[Sample]
    begun: Sample | None = None


class CallQueue:
    """Any thread may `put`. The rest is for the one that advances the step loop."""

    def __init__(self, wake: Callable[[], None]) -> None:
        """`wake` tells that thread of a new call."""
        self.drawing: dict[Future[Group], _Call] = {}
        self._wake = wake
        self._waiting: deque[_Call] = deque()

    def put(
        self, prompt_ids: list[int], params: SamplingParams, number: int, affinity: Hashable
    ) -> Future[Sample]:
        """For the sample of that number. Cancelling the result ends it."""
        self._waiting.append(call := _Call(prompt_ids, params, number, affinity, Future()))
        self._wake()
        return call.result

    def submit(self, loop: StepLoop) -> None:
        if given_up := [drawn for drawn, call in self.drawing.items() if call.result.cancelled()]:
            loop.abort(given_up)
        for _ in range(len(self._waiting)):
            call = self._waiting.popleft()
            if call.result.cancelled():
                continue
            begun = [call.begun] if call.begun else None
            try:
                drawn = loop.submit(
                    call.prompt_ids,
                    call.params,
                    first_sample=call.number,
                    begun=begun,
                    affinity=call.affinity,
                )
            except RolloutError as refusal:
                with suppress(InvalidStateError):
                    call.result.set_exception(refusal)
            else:
                self.drawing[drawn] = call
                drawn.add_done_callback(self._take)

    def _take(self, drawn: Future[Group]) -> None:
        """A call that was paused, or whose step failed, goes on at the next `submit`."""
        call = self.drawing.pop(drawn)
        sample = call.begun if drawn.exception() else drawn.result().samples[0]
        if sample is None or sample.finish_reason == "abort":
            call.begun = sample if sample and sample.token_ids else None
            self._waiting.append(call)
        else:
            with suppress(InvalidStateError):  # its client has just given up
                call.result.set_result(sample)
