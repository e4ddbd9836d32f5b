"""How the tensors of a checkpoint or a trainer become the ones that an engine holds."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch

from rollout.errors import RolloutError
from rollout.memory.checksums import Checksums
from rollout.models.parameters import SCALES, Parameters
from rollout.models.sharding import Shard
from rollout.ops import fp8
from rollout.ops.quantization import FORMATS, VALUES_PER_QUANTISATION, WeightFormat
from rollout.weights.adapter_layout import AdapterLayout
from rollout.weights.tensor_names import checkpoint_name, is_unused, name_in_tower

SOURCE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(0|[1-9][0-9]*)\.(gate|up|down)_proj\.weight")


@dataclass(frozen=True)
class Source:
    """A given tensor, as a run of rows of a held one."""

    name: str
    first_row: int
    shape: tuple[int, ...]
    """For scales, the shape of their weight."""
    is_scales: bool = False


@dataclass(frozen=True)
class Layout:
    """It holds no tensor, so a sender in another process can have a copy."""

    shards: dict[str, Shard]
    tied: dict[str, str]
    dtype: torch.dtype
    buffers: frozenset[str] = frozenset()
    scalars: frozenset[str] = frozenset()
    adapter: AdapterLayout | None = None
    quantization: str | None = None
    tower: frozenset[str] = frozenset()
    """An update may leave out any of these, which then keeps its value."""

    @classmethod
    def of(cls, parameters: Parameters, dtype: torch.dtype) -> Self:
        buffers, scalars = frozenset(parameters.buffers), frozenset(parameters.scalars)
        shards = parameters.shards
        adapter = AdapterLayout(parameters.adapter, shards) if parameters.adapter else None
        tower = frozenset(parameters.tower)
        return cls(shards, parameters.tied, dtype, buffers, scalars, adapter, parameters.quantization, tower)

    def is_base(self, name: str) -> bool:
        return name not in self.tower and (not self.adapter or name not in self.adapter.shapes)

    def held_form(self, given: str, tensor: torch.Tensor) -> tuple[str, torch.Tensor]:
        """Every whole tensor passes through this before it is located."""
        return self.adapter.held_form(given, tensor) if self.adapter else (given, tensor)

    def checksums_after(self, before: dict[str, int], sent: dict[str, int]) -> dict[str, int]:
        """An update that brings only the adapter leaves the base as it was."""
        if any(map(self.is_base, sent)):
            before = {name: checksum for name, checksum in before.items() if name in self.tower}
        return before | sent

    def held_name(self, name: str) -> str:
        return self.tied.get(name, name)

    def shard_of(self, name: str) -> Shard:
        return self.shards[self.held_name(name)]

    def format_of(self, name: str) -> WeightFormat | None:
        return FORMATS[self.quantization] if self.quantization and name + SCALES in self.shards else None

    def given_shape(self, name: str) -> tuple[int, ...]:
        """Of the whole tensor, before it is packed."""
        shape, held_as = self.shard_of(name).shape, self.format_of(name)
        return (*shape[:-1], shape[-1] * held_as.inputs_per_value) if held_as else shape

    def locate(self, given: str, shape: Sequence[int], dtype: torch.dtype) -> Source | None:
        """None for a tensor that the engine has no use for."""
        in_tower = name_in_tower(given) if self.tower else None
        if not in_tower and is_unused(given):
            return None
        name = in_tower or checkpoint_name(given)
        is_scales = name.endswith(SCALES)
        found = self._find(name.removesuffix(SCALES))
        takes_fp8 = found is not None and self.format_of(found.name) is FORMATS["fp8"]
        if found is None or (is_scales and not takes_fp8):
            raise RolloutError(f"The weights have an unknown tensor, {given}. {self._remedy_for(name)}")
        needed = (*found.shape[:-2], *map(fp8.block_count, found.shape[-2:])) if is_scales else found.shape
        if tuple(shape) != needed and (shape or found.name not in self.scalars):
            raise RolloutError(f"{given} has shape {tuple(shape)}, but the model needs {needed}.")
        if dtype not in SOURCE_DTYPES and not (dtype == fp8.FP8 and takes_fp8 and not is_scales):
            raise RolloutError(f"{given} has dtype {dtype}. Send unquantized floating-point weights.")
        return Source(found.name, found.first_row, found.shape, is_scales)

    def spans(self, source: Source, dtype: torch.dtype) -> Iterator[tuple[str, int, int]]:
        """The flat runs of held tensors that all of `source` fills."""
        names = [source.name] * (not source.is_scales)
        names += [source.name + SCALES] * (source.is_scales or bool(self._quantises(source, dtype)))
        for name in names:
            width = self.shard_of(name).shape[-1]
            yield name, source.first_row * width, (source.first_row + math.prod(source.shape[:-1])) * width

    def pieces(
        self, source: Source, start: int, values: torch.Tensor, device: torch.device
    ) -> Iterator[tuple[str, int, torch.Tensor]]:
        """From a flat run of `source` to flat runs of held tensors, before they are cut for a rank.

        Rows are quantised on `device`, since a CPU would take minutes over a large model.
        """
        width, scales_name = source.shape[-1], source.name + SCALES
        held_as = self._quantises(source, values.dtype)
        if source.is_scales:
            blocks = fp8.block_count(width)
            by_block = values.view(-1, fp8.block_count(source.shape[-2]), blocks)
            yield (
                scales_name,
                source.first_row * blocks,
                fp8.scales_by_row(by_block, source.shape[-2]).flatten(),
            )
        elif not held_as:
            yield source.name, source.first_row * width + start, values
        elif start % width or len(values) % width:
            raise RolloutError(
                f"{held_as.label} needs whole rows of {source.name}. Use a larger bucket for the sync."
            )
        else:
            row = source.first_row + start // width
            for rows in values.view(-1, width).split(max(1, VALUES_PER_QUANTISATION // width)):
                # Rounded first, so that the result is the same whether or not a bucket has rounded it.
                quantised, scales = held_as.quantise(rows.to(device, self.dtype))
                yield source.name, row * quantised.shape[1], quantised.flatten()
                yield scales_name, row * scales.shape[1], scales.flatten()
                row += len(rows)

    def dtype_of(self, name: str) -> torch.dtype:
        if not (held_as := self.format_of(name.removesuffix(SCALES))):
            return self.dtype
        return held_as.scale_dtype if name.endswith(SCALES) else held_as.dtype

    def _remedy_for(self, unknown: str) -> str:
        if name_in_tower(unknown):
            return "The vision tower takes its plain, merged weights. For text alone, set images to false."
        if unknown.endswith(SCALES) and self.quantization != "fp8":
            return "Only an engine in FP8 takes FP8 weights. Send unquantized ones."
        if "lora_" not in unknown:
            return "Use this model's Hugging Face names."
        if self.adapter:
            return "An update brings the same factors as the adapter that the engine was made with."
        return "Make the engine with adapter=, or merge the adapter first."

    def _quantises(self, source: Source, dtype: torch.dtype) -> WeightFormat | None:
        """To which format, unless it comes quantised or stays as it is."""
        return None if dtype == fp8.FP8 else self.format_of(source.name)

    def _find(self, name: str) -> Source | None:
        if self.held_name(name) in self.shards:
            return Source(name, 0, self.given_shape(name))
        if not (match := _ONE_EXPERT.fullmatch(name)):
            return None
        experts, expert, part = match.groups()
        fused = f"{experts}.down_proj" if part == "down" else f"{experts}.gate_up_proj"
        if fused not in self.shards or int(expert) >= self.shards[fused].shape[0]:
            return None
        _, rows, width = self.given_shape(fused)
        own = rows if part == "down" else rows // 2
        return Source(fused, int(expert) * rows + own * (part == "up"), (own, width))


class SentChecksums:
    """What an engine's checksums must be, worked out from the tensors on their way to it."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._checksums = Checksums()

    def passing(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in tensors:
            self.add(name, tensor)
            yield name, tensor

    def add(self, given: str, tensor: torch.Tensor) -> None:
        layout = self._layout
        given, tensor = layout.held_form(given, tensor)
        source = layout.locate(given, tensor.shape, tensor.dtype)
        if source and source.name not in layout.buffers:  # whose precision depends on the way they come
            for name, start, values in layout.pieces(source, 0, tensor.detach().reshape(-1), tensor.device):
                shard = layout.shard_of(name)
                for (rows, columns), block in shard.blocks(start, values):
                    kept = block.reshape(-1, shard.kept_shape[-1])
                    self._checksums.add(name, kept, layout.dtype_of(name), (rows.start, columns.start))

    def result(self) -> dict[str, int]:
        return self._checksums.result()
