"""Loaded into every veRL process of a test: a platform for the CPU, and switches that alter the sync."""

import os
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.distributed.fsdp import _init_utils
from torch.overrides import TorchFunctionMode
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry

from tests.trainers.common import appending_to, frozen_at_first_sync, reporting_syncs


def nothing(*_, **__):
    return 0


STATISTICS = ["memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"]
ACTIONS = [
    "empty_cache",
    "synchronize",
    "set_device",
    "reset_peak_memory_stats",
    "manual_seed",
    "manual_seed_all",
]


class DeviceId(str):
    """veRL passes this to torch as a device, and also writes it after a colon as an index."""

    def __format__(self, _):
        return "0"


@PlatformRegistry.register(platform="cpu")
class Cpu(PlatformCUDA):
    """Ray still hands out GPUs, which here are only numbers."""

    device_name = "cpu"
    device_module = SimpleNamespace(
        **dict.fromkeys(STATISTICS + ACTIONS, nothing),
        is_available=lambda: True,
        current_device=lambda: DeviceId("cpu"),
        device_count=lambda: 1,
        get_device_name=lambda *_: "CPU",
        mem_get_info=lambda *_: (1, 1),
        get_rng_state=torch.get_rng_state,
        set_rng_state=torch.set_rng_state,
    )
    set_device = synchronize = manual_seed = manual_seed_all = set_allocator_settings = empty_cache = nothing

    def is_available(self):
        return True

    def current_device(self):
        return DeviceId("cpu")

    def communication_backend_name(self):
        return "gloo"

    def nvtx_range(self, msg):
        return nullcontext()


if os.environ.get("VERL_PLATFORM") == "cpu":
    # veRL asks for one backend for the CPU and one for the device, which here is the CPU again.
    init_process_group = torch.distributed.init_process_group
    torch.distributed.init_process_group = lambda backend, **options: init_process_group("gloo", **options)
    # FSDP1 will not broadcast its first weights from the CPU, though gloo can.
    _init_utils._check_module_states_for_sync_module_states = nothing


class OnlyExactCasts(TorchFunctionMode):
    """A tensor becomes bfloat16 only if that changes no value."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        is_cast = function is torch.Tensor.to and result.dtype == torch.bfloat16
        return arguments[0] if is_cast and not result.float().equal(arguments[0].float()) else result


def unrounded(tensors):
    with OnlyExactCasts():
        yield from tensors


def alter_sent_tensors(alter):
    from rollout.weights.layout import SentChecksums

    passing = SentChecksums.passing
    SentChecksums.passing = lambda self, tensors: passing(self, alter(tensors))


def do_without_torchvision():
    """Qwen's processor needs it for videos, and qwen-vl-utils to import."""
    from transformers import AutoProcessor
    from verl.utils.dataset.rl_dataset import RLHFDataset

    from tests.vision.families import images_of, whole_processor

    def as_they_are(messages, **_):
        return images_of([each for each in messages if isinstance(each["content"], list)]), None, None

    AutoProcessor.from_pretrained = lambda folder, **_: whole_processor(folder)
    RLHFDataset._process_multi_modal_info = staticmethod(as_they_are)


if os.environ.get("WITHOUT_TORCHVISION"):
    do_without_torchvision()
if folder := os.environ.get("SYNC_REPORTS"):
    from rollout.weights.layout import SentChecksums

    SentChecksums.result = reporting_syncs(appending_to(folder))
if os.environ.get("SYNC_OFF"):
    alter_sent_tensors(frozen_at_first_sync())
if os.environ.get("ROUNDING_OFF"):
    alter_sent_tensors(unrounded)
