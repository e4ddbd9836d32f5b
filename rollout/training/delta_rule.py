"""Whether a hybrid model trains with fla. transformers takes fla's kernels whenever it can import them."""

import logging
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.metadata import version
from typing import Any

import torch

from rollout.models.description import LINEAR_ATTENTION, layer_types_of
from rollout.ops.card import HOPPER
from rollout.ops.requirements import NEWER_TRITON, has_triton_for_fla

logger = logging.getLogger(__name__)


def sound_delta_rule(model_config: Any, device_type: str, dtype: torch.dtype) -> AbstractContextManager[None]:
    """The model's class must first be imported inside this."""
    if LINEAR_ATTENTION not in layer_types_of(model_config) or fla_is_sound(device_type, dtype):
        return nullcontext()
    if _suits_fla(device_type, dtype):
        logger.warning(
            f"Triton {version('triton')} miscompiles fla's backward pass on this GPU, so Gated DeltaNet "
            f"layers train on PyTorch ops, which is much slower. {NEWER_TRITON}."
        )
    return fla_hidden()


def fla_is_sound(device_type: str, dtype: torch.dtype) -> bool:
    if not _suits_fla(device_type, dtype):
        return False
    return torch.cuda.get_device_capability() < HOPPER or has_triton_for_fla()


def _suits_fla(device_type: str, dtype: torch.dtype) -> bool:
    return device_type == "cuda" and dtype != torch.float32  # fla would round its products to TF32


@contextmanager
def fla_hidden() -> Iterator[None]:
    loaded = sys.modules.get("fla")
    sys.modules["fla"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["fla"]
        if loaded:
            sys.modules["fla"] = loaded
