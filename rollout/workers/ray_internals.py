"""Every private name of Ray that we rely on."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from ray._private import ray_constants, services, utils
from ray.experimental import internal_kv

NAMESPACE = "rollout"


def usable_cpus() -> int:
    """Within a container's limit."""
    return int(utils.get_num_cpus())


def call_in_actor(handle: Any, function: Callable[..., object], *arguments: Any, **keywords: Any) -> Any:
    """Runs `function(actor, ...)` in any actor, in order with its other calls. Returns a reference."""
    return handle.__ray_call__.remote(function, *arguments, **keywords)


def expect_blocking_calls() -> None:
    """In an async actor, Ray warns of them even when they are made off the event loop, or on purpose."""
    os.environ.setdefault("RAY_WARN_BLOCKING_GET_INSIDE_ASYNC", "0")


@contextmanager
def loopback_only() -> Iterator[None]:
    """Ray read the variable for this when it was imported."""
    with _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False):
        yield


@contextmanager
def own_sessions() -> Iterator[None]:
    """Processes that Ray starts in here get no signal that is sent to our process group.

    They must outlive such a signal, as they hold the weights. The kernel still ends them with this process.
    """
    with _replaced(services, "ConsolePopen", partial(services.ConsolePopen, start_new_session=True)):
        yield


class ClusterFlag:
    """Any process of the cluster can read it, even an actor that is busy with a call."""

    def __init__(self, name: str) -> None:
        self._name = name

    def set(self) -> None:
        internal_kv._internal_kv_put(self._name, "", namespace=NAMESPACE)

    def clear(self) -> None:
        internal_kv._internal_kv_del(self._name, namespace=NAMESPACE)

    def is_set(self) -> bool:
        return internal_kv._internal_kv_exists(self._name, namespace=NAMESPACE)


@contextmanager
def _replaced(module: Any, name: str, value: object) -> Iterator[None]:
    before = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before)
