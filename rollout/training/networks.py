"""The language model and the critic: transformers models, as functions of a micro-batch."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from rollout.config import PolicyConfig
from rollout.engine.sizing import choose_dtype
from rollout.errors import RolloutError
from rollout.models.interface import ImageInputs
from rollout.training.building import BuiltModel, build_model, with_other_model
from rollout.training.head import Head, TargetScores
from rollout.training.layer_choice import choose_layers
from rollout.training.matrices import Matrices
from rollout.training.micro_batches import MicroBatch
from rollout.training.plain_backbone import PlainBackbone
from rollout.training.rounding import round_on_use
from rollout.training.source_weights import SourceWeights
from rollout.training.vision import attach, load_tower, with_zero_gradients
from rollout.weights.frozen_base import FrozenBase


class Network(torch.nn.Module):
    model: Any

    def __init__(
        self,
        built: BuiltModel,
        config: PolicyConfig,
        device: torch.device,
        trainable: bool,
        replays: bool,
        trains_tower: bool = False,
    ) -> None:
        super().__init__()
        self.dtype = dtype = choose_dtype(config.model.dtype, device.type)
        self.replays = replays
        self.is_fused, self.layers_description = choose_layers(built.model.config, config, dtype, device)
        self.adapter, self.base = built.adapter, built.base
        self.is_sharded = self.base is None and _needs_fsdp()
        self.tower = load_tower(config, built.model.config, dtype, device, trains_tower)
        self._trains_tower = trains_tower
        self.has_masters = trainable and not (self.is_sharded or self.adapter)
        """Whether it must round its weights itself."""
        stacks = self.base.parameters.weights if self.base and self.is_fused else ()
        self.matrices = Matrices(
            dtype,
            are_masters=self.has_masters,
            exact=config.exact,
            adapter=self.adapter,
            frozen_stacks={tuple(weight.parts): weight.matrix for weight in stacks},
        )
        self._backbone: Callable[[MicroBatch, ImageInputs | None], torch.Tensor]
        if self.is_fused:
            from rollout.training.fused.backbone import FusedBackbone  # a CPU install has no Triton

            self._backbone = FusedBackbone(built.model.model, self.matrices)
        else:
            if self.has_masters and dtype != torch.float32:  # first, so that recomputing does it again
                round_on_use(built.model, built.structure.layers, self.matrices)
            self._backbone = plain = PlainBackbone(built.model, built.structure, device, dtype, replays)
            if self.tower:
                plain.take_images(built.structure.layers)
        if self.tower and trains_tower:
            attach(self.tower, built.model)

    @property
    def keeps_copies(self) -> bool:
        """Whether all its rounded weights outlast a pass."""
        return self.is_fused and not self.is_sharded

    @property
    def frozen_tower(self) -> dict[str, torch.Tensor]:
        """It is none of this module's parameters."""
        return dict(self.tower.module.named_parameters()) if self.tower and not self._trains_tower else {}

    def hidden_states(self, batch: MicroBatch) -> torch.Tensor:
        """What the head is given, before each target."""
        if not self.tower:
            if batch.images:
                raise RolloutError("The sequences have images, and the model's files have no vision tower.")
            return self._backbone(batch, None)
        hidden = self._backbone(batch, self.tower.inputs(batch.images) if batch.images else None)
        return with_zero_gradients(hidden, self.tower) if self._trains_tower else hidden

    def forget_copies(self) -> None:
        """For when the weights have changed, or the device is wanted for something else."""
        self.matrices.forget_copies()
        if self.tower:
            self.tower.features = {}


