"""Divides a GPU's free memory between an engine and its trainer, for a real run and for a dry one."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from rollout.config import PolicyConfig, TrainConfig
from rollout.engine.sizing import DEFAULT_UTILIZATION, GPU_OVERHEAD_BYTES, NCCL_BYTES, EngineSizing
from rollout.errors import require_number
from rollout.policy.gpu_needs import BASE, CRITIC, GpuNeeds, Parts
from rollout.training.memory_plan import USABLE_SHARE, WORKSPACE_BYTES, MemoryPlan, room_within

GIB = 2**30
GENERATING, SYNCING, TRAINING, TEACHING = "Generating", "Syncing", "Training", "Teacher's turn"
KV, WORKING, GRADIENTS, BUCKETS = "KV cache", "Engine's working memory", "Gradients", "Sync buckets"
ACTIVATIONS, SLACK, PROCESSES = "Trainer's activations", "Allocator's slack", "CUDA and libraries"
ESTIMATED = (WORKING, ACTIVATIONS, SLACK, PROCESSES)

CONTEXT_BYTES = GIB // 2  # a process that has only started CUDA
TRAINER_PROCESS_BYTES = 3 * GIB // 2  # with the kernels of PyTorch, cuBLAS and NCCL
ENGINE_PROCESS_BYTES, GRAPH_BYTES_PER_LAYER = 3 * GIB // 4, 12 * 2**20  # asleep or awake
ATTENTION_BYTES = GIB // 4  # its workspace, and the tables of a step
SPARE_SHARE, ROUGH_SPARE_BYTES = 0.03, 2 * GIB  # left free, unless a phase cannot do without it
AMPLE_BYTES = 16 * GIB  # of KV and working memory, or of activations
LEAST_KV_PER_WORKING_BYTE = 3
MOST_KV_GIVEN_UP = 0.2  # so that the trainer can stay
FEWEST_SEQUENCES = 2


class Gpu(NamedTuple):
    free_bytes: int
    """Before any of the policy's processes has started."""
    card_bytes: int


def measure_gpu(device: torch.device) -> Gpu:
    """For a process that has nothing else on it yet. Asking starts CUDA, whose memory is thus still free."""
    free, total = torch.cuda.mem_get_info(device)
    return Gpu(min(total, free + CONTEXT_BYTES), total)


class AllocatorLimit(NamedTuple):
    """For the trainer, whose cached blocks would otherwise fill the card."""

    capacity: int
    is_tight: bool
    """Whether blocks that do not fit together could use it up."""


@dataclass(frozen=True)
class PolicyUse:
    """A policy's settings, and what is known of its work."""

    config: PolicyConfig
    generates: bool = True
    longest_sequence: int | None = None
    """That is trained on, if it is known."""
    has_ipc: bool = True
    """False once the driver has refused to map the trainer's base into the engine."""


@dataclass(frozen=True)
class _Engine:
    sizing: EngineSizing
    units: int

    @property
    def kv_bytes(self) -> int:
        return self.units * self.sizing.unit_bytes


