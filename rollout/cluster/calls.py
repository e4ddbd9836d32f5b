"""Waits for actors' answers, never past a deadline, and says in words what went wrong."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from rollout.errors import RolloutError

logger = logging.getLogger(__name__)
POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Failure:
    """An actor died, stalled or crashed. Unlike a refusal, another try may succeed."""

    reason: str


def answers(
    calls: Mapping[int, Any],
    timeout_s: float,
    setting: str,
    grace_s: float = 0,
    while_waiting: Callable[[], None] = lambda: None,
) -> Iterator[tuple[int, Any]]:
    """Each rank's result or `Failure`, as it comes. A `RolloutError` from an actor is raised as it is."""
    waiting = {call: rank for rank, call in calls.items()}
    deadline = time.monotonic() + timeout_s + grace_s
    while waiting:
        done, _ = ray.wait(list(waiting), timeout=max(0, min(POLL_SECONDS, deadline - time.monotonic())))
        if done:
            yield waiting.pop(done[0]), _result_of(done[0])
        elif time.monotonic() < deadline:
            while_waiting()
        else:
            stalled = Failure(f"gave no answer in {timeout_s:g} s (see {setting})")
            yield from ((rank, stalled) for rank in waiting.values())
            return


def successes(calls: Mapping[int, Any], timeout_s: float) -> set[int]:
    """The ranks whose calls end well in time. The others' errors are not reported."""
    done, _ = ray.wait(list(calls.values()), num_returns=len(calls), timeout=timeout_s)
    ranks = set()
    for rank, call in calls.items():
        if call in done:
            with suppress(RayError):
                ray.get(call)
                ranks.add(rank)
    return ranks


def _result_of(call: Any) -> Any:
    try:
        return ray.get(call)
    except RayTaskError as error:
        if isinstance(error.cause, RolloutError):
            raise error.cause from None
        logger.error("%s", error)
        return Failure(f"failed with {type(error.cause).__name__}: {_first_line(error.cause)}")
    except RayError as error:
        return Failure(f"died: {_first_line(error)}")


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
