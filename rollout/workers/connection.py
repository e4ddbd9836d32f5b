"""Joins a Ray cluster, or starts a private one that talks to loopback alone."""

import logging
import os
import secrets
import signal
import site
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import ray

from rollout.errors import RolloutError
from rollout.workers.ray_internals import bare_cluster, loopback_only, own_sessions, usable_cpus

OBJECT_STORE_BYTES = 2**29  # for token ids, and weights a few small buckets at a time
# Ray would start one for each CPU, and none could be used, as the job has a runtime_env.
NO_IDLE_WORKERS = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}


def loopback_environment(home: Path) -> dict[str, str]:
    """Variables under which Ray listens on loopback and calls nothing outside. Writes into `home`."""
    # Even with usage statistics off, Ray asks the cloud metadata addresses who it is, unless it
    # finds this file. The path is fixed under the home folder, so Ray gets a home of its own.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # `pip install --user` must still be found
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, it makes the node's address 127.0.0.1
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or _token_of_this_process(),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }


@cache
def _token_of_this_process() -> str:
    """Ray's client reads the token once, so a second job in one process must use the same."""
    return secrets.token_hex(32)


@contextmanager
def ray_connection(address: str | None, workers: int) -> Iterator[None]:
    address = address or os.environ.get("RAY_ADDRESS")
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with ExitStack() as cleanup:
        # The first rank's error is reported, and Ray would print each of the others' as a traceback.
        cleanup.enter_context(_environment({"RAY_IGNORE_UNHANDLED_ERRORS": "1"}))
        if address and address != "local":
            cleanup.callback(ray.shutdown)
            try:
                ray.init(address, logging_level=logging.WARNING)
            except (ConnectionError, ValueError) as error:
                raise RolloutError(
                    f"Cannot join the Ray cluster at {address}: {error} "
                    "Check ray.address and RAY_ADDRESS; with neither, a private Ray starts."
                ) from error
        else:
            _start_private_ray(workers, cleanup)
        if callable(on_sigterm) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put in its own, which exits at once
        yield


class _SharedRay:
    """The Ray that was started for want of a caller's, and how many use it."""

    connection = ExitStack()
    users = 0


@contextmanager
def callers_or_private_ray(workers: int, address: str | None = None) -> Iterator[None]:
    if not ray.is_initialized():
        _SharedRay.connection.enter_context(ray_connection(address, workers))
    _SharedRay.users += 1
    try:
        yield
    finally:
        _SharedRay.users -= 1
        if _SharedRay.users == 0:
            _SharedRay.connection.close()


def _start_private_ray(workers: int, cleanup: ExitStack) -> None:
    real_home = str(Path.home())
    variables = loopback_environment(
        Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ray-home")))
    )
    private_home = {"HOME": variables.pop("HOME")}
    cleanup.enter_context(_environment(variables))
    cleanup.enter_context(loopback_only())
    cleanup.callback(ray.shutdown)  # first, since a signal may come while Ray is starting
    with _environment(private_home | NO_IDLE_WORKERS), own_sessions(), bare_cluster():
        ray.init(
            "local",
            num_cpus=max(workers, usable_cpus()),
            include_dashboard=False,
            object_store_memory=OBJECT_STORE_BYTES,
            logging_level=logging.WARNING,
            runtime_env={"env_vars": {"HOME": real_home}},  # actors use the model and kernel caches
        )


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
