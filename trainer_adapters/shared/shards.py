"""Parameters that FSDP2 or DeepSpeed's ZeRO-3 may have split among the trainer's processes."""

from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule


def is_sharded(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "to_local") or hasattr(parameter, "ds_tensor")


def local_shard(parameter: Any) -> torch.Tensor:
    data = getattr(parameter, "ds_tensor", parameter).data
    return data.to_local() if hasattr(data, "to_local") else data


def reshard(model: torch.nn.Module) -> None:
    """Under FSDP2, evaluation leaves some modules gathered."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
