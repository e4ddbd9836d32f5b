"""A model's weights, declared by their Hugging Face names. An adapter and a tower have their own buffers."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate

import torch

from rollout.errors import RolloutError, list_some
from rollout.memory.device_memory import DeviceMemory
from rollout.models.adapter import AdapterSpec, MatrixShape
from rollout.models.sharding import Shard, TensorRanks
from rollout.ops.backend import LowRank, Matrix
from rollout.ops.quantization import FORMATS, WeightFormat

ALIGNMENT = 256  # bytes; keeps every matrix on a boundary that the fast kernels want
SCALES = "_scale_inv"  # follows a weight's name
DOWN, UP = ".adapter_down", ".adapter_up"  # follow the name of an adapter's target
LEAST_RANK = 16  # what a product on tensor cores needs
BASE, ADAPTER, TOWER = "weights", "adapter", "vision tower"  # the buffers


class Weight:
    """This rank's part of one or more checkpoint tensors, stacked along their first axis."""

    tensor: torch.Tensor

    def __init__(self, parts: Mapping[str, Shard], dtype: torch.dtype | None) -> None:
        """Without a `dtype`, it has the engine's."""
        self.parts = parts
        self.dtype = dtype
        self.scales: Weight | None = None
        self.inputs_per_value = 1
        """More than one if it is packed. Its `parts` and its `shape` are those of the packed values."""
        self.factors: tuple[Weight, Weight] | None = None
        """The adapter's, down and up."""
        self.is_transposed = False
        """Whether it has a row for each input."""
        shapes = [shard.kept_shape for shard in parts.values()]
        self.shape = (sum(shape[0] for shape in shapes), *shapes[0][1:])

    @property
    def matrix(self) -> Matrix:
        adapter = None
        if self.factors:
            down, up = self.factors
            adapter = LowRank(down.tensor, up.tensor, tuple(accumulate(up.part_sizes[:-1])))
        values = self.tensor.mT if self.is_transposed else self.tensor
        return Matrix(values, self.scales.tensor if self.scales else None, adapter)

    def matrix_of(self, part: str) -> Matrix:
        if len(self.parts) == 1:
            return self.matrix
        place = list(self.parts).index(part)

        def cut(weight: Weight) -> torch.Tensor:
            return weight.tensor.split(weight.part_sizes)[place]

        adapter = LowRank(cut(self.factors[0]), cut(self.factors[1])) if self.factors else None
        return Matrix(cut(self), cut(self.scales) if self.scales else None, adapter)

    @property
    def part_sizes(self) -> list[int]:
        return [shard.kept_shape[0] for shard in self.parts.values()]

    def byte_count(self, dtype: torch.dtype) -> int:
        return -(-math.prod(self.shape) * (self.dtype or dtype).itemsize // ALIGNMENT) * ALIGNMENT


class Parameters:
    def __init__(self, ranks: TensorRanks, quantization: str | None = None) -> None:
        self.ranks = ranks
        self.quantization = quantization
        self.weights: list[Weight] = []
        self.targets: dict[str, torch.Tensor] = {}
        """Where each checkpoint tensor is written. These are the very views that kernels read."""
        self.tied: dict[str, str] = {}
        """Optional names, each for the same tensor as another."""
        self.buffers: set[str] = set()
        """Those that are not trained, and that an update may leave out."""
        self.scalars: set[str] = set()
        """Those without an axis, which are held with one."""
        self.adaptable: dict[str, MatrixShape] = {}
        """What an adapter may have as its targets."""
        self.routers: dict[str, MatrixShape] = {}
        """More targets, which peft's `all-linear` includes and our own trainer leaves frozen."""
        self.adapter: AdapterSpec | None = None
        self.tower: dict[str, Weight] = {}
        self._offered: list[tuple[Weight, dict[str, Shard]]] = []
        self._factors: list[Weight] = []
        self._blanks: set[str] = set()
        """The factors of a part that has no adapter, in a stack that has one."""

    def declare(self, parts: Mapping[str, Shard], may_quantise: bool = False) -> Weight:
        if not (may_quantise and self.quantization):
            self.weights.append(weight := Weight(parts, None))
            return weight
        held_as = FORMATS[self.quantization]
        shards = {name: _quantised_shards(name, shard, held_as) for name, shard in parts.items()}
        weight = Weight({name: values for name, (values, _) in shards.items()}, held_as.dtype)
        weight.inputs_per_value = held_as.inputs_per_value
        weight.scales = Weight(
            {name + SCALES: scales for name, (_, scales) in shards.items()}, held_as.scale_dtype
        )
        self.weights += weight, weight.scales
        return weight

    def offer_to_adapters(self, weight: Weight, is_router: bool = False) -> None:
        """For a weight that is only ever used through its `matrix`."""
        shards = {}
        for name, held in weight.parts.items():
            shard = _resized(held, weight.inputs_per_value, 1)
            *experts, outputs, inputs = shard.shape
            if weight.is_transposed:
                outputs, inputs = inputs, outputs
            target = name.removesuffix(".weight")
            (self.routers if is_router else self.adaptable)[target] = MatrixShape(outputs, inputs, *experts)
            shards[target] = replace(shard, shape=(*experts, outputs, inputs))
        self._offered.append((weight, shards))

    def add_adapter(self, adapter: AdapterSpec) -> None:
        targets, offered = adapter.targets, self.adaptable | self.routers
        if unfit := [name for name, target in targets.items() if offered.get(name) != target.shape]:
            raise RolloutError(f"The adapter is for another model: its {list_some(unfit)} does not fit.")
        self.adapter = adapter
        for weight, shards in self._offered:
            if ranks := [targets[name].rank for name in shards if name in targets]:
                rank = max(LEAST_RANK, 1 << (max(ranks) - 1).bit_length())
                weight.factors = (
                    Weight(
                        {name + DOWN: _shard_of_down(shard, rank) for name, shard in shards.items()}, None
                    ),
                    Weight({name + UP: _shard_of_up(shard, rank) for name, shard in shards.items()}, None),
                )
                self._factors += weight.factors
                self._blanks |= {
                    name + part for name in shards.keys() - targets.keys() for part in (DOWN, UP)
                }

    def add_tower(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Every tensor-parallel rank holds all of it."""
        self.tower = {name: Weight({name: Shard(shape)}, None) for name, shape in shapes.items()}

    @property
    def shards(self) -> dict[str, Shard]:
        parts = (part for weight in self._all for part in weight.parts.items())
        return {name: shard for name, shard in parts if name not in self._blanks}

    @property
    def adapter_rank(self) -> int:
        """The largest, as it is held."""
        return max((weight.factors[1].shape[-1] for weight in self.weights if weight.factors), default=0)

    def base_bytes(self, dtype: torch.dtype) -> int:
        return sum(weight.byte_count(dtype) for weight in self.weights)

    def byte_count(self, dtype: torch.dtype) -> int:
        return sum(weight.byte_count(dtype) for weight in self._all)

    def allocate(self, memory: DeviceMemory, dtype: torch.dtype, base: torch.Tensor | None = None) -> None:
        """A `base` that is given has its values, and belongs to another process."""
        if base is None:
            base = memory.backed_up(BASE, [self.base_bytes(dtype)], torch.uint8)
        else:
            memory.resident(lambda: [base])
        for name, weights in ((ADAPTER, self._factors), (TOWER, list(self.tower.values()))):
            if size := sum(weight.byte_count(dtype) for weight in weights):
                _lay_out(weights, memory.backed_up(name, [size], torch.uint8), dtype)
        self.place(base, dtype)

    def place(self, base: torch.Tensor, dtype: torch.dtype) -> None:
        _lay_out(self.weights, base, dtype)
        self.targets = self.in_use()

    def in_use(self) -> dict[str, torch.Tensor]:
        """Each checkpoint tensor, as cut from what the layers compute with at this moment."""
        views = _views(self._all)
        return {name: view for name, view in views.items() if name not in self._blanks}

    def clear_blanks(self) -> None:
        if self._blanks:
            views = _views(self._factors)
            for name in self._blanks:
                views[name].zero_()

    @property
    def _all(self) -> list[Weight]:
        return [*self.weights, *self._factors, *self.tower.values()]


def _lay_out(weights: list[Weight], storage: torch.Tensor, dtype: torch.dtype) -> None:
    blocks = storage.split([weight.byte_count(dtype) for weight in weights])
    for weight, block in zip(weights, blocks, strict=True):
        weight.tensor = block.view(weight.dtype or dtype)[: math.prod(weight.shape)].view(weight.shape)


def _views(weights: list[Weight]) -> dict[str, torch.Tensor]:
    views: dict[str, torch.Tensor] = {}
    for weight in weights:
        views.update(zip(weight.parts, weight.tensor.split(weight.part_sizes), strict=True))
    return views


def _shard_of_down(matrix: Shard, rank: int) -> Shard:
    """A rank with some of a matrix's outputs needs all of it."""
    *experts, _, inputs = matrix.shape
    shape = (*experts, rank, inputs)
    return replace(matrix, shape=shape) if experts or matrix.axis == 1 else Shard(shape)


def _shard_of_up(matrix: Shard, rank: int) -> Shard:
    """A rank with some of a matrix's inputs needs all of it."""
    shape = (*matrix.shape[:-1], rank)
    return replace(matrix, shape=shape) if matrix.axis == 0 else Shard(shape)


def _quantised_shards(name: str, shard: Shard, held_as: WeightFormat) -> tuple[Shard, Shard]:
    """Of the values and of their scales. Groups are those of the whole matrix, however it is split."""
    inputs, kept = shard.shape[-1], shard.kept_shape[-1]
    if inputs % held_as.width_multiple:
        raise RolloutError(
            f"{name} has {inputs} inputs, and {held_as.label} needs a multiple of {held_as.width_multiple}. "
            "Leave quantization unset."
        )
    group = held_as.group_size(inputs)
    if kept < inputs and kept % group:
        raise RolloutError(
            f"Each rank would get {kept} inputs of {name}, and {held_as.label} needs a multiple of {group}. "
            "Use fewer tensor-parallel ranks."
        )
    return _resized(shard, 1, held_as.inputs_per_value), _resized(shard, held_as.scales_per_group, group)


def _resized(shard: Shard, columns: int, per: int) -> Shard:
    """With so many `columns` in place of every `per` of its own."""

    def moved(column: int) -> int:
        return -(-column // per) * columns

    ranges = shard.ranges
    if ranges and shard.axis == len(shard.shape) - 1:
        ranges = tuple(range(moved(kept.start), moved(kept.stop)) for kept in ranges)
    return replace(shard, shape=(*shard.shape[:-1], moved(shard.shape[-1])), ranges=ranges)