class LanguageModel(Network):
    def __init__(
        self,
        built: BuiltModel,
        config: PolicyConfig,
        device: torch.device,
        trainable: bool,
        drawable_ids: int | None,
    ) -> None:
        replays, trains_tower = config.trainer.routing_replay, not config.trainer.freeze_vision_tower
        super().__init__(built, config, device, trainable, trainable and replays, trainable and trains_tower)
        self.model = built.model
        self._head = built.structure.head
        self._default_temperature = config.sampling.temperature
        self._drawable_ids = drawable_ids
        self._config = config

    @cached_property
    def _engines_vocab_limit(self) -> int:
        return _vocab_limit(self._config)

    def forward(self, batch: MicroBatch) -> TargetScores:
        head = Head(
            self.model.get_submodule(self._head.module),
            temperature=batch.temperature or self._default_temperature or 1.0,
            scale=self._head.scale,
            cap=self._head.soft_cap,
            drawable_ids=self._engines_vocab_limit if batch.filters else self._drawable_ids,
            matrices=self.matrices,
            is_fused=self.is_fused,
            exact_vocab_limit=self._engines_vocab_limit if self._config.exact else None,
            filters=batch.filters,
        )
        return head(self.hidden_states(batch), batch.targets, batch.keeps_logits)


class Critic(Network):
    def __init__(
        self,
        built: BuiltModel,
        config: PolicyConfig,
        device: torch.device,
        stored_head: tuple[torch.Tensor, float] | None = None,
    ) -> None:
        super().__init__(built, config, device, trainable=True, replays=False)
        head = built.structure.head
        linear = built.model.get_submodule(head.module)
        linear.weight = linear.bias = None
        # Checkpoints name a native family's parameters from its decoder. Others may have some outside it.
        self.model = built.model if built.structure.analysis else built.model.model
        # A new one is zero, so that the first advantages are the rewards and not noise.
        weights, self._bias = stored_head or (torch.zeros(head.width), 0.0)
        self.value_head = torch.nn.Parameter(weights)

    def forward(self, batch: MicroBatch) -> TargetScores:
        """In place of each target's log-prob, the value of the state before it."""
        values = self.hidden_states(batch).float() @ self.value_head.float() + self._bias
        return TargetScores(values, torch.zeros_like(values), values.detach())


def load_language_model(
    config: PolicyConfig,
    device: torch.device,
    *,
    trainable: bool,
    drawable_ids: int | None = None,
    base: FrozenBase | None = None,
) -> Network:
    built = build_model(Path(config.model.path), config, device.type, trainable, base)
    network = LanguageModel(built, config, device, trainable, drawable_ids or drawable_ids_of(config))
    return _place(network, built, device)


def load_frozen_model(
    config: PolicyConfig, device: torch.device, path: str | None, load_format: str = "safetensors"
) -> Network:
    """A teacher or a reference. Without a path, it is the policy as it starts."""
    own = config if path is None else with_other_model(config, path, load_format)
    return load_language_model(own, device, trainable=False, drawable_ids=drawable_ids_of(config))


def load_critic(config: PolicyConfig, device: torch.device, base: FrozenBase | None) -> Network:
    stored_head = None
    if config.critic.path:
        config = with_other_model(config, config.critic.path)
        stored_head = SourceWeights(Path(config.model.path), None, as_critic=True).value_head()
    built = build_model(Path(config.model.path), config, device.type, True, base, as_critic=True)
    return _place(Critic(built, config, device, stored_head), built, device)


def drawable_ids_of(config: PolicyConfig) -> int | None:
    """The policy could lower its KL from a teacher by moving mass to ids that only pad the head."""
    return _vocab_limit(config) if config.teacher.path else None


def recover(network: Network) -> bool:
    """After a pass that failed midway, gives FSDP's layers their shards back. False if no pass may follow."""
    network.zero_grad()  # first, while the gathered weights, which hold a part of it, are in reach
    for module in network.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    if isinstance(network, FSDPModule):
        if not hasattr(network, "reset_iter_state"):  # torch 2.11 lacks it
            return False
        network.reset_iter_state()
    return True


def _needs_fsdp() -> bool:
    return dist.get_world_size() > 1


def _vocab_limit(config: PolicyConfig) -> int:
    return config.text_codec().vocab_limit


def _place(network: Network, built: BuiltModel, device: torch.device) -> Network:
    """Each layer is sharded before the next is read."""
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    # Casting inputs is left off: the layers' own are already in the compute dtype.
    precision = MixedPrecisionPolicy(network.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    # Resharding the root too means that between calls there are only the shards to offload.
    for module in (*built.structure.layers, network):
        built.fill(module)
        if network.is_sharded:
            fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
        else:
            module.to(device.type)
    return network
