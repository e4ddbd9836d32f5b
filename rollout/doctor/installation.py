"""Checks of the driver and the compilers."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch

from rollout.doctor.findings import Finding, judged
from rollout.errors import RolloutError
from rollout.memory.cuda import driver_version, has_virtual_memory
from rollout.ops import requirements
from rollout.ops.requirements import find_nvcc, program_version

NVIDIA_DEVICE = Path("/dev/nvidiactl")


def check_driver(device: torch.device) -> Iterator[Finding]:
    if device.type != "cuda":
        if NVIDIA_DEVICE.exists() and not torch.cuda.is_available():
            remedy = "Install a CUDA build of torch that the driver supports, and check CUDA_VISIBLE_DEVICES."
            yield Finding("driver", "FAILED", "there is an NVIDIA driver, but PyTorch sees no GPU", remedy)
        else:
            yield Finding("driver", "skipped", "running on the CPU")
        return
    major, minor = driver_version()
    needed = int(str(torch.version.cuda).partition(".")[0])
    detail = f"CUDA {major}.{minor}; torch was built for {torch.version.cuda}"
    yield judged("driver", major >= needed, detail, f"Upgrade the driver to CUDA {needed} or later.")
    try:
        requirements.require_torch_kernels(device)
        requirements.require_ampere(device)
    except RolloutError as error:
        yield Finding("gpu", "FAILED", requirements.describe(device), str(error))
    else:
        yield Finding("gpu", "ok", requirements.describe(device))
    supported = has_virtual_memory(device)
    remedy = "Sleep needs it. Use a whole GPU, or a virtual one with unified memory turned on."
    yield judged("virtual memory", supported, "supported" if supported else "not supported", remedy)


def check_compilers(device: torch.device, backend: str = "auto") -> Iterator[Finding]:
    if device.type != "cuda":
        yield Finding("compilers", "skipped", "the CPU needs none")
        return
    if backend == "triton":
        path = shutil.which(os.environ.get("CC", "gcc")) or shutil.which("clang")
        found = program_version(path) if path else None
        remedy = "Triton builds its launchers on first use. Install gcc, or set CC."
        yield judged("cc", found is not None, found or "not found", remedy)
        return
    without = "Or set engine.backend=triton, which needs only a C compiler."
    programs = {
        "nvcc": (find_nvcc(), "the CUDA toolkit, or set CUDA_HOME"),
        "c++": (shutil.which(os.environ.get("CXX", "c++")), "a C++ compiler, such as g++"),
        "ninja": (shutil.which("ninja"), "ninja, and put it on PATH"),
    }
    for name, (path, source) in programs.items():
        found = program_version(path) if path else None
        remedy = f"FlashInfer's kernels compile on first use. Install {source}. {without}"
        yield judged(name, found is not None, found or "not found", remedy)
