"""The sizes of a policy's parts on one GPU, from its config alone."""

import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch

from rollout.config import BUILT_IN_TRAINER, PolicyConfig
from rollout.engine.cache_layout import CacheLayout
from rollout.engine.exactness import obstacles_to_shared_kernels
from rollout.engine.sizing import DEFAULT_BATCH_SIZE, DEFAULT_PREFILL_TOKENS, EngineSizing, choose_dtype
from rollout.engine.speculation import choose_draft_tokens, read_speculation
from rollout.errors import RolloutError
from rollout.models.adapter import AdapterSpec
from rollout.models.decoder import Decoder
from rollout.models.registry import build_model, read_config
from rollout.models.rotary import context_length
from rollout.models.sharding import TensorRanks
from rollout.models.vision.processor import ImageProcessor
from rollout.models.vision.tower import WORKING_BYTES, Tower
from rollout.ops.requirements import has_triton_for_fla
from rollout.training.adapter_choice import first_adapter
from rollout.training.building import new_adapter_settings
from rollout.training.memory_plan import PassCosts, update_bytes
from rollout.weights.files import find_model

Parts = dict[str, int]
"""Bytes, by the name that the user sees."""
BASE, CRITIC, REFERENCE = "Base model", "Critic", "Reference"
MASTER_BYTES = 4
BATCH_HALVINGS = 3


