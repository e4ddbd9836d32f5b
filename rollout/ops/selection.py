"""Chooses the back end, and refuses what it cannot run. Page sizes are settled here alone."""

import torch

from rollout.errors import RolloutError, require_choice
from rollout.memory.device_memory import DeviceMemory
from rollout.ops.backend import Attention, AttentionShape, Ops
from rollout.ops.reference import ReferenceAttention, ReferenceOps

PAGE_SIZES = (16, 32, 64)
DEFAULT_PAGE_SIZE = PAGE_SIZES[0]
FLASHINFER_HEAD_DIMS = (64, 128, 256)
FP8_CAPABILITY = (8, 9)


def choose_backend(
    name: str, device: torch.device, shape: AttentionShape, fp8_weights: bool, exact: bool = False
) -> str:
    require_choice("backend", name, ("auto", "flashinfer", "reference"))
    require_choice("page_size", shape.page_size, PAGE_SIZES)
    if name == "reference" or (name == "auto" and device.type == "cpu"):
        return "reference"
    slow_way = "pass backend='reference' to run on PyTorch ops, which is much slower"
    if device.type != "cuda":
        raise RolloutError("The flashinfer back end needs a CUDA device.")
    if shape.dtype == torch.float32:
        raise RolloutError(f"FlashInfer has no float32 attention. Use bfloat16 or float16, or {slow_way}.")
    if shape.head_dim not in FLASHINFER_HEAD_DIMS:
        raise RolloutError(
            f"FlashInfer runs head sizes {FLASHINFER_HEAD_DIMS}, and this model has {shape.head_dim}: "
            f"{slow_way}."
        )
    if (fp8_weights or shape.in_fp8) and torch.cuda.get_device_capability(device) < FP8_CAPABILITY:
        raise RolloutError(f"FP8 needs an Ada or Hopper GPU, or a later one. Do without it, or {slow_way}.")
    return "exact" if exact else "flashinfer"


def create_backend(
    name: str, shape: AttentionShape, memory: DeviceMemory, max_rows: int, pages_per_row: int, grouping: bool
) -> tuple[Ops, Attention]:
    if name == "reference":
        return ReferenceOps(), ReferenceAttention(shape, memory.device)
    try:
        # Imported late: FlashInfer takes seconds to load, and a CPU install has no Triton.
        from rollout.ops.exact_attention import ExactAttention
        from rollout.ops.flashinfer_attention import FlashInferAttention
        from rollout.ops.gpu import ExactOps, GpuOps
    except ImportError as error:
        raise RolloutError(f"The GPU back end needs FlashInfer and Triton: {error}.") from error
    if name == "exact":
        return ExactOps(memory.device), ExactAttention(shape, memory, max_rows, pages_per_row, grouping)
    return GpuOps(memory.device), FlashInferAttention(shape, memory, max_rows, pages_per_row, grouping)
