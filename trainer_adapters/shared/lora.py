"""Runs a trainer's LoRA adapter unmerged, as merging into bfloat16 rounds most of a young adapter away."""

import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import is_peft_model

from rollout.errors import RolloutError, list_some
from rollout.memory.checksums import checksums_of
from rollout.models.adapter import AdapterSpec, MatrixShape
from rollout.models.registry import build_model, read_config
from rollout.weights.adapters import MERGE_ADVICE, require_plain_lora, spec_of
from rollout.weights.tensor_names import checkpoint_name, is_unused, name_in_tower
from rollout.weights.update import unsharded
from trainer_adapters.shared import peft_internals
from trainer_adapters.shared.engines import InProcessEngine
from trainer_adapters.shared.processes import gather
from trainer_adapters.shared.shards import is_sharded, local_shard, reshard

logger = logging.getLogger(__name__)
Zero3Gather = Callable[[list[torch.nn.Parameter]], AbstractContextManager[object]]
# PiSSA and its like change the base, which does no harm here: the engine gets the trainer's own.
PLAIN_START = dict.fromkeys(["init_lora_weights", "loftq_config", "corda_config", "lora_ga_config"])


class NeedsMerging(RolloutError):
    """The engine can run this adapter only as part of the weights."""


def unmerged_spec(model: Any, options: Mapping[str, Any]) -> AdapterSpec:
    """Of a peft model's active adapter, for an engine with these options. It reads no tensor."""
    adaptable = _adaptable(model.config, options.get("implementation", "auto"))
    try:
        if options.get("exact"):
            raise RolloutError("Exact mode has no adapters.")
        if len(model.active_adapters) != 1:
            raise RolloutError(f"{len(model.active_adapters)} adapters are active, and the engine runs one.")
        settings = model.peft_config[model.active_adapters[0]].to_dict() | PLAIN_START
        require_plain_lora(settings)
        if others := [
            name for name, layer in _layers(model).items() if not peft_internals.is_plain_lora(layer)
        ]:
            raise RolloutError(
                f"It is not plain LoRA on a linear layer in {list_some(map(checkpoint_name, others))}."
            )
        shapes = {name: (factor.out_features, factor.in_features) for name, factor, _ in _factors(model)}
        adapts_vision = any(name_in_tower(f"{name}.weight") for name in peft_internals.adapter_layers(model))
        return replace(spec_of(settings, shapes, adaptable), adapts_vision=adapts_vision)
    except RolloutError as error:
        raise NeedsMerging(str(error).removesuffix(MERGE_ADVICE).strip()) from error


class UnmergedLora:
    """Sends an engine in the trainer's process the adapter, and the base only if the engine lacks it."""

    def __init__(self, model: Any, spec: AdapterSpec, zero3_gather: Zero3Gather) -> None:
        self._model, self._zero3_gather = model, zero3_gather
        self._base_checksums: dict[str, int] | None = None
        # A program may change peft's scales as it trains, so each sync applies them itself.
        self.spec = replace(
            spec, targets={name: each._replace(scale=1.0) for name, each in spec.targets.items()}
        )

    def send_to(self, rollout: InProcessEngine) -> None:
        reshard(self._model)
        base = {
            name: each for name, each in self._model.named_parameters() if peft_internals.is_of_base(name)
        }
        # A program may also change the base: by loading a checkpoint, say, or by training a norm.
        shards = {name: local_shard(parameter) for name, parameter in base.items()}
        checksums = checksums_of({name: shard for name, shard in shards.items() if shard.numel()})
        gathering_together = dist.group.WORLD if any(map(is_sharded, base.values())) else None
        tensors = [(name, factor.weight, scale) for name, factor, scale in _factors(self._model)]
        if any(gather(checksums != self._base_checksums, gathering_together)):
            self._base_checksums = None  # should this sync fail
            tensors += [(name, parameter, 1.0) for name, parameter in base.items()]
        rollout.write(self._gathered(tensors, rollout.engine.device))
        rollout.commit()
        self._base_checksums = checksums

    def _gathered(
        self, tensors: list[tuple[str, torch.nn.Parameter, float]], device: torch.device
    ) -> Iterator[tuple[str, torch.Tensor]]:
        for name, parameter, scale in tensors:
            with self._zero3_gather([parameter]):
                whole = unsharded(parameter.detach().to(device))
                yield name, whole if scale == 1 else whole.float() * scale


def choose_unmerged(
    model: Any, options: Mapping[str, Any], zero3_gather: Zero3Gather, is_main_process: bool
) -> UnmergedLora | None:
    """None if there is no adapter, or if the trainer has to merge it."""
    if not is_peft_model(model):
        return None
    try:
        return UnmergedLora(model, unmerged_spec(model, options), zero3_gather)
    except NeedsMerging as reason:
        if is_main_process:
            logger.warning(
                "Each sync merges the adapter into the weights, which in bfloat16 rounds small changes away. "
                "The engine cannot run it unmerged. %s",
                reason,
            )
        return None


def _adaptable(config: Any, implementation: str) -> dict[str, MatrixShape]:
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        parameters = build_model(read_config(Path(folder)), implementation=implementation).parameters
    return parameters.adaptable | parameters.routers


def _layers(model: Any) -> dict[str, Any]:
    """Without those for images or sound, which the engine does not run."""
    layers = peft_internals.adapter_layers(model)
    return {name: layer for name, layer in layers.items() if not is_unused(f"{name}.weight")}


def _factors(model: Any) -> Iterator[tuple[str, Any, float]]:
    for layer_name, layer in _layers(model).items():
        for name, factor, scale in peft_internals.active_factors(layer):
            yield f"{layer_name}.{name}", factor, scale
