"""The names in veRL that the adapter rests on, and that veRL does not promise to keep."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any
from unittest.mock import patch

import torch
from verl.workers.rollout import base

from rollout.models.versions import tested_ranges
from trainer_adapters.shared.peft_internals import is_of_base


def register_weight_sync(name: str, class_path: str) -> None:
    if hasattr(base, "_ROLLOUT_REGISTRY"):
        base._ROLLOUT_REGISTRY[name, "async"] = class_path
    else:  # veRL would hide an error
        warnings.warn(
            "This veRL has no _ROLLOUT_REGISTRY, which the rollout engine needs. "
            f"It supports verl{tested_ranges()['verl']}.",
            stacklevel=1,
        )


def set_server(replica: Any, server: Any, address: str) -> None:
    """veRL sends the replica's requests to this actor, and knows it by this address."""
    replica.servers = [server]
    replica._server_handle = server
    replica._server_address = address


def worker_with_rollout(actor: Any) -> Any:
    """One actor holds the workers of all the roles that share its GPU."""
    workers = getattr(actor, "worker_dict", None) or getattr(actor, "fused_worker_dict", {"": actor})
    [worker] = [each for each in workers.values() if getattr(each, "rollout", None)]
    return worker


def peft_model_of(worker: Any) -> Any:
    """None if it has none, as with Megatron."""
    module = worker.actor.engine.module
    model = getattr(module, "_fsdp_wrapped_module", module)
    return model if hasattr(model, "peft_config") else None


def take_over_base_sync(worker: Any) -> Callable[[], Iterable[tuple[str, torch.Tensor]]]:
    """Returns a function that gives the base under the worker's adapter, one gathered tensor at a time.

    veRL sends it only with `load_format=dummy`, never with `layered_summon`, and gathers it all at once.
    """
    from verl.workers.engine.fsdp import transformer_impl  # slow to import

    def shards(module: torch.nn.Module, **_: Any) -> dict[str, torch.Tensor]:
        return {name: tensor for name, tensor in module.state_dict().items() if is_of_base(name)}

    def tensors() -> Iterable[tuple[str, torch.Tensor]]:
        with patch.object(transformer_impl, "collect_lora_params", shards):
            return worker.actor.engine.get_per_tensor_param(base_sync_done=False)[0]

    worker.base_sync_done = True
    return tensors