class GpuNeeds:
    def __init__(self, config: PolicyConfig, has_ipc: bool = True) -> None:
        self._config = config
        self.model = model = read_config(find_model(config.model.path, weights=False))
        self._dtype = dtype = choose_dtype(config.model.dtype, "cuda")
        engine = config.engine
        self._engine_model = built = build_model(
            model, TensorRanks(config.tensor_parallel), engine.quantization, engine.implementation
        )
        self._is_quantised = built.parameters.quantization is not None
        base_bytes, trained = built.parameters.base_bytes(dtype), _parameter_count(model)
        tower = _tower_shapes(config, config.model.path, model)
        built.parameters.add_tower(tower)
        self._tower_size = _size(tower.values())
        self.engine_tower = self._tower_size * dtype.itemsize + WORKING_BYTES if tower else 0
        """With the allowance for its activations."""
        if config.runs_adapter:
            adapter, _ = first_adapter(config.lora, built.parameters.adaptable)
            built.parameters.add_adapter(adapter)
            trained = _adapter_size(adapter)

        is_fused, holds_whole_base = (
            _is_fused(model, dtype),
            config.runs_adapter and config.tensor_parallel == 1,
        )
        self._is_sharded = not holds_whole_base and config.workers > 1
        self._keeps_copies = is_fused and not self._is_sharded
        self.has_own_trainer = config.trainer.class_path != BUILT_IN_TRAINER
        self.is_rough = (
            self.has_own_trainer
            or not (is_fused and isinstance(built, Decoder))
            or engine.backend == "reference"
            or bool(tower)
        )
        """Whether it runs code whose temporaries are not known."""
        self.pass_costs = PassCosts(
            model,
            dtype,
            is_fused=is_fused,
            is_sharded=self._is_sharded,
            is_frozen=config.runs_adapter,
            is_quantised=holds_whole_base and self._is_quantised,
            uses_fla=_uses_fla(dtype),
            masters=0 if self._is_sharded or config.runs_adapter else trained,
        )

        is_exported = config.runs_adapter and not config.obstacle_to_sharing
        self.fixed_base = base_bytes if is_exported else 0
        """That which never leaves the GPU, and lies outside PyTorch's allocator."""
        self.mapped_base = self.fixed_base if has_ipc else 0
        """That which the engine need not hold."""
        self.state: Parts = {}
        """The trainer's, which can leave the GPU. That of a user's trainer is not known."""
        self.update_bytes = 0
        self.other_pass_costs: dict[str, PassCosts] = {}
        """Of a reference and a critic that have paths of their own."""
        if not self.has_own_trainer:
            self._count_state(trained, base_bytes - self.fixed_base if holds_whole_base else None)

    def engine_sizings(self) -> list[EngineSizing]:
        """The engines to choose from, with ever less working memory. What the user has set is in each."""
        engine, built, dtype = self._config.engine, self._engine_model, self._dtype
        length = context_length(self.model, engine.max_model_len, "engine.max_model_len")
        speculation = read_speculation(engine.speculation)
        largest = EngineSizing(
            built.activation_sizes,
            CacheLayout.of(built, dtype, engine.page_size, engine.kv_cache_dtype == "fp8", length),
            built.parameters.byte_count(dtype) + bool(self._tower_size) * WORKING_BYTES,
            self._is_quantised,
            max_model_len=length,
            kv_cache_tokens=engine.kv_cache_tokens,
            max_batch_size=DEFAULT_BATCH_SIZE,
            prefill_chunk_tokens=DEFAULT_PREFILL_TOKENS,
            tensor_parallel=self._config.tensor_parallel,
            draft_tokens=choose_draft_tokens(speculation, engine.backend),
            budgets_drafts=speculation == "auto",
        )
        given = engine.keywords()
        return [
            replace(
                largest,
                max_batch_size=given.get("max_batch_size", DEFAULT_BATCH_SIZE >> halvings),
                prefill_chunk_tokens=given.get("prefill_chunk_tokens", DEFAULT_PREFILL_TOKENS >> halvings),
            )
            for halvings in range(BATCH_HALVINGS + 1)
        ]

    def frozen_model(self, path: str) -> tuple[int, PassCosts]:
        """A teacher's or a reference's weights, and what its passes take."""
        model = read_config(find_model(path, weights=False))
        weights = _parameter_count(model) * self._dtype.itemsize // self._config.workers
        return weights + self._frozen_tower(path, model), self._pass_costs_of(model, is_frozen=True)

    def _frozen_tower(self, path: str, model: Any) -> int:
        """It is whole on every rank."""
        return _size(_tower_shapes(self._config, path, model).values()) * self._dtype.itemsize

    def _pass_costs_of(self, model: Any, is_frozen: bool) -> PassCosts:
        is_sharded = self._config.workers > 1
        return PassCosts(
            model,
            self._dtype,
            is_fused=_is_fused(model, self._dtype),
            is_sharded=is_sharded,
            is_frozen=is_frozen,
            uses_fla=_uses_fla(self._dtype),
            masters=0 if is_sharded or is_frozen else _parameter_count(model),
        )

    def _count_state(self, trained: int, whole_base: int | None) -> None:
        config, model = self._config, self.model
        shards = config.workers if self._is_sharded else 1
        frozen = _parameter_count(model) * self._dtype.itemsize // shards
        networks = [trained * MASTER_BYTES // shards]
        if config.runs_adapter:
            self.state = {BASE: frozen if whole_base is None else whole_base, "Adapter": networks[0]}
        else:
            self.state = {"Weights": networks[0], REFERENCE: config.algorithm.has_reference * frozen}
        self.state["Optimizer state"] = 2 * networks[0]
        if config.reference.path:
            self.state[REFERENCE], self.other_pass_costs[REFERENCE] = self.frozen_model(config.reference.path)
        if config.critic.path:
            networks.append(self._count_other_critic(config.critic.path))
        elif config.algorithm.has_critic:
            head = 0 if config.runs_adapter else _untied_head_size(model)
            networks.append((trained - head) * MASTER_BYTES // shards)
            has_own_base = config.runs_adapter and whole_base is None
            self.state[CRITIC] = 3 * networks[1] + has_own_base * frozen
        if self._tower_size:
            networks[0] += self._count_towers(shards)
        self.update_bytes = update_bytes(networks, self._keeps_copies)

    def _count_towers(self, shards: int) -> int:
        """That of the policy, and of each copy of it. Returns the bytes that are trained."""
        config = self._config
        trained = (not config.trainer.freeze_vision_tower) * self._tower_size * MASTER_BYTES // shards
        copies = [name for name in (REFERENCE, CRITIC) if name not in self.other_pass_costs]
        frozen = config.trainer.freeze_vision_tower + sum(bool(self.state.get(name)) for name in copies)
        self.state["Trainer's vision towers"] = 3 * trained + frozen * self._tower_size * self._dtype.itemsize
        return trained

    def _count_other_critic(self, path: str) -> int:
        """Returns the bytes that are trained."""
        model, lora = read_config(find_model(path, weights=False), as_critic=True), self._config.lora
        trained, frozen = _parameter_count(model) - _untied_head_size(model), 0
        if lora.rank:
            adapter, _ = first_adapter(new_adapter_settings(lora), build_model(model).parameters.adaptable)
            trained, frozen = _adapter_size(adapter), trained
        trained_bytes = trained * MASTER_BYTES // self._config.workers
        self.state[CRITIC] = 3 * trained_bytes + frozen * self._dtype.itemsize // self._config.workers
        self.state[CRITIC] += self._frozen_tower(path, model)
        self.other_pass_costs[CRITIC] = self._pass_costs_of(model, is_frozen=lora.rank > 0)
        return trained_bytes


def _tower_shapes(config: PolicyConfig, path: str, model: Any) -> dict[str, tuple[int, ...]]:
    if config.engine.images is False:
        return {}
    try:
        processor = ImageProcessor(find_model(path, weights=False))
    except RolloutError:  # then no tower is loaded
        return {}
    return Tower(processor, model, torch.float32).shapes


def _size(shapes: Iterable[Sequence[int]]) -> int:
    return sum(map(math.prod, shapes))


def _adapter_size(adapter: AdapterSpec) -> int:
    return _size(shape for target in adapter.targets.values() for shape in target.factor_shapes)


def _untied_head_size(model: Any) -> int:
    return 0 if getattr(model, "tie_word_embeddings", False) else model.vocab_size * model.hidden_size


def _parameter_count(model: Any) -> int:
    unquantised = copy.copy(model)
    vars(unquantised).pop("quantization_config", None)
    return _size(weight.shape for weight in build_model(unquantised).parameters.weights)


def _uses_fla(dtype: torch.dtype) -> bool:
    """On a GPU of any age, with the Triton that is installed here."""
    return dtype != torch.float32 and find_spec("triton") is not None and has_triton_for_fla()


def _is_fused(model: Any, dtype: torch.dtype) -> bool:
    """The meta device stands for a GPU that is recent enough."""
    return not any(obstacles_to_shared_kernels(model, dtype, torch.device("meta")).values())