class GpuPlan:
    """Whatever the config sets is taken as it is."""

    def __init__(self, use: PolicyUse, gpu: Gpu) -> None:
        self.use, self.gpu = use, gpu
        config = use.config
        self.needs = needs = GpuNeeds(config, use.has_ipc)
        self.limit = gpu.free_bytes
        if config.gpu_memory_gib is not None:
            self.limit = min(self.limit, int(config.gpu_memory_gib * GIB))
        spare = max(int(SPARE_SHARE * self.limit), needs.is_rough * ROUGH_SPARE_BYTES)
        self._budgets = self.limit - spare, self.limit

        processes = TRAINER_PROCESS_BYTES + (config.workers > 1) * NCCL_BYTES
        self._always: Parts = {BASE: needs.fixed_base}
        if use.generates:
            processes += ENGINE_PROCESS_BYTES + GRAPH_BYTES_PER_LAYER * needs.model.num_hidden_layers
            self._always[BUCKETS] = (config.sync.transport == "auto") * int(2 * config.bucket_mib * 2**20)
        self._always[PROCESSES] = processes

        self.phases: dict[str, Parts] = {}
        self.config = config
        """With the engine's sizes settled."""
        self.trainer_stays, self.kv_tokens = False, 0
        if use.generates:
            self._plan_generating()
        self._plan_training()

    @property
    def peak(self) -> int:
        return max(map(_total, self.phases.values()))

    @property
    def fits(self) -> bool:
        return self.peak <= self.limit

    @property
    def is_refused(self) -> bool:
        """A run that only the estimated parts would keep from fitting is tried."""
        contexts = CONTEXT_BYTES * (1 + self.use.generates)
        counted = max(
            sum(size for name, size in parts.items() if name not in ESTIMATED)
            for parts in self.phases.values()
        )
        # A limit is a promise. And beside a base of half the memory, the rest has few other ways to fit.
        is_binding = self.use.config.gpu_memory_gib is not None or 2 * self.needs.fixed_base > self.limit
        return counted + contexts > self.limit or (is_binding and not (self.fits or self.needs.is_rough))

    def _plan_generating(self) -> None:
        config, needs = self.use.config, self.needs
        offload = config.trainer.offload
        if offload is None and isinstance(config, TrainConfig) and config.has_reward_models:
            offload = True  # room beside the policy's engine does not show that there is room beside those
        for budget in self._budgets:
            alone, beside = (self._engine(budget, beside_trainer) for beside_trainer in (False, True))
            two_sequences = FEWEST_SEQUENCES * alone.sizing.least_units
            wanted = max((1 - MOST_KV_GIVEN_UP) * alone.units, min(alone.units, two_sequences))
            costs_little = beside.sizing == alone.sizing and beside.units >= wanted
            can_stay = costs_little and _total(self._generating(beside, True)) <= budget
            self.trainer_stays = can_stay if offload is None else not offload
            engine = beside if self.trainer_stays else alone
            self.phases[GENERATING] = self._generating(engine, self.trainer_stays)
            if _total(self.phases[GENERATING]) <= budget:
                break
        sizing = engine.sizing
        if not self.trainer_stays:
            self.phases[SYNCING] = _joined(self._always, needs.state, self._engine_weights(sizing))

        utilization = config.engine.gpu_memory_utilization
        if utilization is None:  # half a unit keeps the engine from rounding down
            taken = sizing.bytes_beside_cache + engine.kv_bytes + sizing.unit_bytes // 2
            utilization = min(1.0, taken / self.gpu.card_bytes)
        else:
            require_number("engine.gpu_memory_utilization", utilization, 0, 1)
            sizing.require_one_request(self.gpu.card_bytes, utilization)
        settled = replace(
            config.engine,
            gpu_memory_utilization=utilization,
            max_batch_size=sizing.max_batch_size,
            prefill_chunk_tokens=sizing.prefill_chunk_tokens,
        )
        self.config = replace(config, engine=settled)
        self.kv_tokens = sizing.pages_in(engine.units) * config.engine.page_size

    def _engine(self, budget: int, beside_trainer: bool) -> _Engine:
        """The one with the largest batches whose working memory does not crowd the KV out."""
        settings = self.use.config.engine
        for sizing in self.needs.engine_sizings():
            room = budget - _total(self._generating(_Engine(sizing, 0), beside_trainer))
            if settings.gpu_memory_utilization is None:
                kv_bytes = min(room, self._usual_engine_bytes(sizing) - sizing.bytes_beside_cache)
            else:
                kv_bytes = (
                    int(settings.gpu_memory_utilization * self.gpu.card_bytes) - sizing.bytes_beside_cache
                )
                room = room if settings.kv_cache_tokens else kv_bytes
            engine = _Engine(sizing, sizing.units_in(kv_bytes))
            could_use_more = engine.units < sizing.units_in(sys.maxsize)
            is_crowded = could_use_more and engine.kv_bytes < LEAST_KV_PER_WORKING_BYTE * sizing.working_bytes
            if engine.kv_bytes <= room and not is_crowded:
                break
        return engine

    def _usual_engine_bytes(self, sizing: EngineSizing) -> int:
        """More KV than this takes longer to wake, and is seldom used."""
        share = int(DEFAULT_UTILIZATION * self.limit)
        if self.needs.has_own_trainer:  # which may stay on the GPU unasked
            return share
        return max(share, sizing.weight_bytes + GPU_OVERHEAD_BYTES + AMPLE_BYTES)

    def _generating(self, engine: _Engine, beside_trainer: bool) -> Parts:
        sizing = engine.sizing
        cached = sizing.prefill_bytes // 2  # the allocator keeps the blocks of shorter prefills too
        own = {KV: engine.kv_bytes, WORKING: sizing.working_bytes + cached + ATTENTION_BYTES}
        state = self.needs.state if beside_trainer else {}
        return _joined(self._always, state, self._engine_weights(sizing), own)

    def _engine_weights(self, sizing: EngineSizing) -> Parts:
        name, tower = (
            "Engine's adapter" if self.needs.mapped_base else "Engine's weights",
            self.needs.engine_tower,
        )
        own = {name: sizing.weight_bytes - self.needs.mapped_base - tower}
        return own | {"Engine's vision tower": tower} if tower else own

    def _plan_training(self) -> None:
        config, needs = self.use.config, self.needs
        state, update = _total(needs.state), needs.update_bytes
        for budget in self._budgets:
            capacity = budget - _total(self._always)
            room = room_within(config.trainer, capacity, state, state + needs.fixed_base, update)
            passes = MemoryPlan(config.trainer, needs.pass_costs, room)
            self.row_tokens = max(passes.row_tokens, self.use.longest_sequence or 0)
            self.recomputed_layers, keeps_logits = passes.choices(self.row_tokens)
            activations = needs.pass_costs.peak(self.row_tokens, self.recomputed_layers, keeps_logits)
            activations = max([activations, *self._other_activations(room)])
            if not self.use.generates and room >= state + needs.fixed_base:
                activations = max(activations, state)  # the copy that can undo a step then takes their place
            activations = 0 if needs.has_own_trainer else activations + WORKSPACE_BYTES
            if (allocated := state + update + activations) <= capacity:
                break
        slack = max(0, min(int(allocated / USABLE_SHARE), capacity) - allocated)
        own = {GRADIENTS: update, ACTIVATIONS: activations, SLACK: slack}
        self.phases[TRAINING] = _joined(self._always, needs.state, own)
        if config.teacher.path:
            weights, costs = needs.frozen_model(config.teacher.path)
            own = {"Teacher": weights, ACTIVATIONS: costs.working(self.row_tokens) + WORKSPACE_BYTES}
            self.phases[TEACHING] = _joined(self._always, needs.state, own)

        self.allocator_limit = None
        if config.gpu_memory_gib is not None or (needs.fixed_base and self.fits):
            if self.peak > budget:  # another phase needs what would be left free
                capacity = self.limit - _total(self._always)
            self.allocator_limit = AllocatorLimit(max(0, capacity), is_tight=room < AMPLE_BYTES)

    def _other_activations(self, room: float) -> Iterator[int]:
        """Each network fits its own micro-batches into the room."""
        for name, costs in self.needs.other_pass_costs.items():
            passes = MemoryPlan(self.use.config.trainer, costs, room)
            tokens = max(passes.row_tokens, self.use.longest_sequence or 0)
            yield costs.peak(tokens, passes.choices(tokens)[0]) if name == CRITIC else costs.working(tokens)


def _joined(*groups: Mapping[str, int]) -> Parts:
    """Without the parts that take nothing."""
    return dict(sum(map(Counter, groups), Counter()))


def _total(parts: Mapping[str, int]) -> int:
    return sum(parts.values())
