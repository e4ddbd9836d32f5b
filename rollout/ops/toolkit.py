"""The CUDA toolkit, with which FlashInfer compiles any kernel that it has not cached."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollout.errors import RolloutError


def find_nvcc() -> str | None:
    """Where FlashInfer looks for it."""
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return shutil.which("nvcc", path=Path(home, "bin"))
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def nvcc_release() -> str | None:
    return program_version(nvcc) if (nvcc := find_nvcc()) else None


def program_version(path: str) -> str | None:
    """None if it does not run, or does not tell."""
    try:
        output = subprocess.run(
            [path, "--version"], capture_output=True, text=True, timeout=30, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    number = re.search(r"\d+\.\d+(\.\d+)?", output)
    return number[0] if number else None


@contextmanager
def explaining_missing_toolkit() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError, subprocess.SubprocessError) as error:
        if isinstance(error, RolloutError) or find_nvcc():
            raise
        raise RolloutError(
            "FlashInfer has no compiled kernels for this model, and there is no nvcc to compile them. Either "
            "pass backend='triton' (engine.backend=triton), which needs no CUDA toolkit, or install the "
            "toolkit and set CUDA_HOME. FlashInfer's flashinfer-jit-cache package can stand in for it."
        ) from error
