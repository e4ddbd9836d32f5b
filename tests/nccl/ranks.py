"""Two real NCCL ranks: on two GPUs where there are several, and else taking turns on one."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import torch

from rollout.workers.connection import loopback_environment

ROOT = Path(__file__).parents[2]
# From this release on, NCCL can be told to accept ranks that share a GPU, and its usual transports then run.
SHARING_NCCL = (2, 30)
SHARING_SETTINGS = {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_MAX_CTAS": "4", "NCCL_NVLS_ENABLE": "0"}
# An earlier one takes them for two hosts, and joins them by a socket.
TWO_HOST_SETTINGS = {
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
}


@contextmanager
def nccl_settings(monkeypatch, log_folder, record_property):
    """For the processes that are started in here. NCCL's own log must show that it joined two ranks."""
    paths = [ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {
        "NCCL_DEBUG": "INFO",
        "NCCL_DEBUG_FILE": f"{log_folder}/nccl-%p.log",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    if torch.cuda.device_count() == 1 and torch.cuda.nccl.version() >= SHARING_NCCL:
        variables |= SHARING_SETTINGS
    elif torch.cuda.device_count() == 1:
        variables |= TWO_HOST_SETTINGS
        paths.insert(0, Path(__file__).with_name("startup"))
    for name, value in (variables | {"PYTHONPATH": os.pathsep.join(map(str, paths))}).items():
        monkeypatch.setenv(name, value)
    yield
    logs = "".join(path.read_text() for path in log_folder.glob("nccl-*.log"))
    transports = sorted(set(re.findall(r"Channel .* via (\w+(?:/[A-Za-z]+)?)", logs)))
    record_property("transports", transports)
    assert transports


@contextmanager
def ray_with_two_gpus(monkeypatch, home):
    """For the jobs that are started in here. Yields the process that its actors descend from."""
    variables = loopback_environment(home)
    of_node = os.environ | variables
    for name in variables.keys() - {"HOME"}:
        monkeypatch.setenv(name, variables[name])
    if torch.cuda.device_count() == 1:
        card = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
        # Ray gives each actor one entry of this list. CUDA would refuse the whole, so the rest get none.
        of_node |= {"CUDA_VISIBLE_DEVICES": f"{card},{card}", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1"}
    # Ray has a home of its own, but its actors need the user's models and compiled kernels.
    of_node.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    for name in ("TRITON_HOME", "FLASHINFER_WORKSPACE_BASE"):
        of_node.setdefault(name, str(Path.home()))
    command = [sys.executable, Path(__file__).with_name("ray_node.py")]
    with subprocess.Popen(
        command, env=of_node, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as node:
        monkeypatch.setenv("RAY_ADDRESS", node.stdout.readline().strip())
        yield node
