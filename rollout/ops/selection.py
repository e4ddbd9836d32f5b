"""Chooses the back end, and refuses what it cannot run. Page sizes are settled here alone."""

from typing import NamedTuple

import torch

from rollout.errors import RolloutError, require_choice
from rollout.memory.device_memory import DeviceMemory
from rollout.ops import requirements
from rollout.ops.backend import Attention, AttentionShape, DecodeLimits, ModelNeeds, Ops
from rollout.ops.drafts import Drafter
from rollout.ops.reference import ReferenceAttention, ReferenceOps
from rollout.ops.reference_drafts import ReferenceDrafter

PAGE_SIZES = (16, 32, 64)
DEFAULT_PAGE_SIZE = PAGE_SIZES[0]
GPU_HEAD_DIMS = (64, 128, 256, 512)
WIDEST_FLASHINFER_HEAD = 256
BACKENDS = ("auto", "flashinfer", "triton", "reference")
DEFAULT_GPU_BACKEND = "flashinfer"


class Backend(NamedTuple):
    ops: Ops
    attentions: list[Attention]
    """One for each kind of layer."""
    drafter: Drafter


def choose_backend(
    name: str, device: torch.device, shapes: list[AttentionShape], needs: ModelNeeds, exact: bool = False
) -> str:
    """The `shapes` differ only in their windows and their scoring."""
    shape = shapes[0]
    require_choice("backend", name, BACKENDS)
    require_choice("page_size", shape.page_size, PAGE_SIZES)
    if device.type == "cuda":
        requirements.require_torch_kernels(device)
        if name != "reference" or shape.dtype == torch.bfloat16:
            requirements.require_ampere(device)
    if name == "reference" or (name == "auto" and device.type == "cpu"):
        return "reference"
    name = DEFAULT_GPU_BACKEND if name == "auto" else name
    slow_way = "pass backend='reference' to run on PyTorch ops, which is much slower"
    if device.type != "cuda":
        raise RolloutError(f"The {name} back end needs a CUDA device.")
    if shape.dtype == torch.float32:
        raise RolloutError(
            f"The {name} back end has no float32 attention. Use bfloat16 or float16, or {slow_way}."
        )
    if shape.head_dim not in GPU_HEAD_DIMS:
        raise RolloutError(
            f"The {name} back end runs head sizes {GPU_HEAD_DIMS}, and this model has {shape.head_dim}: "
            f"{slow_way}."
        )
    if needs.quantization == "fp8" or shape.in_fp8:
        requirements.require_fp8(device)
    if needs.recurrent:
        requirements.require_sound_fla(device)
    if exact:
        return "exact"
    if name == "flashinfer" and any(map(_suits_flashinfer, shapes)):
        requirements.require_recent_nvcc(device)
    return name


def create_backend(
    name: str, shapes: list[AttentionShape], memory: DeviceMemory, limits: DecodeLimits
) -> Backend:
    if name == "reference":
        references: list[Attention] = [ReferenceAttention(shape, memory.device) for shape in shapes]
        return Backend(ReferenceOps(), references, ReferenceDrafter())
    try:
        # Imported late: a CPU install has no Triton.
        from rollout.ops.exact_attention import ExactAttention
        from rollout.ops.gpu import ExactOps, GpuDrafter, GpuOps
        from rollout.ops.triton_attention import TritonAttention
    except ImportError as error:
        raise RolloutError(f"The GPU back ends need Triton: {error}.") from error
    if name == "exact":
        return Backend(ExactOps(memory.device), [ExactAttention(shapes[0], memory, limits)], GpuDrafter())
    attentions: list[Attention] = []
    for shape in shapes:
        uses_flashinfer = name == "flashinfer" and _suits_flashinfer(shape)
        create_attention = _flashinfer_attention if uses_flashinfer else TritonAttention
        attentions.append(create_attention(shape, memory, limits))
    return Backend(GpuOps(memory.device), attentions, GpuDrafter())


def _suits_flashinfer(shape: AttentionShape) -> bool:
    return shape.window is None and shape.has_plain_scoring and shape.head_dim <= WIDEST_FLASHINFER_HEAD


def _flashinfer_attention(shape: AttentionShape, memory: DeviceMemory, limits: DecodeLimits) -> Attention:
    with requirements.explaining_missing_toolkit():
        try:
            from rollout.ops.flashinfer_attention import FlashInferAttention  # takes seconds to load
        except ImportError as error:
            raise RolloutError(
                f"The default GPU back end needs FlashInfer: {error}. Install it, or pass backend='triton'."
            ) from error
        attention = FlashInferAttention(shape, memory, limits)
        attention.load_kernels()
    return attention
