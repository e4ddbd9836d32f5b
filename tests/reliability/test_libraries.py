"""Our calls into cuda-bindings, PyTorch and Ray fit the installed releases. None needs a GPU."""

import ast
import ctypes
import os
import re
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import ray
import torch
from cuda.bindings import driver

from rollout.memory import cuda
from rollout.memory.torch_internals import causal_flash_attention, causal_flash_attention_gradients
from rollout.weights.transport import WeightSender
from rollout.workers.connection import ray_connection
from rollout.workers.ray_internals import ClusterFlag, usable_cpus

ROOT = Path(__file__).parents[2]
GPU = torch.device("cuda", 0)
ADDRESS, GRANULE = 2**40, 2**21
HANDLE = bytes(range(cuda.IPC_HANDLE_BYTES))  # it starts with a zero, which would end a C string


@pytest.fixture
def driver_calls(monkeypatch):
    """The real functions convert their arguments, of the real types. Only results are made up."""
    calls, handle = {}, driver.CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), HANDLE, len(HANDLE))
    results = {
        "cuMemGetAllocationGranularity": GRANULE,
        "cuMemAddressReserve": driver.CUdeviceptr(ADDRESS),
        "cuMemAlloc": driver.CUdeviceptr(ADDRESS),
        "cuIpcOpenMemHandle": driver.CUdeviceptr(ADDRESS),
        "cuMemCreate": driver.CUmemGenericAllocationHandle(1),
        "cuIpcGetMemHandle": handle,
        "cuDriverGetVersion": 13_010,
        "cuDeviceGetAttribute": 1,
    }

    def answering(name, function):
        def call(*arguments):
            with suppress(RuntimeError):  # for want of a driver; a TypeError would come first
                function(*arguments)
            calls[name] = arguments
            return driver.CUresult.CUDA_SUCCESS, results.get(name)

        return call

    if torch.cuda.is_available():
        pytest.skip("the GPU tests make these calls for real")
    used = set(re.findall(r"driver\.(cu\w+)", Path(cuda.__file__).read_text()))
    for name in used:
        monkeypatch.setattr(driver, name, answering(name, getattr(driver, name)))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    monkeypatch.setattr(torch, "as_tensor", lambda owner, device: owner)
    return calls, used


def test_every_driver_call_fits_the_bindings(driver_calls):
    calls, used = driver_calls
    assert cuda.driver_version() == (13, 1)
    assert cuda.has_virtual_memory(GPU)
    cuda.CudaRegion(100, GPU)
    cuda.PinnedBytes(100)
    WeightSender(64, GPU).handle.open(GPU)
    assert calls.keys() == used
    assert calls["cuMemMap"][:2] == (ADDRESS, GRANULE)


def test_an_ipc_handle_arrives_whole(driver_calls):
    calls, _ = driver_calls
    handle = WeightSender(64, GPU).handle
    assert handle.cuda_ipc == HANDLE
    handle.open(GPU)
    assert ctypes.string_at(calls["cuIpcOpenMemHandle"][0].getPtr(), len(HANDLE)) == HANDLE


def test_flash_attention_takes_our_arguments():
    query, key = (torch.empty(tokens, 4, 64, dtype=torch.bfloat16, device="meta") for tokens in (10, 14))
    starts = torch.empty(3, dtype=torch.int32, device="meta")
    lengths = {"query_starts": starts, "key_starts": starts, "longest_query": 6, "longest_key": 8}
    settings = {**lengths, "scale": 0.125, "window": 4}
    output, log_sums = causal_flash_attention(query, key, key, **settings)
    assert (output.shape, log_sums.shape) == (query.shape, (4, 10))
    gradients = causal_flash_attention_gradients(output, query, key, key, output, log_sums, **settings)
    assert [gradient.shape for gradient in gradients] == [query.shape, key.shape, key.shape]


def test_torch_declares_the_custom_allocator():
    """A CPU build lacks the function, and has the same declarations as a CUDA build."""
    declarations = ast.parse((Path(torch.__file__).parent / "_C/__init__.pyi").read_text()).body
    [allocator] = (node for node in declarations if getattr(node, "name", "") == "_cuda_customAllocator")
    assert [argument.arg for argument in allocator.args.args] == ["alloc_fn", "free_fn"]


@pytest.mark.thorough
def test_a_private_ray_is_on_loopback_and_outside_our_process_group():
    earlier = set(psutil.Process().children())
    with ray_connection(None, workers=1):
        assert ray.util.get_node_ip_address() == "127.0.0.1"
        assert ray.cluster_resources()["CPU"] == usable_cpus()
        started = set(psutil.Process().children()) - earlier
        assert started and all(os.getpgid(process.pid) != os.getpgid(0) for process in started)
        scripts = {Path(word).name for process in started for word in process.cmdline()}
        assert "raylet" in scripts and not scripts & {"monitor.py", "dashboard.py"}

        flag = ClusterFlag("test")
        seen_elsewhere = ray.remote(lambda: flag.is_set())
        flag.set()
        assert ray.get(seen_elsewhere.remote())
        flag.clear()
        assert not ray.get(seen_elsewhere.remote())


@pytest.mark.parametrize(
    ("pattern", "home"),
    [
        (r"\bcuda\.bindings", "rollout/memory/cuda.py"),
        (r"\btorch(\.\w+)*\._[a-zA-Z]", "rollout/memory/torch_internals.py"),
        (r"\bray(\.\w+)*\.(_[a-zA-Z]|experimental)", "rollout/workers/ray_internals.py"),
        (r"\bhydra\._internal", "rollout/cli/hydra_internals.py"),
        (r"\bflashinfer(\.\w+)*\._[a-zA-Z]", "rollout/ops/flashinfer_internals.py"),
    ],
)
def test_a_librarys_private_names_stay_in_one_module(pattern, home):
    sources = [*ROOT.glob("rollout/**/*.py"), *ROOT.glob("trainer_adapters/**/*.py")]
    assert [path for path in sources if re.search(pattern, path.read_text())] == [ROOT / home]
