"""Every private name of Ray that we rely on."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from ray._private import node, ray_constants, services, utils
from ray.experimental import internal_kv

NAMESPACE = "rollout"
# The raylet must have an agent, which lives until the raylet closes its input. It waits for no port of -1.
# These flags come after Ray's own, and so win.
NO_DASHBOARD_AGENT = [
    "--dashboard_agent_command=sh -c 'exec cat'",
    "--dashboard_agent_listen_port=-1",
    "--metrics-agent-port=-1",
    "--metrics_export_port=-1",
]


def usable_cpus() -> int:
    """Within a container's limit."""
    return int(utils.get_num_cpus())


def call_in_actor(handle: Any, function: Callable[..., object], *arguments: Any, **keywords: Any) -> Any:
    """Runs `function(actor, ...)` in any actor, in order with its other calls. Returns a reference."""
    return handle.__ray_call__.remote(function, *arguments, **keywords)


def expect_blocking_calls() -> None:
    """In an async actor, Ray warns of them even when they are made off the event loop, or on purpose."""
    os.environ.setdefault("RAY_WARN_BLOCKING_GET_INSIDE_ASYNC", "0")


def loopback_only() -> AbstractContextManager[object]:
    """Ray read the variable for this when it was imported."""
    return patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False)


def own_sessions() -> AbstractContextManager[object]:
    """Processes that Ray starts in here get no signal that is sent to our process group.

    They must outlive such a signal, as they hold the weights. The kernel still ends them with this process.
    """
    return patch.object(services, "ConsolePopen", partial(services.ConsolePopen, start_new_session=True))


@contextmanager
def bare_cluster() -> Iterator[None]:
    """A Ray that starts in here has no autoscaler or dashboard processes, which take most of its start."""
    start_process = services.start_ray_process

    def start_without_agent(command: list[str], process_type: str, **options: Any) -> Any:
        is_raylet = process_type == ray_constants.PROCESS_TYPE_RAYLET
        return start_process(command + NO_DASHBOARD_AGENT if is_raylet else command, process_type, **options)

    with (
        patch.object(node.Node, "start_monitor"),
        patch.object(node.Node, "start_api_server"),
        patch.object(services, "start_ray_process", start_without_agent),
    ):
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
