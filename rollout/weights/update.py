"""A weight update as a transaction: written in place, and valid only once all of it has arrived."""

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from rollout.errors import RolloutError, list_some, require_integer
from rollout.weights.layout import Layout, Source
from rollout.weights.tensor_names import checkpoint_name

NamedTensors = Iterable[tuple[str, torch.Tensor]] | Mapping[str, torch.Tensor]
CANCELLED = "This weight update has ended, or a sleep or another update cancelled it."


class Coverage:
    """Which flat runs of each tensor have arrived, whether or not this rank keeps them."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.spans: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)

    def add(self, name: str, start: int, end: int) -> None:
        spans = self.spans[name]
        place = bisect.bisect(spans, (start, end))
        if any(start < stop and first < end for first, stop in spans[max(0, place - 1) : place + 1]):
            raise RolloutError(f"The weight update has {name} twice. Send each tensor once.")
        spans.insert(place, (start, end))

    def add_whole(self, name: str, tensor: torch.Tensor) -> Source | None:
        """Returns where the tensor belongs, or None if the model does not use it."""
        if self._layout.adapter:
            name, tensor = self._layout.held_form(
                name, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            )
        if source := self._layout.locate(name, tensor.shape, tensor.dtype):
            for span in self._layout.spans(source, tensor.dtype):
                self.add(*span)
        return source

    def add_values(self, name: str, tensor: torch.Tensor) -> Source | None:
        """As `add_whole`, for a tensor that is to be written."""
        if (source := self.add_whole(name, tensor)) and tensor.is_meta:
            raise RolloutError(f"The weight update has no valid data for {name}.")
        return source

    def require_all(self) -> None:
        """Under an adapter, the base may be left out altogether."""
        layout = self._layout
        needed = set(layout.shards) - layout.tower
        if layout.adapter and not any(map(layout.is_base, self.spans)):
            needed = set(layout.adapter.shapes)
        needed |= layout.tower & self.spans.keys()
        complete = {
            layout.held_name(name)
            for name, spans in self.spans.items()
            if sum(stop - first for first, stop in spans) == math.prod(layout.shard_of(name).shape)
        }
        if missing := sorted(needed - complete - (layout.buffers - self.spans.keys())):
            raise RolloutError(f"The weights lack {list_some(missing)}. Send every parameter, whole.")


class WeightUpdate:
    """`before_write` runs ahead of every write and may refuse it; `on_commit` gives the new version."""

    def __init__(
        self,
        layout: Layout,
        targets: Mapping[str, torch.Tensor],
        before_write: Callable[["WeightUpdate"], None],
        on_commit: Callable[["WeightUpdate", int | None], int],
    ) -> None:
        self._layout = layout
        self._targets = targets
        self._before_write = before_write
        self._on_commit = on_commit
        self._arrived = Coverage(layout)
        self._failure: str | None = None
        self.brings_base = self.brings_tower = False

    @property
    def written(self) -> Collection[str]:
        return self._arrived.spans.keys()

    def write_all(self, named_tensors: NamedTensors) -> None:
        pairs = named_pairs(named_tensors)
        if isinstance(named_tensors, Sequence | Mapping):
            # Not a stream, so it can be judged before the current weights are touched.
            coverage = Coverage(self._layout)
            for name, tensor in named_pairs(named_tensors):
                coverage.add_values(name, tensor)
            coverage.require_all()
            require_equal_where_tied(self._layout, named_pairs(named_tensors))
        for name, tensor in pairs:
            self.write(name, tensor)

    def write(self, name: str, tensor: torch.Tensor) -> None:
        with self._failing_for_good():
            name, tensor = self._layout.held_form(name, unsharded(tensor))
        self.write_piece(name, tensor.shape, 0, tensor.reshape(-1))

    def write_piece(self, name: str, shape: Sequence[int], start: int, values: torch.Tensor) -> None:
        """Write flat `values` from element `start` of the tensor, whose whole shape is `shape`."""
        with self._failing_for_good():
            if source := self._layout.locate(name, shape, values.dtype):
                end = start + len(values)
                if not 0 <= start <= end <= math.prod(shape) or values.is_meta:
                    raise RolloutError(
                        f"The weight update has no valid data for elements {start} to {end} of {name}."
                    )
                device = self._targets[self._layout.held_name(source.name)].device
                for piece in self._layout.pieces(source, start, values, device):
                    self._store(*piece)

    def commit(self, version: int | None = None) -> int:
        """Make the weights valid, as `version` or else the next one."""
        if version is not None:
            require_integer("version", version, 0)
        if self._failure is not None:
            raise RolloutError(f"This weight update failed ({self._failure}). Start a new one.")
        self._arrived.require_all()
        return self._on_commit(self, version)

    @contextmanager
    def _failing_for_good(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._failure = self._failure or str(error)
            raise

    def _store(self, name: str, start: int, values: torch.Tensor) -> None:
        end, held_as, shard = start + len(values), self._layout.held_name(name), self._layout.shard_of(name)
        self._arrived.add(name, start, end)
        self.brings_base |= self._layout.is_base(name)
        self.brings_tower |= name in self._layout.tower
        self._before_write(self)
        grid = shard.as_grid(self._targets[held_as])
        twins = {held_as, *(alias for alias, of in self._layout.tied.items() if of == held_as)} - {name}
        for first, stop in (span for twin in twins for span in self._arrived.spans.get(twin, ())):
            low, high = max(first, start), min(stop, end)
            overlap = shard.blocks(low, values[low - start : high - start]) if low < high else ()
            if not all(_same_bits(grid[place], block.to(grid)) for place, block in overlap):
                raise untied(name, list_some(twins))
        for place, block in shard.blocks(start, values):
            grid[place].copy_(block)


def require_equal_where_tied(layout: Layout, pairs: Iterable[tuple[str, torch.Tensor]]) -> None:
    """As the engine would hold them."""
    tied_names = {*layout.tied, *layout.tied.values()}
    first_of: dict[str, tuple[str, torch.Tensor]] = {}
    for given, tensor in pairs:
        if (name := checkpoint_name(given)) in tied_names:
            tensor = unsharded(tensor)
            twin_name, twin = first_of.setdefault(layout.held_name(name), (name, tensor))
            is_same_memory = (twin.device, twin.data_ptr()) == (tensor.device, tensor.data_ptr())
            if not is_same_memory and not _same_bits(
                twin.to(layout.dtype), tensor.to(twin.device, layout.dtype)
            ):
                raise untied(name, twin_name)


def untied(name: str, twins: str) -> RolloutError:
    return RolloutError(
        f"{name} differs from {twins}, but the model's config ties them. "
        "Tie them in the trainer, or set tie_word_embeddings to false."
    )


def unsharded(tensor: torch.Tensor) -> torch.Tensor:
    """For a DTensor, every rank must call it."""
    tensor = tensor.detach()
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def named_pairs(named_tensors: NamedTensors) -> Iterator[tuple[str, torch.Tensor]]:
    if not isinstance(named_tensors, Iterable):
        raise RolloutError("Weights must be (name, tensor) pairs, such as model.named_parameters().")
    return map(_as_pair, named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors)


def _as_pair(item: Any) -> tuple[str, torch.Tensor]:
    match item:
        case (str() as name, torch.Tensor() as tensor):
            return name, tensor
    raise RolloutError(f"Weights must be (name, tensor) pairs, but one is a {type(item).__name__}.")


def _same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(first.contiguous().view(torch.uint8), second.contiguous().view(torch.uint8))
