"""Runs a network over a rank's sequences, in micro-batches that fit. It is all that a frozen model needs."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from rollout.config import PolicyConfig
from rollout.errors import RolloutError
from rollout.training.delta_rule import fla_is_sound
from rollout.training.failures import failing_together
from rollout.training.memory_plan import MemoryPlan, PassCosts, bytes_of
from rollout.training.micro_batches import MicroBatch, collate
from rollout.training.networks import Network, recover
from rollout.training.offload import HostCopy
from rollout.training.ranks import Ranks
from rollout.training.routing import Replay, require_experts, routers_of
from rollout.training.sequences import TokenSequence


class Pass(NamedTuple):
    places: list[int]
    """Of its sequences, in the rank's batch."""
    batch: MicroBatch
    learns: bool


class Runner:
    def __init__(
        self, network: Network, config: PolicyConfig, device: torch.device, owns_base: bool = True
    ) -> None:
        self.network = network
        self.ranks = Ranks(device)
        self.room = math.inf
        """The bytes that its passes may take."""
        self._config = config
        self._device = device
        self._costs = PassCosts(
            network.model.config,
            network.dtype,
            is_fused=network.is_fused,
            is_sharded=network.is_sharded,
            is_frozen=network.adapter is not None,
            is_quantised=network.base is not None
            and any(weight.scales for weight in network.base.parameters.weights),
            uses_fla=fla_is_sound(device.type, network.dtype),
            masters=network.has_masters * sum(parameter.numel() for parameter in network.parameters()),
        )
        frozen: list[torch.Tensor] = [
            parameter for parameter in network.parameters() if not parameter.requires_grad
        ]
        if network.base:  # of which they are views
            frozen = [network.base.bytes] if owns_base else []
        is_shared = network.base is not None and network.base.handle is not None
        tower = list(network.frozen_tower.values())
        self._frozen = HostCopy(tower + ([] if is_shared else frozen), device)
        self.state_bytes = bytes_of(tower + frozen)
        self._replays: list[Replay] = []
        self._can_run = True

    def logprobs(self, sequences: list[TokenSequence]) -> list[torch.Tensor]:
        return self.score(sequences, as_policy=False)

    @torch.no_grad()
    def score(self, sequences: list[TokenSequence], as_policy: bool) -> list[torch.Tensor]:
        """The policy's log-probs are over every id, as the engine's are, and it may replay its experts."""
        found: dict[int, torch.Tensor] = {}
        for places, batch, _ in self._passes(sequences, [False] * len(sequences), as_policy):
            batch.filters = None  # they are for a loss
            with self._one_pass():
                scores = self.network(batch)
            logprobs = scores.full_logprobs if as_policy else scores.logprobs
            parts = logprobs.split([sequences[place].target_count for place in places]) if places else ()
            found |= dict(zip(places, parts, strict=True))
        return [found[place] for place in range(len(sequences))]

    def offload(self) -> None:
        self._frozen.offload()

    def reload(self) -> None:
        self._frozen.reload()

    def _passes(
        self, sequences: list[TokenSequence], needs_gradient: list[bool], as_policy: bool
    ) -> list[Pass]:
        replays = as_policy and self.network.replays
        if replays:
            routers = routers_of(self.network)
            with failing_together():
                for sequence in sequences:
                    require_experts(sequence, routers)
        plan = MemoryPlan(self._config.trainer, self._costs, self.room)
        packs = plan.pack(sequences, [place for place, needs in enumerate(needs_gradient) if needs])
        # FSDP communicates in every pass, so all ranks must make the same number of each kind.
        # One always has a gradient, if only of zeros, as the optimizer's momentum moves on.
        backward_passes = max(1, int(self.ranks.max(len(packs)))) if torch.is_grad_enabled() else 0
        packs += plan.pack(sequences, [place for place, needs in enumerate(needs_gradient) if not needs])
        packs += [[]] * (max(1, int(self.ranks.max(len(packs)))) - len(packs))
        passes = []
        for number, places in enumerate(packs):
            batch = collate(
                [sequences[place] for place in places], self._device, replays, self.network.is_fused
            )
            plan.settle(batch)
            passes.append(Pass(places, batch, learns=number < backward_passes))
            if batch.replay:
                self._replays.append(batch.replay)
        return passes

    @contextmanager
    def _one_pass(self) -> Iterator[None]:
        if not self._can_run:
            raise RolloutError(
                f"An earlier pass failed midway, and the FSDP of torch {torch.__version__} cannot go "
                "on after that. Save, and load the folder in a new Policy."
            )
        self.ranks.check_for_stop()
        try:
            yield
        except BaseException:
            self._can_run = recover(self.network)
            raise
