"""Refuses a GPU, a CUDA toolkit or other software for it that cannot work, and names the remedy."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import torch
from packaging.version import Version

from rollout.errors import RolloutError
from rollout.ops.card import ADA, AMPERE, BLACKWELL

TRITON_FOR_FLA = Version("3.7.1")  # earlier ones miscompile fla on Blackwell, and its gradient on Hopper
NEWER_TRITON = f"Install a torch that comes with Triton {TRITON_FOR_FLA} or later"
# The first CUDA release in which FlashInfer can compile for each compute capability, and for later ones.
FIRST_CUDA = {
    (8, 0): "12.0",
    (10, 0): "12.8",
    (10, 3): "12.9",
    (11, 0): "13.0",
    (12, 0): "12.8",
    (12, 1): "12.9",
}


def describe(device: torch.device) -> str:
    major, minor = torch.cuda.get_device_capability(device)
    return f"{torch.cuda.get_device_name(device)} (compute capability {major}.{minor})"


def require_torch_kernels(device: torch.device) -> None:
    """Machine code also runs on later cards of its generation, and PTX on all later cards."""
    major, minor = torch.cuda.get_device_capability(device)
    targets = torch.cuda.get_arch_list()
    for target in targets:
        kind, _, number = target.partition("_")
        built = divmod(int(number.rstrip("af")), 10)
        if built <= (major, minor) and (kind == "compute" or built[0] == major):
            return
    raise RolloutError(
        f"torch {torch.__version__} has no kernels for the {describe(device)}, only for "
        f"{', '.join(targets)}. Install a build for a CUDA release that supports this GPU."
    )


def require_ampere(device: torch.device) -> None:
    if torch.cuda.get_device_capability(device) < AMPERE:
        raise RolloutError(
            f"The {describe(device)} is older than Ampere, which bfloat16 and the fast kernels need. Use an "
            "A100, an RTX 3090 or a later GPU. Or pass both backend='reference' and dtype='float16' "
            "(engine.backend=reference model.dtype=float16), which is much slower."
        )


def require_fp8(device: torch.device) -> None:
    if torch.cuda.get_device_capability(device) < ADA:
        raise RolloutError(
            f"FP8 needs an Ada or Hopper GPU, or a later one, and this is the {describe(device)}. Do without "
            "it, or pass backend='reference' to run on PyTorch ops, which is much slower."
        )


def has_triton_for_fla() -> bool:
    return Version(version("triton")) >= TRITON_FOR_FLA


def require_sound_fla(device: torch.device) -> None:
    if torch.cuda.get_device_capability(device) >= BLACKWELL and not has_triton_for_fla():
        raise RolloutError(
            f"On the {describe(device)}, Triton {version('triton')} miscompiles the kernels of this model's "
            f"Gated DeltaNet layers. {NEWER_TRITON}."
        )


def require_recent_nvcc(device: torch.device) -> None:
    """With none at all, FlashInfer may still have the kernels in its cache."""
    capability = torch.cuda.get_device_capability(device)
    needed = FIRST_CUDA[max(first for first in FIRST_CUDA if first <= capability)]
    if (nvcc := find_nvcc()) and (found := program_version(nvcc)) and Version(found) < Version(needed):
        raise RolloutError(
            f"FlashInfer needs CUDA {needed} or later to compile for the {describe(device)}, and nvcc "
            f"is from CUDA {found}. Install a later toolkit and set CUDA_HOME to it, or pass "
            "backend='triton' (engine.backend=triton), which needs none."
        )


def find_nvcc() -> str | None:
    """Looks where FlashInfer does, which needs it for any kernel that it has not cached."""
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return shutil.which("nvcc", path=Path(home, "bin"))
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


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
