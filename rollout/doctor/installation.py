"""Checks of the packages, the driver and the compilers."""

import importlib
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch
from cuda.bindings import driver
from packaging.specifiers import SpecifierSet

from rollout.doctor.findings import Finding, judged
from rollout.memory.cuda import checked

# Import name: (distribution, versions). A test keeps these equal to pyproject.toml's.
PACKAGES = {
    "torch": ("torch", ">=2.11"),
    "transformers": ("transformers", ">=5.10"),
    "ray": ("ray", ">=2.61"),
    "flashinfer": ("flashinfer-python", "==0.7.6.post1"),
}
NVIDIA_DEVICE = Path("/dev/nvidiactl")


def check_versions() -> Iterator[Finding]:
    yield Finding("python", "ok", platform.python_version())
    for module, (name, wanted) in PACKAGES.items():
        try:
            found: str | None = version(name)
        except PackageNotFoundError:
            found = _version_from_source(module)
        passed = found is not None and SpecifierSet(wanted).contains(found, prereleases=True)
        yield judged(name, passed, found or "not installed", f"Run: pip install '{name}{wanted}'")


def check_driver(device: torch.device) -> Iterator[Finding]:
    if device.type != "cuda":
        if NVIDIA_DEVICE.exists() and not torch.cuda.is_available():
            remedy = "Install a CUDA build of torch that the driver supports, and check CUDA_VISIBLE_DEVICES."
            yield Finding("driver", "FAILED", "there is an NVIDIA driver, but PyTorch sees no GPU", remedy)
        else:
            yield Finding("driver", "skipped", "running on the CPU")
        return
    major, minor = divmod(checked(driver.cuDriverGetVersion()) // 10, 100)
    needed = int(str(torch.version.cuda).partition(".")[0])
    detail = f"CUDA {major}.{minor}; torch was built for {torch.version.cuda}"
    yield judged("driver", major >= needed, detail, f"Upgrade the driver to CUDA {needed} or later.")
    capability = torch.cuda.get_device_capability(device)
    detail = f"{torch.cuda.get_device_name(device)}, compute capability {capability[0]}.{capability[1]}"
    yield judged("gpu", capability >= (8, 0), detail, "Use an Ampere or later GPU.")
    attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
    supported = bool(checked(driver.cuDeviceGetAttribute(attribute, device.index)))
    remedy = "Sleep needs it. Use a whole GPU, or a virtual one with unified memory turned on."
    yield judged("virtual memory", supported, "supported" if supported else "not supported", remedy)


def check_compilers(device: torch.device) -> Iterator[Finding]:
    if device.type != "cuda":
        yield Finding("compilers", "skipped", "the CPU needs none")
        return
    cuda_bin = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    programs = {
        "nvcc": (
            shutil.which("nvcc") or shutil.which("nvcc", path=cuda_bin),
            "the CUDA toolkit, or set CUDA_HOME",
        ),
        "c++": (shutil.which(os.environ.get("CXX", "c++")), "a C++ compiler, such as g++"),
        "ninja": (shutil.which("ninja"), "ninja, and put it on PATH"),
    }
    for name, (path, source) in programs.items():
        found = _program_version(path) if path else None
        yield judged(
            name, found is not None, found or "not found", f"Kernels compile on first use. Install {source}."
        )


def _version_from_source(module: str) -> str | None:
    """For a package that is on the path without having been installed."""
    try:
        return str(importlib.import_module(module).__version__)
    except ImportError:
        return None


def _program_version(path: str) -> str | None:
    try:
        output = subprocess.run(
            [path, "--version"], capture_output=True, text=True, timeout=30, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    number = re.search(r"\d+\.\d+(\.\d+)?", output)
    return number[0] if number else path
