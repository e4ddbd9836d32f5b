"""Typed calls to actors. No wait outlasts its deadline, and what went wrong is said in words."""

import inspect
import logging
import pickle
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import ray
from ray.cloudpickle import cloudpickle
from ray.exceptions import RayError, RayTaskError

from rollout.errors import RolloutError
from rollout.workers.ray_internals import call_in_actor

logger = logging.getLogger(__name__)
POLL_SECONDS = 0.2
Actor = TypeVar("Actor")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")


@dataclass(frozen=True)
class Failure:
    """An actor died, stalled or crashed. Unlike a refusal, another try may succeed."""

    reason: str


@dataclass(frozen=True)
class Deadline:
    seconds: float
    setting: str
    """The one that a user would raise."""


@dataclass(frozen=True)
class Call(Generic[Result]):
    reference: Any
    name: str
    started: float = field(default_factory=time.monotonic)


class Actors(Generic[Actor]):
    """Actors of one class, by rank. A call names a method, or any function of the actor."""

    def __init__(self, handles: Iterable[Any], deadline: Deadline, role: str) -> None:
        self.handles = list(handles)
        self.deadline = deadline
        self._role = role

    @property
    def is_connected(self) -> bool:
        """If not, a call would start another Ray."""
        return ray.is_initialized()

    @property
    def ranks(self) -> range:
        return range(len(self.handles))

    def call(
        self,
        method: Callable[Concatenate[Actor, Arguments], Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> dict[int, Result]:
        return self.wait({rank: self.begin(rank, method, *arguments, **keywords) for rank in self.ranks})

    def begin(
        self,
        rank: int,
        method: Callable[Concatenate[Actor, Arguments], Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Call[Result]:
        reference = call_in_actor(self.handles[rank], method, *arguments, **keywords)
        return Call(reference, getattr(method, "__name__", "a call"))

    def wait(
        self,
        calls: Mapping[int, Call[Result]],
        deadline: Deadline | None = None,
        while_waiting: Callable[[], None] | None = None,
    ) -> dict[int, Result]:
        """The first failure ends the wait, since the other ranks may be waiting for that one."""
        results = {}
        for rank, result in answers(calls, deadline or self.deadline, while_waiting or self.while_waiting):
            if isinstance(result, Failure):
                raise self.failed(rank, f"{result.reason}, in {calls[rank].name}")
            results[rank] = result
        return {rank: results[rank] for rank in calls}

    def kill(self) -> None:
        for handle in self.handles if self.is_connected else ():
            ray.kill(handle)

    def while_waiting(self) -> None:
        """May raise, to end a wait."""

    def failed(self, rank: int, reason: str) -> Exception:
        return RolloutError(f"{self._role} {rank} {reason}.")


def answers(
    calls: Mapping[int, Call[Result]],
    deadline: Deadline,
    while_waiting: Callable[[], None] = lambda: None,
    grace_s: float = 0,
) -> Iterator[tuple[int, Result | Failure]]:
    """Each rank's result, as it comes. A `RolloutError` from an actor is raised as it is."""
    waiting = {call.reference: rank for rank, call in calls.items()}
    end = max((call.started for call in calls.values()), default=0) + deadline.seconds + grace_s
    while waiting:
        timeout_s = max(0, min(POLL_SECONDS, end - time.monotonic()))
        done, _ = ray.wait(list(waiting), timeout=timeout_s, fetch_local=False)
        if done:
            yield waiting.pop(done[0]), _result_of(done[0])
        elif time.monotonic() < end:
            while_waiting()
        else:
            stalled = Failure(f"gave no answer in {deadline.seconds:g} s (see {deadline.setting})")
            yield from ((rank, stalled) for rank in waiting.values())
            return


def silent_ranks(calls: Mapping[int, Call[Any]], timeout_s: float) -> list[int]:
    """Those whose calls do not end well in time. Their errors are not reported."""
    references = [call.reference for call in calls.values()]
    ray.wait(references, num_returns=len(references), timeout=timeout_s)
    silent = []
    for rank, call in calls.items():
        try:
            ray.get(call.reference, timeout=0)
        except RayError:
            silent.append(rank)
    return silent


def pickled_by_value(function: Callable[..., Any]) -> bytes:
    """As it is now, with its own module's code, which an actor may be unable to import."""
    module = inspect.getmodule(function.func if isinstance(function, partial) else function)
    is_installed = "-packages" in (getattr(module, "__file__", None) or "-packages")
    try:
        with ExitStack() as cleanup:
            if (
                module
                and not is_installed
                and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
            ):
                cloudpickle.register_pickle_by_value(module)
                cleanup.callback(cloudpickle.unregister_pickle_by_value, module)
            return cloudpickle.dumps(function)
    except (pickle.PicklingError, TypeError) as error:
        raise RolloutError(f"{function!r} cannot be sent to the workers: {error}.") from None


def _result_of(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except RayTaskError as error:
        if isinstance(error.cause, RolloutError):
            raise error.cause from None
        logger.error("%s", error)
        return Failure(f"failed with {type(error.cause).__name__}: {_first_line(error.cause)}")
    except RayError as error:
        return Failure(f"died: {_first_line(error)}")


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
