"""What the engine's and the trainer's actors share. Each is built in a method, so errors arrive whole."""

import gc

import ray
import torch
from huggingface_hub.utils import disable_progress_bars

from rollout.engine.sizing import choose_device
from rollout.workers.rendezvous import GroupMember

# A collective outlasts the driver's deadline by this much, since the driver can name the setting.
COLLECTIVE_MARGIN_S = 60.0


class Actor(GroupMember):
    def __init__(self, device: str, threads: int) -> None:
        self._device_type = device
        torch.set_num_threads(threads)  # the pair takes turns, so each may use all of the bundle's CPUs
        disable_progress_bars()

    @property
    def device(self) -> torch.device:
        return choose_device(self._device_type)

    def freeze_imports(self) -> None:
        """A full collection over torch and transformers would leave the GPU idle for a third of a second.

        Call it before anything is on the device, as what is frozen is never collected.
        """
        gc.freeze()


def location(_actor: object, device_type: str) -> str:
    """Equal for two actors that can share a bucket."""
    if device_type == "cuda" and torch.cuda.is_available():
        return f"GPU {torch.cuda.get_device_properties(torch.cuda.current_device()).uuid}"
    return f"node {ray.get_runtime_context().get_node_id()}"
