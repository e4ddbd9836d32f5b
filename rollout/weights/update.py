"""A weight update as a transaction: written in place, and valid only once all of it has arrived."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from rollout.errors import RolloutError, list_some, require_integer
from rollout.models.parameters import Parameters

NamedTensors = Iterable[tuple[str, torch.Tensor]] | Mapping[str, torch.Tensor]
SOURCE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# What DDP, FSDP, torch.compile, activation checkpointing and PEFT add to a name.
_WRAPPERS = re.compile(
    r"(?<![^.])(?:module|_fsdp_wrapped_module|_orig_mod|_checkpoint_wrapped_module|base_layer"
    r"|base_model\.model)\."
)


def checkpoint_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


class WeightUpdate:
    """`before_write` runs ahead of every write and may refuse it; `on_commit` gives the new version."""

    def __init__(
        self,
        parameters: Parameters,
        before_write: Callable[["WeightUpdate"], None],
        on_commit: Callable[["WeightUpdate", int | None], int],
    ) -> None:
        self._parameters = parameters
        self._before_write = before_write
        self._on_commit = on_commit
        self._spans: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
        self._failure: str | None = None

    def write_all(self, named_tensors: NamedTensors) -> None:
        if not isinstance(named_tensors, Iterable):
            raise RolloutError("Weights must be (name, tensor) pairs, such as model.named_parameters().")
        pairs = list(named_tensors.items()) if isinstance(named_tensors, Mapping) else named_tensors
        if isinstance(pairs, Sequence):
            # Not a stream, so it can be judged before the current weights are touched.
            names = [self._resolve(name, tensor.shape, tensor.dtype) for name, tensor in map(_as_pair, pairs)]
            self._require_all(
                set(self._parameters.targets) - {self._stored_as(name) for name in names if name}
            )
        for name, tensor in map(_as_pair, pairs):
            self.write(name, tensor)

    def write(self, name: str, tensor: torch.Tensor) -> None:
        if hasattr(tensor, "full_tensor"):  # a sharded DTensor
            tensor = tensor.full_tensor()
        self.write_piece(name, tensor.shape, 0, tensor.detach().reshape(-1))

    def write_piece(self, name: str, shape: Sequence[int], start: int, values: torch.Tensor) -> None:
        """Write flat `values` from element `start` of the tensor, whose whole shape is `shape`."""
        try:
            if resolved := self._resolve(name, shape, values.dtype):
                self._write_piece(resolved, start, values)
        except BaseException as error:
            self._failure = self._failure or str(error)
            raise

    def commit(self, version: int | None = None) -> int:
        """Make the weights valid, as `version` or else the next one."""
        if version is not None:
            require_integer("version", version, 0)
        if self._failure is not None:
            raise RolloutError(f"This weight update failed ({self._failure}). Start a new one.")
        targets = self._parameters.targets
        complete = {self._stored_as(name) for name in self._spans if self._is_complete(name)}
        self._require_all(set(targets) - complete)
        return self._on_commit(self, version)

    def _write_piece(self, name: str, start: int, values: torch.Tensor) -> None:
        end = start + len(values)
        stored_as = self._stored_as(name)
        flat = self._parameters.targets[stored_as].view(-1)
        if not 0 <= start <= end <= len(flat) or values.is_meta:
            raise RolloutError(
                f"The weight update has no valid data for elements {start} to {end} of {name}."
            )
        if any(start < stop and first < end for first, stop in self._spans[name]):
            raise RolloutError(f"The weight update has {name} twice. Send each tensor once.")
        self._before_write(self)
        twins = {stored_as, *(alias for alias, of in self._parameters.tied.items() if of == stored_as)} - {
            name
        }
        for first, stop in (span for twin in twins for span in self._spans.get(twin, ())):
            low, high = max(first, start), min(stop, end)
            if low < high and not _same_bits(flat[low:high], values[low - start : high - start].to(flat)):
                raise RolloutError(
                    f"{name} differs from {list_some(twins)}, but the model's config ties them. "
                    "Tie them in the trainer, or set tie_word_embeddings to false."
                )
        flat[start:end].copy_(values)
        self._spans[name].append((start, end))

    def _resolve(self, given: str, shape: Sequence[int], dtype: torch.dtype) -> str | None:
        name = checkpoint_name(given)
        if name.endswith("rotary_emb.inv_freq"):  # older checkpoints carry it; we compute our own
            return None
        target = self._parameters.targets.get(self._stored_as(name))
        if target is None:
            remedy = "Merge the adapter first." if "lora_" in name else "Use this model's Hugging Face names."
            raise RolloutError(f"The weights have an unknown tensor, {given}. {remedy}")
        if tuple(shape) != target.shape:
            raise RolloutError(
                f"{given} has shape {tuple(shape)}, but the model needs {tuple(target.shape)}."
            )
        if dtype not in SOURCE_DTYPES:
            raise RolloutError(f"{given} has dtype {dtype}. Send unquantized floating-point weights.")
        return name

    def _stored_as(self, name: str) -> str:
        return self._parameters.tied.get(name, name)

    def _is_complete(self, name: str) -> bool:
        size = self._parameters.targets[self._stored_as(name)].numel()
        return sum(stop - first for first, stop in self._spans[name]) == size

    def _require_all(self, missing: set[str]) -> None:
        if missing:
            raise RolloutError(f"The weights lack {list_some(sorted(missing))}. Send every parameter, whole.")


def _as_pair(item: Any) -> tuple[str, torch.Tensor]:
    match item:
        case (str() as name, torch.Tensor() as tensor):
            return name, tensor
    raise RolloutError(f"Weights must be (name, tensor) pairs, but one is a {type(item).__name__}.")


def _same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(first.view(torch.uint8), second.view(torch.uint8))
