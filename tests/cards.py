"""The GPUs that the kernels must suit, and two ways to stand in for one that is not at hand."""

import os
import tempfile
from types import SimpleNamespace

import torch

from rollout.ops.card import Card

KIB = 2**10
# By compute capability. The shared memory is from the CUDA programming guide's table of them.
CARDS = {
    80: Card((8, 0), 108, 163 * KIB),  # A100
    86: Card((8, 6), 82, 99 * KIB),  # RTX 3090
    89: Card((8, 9), 128, 99 * KIB),  # RTX 4090
    90: Card((9, 0), 132, 227 * KIB),  # H100
    100: Card((10, 0), 148, 227 * KIB),  # B200
    120: Card((12, 0), 170, 99 * KIB),  # RTX 5090
}


def report_card(monkeypatch, card, **other_properties):
    """From now on, PyTorch describes every GPU as this card."""
    properties = other_properties | {
        "major": card.capability[0],
        "minor": card.capability[1],
        "multi_processor_count": card.multiprocessors,
        "shared_memory_per_block_optin": card.shared_bytes,
    }
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _=None: SimpleNamespace(**properties))


def imitate_older_card(monkeypatch, card):
    """The GPU at hand runs what an older card would: its tiles, and the PTX that Triton writes for it.

    Only the last step, from PTX to machine code, is made for the real GPU.
    """
    from triton.backends.nvidia.compiler import CUDABackend

    real = torch.cuda.get_device_properties(0)
    assert card.capability < (9, 0), "the PTX of Hopper and later runs on no other generation"
    assert card.capability <= (real.major, real.minor), "PTX does not run on an older GPU"
    kept = {name: getattr(real, name) for name in dir(real) if not name.startswith("_")}
    report_card(monkeypatch, card, **kept)
    assemble = CUDABackend.make_cubin

    def assemble_for_the_real_gpu(backend, ptx, metadata, options, _capability):
        assert metadata["shared"] <= card.shared_bytes, f"{metadata['name']} does not fit {card}"
        return assemble(backend, ptx, metadata, options, 10 * real.major + real.minor)

    monkeypatch.setattr(CUDABackend, "make_cubin", assemble_for_the_real_gpu)
    monkeypatch.setenv("TRITON_CACHE_DIR", tempfile.mkdtemp())  # these must not pass for that card's
    real_architecture = f"{real.major}.{real.minor}"
    monkeypatch.setenv(
        "FLASHINFER_CUDA_ARCH_LIST", os.environ.get("FLASHINFER_CUDA_ARCH_LIST", real_architecture)
    )
