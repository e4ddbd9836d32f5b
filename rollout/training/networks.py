"""The policy and the critic: transformers models, as functions of a micro-batch."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from rollout.config import TrainConfig
from rollout.engine.sizing import choose_device, choose_dtype
from rollout.engine.text import TextCodec
from rollout.training.building import BuiltModel, build_model
from rollout.training.layer_choice import choose_layers
from rollout.training.logprobs import TargetLogprobs
from rollout.training.micro_batches import MicroBatch
from rollout.training.plain_backbone import PlainBackbone


class Network(torch.nn.Module):
    def __init__(
        self, built: BuiltModel, config: TrainConfig, mesh: DeviceMesh, trainable: bool, replays: bool = False
    ) -> None:
        super().__init__()
        model, device = built.model, choose_device(mesh.device_type)
        dtype = choose_dtype(config.model.dtype, device.type)
        self.is_fused, self.layers_description = choose_layers(model.config, config, dtype, device)
        self.is_sharded = _needs_fsdp(mesh, self.is_fused)
        self.hidden_states: Callable[[MicroBatch], torch.Tensor]
        """What the head is given, before each target."""
        if self.is_fused:
            # Imported late, as a CPU install has no Triton.
            from rollout.training.fused.backbone import FusedBackbone
            from rollout.training.fused.projections import Matrices

            self.matrices = Matrices(dtype, are_masters=trainable and not self.is_sharded, exact=config.exact)
            self.hidden_states = FusedBackbone(model.model, self.matrices)
        else:
            self.hidden_states = PlainBackbone(model, built.structure, device, dtype, replays)

    def forget_copies(self) -> None:
        """For when the weights have changed, or the device is wanted for something else."""
        if self.is_fused:
            self.matrices.forget_copies()


class Policy(Network):
    def __init__(
        self,
        built: BuiltModel,
        folder: Path,
        config: TrainConfig,
        mesh: DeviceMesh,
        trainable: bool,
        drawable_ids: int | None,
    ) -> None:
        """With `drawable_ids`, its distributions are over that many ids, and not over the whole head."""
        super().__init__(built, config, mesh, trainable, replays=trainable and config.trainer.routing_replay)
        self.model = model = built.model
        self.temperature = config.sampling.temperature
        self._head = built.structure.head
        self._drawable_ids = drawable_ids
        if self.is_fused:
            from rollout.training.fused.head import FusedHead

            vocab_limit = TextCodec(folder, model.config).vocab_limit if config.exact else None
            self._fused_head = FusedHead(
                model.lm_head, self.matrices, self.temperature, vocab_limit, drawable_ids
            )

    def forward(self, batch: MicroBatch) -> tuple[torch.Tensor, ...]:
        """For each target: its log-prob, the entropy there, and the log of the drawable ids' mass."""
        hidden = self.hidden_states(batch)
        if self.is_fused:
            return self._fused_head(hidden, batch)
        head, linear = self._head, self.model.get_submodule(self._head.module)
        return TargetLogprobs.apply(
            hidden.to(linear.weight.dtype),
            linear.weight,
            batch.targets,
            self.temperature,
            linear.bias,
            head.scale,
            head.soft_cap,
            self._drawable_ids,
        )


class Critic(Network):
    def __init__(self, built: BuiltModel, config: TrainConfig, mesh: DeviceMesh) -> None:
        super().__init__(built, config, mesh, trainable=True)
        head = built.structure.head
        linear = built.model.get_submodule(head.module)
        linear.weight = linear.bias = None
        # Checkpoints name a native family's parameters from its decoder. Others may have some outside it.
        self.model = built.model if built.structure.analysis else built.model.model
        # Zero, so that the first advantages are the rewards and not noise.
        self.value_head = torch.nn.Parameter(torch.zeros(head.width))

    def forward(self, batch: MicroBatch) -> torch.Tensor:
        """The value of the state before each target."""
        return self.hidden_states(batch).float() @ self.value_head.float()


def load_policy(
    folder: Path, config: TrainConfig, mesh: DeviceMesh, *, trainable: bool, drawable_ids: int | None
) -> Policy:
    built = build_model(folder, config, mesh.device_type, trainable)
    policy = Policy(built, folder, config, mesh, trainable, drawable_ids)
    _place(policy, built, config, mesh)
    return policy


def load_critic(folder: Path, config: TrainConfig, mesh: DeviceMesh) -> Critic:
    built = build_model(folder, config, mesh.device_type, trainable=True)
    critic = Critic(built, config, mesh)
    _place(critic, built, config, mesh)
    return critic


def reshard(network: torch.nn.Module) -> None:
    """A pass that fails midway leaves layers with gathered copies in place of their master weights."""
    for module in network.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def _needs_fsdp(mesh: DeviceMesh, is_fused: bool) -> bool:
    """transformers' layers need it even on one rank, to round their weights."""
    return mesh.size() > 1 or not is_fused


def _place(network: Network, built: BuiltModel, config: TrainConfig, mesh: DeviceMesh) -> None:
    """Each layer is sharded before the next is read."""
    compute_dtype = choose_dtype(config.model.dtype, mesh.device_type)
    # Casting inputs is left off: the layers' own are already in the compute dtype.
    precision = MixedPrecisionPolicy(compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    # Resharding the root too means that between calls there are only the shards to offload.
    for module in (*built.structure.layers, network):
        built.fill(module)
        if network.is_sharded:
            fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
        else:
            module.to(mesh.device_type)
